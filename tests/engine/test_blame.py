"""The line, pass and moment of a birth, under each transformation."""

from programs import check, run


def test_control_flow(tmp_path):
    outcome = check(
        tmp_path,
        """
        def shifted(x):
            y = x - 2  # related: "its input was computed here"
            return jnp.log(y).sum()  # expect: nan forward "`log` produced NaN from a negative"
        jax.jit(shifted)(jnp.array([5.0, 1.0, 0.5]))  # related: "came out of `shifted`"

        def step(level, drain):
            root = jnp.sqrt(level)  # expect: nan forward
            return level - drain, root  # related: "its input was computed here"
        print(lax.scan(step, 2.5, jnp.ones(300))[1].sum())

        def body(state):
            i, x = state
            return i + 1, x / (3 - i)  # expect: inf forward "divided by zero"
        print(jax.jit(lambda x: lax.while_loop(lambda s: s[0] < 5, body, (0, x)))(1.0))

        def taken(x):
            return jnp.arcsin(x)  # expect: nan forward "outside [-1, 1]"
        def untaken(x):
            return jnp.log(-x)
        print(jax.jit(lambda x: lax.cond(x > 0, taken, untaken, x))(2.0))

        def lane(x):
            return jnp.log1p(x)  # expect: nan forward
        rows = jnp.zeros((3, 2, 4)).at[2, 1, 3].set(-5.0)
        print(jax.jit(jax.vmap(jax.vmap(lane), in_axes=1))(rows).sum())

        @jax.checkpoint
        def block(x):
            return jnp.sqrt(x * x).sum()  # expect: nan backward "`sqrt` is infinite at 0"
        print(jax.jit(jax.grad(block))(jnp.zeros(2)))

        def inner(carry, x):
            return carry, lax.rsqrt(x)  # expect: inf forward
        grid = jnp.ones((3, 4)).at[1, 2].set(0.0)
        print(lax.scan(lambda c, row: lax.scan(inner, c, row, reverse=True), 0.0, grid)[1])
        """,
    )
    first = outcome.findings[0]
    assert first["label"] == "2 of 3 inputs are negative"
    assert "it computed log(-1)" in first["notes"]
    assert (first["operation"], first["moment"]["index"]) == ("log", [1])
    assert outcome.finding("sqrt(level)")["moment"]["iterations"] == [3]
    assert outcome.finding("(3 - i)")["moment"]["iterations"] == [3]
    assert outcome.finding("lax.rsqrt")["moment"]["iterations"] == [1, 2]
    moment = outcome.finding("log1p")["moment"]
    assert (moment["lanes"], moment["index"]) == ([1, 2], [3])


def test_every_way_of_differentiating(tmp_path):
    check(
        tmp_path,
        """
        zero = jnp.zeros(2)
        def eager(x):
            return jnp.linalg.norm(x)  # expect: nan backward "`norm` is not defined at a zero"
        print(jax.grad(eager)(zero))

        def pushed(x):
            return jnp.sqrt(x)  # expect: inf tangent
        print(jax.jvp(pushed, (zero,), (zero + 1,)))

        def pulled(x):
            return jnp.arccos(x)  # expect: inf backward "`arccos` is infinite"
        _, pullback = jax.vjp(jax.jit(pulled), zero + 1)
        for _ in range(200):
            zero = zero * 1.0
        print(pullback(zero + 1))

        def columns(x):
            return jnp.cbrt(x)  # expect: nonfinite tangent
        print(jax.jit(jax.jacfwd(columns))(zero))

        def rows(x):
            return x**0.25  # expect: nonfinite backward
        print(jax.jit(jax.jacrev(rows))(zero))

        def curved(x):
            return (x**1.5).sum()  # expect: nonfinite
        print(jax.jit(jax.grad(curved))(zero), jax.jit(jax.hessian(curved))(zero))

        @jax.custom_jvp
        def magnitude(x):
            return jnp.abs(x)
        @magnitude.defjvp
        def magnitude_jvp(primals, tangents):
            slope = primals[0] / magnitude(primals[0])  # expect: nan tangent "0 / 0"
            return magnitude(primals[0]), slope * tangents[0]
        print(jax.jit(lambda x: jax.jvp(magnitude, (x,), (x + 1,)))(zero))

        @jax.custom_vjp
        def passthrough(x):
            return x
        def normalise(_, g):
            return (g / g.sum(),)  # expect: inf backward
        passthrough.defvjp(lambda x: (x, None), normalise)
        print(jax.jit(jax.grad(lambda x: passthrough(x) @ jnp.array([1.0, -1.0])))(zero))

        def root(a):
            def residual(x):
                return x - jnp.sqrt(a)  # expect: inf backward
            return lax.custom_root(residual, 0.0, lambda f, x: x - f(x), lambda g, y: y / g(1.0))
        print(jax.jit(jax.grad(root))(0.0))
        """,
    )


