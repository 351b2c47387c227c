"""The checks that are on in every run, through the libraries' own wrappers and loops."""

from programs import check


def test_equinox_optax_and_diffrax(tmp_path):
    check(
        tmp_path,
        """
        import diffrax, equinox as eqx, optax
        x, key = np.ones(2, "f"), jax.random.key(0)
        first = eqx.nn.Linear(2, 2, key=key)
        second = eqx.nn.Linear(2, 2, key=key)  # expect: key-reuse "the key `key` is consumed again"

        @eqx.filter_jit
        def cool(model, x, temperature):
            return model(x) / temperature
        for n in range(1, 5):
            cool(first, x, n / 2)  # expect: retrace "`cool` is compiled 4 times: a static value changes, `temperature: 0.5 → 1.0`"

        table = np.ones((1000, 1100), "f")
        @eqx.filter_jit
        def look_up(n):
            return jnp.take(table, n)  # expect: large-constant "`table`"
        look_up(np.arange(2))

        # None of the rest is at fault.
        optimiser = optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.1))
        @eqx.filter_jit
        def step(model, state, key):
            loss = lambda model: eqx.nn.Dropout()(model(x), key=key).sum()
            updates, state = optimiser.update(eqx.filter_grad(loss)(model), state)
            return eqx.apply_updates(model, updates), state
        model, state = first, optimiser.init(first)
        for key in jax.random.split(jax.random.key(1), 4):
            model, state = step(model, state, key)

        path = diffrax.VirtualBrownianTree(0, 1, 0.25, (), jax.random.key(2))
        for end in range(2):
            path.evaluate(0.0, jnp.float32(0.5))
        """,
    )


def test_flax_and_numpyro(tmp_path):
    check(
        tmp_path,
        """
        import numpyro, numpyro.distributions as dist
        from flax import linen, nnx
        x = np.ones((1, 2), "f")

        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                return linen.Dropout(0.5, deterministic=False)(linen.Dense(2)(x))
        net, key = Net(), jax.random.key(0)
        for _ in range(2):
            params = net.init(key, x)

        @jax.jit
        def apply(x, key):
            return net.apply(params, x, rngs={"dropout": key})
        key = jax.random.key(1)
        for _ in range(2):
            x = apply(x, key)  # expect: key-reuse "each pass"
        for n in range(2):
            x = apply(x, jax.random.fold_in(key, n))

        @nnx.jit
        def drop(layer, x):
            return layer(x)
        layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        for _ in range(4):
            x = drop(layer, x)
        for n in (3, 5, 6, 7):
            drop(layer, np.ones(n, "f"))  # expect: retrace "`drop` is compiled 4 times: a shape changes, `x: f32[3] → f32[5]`"

        def model():
            numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=1.0)
        guide = numpyro.infer.autoguide.AutoNormal(model)
        svi = numpyro.infer.SVI(model, guide, numpyro.optim.SGD(0.01), numpyro.infer.Trace_ELBO())
        svi.run(jax.random.PRNGKey(2), 3, progress_bar=False)
        """,
    )
