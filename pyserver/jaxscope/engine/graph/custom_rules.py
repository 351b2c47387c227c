"""Functions with a derivative of their own.

Each stays one op, so that the gradient crosses it by its rule. The primitives inside it are a
program apart, which is run for its values and never differentiated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Op, Program
from jaxscope.engine.ir.structure import Call
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn

_SOLVES = ("custom_linear_solve", "linear_solve")
"""JAX's and Lineax's."""
CUSTOM = frozenset(
    {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "linear_call", *_SOLVES}
)


@dataclass(frozen=True)
class Primal:
    """The function that a custom rule differentiates."""

    program: Program
    operands: Sequence[int]
    """The positions of those of the op's that the program is given."""


def primals_of(program: Program, is_whole: Callable[[JaxprEqn], bool]) -> dict[Op, Primal]:
    """At any depth. One that has no primitives, or that has a callback with effects, has none."""
    primals = {}
    for op in program.walk():
        if op.name not in CUSTOM or not isinstance(call := op.structure, Call):
            continue
        inner = flatten(call.jaxpr, is_whole=is_whole, place=op.place)
        names = {each.name for each in inner.walk()} - {OBSERVATION}
        if names and CALLBACK not in names:
            primals[op] = Primal(inner, call.operands)
            primals |= primals_of(inner, is_whole)
    return primals


def function_name(op: Op) -> str | None:
    """None for an op that has no rule of its own."""
    if op.name not in CUSTOM:
        return None
    if op.name in _SOLVES:
        return "linear_solve"
    jaxpr = function_of(op)
    return (jaxpr and getattr(jaxprs.opened(jaxpr)[0].debug_info, "func_name", None)) or op.name


def function_of(op: Op) -> Jaxpr | None:
    """What an op with a rule of its own computes."""
    return op.structure.jaxpr if op.name in CUSTOM and isinstance(op.structure, Call) else None
