"""Name stacks that are worked out from a jaxpr, against the ones in compiled HLO."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ir.test_structure import REPEAT
from jaxscope.engine.hover.equations import EquationReader
from jaxscope.engine.hover.profiling import profile
from jaxscope.engine.ir.structure import STRUCTURES


def marked(x):
    with jax.named_scope("cell"):
        return jnp.tanh(x * x)


def scoped(f):
    def g(x):
        with jax.named_scope("scope"):
            return f(x)

    return g


def custom(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


WRAPPERS = {
    "named_scope": scoped,
    "named_call": lambda f: jax.named_call(f, name="call"),
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x + 1])).sum(0),
    "pmap": lambda f: lambda x: jax.pmap(f)(x[None])[0],
    "jvp": lambda f: lambda x: sum(jax.jvp(f, (x,), (x + 1,))),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "remat": lambda f: jax.checkpoint(lambda x: f(x)),
    "while": lambda f: lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: f(y) + y, x),
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, lambda y: f(y), jnp.negative, x),
    "scan": lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=3)[0],
    "custom_jvp": custom,
}
DEEP = [
    ("grad", "named_scope", "scan"),
    ("grad", "scan", "remat", "jit"),
    ("vmap", "grad", "cond", "named_call"),
    ("grad", "grad", "scan"),
    ("jvp", "while", "jit", "vmap", "cond"),
    ("pmap", "grad", "remat", "scan"),
]
UNSUPPORTED_BY_JAX = [("grad", "while"), ("pmap", "pmap")]
NESTINGS = [
    n for n in (*itertools.product(WRAPPERS, repeat=2), *DEEP) if n not in UNSUPPORTED_BY_JAX
]


@pytest.mark.filterwarnings("ignore:The jitted function")
@pytest.mark.parametrize("nesting", NESTINGS, ids="-".join)
def test_stacks_are_spelt_as_in_hlo(nesting):
    inner = marked
    for name in reversed(nesting):
        inner = WRAPPERS[name](inner)

    def step(x):
        return inner(x)

    traced = jax.jit(step).trace(jnp.ones(3))
    options = {"xla_backend_optimization_level": 0}
    hlo = traced.lower().compile(options).as_text()
    expected = set(re.findall(r'op_name="([^"]*cell[^"]*)/(?:tanh|mul)"', hlo))
    top = EquationReader(lambda file: file if file == __file__ else None).read(traced.jaxpr, "step")
    line = (__file__, marked.__code__.co_firstlineno + 2)
    ours = {e.stack for e in top.walk() if e.lines[:1] == (line,) and e.name in ("tanh", "mul")}
    assert expected and expected <= ours
    # XLA may drop or merge an equation, but only a derivative has any to spare.
    assert expected == ours or {"grad", "jvp"} & set(nesting)


def test_a_made_up_loop_is_read_and_counted():
    library = {}
    exec(REPEAT, library)
    try:
        jaxpr = jax.make_jaxpr(lambda x: library["repeat"](lambda y: [marked(y)], 5, x))(
            jnp.ones(3)
        )
        top = EquationReader(lambda file: file if file == __file__ else None).read(jaxpr, "step")
    finally:
        del STRUCTURES["repeat"]
    lines = profile(top, lambda file: "")
    (cell,) = [work for work in lines.work if work.is_own and "tanh" in work.primitives]
    assert cell.line == marked.__code__.co_firstlineno + 2
    assert cell.stack.startswith("jit(step)/") and "/while/body/" in cell.stack
    assert (cell.flops, lines.flops, lines.caveats) == (5 * 2 * 3, 5 * 2 * 3, ())
