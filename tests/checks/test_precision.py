from programs import check

PATIENT = 'examine-seconds = 600\nignore = ["retrace"]'


def test_a_cancellation_is_told_with_its_cure(tmp_path):
    source = """
    from flax import linen as nn

    @jax.jit
    def f(x, angle, b):
        variance = (x * x).mean(0) - x.mean(0) ** 2  # expect: precision "of float32's 7 digits"
        height = 1 - jnp.cos(angle)  # expect: precision "`height` loses 7 of"
        normal = nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x.T)  # expect: precision
        return variance, height / angle**2, normal

    f(np.float32(3000 + np.random.default_rng(0).normal(size=(256, 4))), 3e-4, 1e4)
    """
    outcome = check(tmp_path, source, settings=PATIENT)
    assert "jnp.var" in outcome.finding("variance =")["help"]
    assert "jnp.sin" in outcome.finding("height =")["help"]


def test_a_total_and_an_update_that_are_rounded_away(tmp_path):
    source = """
    def add(total, x):
        return total + x, None  # expect: precision "`total` is off by 74% of what was added"

    @jax.jit
    def count(seen, batch):
        return seen + batch.sum()  # expect: precision "`seen` has stopped growing"

    @jax.jit
    def step(w):
        slope = jax.grad(lambda w: jnp.mean((w.astype(float) - 2) ** 2))(w)
        return w - 1e-3 * slope  # expect: precision "the updates of `w` are rounded away"

    jax.jit(lambda x: lax.scan(add, jnp.bfloat16(0), x))(jnp.ones(1000, jnp.bfloat16))
    seen, w = jnp.bfloat16(0), jnp.ones(8, jnp.bfloat16)
    for _ in range(400):
        seen, w = count(seen, np.ones(1, jnp.bfloat16)), step(w)
    """
    check(tmp_path, source, settings=PATIENT)


def test_a_gradient_through_equal_eigenvalues(tmp_path):
    source = """
    def rank_one(v):
        _, basis = jnp.linalg.eigh(jnp.outer(v, v))  # expect: precision "two eigenvalues differ by"
        return (basis @ v)[0]

    def largest(v):
        return jnp.linalg.eigh(jnp.outer(v, v))[0][-1]

    for f in (rank_one, largest):
        jax.jit(jax.value_and_grad(f))(jnp.array([0.7, 1.9, 2.3]))
    """
    check(tmp_path, source, settings=PATIENT)


def test_mixed_precision_convergence_and_identities_are_healthy(tmp_path):
    source = """
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(64, 4)))
    labels = np.int32(x[:, 0] > 0)

    def mixed(w):
        logits = (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(float)
        return jnp.mean(jax.nn.logsumexp(logits, 1) - logits[np.arange(64), labels])

    def matched(w):
        return jnp.mean((jnp.tanh(x @ w) - jnp.tanh(x.sum(1) / 3)) ** 2)

    @jax.jit
    def step(a, b, t):
        rate = jnp.cos(t / 399 * jnp.pi / 2) ** 2
        return a - 0.3 * rate * jnp.sign(jax.grad(mixed)(a)), b - 0.5 * jax.grad(matched)(b)

    @jax.jit
    def identities(x):
        q = jnp.linalg.qr(x)[0]
        ones = jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1, jax.nn.softmax(x).sum(1) - 1
        shifted = jnp.mean((x + 1e4) ** 2) - jnp.mean(x + 1e4) ** 2
        average = lax.scan(lambda m, _: (m + 0.1 * (1 - m), None), jnp.bfloat16(0), length=2000)[0]
        return ones, q.T @ q - jnp.eye(4), 1e9 + shifted, average, x.astype(jnp.bfloat16).sum()

    @jax.jit
    def log_ratio(policy, reference):
        now, then = (jax.nn.log_softmax(x @ w)[:, 0].sum() for w in (policy, reference))
        return now - then

    log_ratio(x[:4] / 9, x[:4] / 9)
    a, b = jnp.zeros((4, 2)), jnp.zeros(4)
    for t in range(400):
        a, b = step(a, b, t)
    identities(x)
    """
    check(tmp_path, source, settings=PATIENT)
