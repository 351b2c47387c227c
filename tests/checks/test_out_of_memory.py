"""`out-of-memory`. A limit on the address space makes each allocation fail, whatever the machine."""

import pytest

from programs import PRELUDE, check

LIMITED = f"import resource; resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34)); {PRELUDE}"
ATTENTION = """
def loss(w, x):
    h = jnp.tanh(x @ w)
    table = jnp.exp(h @ h.T)  # expect: out-of-memory "`table`, "
    return jnp.mean((table @ h) ** 2) + table[3, 5]

@jax.jit
def step(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)
"""


@pytest.mark.parametrize("call", ["step(*given)", "step.lower(*given).compile()(*given)"])
def test_the_line_that_holds_the_most_is_named(tmp_path, call):
    source = f"{ATTENTION}given = jnp.full((4, 4), 0.1), jnp.ones((500_000, 4))\nprint({call})"
    settings = 'ignore = ["unchecked"]'
    (finding,) = check(tmp_path, source, prelude=LIMITED, status=1, settings=settings).findings
    assert finding["message"].startswith("`step` needs ")
    assert "f32[500000,500000], " in finding["message"] and " TB" in finding["message"]


def test_a_failure_to_compile_is_explained_from_the_equations(tmp_path):
    # No CPU refuses to compile for want of memory, so the refusal of a GPU or a TPU is raised here.
    refusal = """
from jax._src import compiler
def refuse(*_, **__):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm")
given = jnp.full((4, 4), 0.1), jnp.ones((500_000, 4))
compiler.compile_or_get_cached = refuse
jax.jit(loss)(*given)
"""
    (finding,) = check(tmp_path, ATTENTION + refusal, prelude=LIMITED, status=1).findings
    assert "f32[500000,500000]" in finding["message"]
    assert "reckoned from its equations" in finding["notes"][0]


def test_an_eager_op_is_named_by_its_caller(tmp_path):
    source = """
        x = jnp.ones(500_000)
        table = x[:, None] * x  # expect: out-of-memory "f32[500000,500000]"
        print(table[0, 0])
    """
    check(tmp_path, source, prelude=LIMITED, status=1)


def test_a_failure_that_the_program_handles_is_no_finding(tmp_path):
    source = """
        try:
            jnp.ones((500_000, 500_000)).block_until_ready()
        except Exception:
            print(jnp.ones(3).sum())
    """
    outcome = check(tmp_path, source, prelude=LIMITED)
    assert outcome.process.stdout == "3.0\n"


def test_a_larger_failure_that_was_caught_is_not_blamed_for_a_later_one(tmp_path):
    source = """
        try:
            jax.jit(lambda x: x[:, None] * x)(jnp.ones(2_000_000)).block_until_ready()
        except Exception:
            pass
        print(jnp.zeros((500_000, 500_000))[0, 0])  # expect: out-of-memory "f32[500000,500000]"
    """
    check(tmp_path, source, prelude=LIMITED, status=1, settings='ignore = ["unchecked"]')
