from programs import PRELUDE, check

FIT = f"""{PRELUDE}
rng = np.random.default_rng(0)
x = np.float32(rng.normal(size=(32, 4)))
y = np.float32(x.sum(1) + 0.05 * rng.normal(size=32))
def squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2)
"""


def fitted(folder, source):
    return check(
        folder, source, prelude=FIT, settings='examine-seconds = 600\nignore = ["retrace"]'
    )


def test_the_variable_that_grew_first_is_blamed_at_its_step(tmp_path):
    source = """
    @jax.jit
    def step(w, t):
        slope = jnp.sign(jax.grad(squares)(w, x, y))
        change = jnp.where(t == 300, 50.0, 0.01) * slope  # expect: divergence "`change` grew first"
        return w - change

    w = jnp.zeros(4)
    for t in range(400):
        w = step(w, t)
    """
    (finding,) = fitted(tmp_path, source).findings
    assert finding["moment"]["call"] == 301
    assert "leapt from" in finding["message"]


def test_a_slow_climb_is_blamed_on_the_update_in_a_loop_too(tmp_path):
    source = """
    @jax.jit
    def ascend(w):
        return w + 0.02 * jax.grad(squares)(w, x, y)  # expect: divergence "the loss climbed from"

    def step(w, t):
        rate = jnp.where(t < 30, 0.1, 0.9)
        return w - rate * jax.grad(squares)(w, x, y), None  # expect: divergence

    w = jnp.zeros(4)
    for _ in range(150):
        w = ascend(w)
    jax.jit(lambda w: lax.scan(step, w, jnp.arange(70)))(jnp.zeros(4))
    """
    fitted(tmp_path, source)


def test_a_new_task_a_new_start_and_a_spike_that_heals_are_healthy(tmp_path):
    source = """
    @jax.jit
    def tasks(w, y):
        return w - 0.05 * jax.grad(lambda w: squares(w, x, y))(w)

    @jax.jit
    def sweep(w, rate):
        return w - rate * jax.grad(lambda w: squares(w, x, y))(w)

    @jax.jit
    def spike(w, kick):
        return w + kick - 0.1 * jax.grad(lambda w: squares(w, x, y))(w)

    def step(w, t):
        return w - 0.05 * jax.grad(lambda w: squares(w, x, jnp.where(t < 200, y, -90 * y)))(w), None

    @jax.jit
    def attack(w):
        return jnp.clip(w + 0.05 * jnp.sign(jax.grad(lambda w: squares(w, x, y))(w)), -9, 9)

    @jax.jit
    def maximise(w):
        return w + 0.2 * jnp.sign(jax.grad(lambda w: jnp.sum(w**4 / (1e3 + w**4)))(w + 0.1))

    a = b = c = e = jnp.zeros(4)
    d = jnp.ones(4)
    for t in range(210):
        a = tasks(a, y if t < 200 else -90 * y)
        b = sweep(jnp.zeros(4) if t == 150 else b, 0.1 if t < 150 else 1e-5)
        c, d, e = spike(c, 100.0 * (t == 100)), attack(d), maximise(e)
    jax.jit(lambda w: lax.scan(step, w, jnp.arange(210)))(jnp.zeros(4))
    """
    fitted(tmp_path, source)
