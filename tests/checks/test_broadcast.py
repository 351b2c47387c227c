from programs import check

PATIENT = "examine-seconds = 600"


def test_a_table_that_is_only_averaged_is_a_fault(tmp_path):
    source = """
    import optax

    def model(w, x):
        return jnp.tanh(x @ w) + 1

    def losses(w, x, y, labels):
        prediction = model(w, x)
        a = jnp.mean((prediction - y) ** 2)  # expect: broadcast "`prediction` of shape (6, 1) and `y` of shape (6,) broadcast to (6, 6)"
        b = jnp.abs(y - model(w, x)).sum(-1).mean()  # expect: broadcast
        c = jnp.mean((prediction > 0) == labels)  # expect: broadcast
        d = optax.sigmoid_binary_cross_entropy(prediction, y).mean()  # expect: broadcast
        q = jnp.take_along_axis(x, labels[:, None], 1)
        e = jnp.square(q - y).mean()  # expect: broadcast
        target = y + 0.9 * x.max(1, keepdims=True)  # expect: broadcast
        column = y.reshape(-1, 1)
        f = jnp.mean((x[:, 0] - column) ** 2)  # expect: broadcast
        g = jax.vmap(lambda w: jnp.mean(model(w, x) * y))(jnp.stack([w] * 6))  # expect: broadcast "(6, 6)"
        return a + b + c + d + e + target.mean() + f + g.sum()

    jax.jit(jax.grad(losses))(np.ones((2, 1)), np.ones((6, 2)), np.ones(6), np.zeros(6, int))
    """
    outcome = check(tmp_path, source, settings=PATIENT)
    (edit,) = outcome.finding("b = jnp")["fix"]["edits"]
    assert edit["text"] == "model(w, x)[..., 0]"


def test_tables_that_are_asked_for_are_healthy(tmp_path):
    source = """
    def kernel(a, b):
        return jnp.exp(-((a - b) ** 2))

    @jax.jit
    def f(x, y, points, column):
        written = kernel(x[:, None], y).mean(), (x.reshape(-1, 1) > y).mean(), (column - y[None]).mean()
        squares = (points**2).sum(1, keepdims=True) + (points**2).sum(1) - 2 * points @ points.T
        density = jnp.log(kernel(column, y).mean(1)).sum()
        solved = jnp.linalg.solve(kernel(column, y) + jnp.eye(6), y).sum()
        itself = jnp.abs(column - column[:, 0]).mean()
        mapped = jax.vmap(lambda a: jax.vmap(lambda b: a - b)(y))(x).mean()
        return written, squares.mean(), density, solved, itself, mapped, column * y, (column - y[:3]).mean()

    f(np.arange(6.0), np.arange(6.0), np.ones((6, 2)), np.arange(6.0)[:, None])
    """
    check(tmp_path, source, settings=PATIENT)
