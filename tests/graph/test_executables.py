"""The executables that a graph's ops share give what JAX gives for each op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graph.graphs import assert_summarises, edge, graph_of, node
from jaxscope.engine.graph import derivatives
from jaxscope.engine.graph.executables import executables_for
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.jax_internals import isolation

ORDINARY = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 3, 4)).astype(np.float32)
EXTREME = np.resize(
    np.float32([0, -0.0, -1, -100, 100, 1e-20, 3e38, np.inf, -np.inf, np.nan, 1e-40]),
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


def broadcasting(x, y):
    """More elements than one chunk has, and a part of another. And none at all."""
    column = jnp.tile(x.ravel(), 30)[:, None]
    table = lax.mul(column, y.reshape(1, -1))
    return lax.sub(table, 2.0), lax.div(x.astype(np.int32) - 9, 2), lax.exp(x[:0])


@pytest.mark.parametrize(
    ("function", "cases"), [(everything, [ORDINARY, EXTREME]), (broadcasting, [ORDINARY])]
)
def test_each_op_gives_what_jax_does(function, cases):
    with isolation.ours():
        jaxpr = jax.make_jaxpr(function)(*cases[0])
        program = flatten(jaxpr, is_whole=lambda eqn: eqn.primitive.name == "stop_gradient")
        with executables_for(program) as executables:
            for arguments in cases:
                rewrite.rewrite(program, arguments, Comparing(executables))


class Comparing(rewrite.EagerRule):
    def __init__(self, executables):
        super().__init__()
        self.executables = executables

    def ran(self, op, inputs, outputs):
        for mine, theirs in zip(self.executables.apply(op, inputs), outputs, strict=True):
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), op.name
            np.testing.assert_allclose(mine, theirs, rtol=1e-5, err_msg=op.name)


def test_a_subnormal_is_what_jax_makes_of_it():
    # NumPy's logarithm of it is -92.1.
    tiny = np.float32(1e-40)
    graph = graph_of(lambda x: lax.log(x), tiny)
    value, gradient = jax.value_and_grad(jnp.log)(tiny)
    assert value == -np.inf
    assert_summarises(node(graph, "log").value, value)
    assert_summarises(edge(graph, node(graph, "x"), node(graph, "log")).partial, gradient)


def test_an_underflow_gives_zero_as_in_xla():
    graph = graph_of(lambda x, y: lax.exp(x) + y * y, -100.0, 1e-20)
    assert (node(graph, "exp").value.max, node(graph, "mul").value.max) == (0, 0)


def test_a_derivative_that_is_compiled_whole_once_it_has_run_often():
    def function(x):
        def step(h, _):
            return lax.max(h + 0.01 * lax.mul(lax.sin(h), x), np.float32(0.5)), None

        return lax.scan(step, x, length=derivatives._RUNS_WORTH_COMPILING + 5)[0].sum()

    x = ORDINARY[0, 0, 0]
    assert_summarises(node(graph_of(function, x), "x", "input").grad, jax.grad(function)(x))


def test_an_operand_that_is_broadcast_has_the_sum_of_its_cotangents():
    def function(scale, column, x):
        return jnp.sum(lax.div(lax.mul(scale, x), column) ** 2)

    arguments = np.float32(1.5), ORDINARY[0, :, :, :1], ORDINARY[1]
    graph = graph_of(function, *arguments)
    gradients = jax.grad(function, (0, 1, 2))(*arguments)
    for name, gradient in zip(("scale", "column", "x"), gradients):
        assert_summarises(node(graph, name).grad, gradient)
    assert_summarises(edge(graph, node(graph, "scale"), node(graph, "mul")).partial, ORDINARY[1])
