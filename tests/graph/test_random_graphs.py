"""Every partial and every gradient of random programs, against `jax.jacobian`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graph.graphs import assert_summarises, graph_of

SEED = int(os.environ.get("JAXSCOPE_TEST_SEED", "0"))
PROGRAMS = int(os.environ.get("JAXSCOPE_TEST_PROGRAMS", "10"))
STEPS = 7

# Each is one primitive, from 3 × 3 matrices to one.
ELEMENTWISE = {
    **{name: getattr(lax, name) for name in ("sin", "cos", "tanh", "neg", "logistic", "atan")},
    "cube": lambda x: lax.integer_pow(x, 3),
    "halve": lambda x: lax.div(x, 2.0),
    "relu": jax.nn.relu,
    "jitted": jax.jit(lambda x: jax.jit(lax.erf)(x)),
    "checkpointed": jax.checkpoint(lax.asinh),
}
BINARY = {name: getattr(lax, name) for name in ("add", "sub", "mul", "atan2", "max")}
MIXING = {
    "transpose": lambda x: lax.transpose(x, (1, 0)),
    "cumsum": lambda x: lax.cumsum(x, 1),
    "rev": lambda x: lax.rev(x, (0,)),
}
PRODUCTS = {"dot": lambda x, y: lax.dot(x, y)}
OPERATIONS = ELEMENTWISE | BINARY | MIXING | PRODUCTS


def random_steps(generator):
    """Each is an operation and the earlier values that it takes. The first two are the inputs."""
    steps = []
    for count in range(2, 2 + STEPS):
        name = str(generator.choice([*OPERATIONS, *BINARY, *PRODUCTS, *PRODUCTS]))
        others = generator.integers(0, count, int(name in BINARY | PRODUCTS))
        steps.append((name, [int(generator.integers(max(count - 2, 0), count)), *others.tolist()]))
    return steps


def values_of(steps, inputs, nudges=None):
    values = list(inputs) if nudges is None else [x + n for x, n in zip(inputs, nudges)]
    for name, operands in steps:
        with jax.named_scope(f"step{len(values)}"):
            result = OPERATIONS[name](*(values[i] for i in operands))
        values.append(result if nudges is None else result + nudges[len(values)])
    return values


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_against_the_jacobian(number):
    generator = np.random.default_rng([SEED, number])
    steps = random_steps(generator)
    *inputs, cotangent = generator.normal(size=(3, 3, 3)).astype(np.float32) * 0.7
    zeros = [np.zeros((3, 3), np.float32)] * (2 + STEPS)

    @jax.jit
    def oracle(inputs):
        values = values_of(steps, inputs)
        whole = jax.jacobian(lambda nudges: values_of(steps, inputs, nudges)[-1])(zeros)
        local = [
            jax.jacobian(OPERATIONS[name], range(len(operands)))(*(values[i] for i in operands))
            for name, operands in steps
        ]
        return values, [jnp.tensordot(cotangent, block) for block in whole], local

    def function(a, b):
        return values_of(steps, [a, b])[-1]

    def pulled_back(a, b, cotangent):
        return jax.vjp(function, a, b)[1](cotangent)

    values, gradients, jacobians = jax.device_get(oracle(inputs))
    # Half have the cotangent given, and half have it found in the call.
    if number % 2:
        graph = graph_of(function, *inputs, cotangent=cotangent)
    else:
        graph = graph_of(jax.jit(pulled_back), *inputs, cotangent)

    by_label = {n.stack.split("/")[0] or n.name: n for n in graph.nodes}
    nodes = [by_label[label] for label in ("a", "b", *(f"step{i + 2}" for i in range(STEPS)))]
    # Inside `relu` is its `max`, which has an edge in and an edge out.
    inner = sum(name == "relu" for name, _ in steps)
    assert len(graph.nodes) == len(nodes) + inner, steps
    for node, value, gradient in zip(nodes, values, gradients):
        assert_summarises(node.value, value)
        if node.grad or gradient.any():
            assert_summarises(node.grad, gradient)

    edges = {(edge.target, edge.operand): edge for edge in graph.edges}
    assert len(edges) == sum(len(operands) for _, operands in steps) + 2 * inner
    for target, gradient, (name, operands), blocks in zip(
        nodes[2:], gradients[2:], steps, jacobians
    ):
        for position, (operand, block) in enumerate(zip(operands, blocks)):
            edge = edges[target.id, position]
            assert edge.source == nodes[operand].id
            if target.grad is None:
                assert edge.grad is None
                continue
            leaving = np.tensordot(gradient, block)
            assert_summarises(edge.grad, leaving)
            if name in ELEMENTWISE | BINARY:
                assert edge.kind == "elementwise"
                assert_summarises(edge.partial, np.diag(block.reshape(9, 9)))
            elif gradient.any():
                assert edge.kind == "gain"
                assert_summarises(edge.partial, np.linalg.norm(leaving) / np.linalg.norm(gradient))
