"""Which arrays have a gradient, and which ops a partial, as far as is known without running."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.custom_rules import CUSTOM, function_of
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program, is_inexact, shaped
from jaxscope.engine.ir.structure import Call, Loop, structure
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import JaxprEqn
from jaxscope.engine.nans import propagation

_CONSTANT = frozenset({"stop_gradient", "nondifferentiable", "floor", "ceil", "round", "sign"})
_WHOLE = CUSTOM | _CONSTANT | {"copy", "pure_callback"}

_ELEMENTWISE = propagation.ELEMENTWISE | {"select_n", "copy", "stop_gradient"}
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"}
_ELEMENTWISE_IN_A_CALL = _ELEMENTWISE | _PREDICATES | {"pvary"}

Array = np.ndarray | jax.Array
"""On the host wherever it can be. A random key cannot."""
Cotangents = list[Array | None]
"""None is a zero that is known without computing it, and that therefore meets no infinity."""


def is_whole(eqn: JaxprEqn) -> bool:
    """Whether flattening must leave it as it is, or else lose its derivative."""
    return eqn.primitive.name in _WHOLE


def is_elementwise(op: Op) -> bool:
    """Whether it has a partial for each element, as a `custom_jvp` function may have too."""
    if op.name != "custom_jvp_call" or (function := function_of(op)) is None:
        return op.name in _ELEMENTWISE
    return len(op.outputs) == 1 and all(
        eqn.primitive.name in _ELEMENTWISE_IN_A_CALL
        or isinstance(structure(eqn), Call)
        or not eqn.outvars
        or not any(shaped(v).shape for v in eqn.invars)
        for eqn in jaxprs.walk(function)
    )


def is_elementwise_primitive(op: Op) -> bool:
    """Whether it computes the same for arrays of any shape, with or without a derivative."""
    is_listed = op.name in _ELEMENTWISE or op.name in _PREDICATES
    return is_listed and all(isinstance(x.aval.dtype, np.dtype) for x in (*op.inputs, *op.outputs))


class Operands(NamedTuple):
    """How a loop or a branch hands its operands to a body."""

    bodies: tuple[Program, ...]
    """But for a loop's test, which has no derivative."""
    given: list[Atom]
    """One for each of a body's inputs."""
    consts: int
    carry: int


def operands_of(op: Op) -> Operands:
    if isinstance(loop := op.structure, Loop):
        return Operands(op.bodies[-1:], op.inputs[loop.test_consts :], loop.consts, loop.carry)
    return Operands(op.bodies, op.inputs[1:], len(op.inputs) - 1, 0)


def activate(program: Program, inputs: Iterable[Atom], active: set[Atom]) -> None:
    """Add `inputs` to `active`, with all that depends on them in a way that has a derivative."""
    active.update(inputs)
    for op in program.ops:
        if op.name == OBSERVATION or op.name in _CONSTANT or active.isdisjoint(op.inputs):
            continue
        if not op.bodies:
            active.update(var for var in op.outputs if is_inexact(var.aval))
            continue
        bodies, given, consts, carried = operands_of(op)
        for body in bodies:
            fresh = [var for var, atom in zip(body.inputs, given) if atom in active]
            while fresh:
                activate(body, fresh, active)
                carries = zip(body.inputs[consts : consts + carried], body.outputs)
                fresh = [var for var, result in carries if result in active and var not in active]
            carries = [*body.inputs[consts : consts + carried], *[None] * len(op.outputs)]
            for var, result, carry in zip(op.outputs, body.outputs, carries):
                if result in active or carry in active:
                    active.add(var)


def carries_with_cotangents(
    body: Program, loop: Loop, entering: Cotangents, active: set[Atom]
) -> list[bool]:
    """JAX gives these an array as their cotangent, even where it is known to be zero."""
    carries = body.inputs[loop.consts : loop.consts + loop.carry]
    needed = {y for y, cotangent in zip(body.outputs, entering) if cotangent is not None}
    if not needed:
        return [False] * loop.carry
    needed.update(var for var, cotangent in zip(carries, entering) if cotangent is not None)
    count = 0
    while count < (count := len(needed)):
        needed.update(y for var, y in zip(carries, body.outputs) if var in needed)
        for inner in reversed(body.ops):
            if any(var in needed and var in active for var in inner.outputs):
                needed.update(inner.inputs)
    return [var in active and (var in needed or not _drops_idle_carries()) for var in carries]


@functools.cache
def _drops_idle_carries() -> bool:
    """Whether a carry that leads nowhere has no cotangent. That changed between versions."""

    def example(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda c, _: ((c[0] * x, jnp.sqrt(c[0])), None), (x, x), length=2)[0][0]

    return bool(np.isfinite(jax.jit(jax.grad(example))(0.0)))
