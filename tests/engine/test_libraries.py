"""Faults inside, and under, other people's code."""

import re

from programs import check, run


def test_vector_field_under_gradient_and_hessian(tmp_path):
    outcome = check(
        tmp_path,
        """
        import diffrax
        def drag(t, y, k):
            speed = jnp.sqrt(jnp.sum(y**2))  # expect: nan backward "`sqrt` is infinite at 0"
            return -k * speed * y
        def solve(field, k, **options):
            term = diffrax.ODETerm(field)
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0.5, 1.0, 0.25, k * jnp.zeros(2), k, max_steps=4, **options).ys.sum()
        print(jax.grad(lambda k: solve(drag, k))(1.0))

        def contact(t, y, k):
            return k - y**1.5  # expect: nan
        print(jax.hessian(lambda k: solve(contact, k, adjoint=diffrax.DirectAdjoint()))(1.0))
        """,
    )
    # Both steps fail, and JAX's version decides which the backward pass meets first.
    told = {f"`drag` was called with t = {t}, y = [0, 0]" for t in (0.5, 0.75)}
    assert any(note.removesuffix(", k = 1") in told for note in outcome.finding("speed =")["notes"])


def test_nan_that_shows_only_as_a_solver_error(tmp_path):
    outcome = check(
        tmp_path,
        """
        import diffrax
        def field(t, y, limit):
            return jnp.sqrt(limit - t) * y  # expect: nan forward "negative input"
        for limit in (5.0, 5.0, 1.0):
            diffrax.diffeqsolve(
                diffrax.ODETerm(field), diffrax.Heun(), 0.0, 2.0, 0.1, 1.0, jnp.array(limit), max_steps=100,
                stepsize_controller=diffrax.PIDController(rtol=1e-2, atol=1e-2),
            )
        """,
        status=1,
    )
    assert any(
        re.match(r"`field` was called with t = 1\.\d+, y = ", n)
        for n in outcome.findings[0]["notes"]
    )


OPTIMISER = """
import optax
@jax.jit
def similarity(a, b):
    return optax.losses.cosine_similarity(a, b)  {expectation}
print(similarity(jnp.zeros(3), jnp.ones(3)))
"""


def test_birth_in_a_library_marks_the_calling_line(tmp_path):
    (finding,) = check(tmp_path, OPTIMISER.format(expectation="# expect: nan forward")).findings
    (inside,) = [place for place in finding["related"] if "/optax/" in place["file"]]
    assert "cosine_similarity" in inside["message"]


def test_a_library_can_count_as_the_users_code(tmp_path):
    outcome = run(tmp_path, OPTIMISER.format(expectation=""), settings='libraries = ["optax"]')
    (finding,) = outcome.findings
    assert "/optax/" in finding["file"]
    assert finding["file"] in outcome.report["sources"]
    assert outcome.value("cosine_similarity", "targets")["value"]["max"] == 1


def test_flax_and_equinox_modules(tmp_path):
    outcome = check(
        tmp_path,
        """
        import equinox as eqx
        from flax import linen as nn, nnx
        x = jnp.ones(3)

        class Linen(nn.Module):
            @nn.compact
            def __call__(self, x):
                hidden = nn.Dense(2, kernel_init=nn.initializers.zeros)(x)
                return nn.LayerNorm(epsilon=0.0)(hidden).sum()  # expect: nan forward
        print(jax.jit(Linen().apply)({"params": {
            "Dense_0": {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)},
            "LayerNorm_0": {"scale": jnp.ones(2), "bias": jnp.zeros(2)}}}, x))

        def nnx_loss(model):
            out = model(x)
            return 3 * out.sum()
        print(nnx.jit(nnx.grad(nnx_loss))(nnx.Linear(3, 2, rngs=nnx.Rngs(0))))

        @eqx.filter_jit
        @eqx.filter_grad
        def eqx_loss(model):
            return jnp.linalg.norm(0 * model(x))  # expect: nan backward
        print(eqx_loss(eqx.nn.Linear(3, 2, key=jax.random.key(0))).weight)
        """,
    )
    assert outcome.value("nnx_loss", "out")["grad"]["mean"] == 3
    assert [leaf["path"] for leaf in outcome.value("eqx_loss", "model")["leaves"]] == [
        ".weight",
        ".bias",
    ]
