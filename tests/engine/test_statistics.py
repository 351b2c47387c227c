"""Values and gradients, against the gradient of a zero perturbation."""

import numpy as np
import pytest

from jaxscope.engine.taps import summaries
from jaxscope.model.store import Store
from programs import check, run

# Each variable is written `name = value + eps.get("name", 0)`. The oracle differentiates with
# respect to those perturbations; the run under test has none.
MODEL = """
import json
W = jnp.linspace(-0.8, 0.9, 9).reshape(3, 3)
XS = jnp.sin(jnp.arange(12.0)).reshape(4, 3)

def mix(part):
    return jnp.sin(part) * part

def attend(query, key):
    query = query * 2
    return query * jnp.cos(key)

def project(weights, vector):
    return weights["w"] @ vector

def loss(params, eps):
    twice = params["w"] @ params["b"] + eps.get("twice", 0)
    outer = mix(twice + eps["part"] if "part" in eps else twice) + 3 * twice
    def cell(h, inputs):
        x, e = inputs
        hidden = jnp.tanh(project(params, h) + x) + e.get("hidden", 0)
        return hidden, hidden * h
    looped = {"hidden": eps["hidden"]} if "hidden" in eps else {}
    last, products = lax.scan(cell, outer, (XS, looped))
    skip = last + eps["skip"] if "skip" in eps else last
    last = jnp.exp(last)
    last = last * skip
    both = attend(last, last + eps["key"] if "key" in eps else last)
    @jax.checkpoint
    def block(z):
        saved = jnp.tanh(z) + eps.get("saved", 0)
        return saved * saved
    def row(r, e):
        lane = r * both + e.get("lane", 0)
        return jnp.sum(lane**2)
    lanes = {"lane": eps["lane"]} if "lane" in eps else {}
    return products.sum() + block(both).sum() + jax.vmap(row)(XS, lanes).mean()

params = {"w": W, "b": jnp.array([0.3, -0.2, 0.5])}
"""
SHAPES = {"twice": 3, "part": 3, "hidden": (4, 3), "skip": 3, "key": 3, "saved": 3, "lane": (4, 3)}
FUNCTIONS = {
    "twice": "loss",
    "part": "mix",
    "hidden": "loss.cell",
    "skip": "loss",
    "key": "attend",
    "saved": "loss.block",
    "lane": "loss.row",
}


def numbers(array):
    array = np.asarray(array, np.float64)
    return {"min": array.min(), "max": array.max(), "mean": array.mean()} | {
        "norm": np.linalg.norm(array),
        "nan": 0,
        "inf": 0,
    }


def close(array):
    return pytest.approx(numbers(array), rel=2e-4, abs=1e-6)


@pytest.fixture(scope="module")
def oracle():
    import jax
    import jax.numpy as jnp

    scope = {"jax": jax, "jnp": jnp, "lax": jax.lax}
    exec(MODEL, scope)
    zeros = {name: jnp.zeros(shape) for name, shape in SHAPES.items()}
    value, (params, eps) = jax.jit(jax.value_and_grad(scope["loss"], (0, 1)))(
        scope["params"], zeros
    )
    return {"loss": value, "params": params, "given": scope["params"], **eps}


@pytest.mark.parametrize(
    "call", ["jax.jit(jax.grad(loss))", "jax.grad(jax.jit(loss))", "jax.grad(loss)"]
)
def test_gradients_equal_those_of_a_zero_perturbation(tmp_path, oracle, call):
    outcome = check(tmp_path, f"{MODEL}\nprint({call}(params, {{}}))")
    for name, function in FUNCTIONS.items():
        assert outcome.value(function, name)["grad"] == close(oracle[name]), name
    given = oracle["given"]
    assert outcome.value("loss", "twice")["value"] == close(given["w"] @ given["b"])
    assert outcome.value("loss.row", "lane")["type"] == "f32[3]"
    returned = outcome.value("loss", "return")
    assert (returned["value"], returned["grad"]) == (close(oracle["loss"]), close(1.0))
    tree = outcome.value("loss", "params")
    assert (tree["type"], tree["role"]) == ("dict[2]", "parameter")
    assert {leaf["path"]: leaf["grad"] for leaf in tree["leaves"]} == {
        f"['{name}']": close(gradient) for name, gradient in oracle["params"].items()
    }
    used = {leaf["path"]: leaf["grad"] for leaf in outcome.value("project", "weights")["leaves"]}
    assert used.get("['b']") is None
    assert used["['w']"]["norm"] > 0


