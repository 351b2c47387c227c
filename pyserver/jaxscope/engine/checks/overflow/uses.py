"""Whether an integer is used for its size, or only for its bits, as a hash is."""

import numpy as np

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.overflow.wraps import ARITHMETIC, is_word
from jaxscope.engine.ir import indexing
from jaxscope.engine.ir.flow import MOVES, Flow, carries_data, maker
from jaxscope.engine.ir.program import Atom, Op, is_inexact, is_integer
from jaxscope.engine.project import Project

_WEIGHING = (
    *("lt", "le", "gt", "ge", "max", "min", "clamp", "div", "sort", "top_k"),
    *("argmax", "argmin", "reduce_max", "reduce_min", "cummax", "cummin"),
)
_MIXING = ("xor", "shift_left", "shift_right_logical", "shift_right_arithmetic")
_MIXING_FUNCTIONS = (None, "bitwise_xor", "left_shift", "right_shift", "bitwise_right_shift")
_SMALL_MULTIPLIER, _LARGE_MULTIPLIER = 31, 2**15
"""A hash multiplies by an odd number, of at least the first. Little else does by the second."""


def size_matters(op: Op, flow: Flow, project: Project) -> bool:
    def keeps_size(user: Op, atom: Atom) -> bool:
        is_data = carries_data(user, atom) if user.name in MOVES else True
        is_exact = user.name in MOVES or user.name in (*ARITHMETIC, "abs")
        return is_exact and is_data and is_integer(user.outputs[0].aval)

    def among_integers(user: Op, atom: Atom) -> bool:
        is_index = indexing.takes_indices(user) and atom in indexing.index_atoms(user)
        return not is_index and all(is_integer(x.aval) for x in (atom, *user.outputs))

    if _is_modular_difference(op, flow):
        return False
    reached = flow.forward(op.outputs, keeps_size)
    family = flow.forward(flow.backward(op.outputs, among_integers), among_integers)
    relatives = [each for each in map(maker, family) if each]
    if any(
        each.name in _MIXING and authors.is_asked_for(each, _MIXING_FUNCTIONS, project)
        for each in relatives
    ):
        return False
    factors = (flow.constant(x) for each in relatives if each.name == "mul" for x in each.inputs)
    multiplier = max((abs(n) for n in factors if n and n % 2 and n % 5), default=0)
    uses = list(flow.users_of(reached))
    if any(
        user.name in _WEIGHING or any(is_inexact(y.aval) for y in user.outputs)
        for user, atom in uses
        if user.name in (*_WEIGHING, "convert_element_type", "pow")
    ):
        is_generator = is_word(op.outputs[0].aval) and any(x.name == "mul" for x in relatives)
        return multiplier < _LARGE_MULTIPLIER and not is_generator
    is_modular = any(
        user.name in ("rem", "and") or (user.name in MOVES and not carries_data(user, atom))
        for user, atom in uses
    )
    is_hash = is_modular or multiplier >= _SMALL_MULTIPLIER or is_word(op.outputs[0].aval)
    return not is_hash and not flow.results.isdisjoint(reached)


def _is_modular_difference(op: Op, flow: Flow) -> bool:
    """Of two readings of a counter that rolls over, taken as signed."""
    dtype, users = op.outputs[0].aval.dtype, flow.users.get(op.outputs[0], ())
    signed = np.dtype(dtype.name.removeprefix("u"))
    is_cast = all(
        u.name == "convert_element_type" and u.outputs[0].aval.dtype == signed for u in users
    )
    made = maker(op.inputs[0])
    if op.name == "convert_element_type" and made and made.name == "sub":
        return _is_modular_difference(made, flow)
    return op.name == "sub" and dtype != signed and bool(users) and is_cast
