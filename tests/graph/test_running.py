"""What NumPy computes in XLA's place, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxscope.engine.graph import running
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import Const
from jaxscope.engine.jax_internals import isolation

ORDINARY = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 3, 4)).astype(np.float32)
EXTREME = np.resize(
    np.float32([0, -0.0, -1, -100, 100, 1e-20, 3e38, np.inf, -np.inf, np.nan, 1e-20]),
    ORDINARY.shape,
)


def everything(x, y):
    binary = (lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min)
    tests = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
    unary = (lax.neg, lax.square, lax.sqrt, lax.rsqrt, lax.exp, lax.log, lax.stop_gradient)
    return [
        [function(x, y) for function in (*binary, *tests)],
        [function(x) for function in unary],
        jax.vjp(lambda x: x * x, x)[1](y),
        (x.sum((0, 2)), x.max(1), x.min(), x**3, lax.select(x < y, x, y), (x < y).astype(x.dtype)),
        lax.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)),
        lax.dot_general(x, y, (((2,), (2,)), ((1,), (1,)))),
        lax.dot_general(x, y, (((2, 0), (2, 0)), ((), ()))),
        lax.split(jnp.concatenate([x, y], 2), (1, 3, 4), 2),
        lax.squeeze(lax.slice(x, (1, 0, 1), (2, 3, 4), (1, 2, 2)), (0,)),
        x.transpose(2, 0, 1).reshape(4, 6),
    ]


def left_to_xla(x, y):
    return lax.div(x.astype(np.int32) - 9, 2), x**-2, lax.reshape(y, (24,), (2, 0, 1))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(everything, ORDINARY), (everything, EXTREME), (left_to_xla, ORDINARY)],
    ids=["ordinary", "extreme", "uncovered"],
)
def test_each_op_gives_what_xla_does(function, arguments):
    in_numpy = set()
    with isolation.ours():
        jaxpr = jax.make_jaxpr(function)(*arguments)
        program = flatten(jaxpr, is_whole=lambda eqn: eqn.primitive.name == "stop_gradient")
        values = dict(zip(program.inputs, arguments))
        for op in program.ops:
            inputs = [atom.value if isinstance(atom, Const) else values[atom] for atom in op.inputs]
            found, expected = running.run_op(op, inputs), rewrite.apply(op, inputs)
            for mine, theirs in zip(found, expected, strict=True):
                assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), op.name
                np.testing.assert_allclose(mine, theirs, rtol=1e-5, err_msg=op.name)
            values.update(zip(op.outputs, expected))
            in_numpy.update(op.name for result in found if isinstance(result, np.ndarray))
    if function is everything and arguments is ORDINARY:
        assert in_numpy == set(running._RULES)


def test_an_underflow_gives_zero_as_in_xla():
    with isolation.ours():
        program = flatten(jax.make_jaxpr(lambda x, y: (lax.exp(x), y * y))(-100.0, 1e-20))
        assert running.run_ops(program, np.float32([-100, 1e-20])) == [0, 0]
