"""Gradients that one operation ruins, with no loop: a saturated unit, or a pole."""

import pytest

from programs import PRELUDE, check

DATA = """
rng = np.random.default_rng(0)
x, y, w1, w2 = (np.float32(rng.normal(size=shape)) for shape in [(8, 4), 8, (4, 4), 4])
def error(prediction):
    return jnp.mean((prediction - y) ** 2)
def cross_entropy(p, label):
    return -jnp.mean(label * jnp.log(p + 1e-6) + (1 - label) * jnp.log(1 - p + 1e-6))
"""
OPTIONS = {"prelude": PRELUDE + DATA, "settings": "examine-seconds = 120"}


@pytest.mark.parametrize("compiled", ["jax.jit", ""])
def test_saturation_and_a_pole(tmp_path, compiled):
    check(
        tmp_path,
        f"""
        def unnormalised(p):
            hidden = jnp.tanh(1e5 * x @ p["w1"])  # expect: vanish backward "`tanh` is saturated"
            return error(hidden @ p["w2"]) + lax.stop_gradient(p["frozen"])
        def attention(p):
            weights = jax.nn.softmax(4096 * (x @ p["w1"]) @ x.T)  # expect: vanish backward "`softmax` is saturated"
            return error(weights @ x @ p["w2"])
        def relative(p):
            target = np.where(np.arange(8) == 3, 0, y)
            return jnp.mean(jnp.abs(x @ p["w2"] - target) / (np.abs(target) + 1e-9))  # expect: blowup backward
        for loss in (unnormalised, attention, relative):
            print({compiled}(jax.grad(loss))({{"frozen": 1.0, "w1": w1, "w2": w2}}))
        """,
        **OPTIONS,
    )


def test_other_units_and_poles(tmp_path):
    check(
        tmp_path,
        """
        def shut(w):
            gate = jax.nn.sigmoid(0.1 * x @ w - 30)  # expect: vanish backward "`sigmoid` is saturated"
            return error(gate)
        def sure_and_wrong(w):
            p = jax.nn.sigmoid(1e5 * x @ w)  # expect: vanish backward "`sigmoid` is saturated"
            return cross_entropy(p, y > 0)
        def repulsion(w):
            gaps = jnp.diff(w - lax.stop_gradient(w) + np.array([0, 1, 1 + 2**-13, 2]))
            return jnp.sum(1 / gaps)  # expect: blowup backward "×6.7e7"
        for loss in (shut, sure_and_wrong, repulsion):
            print(jax.jit(jax.grad(loss))(w2))
        """,
        **OPTIONS,
    )


def test_flat_and_steep_slopes_that_are_no_fault(tmp_path):
    check(
        tmp_path,
        """
        sure = np.float32([1e4, 0, 0, 0])
        def one_head_solved(p):
            return error(x @ p["w2"]) + cross_entropy(jax.nn.sigmoid(x @ p["sure"]), x[:, 0] > 0)
        def at_its_limit(p):
            return -jnp.tanh(p["w2"] + 20).mean()
        def zero_head(p):
            return error(jnp.tanh(x @ p["w1"]) @ p["zeros"])
        def dead(p):
            return error(jax.nn.sigmoid(jax.nn.relu(x @ p["w1"] - 100) @ p["w2"] + p["zeros"][0]))
        def sees_only_itself(p):
            scores = x @ p["w1"] @ x.T - 1e9 * (1 - np.eye(8))
            return error(jax.nn.softmax(scores) @ x @ p["w2"])
        def nanometres(p):
            return jnp.sum(((x @ p["w2"] - y) / np.logspace(-9, -6, 8)) ** 2)
        params = {"w1": w1, "w2": w2, "sure": sure, "zeros": np.zeros(4, np.float32)}
        for loss in (one_head_solved, at_its_limit, zero_head, dead, sees_only_itself, nanometres):
            print(jax.jit(jax.grad(loss))(params))
        """,
        **OPTIONS,
    )
