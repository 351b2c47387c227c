"""The ops at which a NaN decides something and is gone, and whether that changes a result.

A comparison is none of them, as samplers and line searches discard a NaN that way on purpose,
unless it is the test that keeps a loop going.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Atom, Op, Program, Var, is_float
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.ir.structure import Branch, Call, Loop, structure
from jaxscope.engine.ir.trials import Trial, shifted
from jaxscope.engine.jax_internals.core import AbstractValue, JaxprEqn

_EFFECTS = {
    "argmax": "won this `argmax`",
    "argmin": "won this `argmin`",
    "top_k": "won this `top_k`",
    "sort": "decided this sort",
    "le_to": "decided this search",
    "lt_to": "decided this search",
    "random_poisson": "decided this draw",
    "convert_element_type": "was cast to an integer here",
}
_COMPARISONS = ("lt", "le", "gt", "ge")
_SAMPLERS = {"_bernoulli": "lt", "_poisson": "eq"}
"""By the name of its `jit`, a comparison that its parameter goes through."""
_BOOLEAN = {
    *("and", "or", "not", "reduce_and", "reduce_or"),
    *("reshape", "squeeze", "broadcast_in_dim", "convert_element_type"),
}
_SHIFTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 100, -1)
_MAX_TRIED = 8


def may_decide(eqn: JaxprEqn) -> bool:
    """A quick test of an equation. `find` has the last word."""
    name = eqn.primitive.name
    if name in _EFFECTS:
        return bool(avals := _array_avals(eqn)) and _decides(name, avals, eqn.params)
    match structure(eqn):
        case Call(name=name):
            return name in _SAMPLERS
        case Loop(test=test):
            return test is not None and any(map(is_float, _array_avals(eqn)))
        case _:
            return False


def _array_avals(eqn: JaxprEqn) -> list[AbstractValue]:
    return [var.aval for var in eqn.invars if hasattr(var.aval, "dtype")]


def _decides(name: str, avals: Sequence[AbstractValue], params: Any) -> bool:
    if name == "convert_element_type" and not jnp.issubdtype(params["new_dtype"], np.integer):
        return False
    # With nothing sorted along, a NaN stays a NaN.
    has_float = is_float(avals[-1 if name == "random_poisson" else 0])
    return name in _EFFECTS and has_float and (name != "sort" or len(avals) > 1)


def find(program: Program, is_users: Callable[[Op], bool]) -> list[Op]:
    """Libraries' loops are left out: they end on a NaN on purpose, and report it their own way."""
    found = []
    for op in program.walk():
        if op.is_while:
            in_test, in_body = _loop_tests(op)
            found += [op] * any(map(is_users, in_test)) + list(filter(is_users, in_body))
        elif _is_sampling(op):
            found += [op] * (not _only_chooses(op, program))
        elif op.inputs and _decides(op.name, [x.aval for x in op.inputs], op.params):
            found += [op] * (type(op.inputs[0]) is Var or op.name in ("le_to", "lt_to"))
    return found


def _is_sampling(op: Op) -> bool:
    sampler = op.place.parent and op.place.parent.call
    return _SAMPLERS.get(sampler or "") == op.name and is_float(op.inputs[0].aval)


def _only_chooses(draw: Op, program: Program) -> bool:
    """Whether a coin picks between two values, as it does to accept or reject a proposal."""
    flags: set[Atom] = set(draw.outputs)
    for op in program.walk() if draw.name == "lt" else ():
        chooses = op.name == "select_n" or isinstance(op.structure, Branch)
        if chooses and op.inputs[0] in flags:
            return True
        if op.name in _BOOLEAN and not flags.isdisjoint(op.inputs):
            flags.update(op.outputs)
    return False


def effect_of(op: Op) -> str:
    """Completes "the NaN ..."."""
    if _is_sampling(op):
        return "decided this draw"
    return _EFFECTS.get(op.name, "ended this loop, since no comparison with a NaN holds")


def blamed_name(op: Op) -> str | None:
    """What computes with a NaN that marks missing data. None if that is a usual thing to do."""
    if op.name in ("sort", "le_to", "lt_to"):
        return None
    if _is_sampling(op):
        return ((op.place.parent and op.place.parent.call) or "").lstrip("_")
    return {"convert_element_type": "astype"}.get(
        op.name, op.name if op.name in _EFFECTS else "while"
    )


