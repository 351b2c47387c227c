"""Blame for arrays that stay on the device, which takes other paths than for small ones."""

from programs import check


def test_the_element_that_comes_out_is_the_one_named(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def rows(x, is_real):
            logs = jnp.log(x)  # expect: nan forward "negative input"
            mixed = logs @ jnp.ones((300, 300))
            return jnp.where(is_real[:, None], mixed, 0.0).sum()
        x = jnp.ones((1000, 300)).at[3].set(-1.0).at[950, 7].set(-2.0)
        print(rows(x, jnp.arange(1000) != 3))

        def lane(x):
            return jnp.sqrt(x).sum()  # expect: nan forward
        print(jax.jit(jax.vmap(lane, 1))(jnp.ones((400, 3, 300)).at[5, 2, 9].set(-4.0)))
        """,
    )
    finding = outcome.finding("jnp.log")
    assert finding["moment"]["index"] == [950, 7]
    assert finding["label"] == "301 of 300000 inputs are negative"
    assert "it computed log(-2)" in finding["notes"]
    moment = outcome.finding("jnp.sqrt")["moment"]
    assert (moment["lanes"], moment["index"]) == ([2], [5, 9])


def test_a_masked_nan_in_the_same_array_takes_no_blame(tmp_path):
    outcome = check(
        tmp_path,
        """
        x = jnp.ones((2, 300, 300)).at[0, 0].set(-1.0).at[1, 7, 7].set(0.5)
        @jax.jit
        def straight(x):
            logs = jnp.log(x)
            return jnp.where(x > 0, jnp.sqrt(logs), 0.0).sum()  # expect: nan forward
        print(straight(x))

        @jax.jit
        def through_a_loop(x):
            logs = jnp.log(x)
            _, roots = lax.scan(lambda c, y: (c, jnp.cbrt(y) + jnp.log2(y + 0.1)), 0, logs)  # expect: nan
            return jnp.where(x > 0, roots, 0.0).sum()
        print(through_a_loop(x))
        """,
    )
    assert outcome.finding("jnp.sqrt")["moment"]["index"] == [1, 7, 7]
    moment = outcome.finding("log2")["moment"]
    assert (moment["iterations"], moment["index"]) == ([1], [7, 7])


def test_chains_through_derivatives_and_infinities(tmp_path):
    outcome = check(
        tmp_path,
        """
        x = jnp.ones((300, 300)).at[4, 5].set(0.0)
        def sinc(x):
            ratio = jnp.sin(x) / x  # expect: nan backward
            return jnp.where(x != 0, ratio, 1.0).sum()  # related: "hides the value"
        print(jax.jit(jax.grad(sinc))(x).sum())

        def spoilt(w, x):
            return (w @ jnp.log(x - 0.5)).sum()  # expect: nan forward
        print(jax.jit(jax.grad(spoilt))(x, x).sum())

        @jax.jit
        def softmax(x):
            weights = jnp.exp(100 - 100 * x)  # expect: nan forward "overflowed float32"
            total = weights.sum(axis=1, keepdims=True)
            return (weights / total).sum()  # related: "inf / inf became NaN"
        print(softmax(x))

        @jax.jit
        def entropy(x):
            logp = jnp.where(x > 0, x, -jnp.inf)  # related: "infinity is written here"
            return (jnp.exp(logp) * logp).sum()  # expect: nan forward "0 * -inf"
        print(entropy(x))

        @jax.jit
        def convolved(x):
            roots = jnp.sqrt(x - 0.5)  # expect: nan forward
            return jnp.cumsum(jax.scipy.signal.convolve2d(roots, jnp.ones((2, 2))), axis=0)[-1]
        print(convolved(x))

        @jax.jit
        def with_missing(w, data):
            return (w * data.T).sum()  # related: "came in with the data"
        print(with_missing(x, np.where(np.asarray(x) > 0, 1, np.nan).astype(np.float32)))
        """,
    )
    assert outcome.finding("jnp.sin")["cause"] == "double-where"
    assert outcome.finding("jnp.exp(100")["moment"]["index"] == [4, 5]


def test_a_sharded_model_is_examined_in_its_shards(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from jaxscope.engine.ir import runner
        fetch, place = runner._local_copy, runner.place
        def fetch_little(x):
            assert x.size <= 2**16, "an array of the model's size went to the host"
            return fetch(x)
        def place_in_shards(x, sharding, *rest):
            assert x.shape != (3, 512, 512) or sharding.shard_shape(x.shape) == (3, 128, 512)
            return place(x, sharding, *rest)
        runner._local_copy, runner.place = fetch_little, place_in_shards

        mesh = Mesh(np.array(jax.devices()), ("data",))
        def layer(x, w):
            hidden = jnp.tanh(x @ w)
            return hidden / jnp.linalg.norm(hidden, axis=1, keepdims=True), None  # expect: nan forward
        def loss(layers, x):
            return lax.scan(jax.checkpoint(layer), x, layers)[0].sum()
        step = jax.jit(lambda layers, x: layers - 1e-3 * jax.grad(loss)(layers, x), donate_argnums=0)
        layers = jax.device_put(np.full((3, 512, 512), 1e-3, np.float32), NamedSharding(mesh, P(None, "data")))
        for number in range(1, 13):
            x = np.ones((256, 512), np.float32)
            x[200] = number != 8
            layers = step(layers, jax.device_put(x, NamedSharding(mesh, P("data"))))
        print(layers.sum())
        """,
        devices=4,
        settings="hold-megabytes = 4",
    )
    moment = outcome.findings[0]["moment"]
    assert (moment["call"], moment["iterations"], moment["index"]) == (8, [0], [200, 0])
    assert outcome.value("layer", "hidden")["call"] == 8


def test_explicit_shardings(tmp_path):
    check(
        tmp_path,
        """
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
        x = jax.device_put(np.eye(512, dtype=np.float32), NamedSharding(mesh, P("a", "b")))
        @jax.jit
        def square(x):
            product = jnp.einsum("ij,jk->ik", x, x, out_sharding=NamedSharding(mesh, P("a")))
            return jnp.log(product - 0.5).sum()  # expect: nan forward
        with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else jax.sharding.use_mesh(mesh):
            print(square(x))
        """,
        devices=4,
    )
