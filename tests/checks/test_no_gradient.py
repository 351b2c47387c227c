from importlib.metadata import version

import pytest

from programs import PRELUDE, check

TRAIN = f"""{PRELUDE}
rng = np.random.default_rng(0)
x, y = np.float32(rng.normal(size=(16, 4))), np.float32(rng.normal(size=16))
def weights(**shapes):
    return {{name: np.float32(rng.normal(size=shape)) / 2 for name, shape in shapes.items()}}
def descend(loss, p, *more):
    return jax.tree.map(lambda w, g: w - 0.05 * g, p, jax.grad(loss)(p, *more))
def train(loss, p, steps=30):
    step = jax.jit(lambda p, t: descend(loss, p, t))
    for t in range(steps):
        p = step(p, t)
    return p
"""


def trained(folder, source):
    return check(
        folder, source, prelude=TRAIN, settings='examine-seconds = 600\nignore = ["retrace"]'
    )


def test_each_cut_is_blamed_on_its_line(tmp_path):
    source = """
    outer = weights(o=4)

    def loss(p, t):  # expect: no-gradient "`p['spare']` has had no gradient for 30 steps: the loss does not use it"
        code = jnp.round(x @ p["encoder"])  # expect: no-gradient "`p['encoder']` has had no gradient for 30 steps: it stops at `round`"
        choice = jnp.argmax(x @ p["router"], 1)  # expect: no-gradient "it stops at `argmax`"
        is_on = x[:, 0] > p["threshold"]  # expect: no-gradient "it stops at a comparison"
        hidden = jnp.tanh(x @ p["lost"])  # expect: no-gradient "never reaches the loss"
        hidden = jnp.dot(x, outer["o"])  # expect: no-gradient "`p['o']` has had no gradient for 30 steps: the loss reads an outer"
        dead = jax.nn.relu(x @ p["dead"] - 50)  # expect: no-gradient "it stops at `relu`"
        adapter = x @ p["down"] @ p["up"]  # expect: no-gradient "weights that are zero"
        return jnp.mean((code @ p["decoder"] + choice + is_on + hidden + dead @ p["head"] + adapter - y) ** 2)

    p = weights(o=4, encoder=(4, 3), decoder=3, router=(4, 2), threshold=(), lost=4, spare=5, dead=(4, 6), head=6)
    train(loss, {**p, "down": np.zeros((4, 2), "f"), "up": np.zeros(2, "f")})
    """
    trained(tmp_path, source)


def test_what_is_frozen_or_idle_on_purpose_is_healthy(tmp_path):
    source = """
    @jax.custom_vjp
    def spike(v):
        return jnp.float32(v > 0)

    spike.defvjp(lambda v: (spike(v), None), lambda _, g: (g,))

    def loss(p, t):
        frozen = x @ lax.stop_gradient(p["backbone"])
        adapter = x @ p["down"] @ p["up"]
        latent = x @ p["encoder"]
        through = latent + lax.stop_gradient(jnp.round(latent) - latent) + spike(x @ p["spiking"])
        masked = jnp.where(p["mask"] > 0, x, 0).sum(1)
        fit = jnp.mean((frozen + adapter + through + masked - y) ** 2)
        met = jnp.maximum(jnp.abs(p["bounded"]) - 9, 0).sum()
        later = jnp.clip(t / 100 - 1, 0, 1) * jnp.mean((x @ p["later"]) ** 2)
        absent = jnp.where(y > 99, x @ p["absent"], 0).sum()
        return fit + met + later + absent

    p = weights(backbone=4, down=(4, 2), encoder=4, spiking=4, mask=4, bounded=3, later=4, absent=4)
    train(loss, {**p, "up": np.zeros(2, "f")})

    def actor(p, t):
        return jnp.mean((x @ p["actor"] - y) ** 2)

    def critic(p, t):
        return jnp.mean((x @ p["critic"] - y) ** 2)

    train(critic, train(actor, weights(actor=4, critic=4)))

    def tuned(p):
        return jnp.mean((jnp.where(x > p["limit"], x, 0) @ p["tuned"] - y) ** 2)

    @jax.jit
    def tune(p):
        step, zero = -0.05 * jax.grad(tuned)(p)["tuned"], jnp.zeros_like(p["old_head"])
        return {**p, "tuned": p["tuned"] + step, "old_head": p["old_head"] + zero}

    p = weights(tuned=4, limit=4, old_head=7)
    for _ in range(30):
        p = tune(p)

    def energy(state):
        return jnp.sum(state["p"] ** 2) / 2

    @jax.jit
    def drift(state):
        slope = jax.grad(energy)(state)
        return {"q": state["q"] + 0.1 * slope["p"], "p": state["p"] - 0.1 * slope["q"]}

    state = weights(q=3, p=3)
    for _ in range(30):
        state = drift(state)
    """
    trained(tmp_path, source)


