"""The silent faults that are underlined as you type. Such a line ends in `# CODE`."""

import re
import textwrap

import pytest

from jaxscope.source.traces import Request

PRELUDE = """\
import jax, jax.numpy as jnp, numpy as np; from jax import lax
x, y, five = jnp.ones((8, 3)), jnp.ones(8), jnp.arange(5.0)
params = dict(a=jnp.ones((3, 3)), b=jnp.ones(3))
def train(loss, p=params, **options):
    step = jax.jit(lambda p: jax.tree.map(lambda p, g: p - g, p, gradient(loss, p, **options)))
    for _ in range(1000):
        p = step(p)
def gradient(loss, p, has_aux=False):
    found = jax.grad(loss, has_aux=has_aux)(p)
    return found[0] if has_aux else found
"""

FAULTY = {
    "a column against a row, in and out of jit": """
        column = x @ jnp.ones((3, 1))
        print(jnp.mean((column - y) ** 2))  # broadcast "(8, 1) and shape (8,) broadcast to (8, 8)"
        def loss(p):
            return jnp.abs(y - x @ p["a"][:, :1]).mean() + p["b"].sum()  # broadcast
        train(loss)
    """,
    "round": """
        def loss(p):
            code = jnp.round(x @ p["a"])  # no-gradient "`p['a']` gets no gradient: it stops at `round`"
            return (code @ p["b"]).sum()
        train(loss)
    """,
    "argmax, under jit and vmap": """
        @jax.jit
        def loss(p):
            best = jax.vmap(lambda row: jnp.argmax(row @ p["a"]))(x)  # no-gradient "`argmax`"
            return p["b"][best].sum()
        train(loss)
    """,
    "a comparison": """
        def loss(p):
            return jnp.mean((x @ p["a"] @ p["b"] > 0) == y)  # no-gradient "`p['a']` and `p['b']` get"
        train(loss)
    """,
    "a leaf that is not used": """
        def loss(p):  # no-gradient "`p['b']` gets no gradient: the loss does not use it"
            return (x @ p["a"]).sum()
        train(loss)
    """,
    "a result that is dropped": """
        def loss(p):
            h = x @ p["a"]
            h + p["b"]  # no-gradient "never reaches the loss"
            return h.sum()
        train(loss)
    """,
    "the outer variable, with no jit": """
        w = {"a": jnp.ones(3), "c": jnp.zeros(8)}
        def loss(p):
            return (x @ w["a"] + w["c"]).sum()  # no-gradient "and `p['c']` get no gradient: the loss reads an outer"
        w = jax.tree.map(lambda p, g: p - g, w, jax.grad(loss)(w))
    """,
    "a constant index": """
        print(five[7])  # out-of-bounds "index 7 into an axis of 5 read element 4"
        last = x[:, 3] * 2  # out-of-bounds "index 3 into an axis of 3"
        first = five[-6]  # out-of-bounds "index -6"
        print(first, five.at[len(five)].set(1.0))  # out-of-bounds "wrote nothing"
        total = 0.0
        for i in range(5):
            total += five[i + 1]  # out-of-bounds "index 5"
    """,
}