def operands(op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The arrays in which a NaN decides. A loop's are those of its last test."""
    if isinstance(op.structure, Loop):
        test = op.bodies[0]
        compared = [x for comparison in _loop_tests(op)[0] for x in comparison.inputs]
        consts = op.structure.split(inputs)[0]
        inputs = rewrite.evaluate(Program(test.inputs, test.ops, compared), [*consts, *outputs])
    elif op.name in ("sort", "top_k"):
        inputs = outputs[:1]
    return [jnp.asarray(x) for x in inputs if is_float(x)]


def has_nan(op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return reduce(jnp.logical_or, [jnp.isnan(x).any() for x in operands(op, inputs, outputs)])


def that_matter(
    program: Program, ops: Sequence[Op], arguments: Sequence[Any], runner: Runner, is_slow: bool
) -> list[Op]:
    """Those of `ops` at which a NaN decides, such that another decision gives other results."""
    trial = Trial(program, ops, _OtherDecision(), arguments, runner)
    hit, shifts = list(trial.hits), _SHIFTS[:: 5 if is_slow else 1]
    if trial.has_unknown_results:
        return hit
    if not hit or not trial.matter(hit, shifts):
        return []
    return [op for op in hit[:_MAX_TRIED] if len(hit) > 1 and trial.matter([op], shifts)] or hit


class _OtherDecision:
    least_change = None

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        return [has_nan(op, inputs, outputs)]

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        nans = map(jnp.isnan, operands(op, inputs, outputs))
        if op.is_while:
            lanes = op.bodies[0].outputs[0].aval.shape
            ended = reduce(jnp.logical_or, [_in_lanes(mask, lanes) for mask in nans])
            return [rewrite.keep_finished(ended, y, shifted(y, shift)) for y in outputs]
        mask = reduce(jnp.logical_or, nans)
        if op.name in ("argmax", "argmin"):
            (axis,), (index,) = op.params["axes"], outputs
            other = (shifted(index, shift) % mask.shape[axis]).astype(index.dtype)
            return [jnp.where(mask.any(axis), other, index)]
        kept = int(op.name in ("sort", "top_k"))
        return [*outputs[:kept], *(jnp.where(mask, shifted(y, shift), y) for y in outputs[kept:])]


def _in_lanes(mask: Any, lanes: tuple[int, ...]) -> Any:
    if mask.shape[: len(lanes)] != lanes:
        return jnp.broadcast_to(mask.any(), lanes)
    return mask.any(tuple(range(len(lanes), mask.ndim)))


def _loop_tests(loop: Op) -> tuple[list[Op], list[Op]]:
    """The comparisons of floats that must hold for it to go on: in its test, and in its body.

    It has none if it also tests for NaN, and so ends on one on purpose.
    """
    test, body = loop.bodies
    carried = dict(zip(test.inputs[::-1], body.outputs[::-1]))
    leaves = list(_leaves(test.outputs[0], True, carried, set()))
    if any(op.name == "is_finite" or op.inputs[:1] == op.inputs[1:] for op, _ in leaves):
        return [], []
    holding = [op for op, must_hold in leaves if must_hold and op.name in _COMPARISONS]
    floats = list(dict.fromkeys(op for op in holding if is_float(op.inputs[0].aval)))
    return [op for op in floats if op in test.ops], [op for op in floats if op not in test.ops]


def _leaves(
    atom: Atom, must_hold: bool, carried: dict[Var, Atom], seen: set[Atom]
) -> Iterator[tuple[Op, bool]]:
    if not isinstance(atom, Var) or atom in seen or atom.aval.dtype != bool:
        return
    seen.add(atom)
    if atom in carried:
        yield from _leaves(carried[atom], must_hold, carried, seen)
    elif atom.op and atom.op.name in _BOOLEAN:
        for x in atom.op.inputs:
            yield from _leaves(x, must_hold != (atom.op.name == "not"), carried, seen)
    elif atom.op:
        yield atom.op, must_hold