def test_an_update_that_is_thrown_away(tmp_path):
    source = """
    def loss(p):
        return jnp.mean((x @ sum(p.values()) - y) ** 2)

    @jax.jit
    def returns_the_old(p):
        new = {"a": p["a"] - 0.1 * jax.grad(loss)(p)["a"]}  # expect: no-gradient "`p['a']` has not changed for 30 steps"
        return p

    @jax.jit
    def dropped(p):
        return descend(loss, p), loss(p)

    @jax.jit
    def skipped(p, scale):
        new = descend(loss, p)
        return jax.tree.map(lambda n, o: jnp.where(scale < 1e4, n, o), new, p)

    @jax.jit
    def frozen(p):
        return {**descend(loss, p), "e": p["e"]}

    @jax.jit
    def returns_one_old(p):
        slopes = jax.grad(loss)(p)
        f = p["f"] - 0.1 * slopes["f"]
        g = p["g"] - 0.1 * slopes["g"]  # expect: no-gradient "`p['g']` has not changed"
        return {"f": f, "g": p["g"]}

    two = weights(f=4, g=4)
    a, b, c, d = weights(a=4), weights(b=4), weights(c=4), weights(d=4, e=4)
    for t in range(30):
        a, c, d = returns_the_old(a), skipped(c, 2.0 ** (20 - t)), frozen(d)
        two = returns_one_old(two)
        new, value = dropped(b)  # expect: no-gradient "the loop drops them"
    """
    trained(tmp_path, source)


def test_a_layer_that_dies_late_is_dated_even_in_one_loop(tmp_path):
    source = """
    def loss(p, t):
        hidden = jax.nn.relu(x @ p["w"] - 99 * (t >= 137))  # expect: no-gradient "`p['w']` has had no gradient for 163 steps"
        return jnp.mean((hidden @ p["v"] - y) ** 2)

    def scanned(p, t):
        hidden = jnp.clip(x @ p["u"] + 99 * (t >= 40), -1, 1)  # expect: no-gradient "for 50 steps: it stops at `clip`"
        return jnp.mean((hidden @ p["v"] - y) ** 2)

    train(loss, weights(w=(4, 3), v=3), 300)
    jax.jit(lambda p: lax.scan(lambda p, t: (descend(scanned, p, t), None), p, jnp.arange(90)))(weights(u=(4, 2), v=2))
    """
    trained(tmp_path, source)


@pytest.mark.xfail(
    version("flax").startswith("0.10."), reason="its modules are no pytrees", strict=True
)
def test_modules_of_nnx_and_equinox(tmp_path):
    source = """
    import equinox as eqx, optax
    from flax import nnx

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser):
        def loss(m):
            return jnp.mean((model(x)[:, 0] - y) ** 2)  # expect: no-gradient "reads an outer variable"

        grads = nnx.grad(loss)(model)
        optimiser.update(*(grads,) if jax.__version_info__ < (0, 7) else (model, grads))

    @eqx.filter_jit
    def signs(layer):
        def loss(layer):
            return jnp.mean((jnp.sign(jax.vmap(layer)(x)) - y) ** 2)  # expect: no-gradient "it stops at `sign`"

        return eqx.apply_updates(layer, eqx.filter_grad(loss)(layer))

    layer = eqx.nn.Linear(4, "scalar", key=jax.random.key(0))
    for _ in range(25):
        step(model, optimiser)
        layer = signs(layer)
    """
    trained(tmp_path, source)