def test_masked_values_are_no_alarm_and_hide_no_fault(tmp_path):
    outcome = check(
        tmp_path,
        """
        p = jnp.array([0.0, 0.5, 0.5])
        @jax.jit
        def entropy(p):
            return jnp.where(p > 0, -p * jnp.log(p), 0.0).sum()
        print(entropy(p))

        raw = jax.jit(lambda p: p * jnp.log(p))(p)
        print(jnp.where(p > 0, raw, 0.0), raw[~jnp.isnan(raw)])

        @jax.jit
        def attend(scores):
            masked = jnp.where(p > 0, scores, -jnp.inf)
            return masked, jax.nn.softmax(masked), jnp.where(p > 0, scores, jnp.nan)
        print(attend(p), jnp.nanmean(np.array([1.0, np.nan])), jnp.full(2, jnp.inf) + 1)

        @jax.jit
        def both(p):
            harmless = jnp.log(p - 0.25)
            guarded = jnp.where(p > 0.25, harmless, 0.0)
            return jnp.sqrt(guarded)  # expect: nan forward
        print(both(p))

        @jax.jit
        def partly(x):
            roots = lax.sqrt(x)  # expect: nan forward
            return jnp.where(jnp.arange(3) > 0, (roots * jnp.ones((2, 1))).sum(0), 0.0) @ jnp.ones(3)
        print(partly(jnp.array([-1.0, 4.0, -9.0])))
        """,
    )
    assert outcome.finding("lax.sqrt")["moment"]["index"] == [2]


def test_the_whole_chain(tmp_path):
    outcome = check(
        tmp_path,
        """
        def loss(params, x):
            z = x * params["encoder"]["w"]  # related: "its input was computed here"
            logs = jnp.sqrt(z)  # expect: nan backward "negative input"
            kept = jnp.where(z > 0, logs, 0.0)  # related: "hides the value"
            return kept.sum() + params["bias"]
        params = {"encoder": {"w": jnp.ones(2)}, "bias": 0.0}
        print(jax.jit(jax.grad(loss))(params, jnp.array([1.0, -1.0])))  # related: "params['encoder']['w']"

        def spoilt(w, x):
            return (w * jnp.log(x)).sum()  # expect: nan forward
        print(jax.jit(jax.grad(spoilt))(1.0, jnp.array([1.0, -1.0])))

        def policy(logits):
            logp = jnp.where(logits > 0, logits, -jnp.inf)  # related: "infinity is written here"
            probs = jnp.exp(logp)
            return (probs * logp).sum()  # expect: nan forward "0 * -inf"
        print(jax.jit(jax.value_and_grad(policy))(jnp.array([1.0, -1.0])))
        """,
    )
    finding = outcome.finding("jnp.sqrt")
    assert finding["cause"] == "double-where"
    assert finding["moment"]["output"] == "result['encoder']['w']"


def test_nan_that_came_in_with_the_data(tmp_path):
    check(
        tmp_path,
        """
        @jax.jit
        def error(w, batch):
            target = batch["y"][::-1]
            residual = w - target  # expect: nan forward "came in with the data"
            return (residual**2).mean()
        print(error(1.0, {"y": np.array([1.0, np.nan])}))  # related: "in `batch['y']`"
        """,
    )


