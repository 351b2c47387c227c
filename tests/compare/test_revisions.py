"""The source as it is now, against a commit."""

import random
import subprocess

import pytest

from compare.comparing import check, commit, compared
from programs import jaxscope, run

FORMS = (
    "jnp.tanh({a}) + {c} * {b}",
    "{a} * jnp.cos({b}) - {c}",
    "jnp.sin({a} @ m) + {c} * {b}",
    "{a} - {a}.mean(0) + {c} * jnp.sin({b})",
    "jax.nn.softmax({a}) * {c} + {b}",
    "lax.scan(lambda h, t: ({c} * jnp.tanh(h + t),) * 2, {a}[0], {b})[1]",
)


def random_function(rng, name, is_changed):
    """As it was, and as it is with its variables renamed, a line extracted, and perhaps a slip."""
    count, old, new = rng.randint(4, 7), [], []
    slip, extracted = rng.sample(range(count), 2)
    helper = []
    for n in range(count):
        form, b, c = rng.choice(FORMS), rng.randint(0, n), round(rng.uniform(0.4, 0.9), 2)
        old.append(f"    v{n + 1} = " + form.format(a=f"v{n}", b=f"v{b}", c=c))
        if n == slip and is_changed:
            form, c = rng.choice([(form, c + 0.05), (form.replace("{b}", "(-{b})"), c)])
            new.append(f"    u{n + 1} = " + form.format(a=f"u{n}", b=f"u{b}", c=c) + "  # differs")
        elif n == extracted:
            helper = [
                f"def {name}_part(a, b, m):",
                "    part = " + form.format(a="a", b="b", c=c),
                "    return part",
            ]
            new.append(f"    u{n + 1} = {name}_part(u{n}, u{b}, m)")
        else:
            new.append(f"    u{n + 1} = " + form.format(a=f"u{n}", b=f"u{b}", c=c))
    return (
        [f"def {name}(v0, m):", *old, f"    return v{count}"],
        [*helper, f"def {name}(u0, m):", *new, f"    return u{count}"],
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_the_one_changed_line_of_each_random_function_is_named(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"f{n}" for n in range(10)]
    functions = [random_function(rng, name, is_changed=n < 7) for n, name in enumerate(names)]
    ending = [
        "@jax.jit",
        "def step(x, m):",
        f"    return [f(x, m) for f in ({', '.join(names)})]",
        f"step(*np.float32(np.random.default_rng({seed}).normal(size=(2, {(6, 40)[seed]}, {(6, 40)[seed]}))) / 3)",
    ]
    old, new = (
        "\n".join([line for each in side for line in each] + ending) for side in zip(*functions)
    )
    commit(tmp_path, old)
    assert len(check(tmp_path, new, "HEAD").findings) == 7


TRAINING = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def layer(h, w):
    %s
    return h, None

def loss(ws, x):
    %s

@jax.jit
def step(ws, x):
    value, grads = jax.value_and_grad(loss)(ws, x)
    return ws - 0.1 * grads, value

rng = np.random.default_rng(0)
step(np.float32(rng.normal(size=(6, 48, 48)) / 7), np.float32(rng.normal(size=(8, 48))))
"""
LAYER = "h = h + jnp.tanh(h @ w) + 0.1"
LOOPED = """rows = [lax.scan(layer, row, ws)[0] for row in x]
    return sum((row**2).mean() for row in rows) / len(x)"""
MAPPED = """x = lax.with_sharding_constraint(x, NamedSharding(Mesh(np.array(jax.devices()), "d"), P("d")))
    out = jax.vmap(lambda row: lax.scan(layer, row, ws)[0])(x)
    return jnp.mean(out[::-1] * out[::-1])"""


def test_harmless_rewrites_give_no_finding(tmp_path):
    commit(tmp_path, TRAINING % (LAYER, LOOPED))
    reordered = "h = h + 0.1 + (update := jnp.tanh(w.T @ h))"
    outcome = check(tmp_path, TRAINING % (reordered, MAPPED), "HEAD", devices=2)
    assert "gives the same results now and in HEAD" in outcome.process.stdout


def test_a_gradient_that_changes_alone_is_blamed_on_its_line_and_layer(tmp_path):
    body = "return jnp.mean(lax.scan(layer, x, ws)[0] ** 2)"
    commit(tmp_path, TRAINING % (LAYER, body))
    stopped = 'h = lax.stop_gradient(h) + jnp.tanh(h @ w) + 0.1  # differs "the gradient of `h`"'
    (finding,) = check(tmp_path, TRAINING % (stopped, body), "HEAD").findings
    assert (finding["pass"], finding["moment"]["iterations"]) == ("backward", [5])

    # Without a new run, it is the source as it is now that counts.
    text = (tmp_path / "main.py").read_text()
    (tmp_path / "main.py").write_text(text.replace(stopped, LAYER))
    compared(tmp_path, "HEAD", "main.py:layer")
    status = subprocess.run(
        ["git", "status", "--short", "main.py"], cwd=tmp_path, capture_output=True
    )
    assert status.stdout == b""


def test_edits_that_have_no_array_of_their_own_and_a_slip_in_bfloat16(tmp_path):
    source = """
    RATE = %s

    @jax.jit
    def step(w, half):
        change = RATE * jnp.sin(w)  # differs
        hidden = jnp.tanh(half) * %s  # differs
        return w - change, hidden

    w = np.float32(np.random.default_rng(0).normal(size=32))
    step(w, jnp.bfloat16(w / %s))  # differs "was not compared: it does not run in this call"
    """
    commit(tmp_path, source % (0.1, 1, 1))
    outcome = check(tmp_path, source % (0.2, 1.3, 2), "HEAD")
    (related,) = outcome.finding("change = RATE")["related"]
    assert related["message"] == "in HEAD, this was `RATE = 0.1`"


def test_each_thing_that_is_missing_has_its_error(tmp_path):
    def error(*arguments):
        ceiling = {"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
        process = jaxscope(tmp_path, "compare", "--with", *arguments, env=ceiling)
        assert (process.returncode, process.stdout) == (2, "")
        return process.stderr

    source = """
    def unused(x):
        return x

    @jax.jit
    def small(x):
        return x + 1

    @jax.jit
    def large(x):
        return x * 2

    small(1.0), large(jnp.ones(2**18))
    """
    (tmp_path / "pyproject.toml").touch()
    assert "Run `jaxscope run SCRIPT` first" in error("float64")
    run(tmp_path, source, settings="capture-megabytes = 1")
    assert "Raise `capture-megabytes` to 5 " in error("float64")
    assert "no call that reaches `unused`" in error("float64", "main.py:unused")
    assert "finds no repository" in error("HEAD", "main.py:small")
    assert "no mesh of several devices" in error("one-device", "main.py:small")
    commit(tmp_path, source)
    assert "git knows no revision `yesterday`" in error("yesterday", "main.py:small")
