"""Functions with a derivative of their own.

Each stays one op, so that the gradient crosses it by its rule. The primitives inside it are a
program apart, which is run for its values and never differentiated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Op, Program
from jaxscope.engine.jax_internals import jaxprs

_LINEAX = "linear_solve"
CUSTOM = frozenset(
    {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_linear_solve"}
    | {"linear_call", _LINEAX}
)
_FUNCTION_PARAMETERS = ("call_jaxpr", "fun_jaxpr", "callee")


@dataclass(frozen=True)
class Primal:
    """The function that a custom rule differentiates."""

    program: Program
    operands: Sequence[int]
    """The positions of those of the op's that the program is given."""


def primals_of(program: Program, is_whole: Callable[[Any], bool]) -> dict[Op, Primal]:
    """At any depth. One that has no primitives, or that has a callback with effects, has none."""
    primals = {}
    for op in (op for op in program.walk() if op.name in CUSTOM):
        jaxpr, operands = _function_of(op)
        inner = flatten(jaxpr, is_whole=is_whole, place=op.place)
        names = {each.name for each in inner.walk()} - {OBSERVATION}
        if names and CALLBACK not in names:
            primals[op] = Primal(inner, operands)
            primals |= primals_of(inner, is_whole)
    return primals


def function_name(op: Op) -> str | None:
    """None for an op that has no rule of its own."""
    if op.name not in CUSTOM:
        return None
    if op.name in ("custom_linear_solve", _LINEAX):
        return "linear_solve"
    return getattr(jaxprs.opened(_function_of(op)[0])[0].debug_info, "func_name", None) or op.name


def _function_of(op: Op) -> tuple[Any, Sequence[int]]:
    positions = range(len(op.inputs))
    if op.name == "custom_linear_solve":
        return jaxprs.solve_of(op.params, positions)
    if op.name == _LINEAX:
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in op.inputs]
        return jax.make_jaxpr(lambda *xs: op.primitive.impl(*xs, **op.params))(*shapes), positions
    return next(op.params[key] for key in _FUNCTION_PARAMETERS if key in op.params), positions
