"""Which operand's element a non-finite element descends from: one rule per primitive.

A rule returns the tags that the result inherits. An element left with the largest integer, which
is no tag, was born at this op. Rules work on NumPy's arrays and on JAX's tracers alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import CONSTRAINT, Op

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor
    igamma igamma_grad_a igammac imag integer_pow lgamma log log1p log2 logistic max min mul neg
    nextafter one_minus_square polygamma pow real reduce_precision regularized_incomplete_beta rem
    round rsqrt sign sin sinh sqrt square sub tan tanh zeta""".split()  # noqa: SIM905
)

KEEPS_ALL = frozenset(
    ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", CONSTRAINT)
)
"""Their result has every element of their operand, and no other."""

_ALL = slice(None)
MOVES: dict[str, slice | tuple[int, ...]] = {
    **dict.fromkeys(KEEPS_ALL, (0,)),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "split", "unstack"), (0,)),
    **dict.fromkeys(("concatenate", "stack", "pad"), _ALL),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "select_n": slice(1, None),
}
"""Primitives that only move elements, and which of their operands they move."""

NO_TAG = np.iinfo(np.int32).max
ELEMENT_BITS = 18
"""Within one run of ops, a tag is an int32: its trail, and below that its element."""

_MAX_RERUNS = 16


@dataclass(frozen=True)
class TaggedOp:
    """An op with its operands, and one of its results."""

    xp: Any
    op: Op
    values: Sequence[Any]
    tags: Sequence[Any]
    """None for an operand that is finite."""
    trails: Sequence[int]
    """Those that the tags may have, in order."""
    position: int
    result: Any


def inherit(m: TaggedOp) -> Any:
    if all(tags is None for tags in m.tags):
        return m.xp.full(m.result.shape, NO_TAG, np.int32)
    rule = _from_anywhere if m.op.is_stand_in else RULES.get(m.op.name, _by_rerunning)
    return m.xp.where(m.xp.isfinite(m.result), NO_TAG, rule(m))


def _from_anywhere(m: TaggedOp) -> Any:
    return reduce(m.xp.minimum, (tags.min(initial=NO_TAG) for tags in m.tags if tags is not None))


def _elementwise(m: TaggedOp) -> Any:
    return reduce(m.xp.minimum, [tags for tags in m.tags if tags is not None])


def _choosing(m: TaggedOp) -> Any:
    """`max` of inf and -inf owes nothing to the one that lost."""
    chosen = [_where_chosen(m.xp, *pair, m.result) for pair in zip(m.values, m.tags)]
    return _elementwise(replace(m, tags=chosen))


def _where_chosen(xp: Any, value: Any, tags: Any, result: Any) -> Any:
    return None if tags is None else xp.where(xp.isnan(value) | (value == result), tags, NO_TAG)


def _moving(m: TaggedOp) -> Any:
    """The tags are moved in the same way."""
    which, op, operands = MOVES[m.op.name], m.op, list(m.values)
    for index in range(len(operands))[which] if isinstance(which, slice) else which:
        clean = m.tags[index] is None
        operands[index] = (
            m.xp.full(operands[index].shape, NO_TAG, np.int32) if clean else m.tags[index]
        )
    if op.name == "gather":
        op = replace(op, params={**op.params, "fill_value": NO_TAG})
    return m.xp.asarray(rewrite.apply(op, operands)[m.position])


def _reducing(m: TaggedOp) -> Any:
    axes, tags = tuple(m.op.params["axes"]), m.tags[0]
    if m.op.name in ("reduce_max", "reduce_min"):
        tags = _where_chosen(m.xp, m.values[0], tags, m.xp.expand_dims(m.result, axes))
    return tags.min(axis=axes, initial=NO_TAG)


def _dot(m: TaggedOp) -> Any:
    """An element spoils every sum that it is part of."""
    contracting, batch = m.op.params["dimension_numbers"]
    sides = []
    for side, tags in enumerate(m.tags):
        if tags is None:
            continue
        summed, batched = tuple(contracting[side]), tuple(batch[side])
        free = [axis for axis in range(tags.ndim) if axis not in (*summed, *batched)]
        best = tags.min(axis=summed, keepdims=True, initial=NO_TAG)
        # The result has the batch axes, then the left's free axes, then the right's.
        others = [1] * (m.result.ndim - len(batched) - len(free))
        own = [best.shape[axis] for axis in free]
        shape = [best.shape[axis] for axis in batched] + (others + own if side else own + others)
        sides.append(best.transpose([*batched, *free, *summed]).reshape(shape))
    return reduce(m.xp.minimum, sides)


def _by_rerunning(m: TaggedOp) -> Any:
    """Run it again with one suspect left in and the others cleaned, and see what that spoils."""
    xp, present = m.xp, [tags for tags in m.tags if tags is not None]
    singles = np.unique(np.concatenate([t[t != NO_TAG] for t in present])) if xp is np else ()
    if 0 < len(singles) <= _MAX_RERUNS:
        shift, suspects = 0, singles
    else:
        shift, suspects = ELEMENT_BITS, m.trails[:_MAX_RERUNS]

    def least(suspect: Any) -> Any:
        own = (xp.where(t >> shift == suspect, t, NO_TAG).min(initial=NO_TAG) for t in present)
        return reduce(xp.minimum, own)

    def spoiled_by(suspect: Any) -> Any:
        operands = [
            x
            if t is None
            else xp.where((t == NO_TAG) | (t >> shift == suspect), x, np.ones((), x.dtype))
            for x, t in zip(m.values, m.tags)
        ]
        return ~xp.isfinite(xp.asarray(rewrite.apply(m.op, operands)[m.position]))

    # What no suspect spoils alone was spoiled by several together, unless it needs none of them.
    tags = _from_anywhere(m)
    for suspect in reversed(suspects) if len(suspects) > 1 else ():
        tag = least(suspect)
        tags = xp.where(spoiled_by(suspect) & (tag != NO_TAG), tag, tags)
    if m.op.name in _FACTORISATIONS:
        return tags
    independent = spoiled_by(-1)
    return xp.where(independent & ~independent.all(), NO_TAG, tags)


# A matrix cleaned with ones may well be singular, which says nothing about the real one.
_FACTORISATIONS = {"cholesky", "lu", "triangular_solve", "tridiagonal_solve", "eig", "eigh", "svd"}

RULES: dict[str, Callable[[TaggedOp], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("max", "min", "clamp"), _choosing),
    **dict.fromkeys(MOVES, _moving),
    **dict.fromkeys(("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"), _reducing),
    "dot_general": _dot,
}