def test_infinity_born_steps_before_the_nan(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def step(state, t):
            scale = state["scale"] * 1e10  # expect: nan forward "overflowed float32"
            w = lax.cond(t == 250, lambda: state["w"] * (scale - scale), lambda: state["w"])  # related: "in call 251"
            return {"scale": scale, "w": w}, w.sum()
        state = {"scale": jnp.ones(()), "w": jnp.ones(3)}
        for t in range(260):
            state, loss = step(state, t)
        print(loss)
        """,
    )
    assert outcome.findings[0]["moment"]["call"] == 4


def test_precision_may_be_switched_while_a_call_is_examined(tmp_path):
    check(
        tmp_path,
        """
        import sys, time
        def decay(x):
            return lax.scan(lambda x, _: (jnp.log(x), None), x, length=3)[0]  # expect: nan forward
        print(jax.jit(decay)(2.0))
        sys.setswitchinterval(1e-5)
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            jax.config.update("jax_enable_x64", not jax.config.jax_enable_x64)
        """,
    )


def test_half_precision_and_complex_numbers(tmp_path):
    outcome = check(
        tmp_path,
        """
        def energy(x):
            return (x * x).astype(jnp.float32).sum()  # expect: inf forward "overflowed float16"
        print(jax.jit(energy)(jnp.array([1.0, 300.0], jnp.float16)))

        def correction(beta):
            return (beta - beta) / (1 - beta)  # expect: nan forward "0 / 0"
        print(jax.jit(correction)(jnp.array([0.9, 0.999], jnp.bfloat16)))

        def whiten(x):
            spectrum = jnp.fft.fft(x)
            phases = spectrum / jnp.abs(spectrum)  # expect: nan forward
            return jnp.fft.ifft(phases).real
        print(jax.jit(whiten)(jnp.ones(4)))

        jax.config.update("jax_enable_x64", True)
        def tiny(x):
            return jnp.log(x - 1e-300)  # expect: nan forward
        print(jax.jit(tiny)(jnp.zeros(())))
        jax.config.update("jax_enable_x64", False)
        """,
    )
    assert outcome.finding("x * x")["cause"] == "float16-range"
    assert "it computed log(-1e-300)" in outcome.finding("1e-300")["notes"]


def test_usual_causes_in_linear_algebra_and_indexing(tmp_path):
    outcome = check(
        tmp_path,
        """
        print(jnp.linalg.cholesky(-jnp.eye(2)))  # expect: nan forward "not positive definite"
        def vectors(a):
            return jnp.linalg.eigh(a)[1].sum()  # expect: nan backward "equal eigenvalues"
        print(jax.jit(jax.grad(vectors))(jnp.eye(2)))
        print(jnp.take(jnp.ones(2), jnp.array([2])))  # expect: nan forward "out of bounds"
        print(jax.nn.softmax(jnp.full(2, -jnp.inf)))  # expect: nan forward "all -inf"
        print(jnp.linalg.solve(jnp.ones((2, 2)), jnp.ones(2)))  # expect: nan forward "singular"
        """,
    )
    causes = ["not-positive-definite", "repeated-eigenvalues", None, "masked-softmax"]
    assert [finding["cause"] for finding in outcome.findings[:4]] == causes


def test_several_devices_and_ahead_of_time(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
        x = jnp.ones(8).at[5].set(-1.0)

        def local(x):
            logs = jnp.log(x)  # expect: nan forward
            return lax.psum(logs.sum(), ("a", "b"))
        print(jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P(("a", "b")), out_specs=P()))(x))

        def shared(w, x):
            return lax.pmean(jnp.sqrt(w * (x + 1)).sum(), "b")  # expect: nan backward
        spread = jax.shard_map(shared, mesh=mesh, in_specs=(P(), P("b")), out_specs=P())
        print(jax.jit(jax.grad(spread))(1.0, x))

        def replica(x):
            return lax.pmean(lax.sqrt(x), "i")  # expect: nan forward
        mapped = jax.pmap(replica, "i")
        print(mapped(jnp.ones((4, 2))), mapped(jnp.ones((4, 2))), mapped(x.reshape(4, 2)))

        @jax.jit
        def sharded(x):
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, P("a")))
            return jnp.arccosh(x).sum()  # expect: nan forward
        print(sharded(jax.device_put(x, NamedSharding(mesh, P("b")))))

        def early(x):
            return jnp.log2(x)  # expect: nan forward
        compiled = jax.jit(early).lower(x).compile()
        print(compiled(x + 2), compiled(x + 2), compiled(x))
        """,
        devices=4,
    )
    moment = outcome.finding("jnp.log(x)")["moment"]
    assert (moment["shard"], moment["index"]) == (2, [1])
    moment = outcome.finding("lax.sqrt")["moment"]
    assert (moment["function"], moment["call"], moment["shard"]) == ("replica", 3, 2)
    assert outcome.finding("log2")["moment"]["call"] == 3


def test_nan_that_exists_only_after_fusion(tmp_path):
    outcome = run(
        tmp_path,
        """
        def leg(a, b):
            gap = a * a - b * b
            return jnp.sqrt(gap)
        a = jnp.linspace(0.1, 1.7, 64)
        assert not np.isnan(leg(a, a)).any()
        print(np.isnan(jax.jit(leg)(a, a + 0).tolist()).any())
        """,
    )
    # Only a processor with a fused multiply-add has this NaN.
    wanted = [outcome.line("sqrt")] if outcome.process.stdout == "True\n" else []
    assert [finding["line"] for finding in outcome.findings] == wanted
    assert all("only when compiled" in finding["message"] for finding in outcome.findings)
