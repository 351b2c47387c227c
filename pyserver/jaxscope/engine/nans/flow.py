"""Which input element each non-finite output element descends from: one rule per primitive.

A rule is given the op, its inputs, one output's position and that output's value. It returns the
tags that the output inherits. An element left with `NO_TAG` was born at this op.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxscope.engine.examine.interpreter import Cell
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.origins import NO_TAG, Tags, first_of_each_trail, same_trail

Inputs = Sequence[Cell[Tags]]
Rule = Callable[[Op, Inputs, int, np.ndarray], Tags]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor
    igamma igamma_grad_a igammac imag integer_pow lgamma log log1p log2 logistic max min mul neg
    nextafter one_minus_square polygamma pow real reduce_precision regularized_incomplete_beta rem
    round rsqrt sign sin sinh sqrt square sub tan tanh zeta""".split()  # noqa: SIM905
)

_ALL = slice(None)
MOVES: dict[str, slice | tuple[int, ...]] = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"), (0,)),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "split", "unstack"), (0,)),
    **dict.fromkeys(("concatenate", "stack", "pad"), _ALL),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "select_n": slice(1, None),
}
"""Primitives that only move elements, and which of their operands they move."""

_MAX_RERUNS = 16


def inherit(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    if all(cell.extra is None for cell in inputs):
        return np.full(output.shape, NO_TAG)
    tags = RULES.get(op.name, _by_rerunning)(op, inputs, position, output)
    return np.where(np.isfinite(output), NO_TAG, tags)


def _elementwise(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    tags = np.full(output.shape, NO_TAG)
    for cell in inputs:
        if cell.extra is not None:
            tags = np.minimum(tags, cell.extra)
    return tags


def _choosing(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    """`max` of inf and -inf owes nothing to the one that lost."""
    chosen = [Cell(cell.value, _where_chosen(cell, output)) for cell in inputs]
    return _elementwise(op, chosen, position, output)


def _where_chosen(cell: Cell[Tags], output: np.ndarray) -> Tags | None:
    if cell.extra is None:
        return None
    value = np.asarray(cell.value)
    return np.where(np.isnan(value) | (value == output), cell.extra, NO_TAG)


def _moving(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    """Move the elements' numbers the same way, and look their tags up."""
    which = MOVES[op.name]
    moved = range(len(inputs))[which] if isinstance(which, slice) else which
    operands = [cell.value for cell in inputs]
    table, start = [np.array([NO_TAG])], 1
    for index in moved:
        tags, shape = inputs[index].extra, np.shape(operands[index])
        operands[index] = np.zeros(shape, np.int32)
        if tags is not None:
            operands[index] = np.arange(start, start + tags.size, dtype=np.int32).reshape(shape)
            table.append(tags.ravel())
            start += tags.size
    if op.name == "gather":
        op = replace(op, params={**op.params, "fill_value": 0})
    return np.concatenate(table)[np.asarray(rewrite.apply(op, operands)[position])]


def _reducing(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    axes = tuple(op.params["axes"])
    tags = inputs[0].extra
    if op.name in ("reduce_max", "reduce_min"):
        tags = _where_chosen(inputs[0], np.expand_dims(output, axes))
    assert tags is not None
    return tags.min(axis=axes, initial=NO_TAG)


def _dot(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    """An element spoils every sum that it is part of."""
    contracting, batch = op.params["dimension_numbers"]
    tags = np.full(output.shape, NO_TAG)
    for side, cell in enumerate(inputs):
        if cell.extra is None:
            continue
        summed, batched = tuple(contracting[side]), tuple(batch[side])
        free = [axis for axis in range(cell.extra.ndim) if axis not in (*summed, *batched)]
        best = cell.extra.min(axis=summed, keepdims=True, initial=NO_TAG)
        # The result has the batch axes, then the left's free axes, then the right's.
        others = [1] * (output.ndim - len(batched) - len(free))
        own = [best.shape[axis] for axis in free]
        shape = [best.shape[axis] for axis in batched] + (others + own if side else own + others)
        tags = np.minimum(tags, best.transpose([*batched, *free, *summed]).reshape(shape))
    return tags


def _by_rerunning(op: Op, inputs: Inputs, position: int, output: np.ndarray) -> Tags:
    """Run it again with one suspect left in and the others cleaned, and see what that spoils."""
    present = np.concatenate([cell.extra.ravel() for cell in inputs if cell.extra is not None])
    singles = np.unique(present[present != NO_TAG])
    by_element = len(singles) <= _MAX_RERUNS
    suspects = [int(tag) for tag in singles] if by_element else first_of_each_trail(present)

    def spoiled_by(suspect: int | None) -> Any:
        operands = []
        for cell in inputs:
            if cell.extra is None:
                operands.append(cell.value)
                continue
            kept = cell.extra == NO_TAG
            if suspect is not None:
                kept |= cell.extra == suspect if by_element else same_trail(cell.extra, suspect)
            operands.append(np.where(kept, cell.value, np.ones((), cell.value.dtype)))
        return ~np.isfinite(np.asarray(rewrite.apply(op, operands)[position]))

    tags = np.full(output.shape, NO_TAG)
    for suspect in reversed(suspects[:_MAX_RERUNS]):
        tags[spoiled_by(suspect)] = suspect
    # What no suspect spoils alone was spoiled by several together, unless it needs none of them.
    tags[tags == NO_TAG] = suspects[0]
    independent = spoiled_by(None)
    if not independent.all() and op.name not in _FACTORISATIONS:
        tags[independent] = NO_TAG
    return tags


# A matrix cleaned with ones may well be singular, which says nothing about the real one.
_FACTORISATIONS = {"cholesky", "lu", "triangular_solve", "tridiagonal_solve", "eig", "eigh", "svd"}

RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("max", "min", "clamp"), _choosing),
    **dict.fromkeys(MOVES, _moving),
    **dict.fromkeys(("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"), _reducing),
    "dot_general": _dot,
}