def test_values(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def step(t, wide):
            count = t + 1
            masked = jnp.where(jnp.arange(4) < 2, jnp.array([1.0, 3.0, 0, 0]), -jnp.inf)
            huge, tiny = wide * 1e30, wide * 1e-30
            def body(i, total):
                square = i * i * 1.0
                return total + square
            total = lax.while_loop(lambda s: s[0] < t, lambda s: (s[0] + 1, body(*s)), (0, 0.0))[1]
            def never(x):
                unused = x + 1
                return unused
            return lax.cond(t < 0, never, lambda x: x, total) + masked.max() + huge[0] * tiny[0] + count
        def successor(n):
            return n + 1
        total = sum(map(successor, range(20_000)))
        jax.jit(successor)(1.0)
        for t in range(5):
            step(t, jnp.ones(1_000_000))
        """,
    )
    count = outcome.value("step", "count")
    assert (count["type"], count["call"], count["value"]["max"], count["grad"]) == (
        "i32[]",
        5,
        5,
        None,
    )
    assert outcome.value("step", "masked")["value"] == pytest.approx(
        {"min": 1, "max": 3, "mean": 2, "norm": 10**0.5, "nan": 0, "inf": 2}
    )
    assert outcome.value("step", "huge")["value"]["norm"] == pytest.approx(1e33, rel=1e-4)
    assert outcome.value("step", "tiny")["value"]["norm"] == pytest.approx(1e-27, rel=1e-4, abs=0)
    assert outcome.value("successor", "return")["value"] == close(2)
    assert outcome.value("step.body", "square")["value"] == close([0, 1, 4, 9])
    assert not [value for value in outcome.report["values"] if value["name"] == "unused"]
    store = Store(tmp_path)
    signature = next(s for s in store.read(store.paths()[0]).signatures if s.function == "step")
    assert signature.arguments["wide"]["shape"] == [1_000_000]


def test_the_faulty_call_is_the_one_shown(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def step(w):
            lower = w - 1
            return lower + 0 * jnp.sqrt(lower)  # expect: nan
        w = 2.5
        for _ in range(9):
            w = step(w)
        print(w)
        """,
    )
    lower = outcome.value("step", "lower")
    assert (lower["call"], lower["value"]["min"]) == (3, -0.5)
    assert outcome.value("step", "return")["value"] == dict.fromkeys(
        ("min", "max", "mean", "norm")
    ) | {"nan": 1, "inf": 0}


def test_in_a_loop_an_array_is_measured_once_up_to_a_limit(tmp_path):
    outcome = run(
        tmp_path,
        """
        from jaxscope.engine.taps import meter
        meter.MAX_INNER_ARRAYS = 2
        def same(handed):
            return handed
        def body(carry, x):
            first = same(carry)
            late = first * x
            return late, None
        print(jax.jit(lambda xs: lax.scan(body, 1.0, xs)[0])(jnp.full(3, 2.0)))
        """,
    )
    means = {v["name"]: v["value"]["mean"] for v in outcome.report["values"] if v["value"]}
    assert means["carry"] == means["handed"] == means["first"] == pytest.approx(7 / 3)
    assert means["x"] == 2 and "late" not in means


def test_an_array_in_several_positions_has_its_gradient_counted_once(tmp_path):
    outcome = check(
        tmp_path,
        """
        def ignored(h, x):
            h = h * x
            return h, h
        def stacked(h, x):
            h = h * x
            out = h
            return out, h
        def twice(x):
            y = 2 * x
            return y, y
        def product(pair):
            return pair[0] * pair[1]
        def loss(w):
            first = lax.scan(ignored, w, jnp.full(2, 2.0))[0]
            last, each = lax.scan(stacked, w, jnp.full(1, 2.0))
            a, b = twice(w)
            return first + 3 * last + 4 * each.sum() + product((a, b))
        print(jax.jit(jax.grad(loss))(1.0))
        """,
    )

    def gradients(function, name):
        value = outcome.value(function, name)
        each = [part["grad"] and part["grad"]["norm"] for part in (value, *value["leaves"])]
        return pytest.approx(each), value["note"]

    assert gradients("ignored", "return") == ([5**0.5, 5**0.5, None], None)
    assert gradients("stacked", "return") == ([5, 3, 4], None)
    assert gradients("stacked", "out") == ([3], None)
    # Plain Python passes the one object on, so nothing says which position a use came by.
    note = "`[1]` is the same array as `[0]`, whose gradient has the uses of both."
    assert gradients("twice", "return") == ([4, 4, None], note)
    assert gradients("product", "pair") == ([4, 4, None], note)


@pytest.mark.parametrize("size", [0, 1e-30, 2, 1e30])
def test_the_norm_of_a_scalar_of_any_size(size):
    row = summaries.from_device(np.asarray(summaries.reduce_on_device(np.float32(-size))))
    assert row[summaries.NORM] == pytest.approx(size, rel=1e-6, abs=0)
