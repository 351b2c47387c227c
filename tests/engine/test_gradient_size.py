"""Finite gradients that blow up or vanish."""

from programs import check

RECURRENCE = """
def loss(params):
    def step(h, _):
        shifted = h + params["bias"]
        h = params["gain"] * shifted  # expect: {code} backward "×{gain} at each of {length} iterations"
        return h - lax.stop_gradient(h) + 0.5, None
    return lax.scan(step, params["start"], length={length})[0] ** 2
print(jax.jit(jax.grad(loss))({{"start": 1.0, "bias": 0.1, "gain": {gain}}}))
"""


def test_blowup_over_a_loop(tmp_path):
    check(tmp_path, RECURRENCE.format(code="blowup", gain=1.9, length=60))


def test_vanishing_over_a_loop_even_to_zero(tmp_path):
    check(tmp_path, RECURRENCE.format(code="vanish", gain=0.3, length=40))
    source = RECURRENCE.format(code="vanish", gain=0.3, length=200)
    check(tmp_path, source.replace("at each of 200 iterations", "at each of 7"))


def test_blowup_at_one_line_and_over_unrolled_layers(tmp_path):
    check(
        tmp_path,
        """
        def cosine(w):
            size = jnp.sum(w * w, axis=1, keepdims=True)
            unit = w / jnp.sqrt(size + 1e-18)  # expect: blowup backward
            return 1.0 + unit.sum()
        print(jax.jit(jax.grad(cosine))(jnp.array([[1.0, 2.0], [0.0, 0.0]])))

        def deep(x):
            for _ in range(30):
                x = 3.0 * x  # expect: blowup backward "×3 at each of 30 passes"
                x = x - jnp.floor(x)
            return 1.0 + x
        print(jax.jit(jax.grad(deep))(0.3))
        """,
    )


def test_large_and_small_gradients_that_are_no_fault(tmp_path):
    check(
        tmp_path,
        """
        x = jnp.linspace(0.0, 1.0, 8)
        def error(w):
            return jnp.mean((w * x - 1.0) ** 2)
        def scaled(w):
            return 2.0**24 * error(w)
        def unnormalised(w):
            return jnp.mean((w * 1e6 * x - 3e6) ** 2)
        def metres(r):
            return (1e-9 / r) ** 12
        def faint(w):
            return 1e-15 * error(w)
        def forgetful(params):
            def step(h, x):
                h = jnp.tanh(0.2 * h + params["w"] * x)
                return h, h
            return lax.scan(step, 0.0, jnp.tile(x, 20))[0] + 0 * params["unused"]
        for loss, at in [(scaled, 0.5), (unnormalised, 0.5), (metres, 1.1e-9), (faint, 0.5), (forgetful, {"w": 0.5, "unused": 1.0})]:
            print(jax.jit(jax.grad(loss))(at))
        """,
    )


def test_without_jit(tmp_path):
    source = RECURRENCE.format(code="blowup", gain=1.9, length=60)
    source += """
def shrink(params):
    x = params["first"]
    for _ in range(20):
        x = 0.1 * x  # expect: vanish backward "×0.1 at each of 20 passes"
        x = x + 1.0
    return x * params["last"]
print(jax.grad(shrink)({"first": 1.0, "last": 1.0}))
"""
    check(tmp_path, source.replace("jax.jit(jax.grad(loss))", "jax.grad(loss)"))