HEALTHY = {
    "tables that are meant": """
        pairs = jnp.abs(y[:, None] - 2 * y).mean()
        with_numpy = jnp.abs(np.arange(8.0)[:, None] - y).mean()
        lanes = jax.vmap(lambda a: jax.vmap(lambda b: (a - b) ** 2)(y))(x[:, 0]).mean()
        nearest = ((x @ jnp.ones((3, 1)) - y) ** 2).min(1).mean()
    """,
    "stop_gradient": """
        train(lambda p: (lax.stop_gradient(x @ p["a"]) @ p["b"]).sum())
    """,
    "straight through": """
        def loss(p):
            h = x @ p["a"]
            return ((h + lax.stop_gradient(jnp.round(h) - h)) @ p["b"]).sum()
        train(loss)
    """,
    "custom rules": """
        forward, backward = jax.custom_jvp(lambda v: jnp.round(v)), jax.custom_vjp(lambda v: jnp.sign(v))
        forward.defjvps(lambda t, *_: t)
        backward.defvjp(lambda v: (jnp.sign(v), None), lambda _, g: (g,))
        train(lambda p: (forward(x @ p["a"]) @ backward(p["b"])).sum())
    """,
    "another loss uses it": """
        train(lambda p: (jnp.round(x @ p["a"]) @ p["b"]).sum())
        train(lambda a: (x @ a).sum(), params["a"])
    """,
    "another loss that is not reached": """
        train(lambda p: (jnp.round(x @ p["a"]) @ p["b"]).sum())
        if float(y[0]) > 0:
            jax.grad(lambda p: p["a"].sum())(params)
    """,
    "a later phase uses it": """
        def loss(p, is_late=False):
            extra = p["b"].sum()
            return p["a"].sum() + (extra if is_late else 0)
        train(loss)
    """,
    "another loss, by the same grad": """
        def soft(p):
            return jnp.sum(x @ p["a"])
        train(lambda p: (jnp.round(x @ p["a"]) @ p["b"]).sum())
        if float(y[0]) > 0:
            train(soft)
    """,
    "a model that grows": """
        layers = [jnp.ones(3), jnp.ones(3)]
        for step in range(600):
            grads = gradient(lambda p: sum(p[: 1 + step // 300]).sum(), layers)
            layers = [p - g for p, g in zip(layers, grads)]
    """,
    "other code sets it": """
        train(lambda p: p["a"].sum())
        params["b"] = params["a"][0]
    """,
    "it only reaches a metric": """
        train(lambda p: (p["a"].sum(), (x @ p["b"]).mean()), has_aux=True)
    """,
    "derivatives that are no training": """
        saliency = gradient(lambda p: jnp.round(p["a"]).sum(), params)
        print(jax.tree.map(jnp.linalg.norm, saliency))
    """,
    "a gradient inside the loss": """
        def loss(p):
            slope = jax.grad(lambda v: jnp.tanh(v @ p["a"]).sum())(x)
            return (slope @ p["b"]).sum()
        train(loss)
    """,
    "a loss that cannot be followed": """
        import sklearn
        def loss(p):
            total = p["a"].sum()
            total += sklearn.penalty(p)
            return total
        train(loss)
    """,
    "indices that are meant": """
        print(five.at[7].get(mode="clip"), five.at[7].set(1.0, mode="drop"), five[-5], five[3:9])
        padded = np.array([0, 1, 5, 5])
        print(jnp.where(padded < 5, five[padded], 0), jnp.zeros(5).at[padded].add(1))
        five[7]
        unused = five[8]
        total = 0.0
        for i in range(7):
            total += jnp.where(i < 5, five[i] ** 2, 0)
        other = 0.0
        for i in range(7):
            other += five[i] * (i < 5)
            value = five[i]
            if i < 5:
                print(value)
        lax.cond(y[0] < 0, lambda: five[7], lambda: five[0])
    """,
    "a loop that is left early": """
        for i in range(1000):
            print(five[i] + 1)
            if i == 4:
                break
    """,
}


@pytest.mark.parametrize("name", [*FAULTY, *HEALTHY])
def test_warnings(ask, tmp_path, name):
    text = PRELUDE + textwrap.dedent({**FAULTY, **HEALTHY}[name])
    # It has never been saved.
    file = str(tmp_path / "main.py")
    answer = ask(Request(file, 0, str(tmp_path), {file: text}, ir="warnings"))
    marks = (re.search(r'  # ([a-z-]+)(?: "(.*)")?$', line) for line in text.split("\n"))
    expected = {number: mark for number, mark in enumerate(marks, 1) if mark}
    assert answer.failure is None
    assert sorted((f.line, f.code) for f in answer.findings) == [
        (line, mark[1]) for line, mark in expected.items()
    ]
    for finding in answer.findings:
        assert (expected[finding.line][2] or "") in finding.message


def test_a_hover_never_sees_the_made_up_gradient(ask, trace, tmp_path):
    script = "f = jax.jit(jax.grad(jnp.sin))\ndef g(x):\n    return f(x)\ng(1.0)\n"
    file = str(tmp_path / "main.py")
    ask(Request(file, 0, str(tmp_path), {file: PRELUDE + script}, ir="warnings"))
    assert "cos" in trace(script, "g", arguments="f32[]").text
