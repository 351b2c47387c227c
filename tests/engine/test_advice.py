"""What a finding says of its cause, and which line it marks when a library does the work."""

from programs import check


def test_the_line_that_gave_a_library_its_operands(tmp_path):
    outcome = check(
        tmp_path,
        """
        import numpyro, numpyro.distributions as dist
        from numpyro.infer import SVI, TraceMeanField_ELBO
        from numpyro.infer.util import log_density

        def model(y):
            noise = numpyro.sample("noise", dist.Normal(0.0, 1.0))
            with numpyro.plate("rows", 2):
                numpyro.sample("y", dist.Normal(0.0, noise, validate_args=False), obs=y)  # expect: nan forward "negative"
        @jax.jit
        def density(noise):
            return log_density(model, (jnp.ones(2),), {}, {"noise": noise})[0]  # related: "the library was called here"
        print(density(-1.0))

        def eager():
            numpyro.sample("y", dist.Exponential(-jnp.ones(()), validate_args=False), obs=1.0)  # expect: nan
        print(log_density(eager, (), {}, {})[0])

        def prior():
            numpyro.sample("mu", dist.Normal(0.0, 1.0))
        def guide():
            scale = numpyro.param("scale", 0.0)
            numpyro.sample("mu", dist.Normal(0.0, scale, validate_args=False))  # expect: inf
        svi = SVI(prior, guide, numpyro.optim.Adam(0.1), TraceMeanField_ELBO())
        print(jax.jit(svi.evaluate)(svi.init(jax.random.key(0))))

        @jax.jit
        def asked(scale):
            normal = dist.Normal(0.0, scale, validate_args=False)
            return normal.log_prob(1.0)  # expect: nan
        print(asked(-1.0))

        import optax
        def rate(count):
            return 3e38 + 0.0 * count  # expect: inf "overflowed"
        optimiser = optax.sgd(rate)
        print(jax.jit(optimiser.update)(jnp.full(2, 10.0), optimiser.init(jnp.ones(2)))[0])
        """,
    )
    finding = outcome.finding("validate_args=False), obs=y")
    assert [frame["function"] for frame in finding["stack"]] == ["<module>", "density", "model"]
    assert any("/numpyro/" in place["file"] for place in finding["related"])
    assert any("the `Normal` that is built here" in note for note in finding["notes"])


def test_orders_of_derivative_lost_epsilons_and_closed_operations(tmp_path):
    outcome = check(
        tmp_path,
        """
        def contact(x):
            return x**1.5  # expect: nonfinite "the second derivative of `**`"
        print(jax.jit(jax.hessian(contact))(0.0))
        def smoother(x):
            return x**2.5  # expect: nonfinite "the third derivative of `**`"
        print(jax.grad(jax.grad(jax.grad(smoother)))(0.0))
        def root(x):
            return jnp.sqrt(x)  # expect: nonfinite "the derivative of `sqrt`"
        print(jax.jit(jax.grad(root))(0.0))

        zeros = jnp.zeros(2, jnp.float16)
        EPS = 1e-9
        @jax.jit
        def adam(m, v):
            return m / (jnp.sqrt(v) + 1e-8)  # expect: nan "`1e-8` is 0 in float16"
        print(adam(zeros, zeros))
        print(zeros / (zeros + EPS))  # expect: nan "`EPS` is 0 in float16"
        @jax.jit
        def entropy(p):
            p = jnp.clip(p, 1e-7, 1 - 1e-7)  # related: "`1 - 1e-7` is 1 in bfloat16"
            return jnp.log(1 - p)  # expect: inf "`1 - 1e-7` is 1 in bfloat16"
        print(entropy(jnp.ones(2, jnp.bfloat16)))
        @jax.jit
        def normalise(x, eps=1e-12):
            return x * lax.rsqrt(x * x + eps)  # expect: nan "the constant added before it is 0 in float16"
        print(normalise(zeros))
        @jax.jit
        def shares(x):
            return x / sum([x, x])  # expect: nan
        print(shares(zeros))

        from jax import export
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        special = Primitive("special")
        special.def_abstract_eval(lambda x: x)
        special.def_impl(jnp.log)
        mlir.register_lowering(special, mlir.lower_fun(jnp.log, multiple_results=False))
        @jax.jit
        def custom(x):
            return special.bind(x)  # expect: nan "`special`, and jaxscope did not look inside"
        print(custom(-jnp.ones(2)))
        exported = export.export(jax.jit(jnp.log))(jnp.ones(2))
        print(exported.call(-jnp.ones(2)))  # expect: nan "jaxscope did not look inside"
        """,
    )
    assert outcome.finding("x / sum(")["message"] == "`/` produced NaN from 0 / 0"
    assert "float32" in outcome.finding("+ 1e-8")["help"]


def test_a_step_that_a_solver_rejected(tmp_path):
    outcome = check(
        tmp_path,
        """
        import diffrax
        def drain(t, x, k):
            return -k * jnp.sqrt(x)  # expect: nan backward "negative input"
        def level(k):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(drain), diffrax.Heun(), 0.0, 1.5, 1.5, 1.0, k, max_steps=32,
                stepsize_controller=diffrax.PIDController(rtol=1e-2, atol=1e-2),
            ).ys[-1]
        print(jax.jit(jax.grad(level))(1.0))
        """,
    )
    (finding,) = outcome.findings
    assert "`jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)`" in finding["help"]
    notes = "\n".join(finding["notes"])
    assert "rejected and discarded this step" in notes
    assert "the backward pass's own loop" in notes
