"""An array in a few numbers, which can be pooled with another's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.jax_internals import aliases
from jaxscope.model.values import Summary

Rows = np.ndarray
"""Many partial summaries, each along the last axis."""
DEVICE_COLUMNS = 10

# Squares are summed at three scales, so that 1e30 and 1e-30 both have a norm in float32.
_SCALE = 2.0**70
_ARRAYS_AT_ONCE = 32


class PartialSummary(NamedTuple):
    """A summary that can still be pooled with others."""

    min: float = math.inf
    max: float = -math.inf
    sum: float = 0.0
    norm: float = 0.0
    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0

    @classmethod
    def of(cls, array: Any) -> "PartialSummary":
        x = aliases.read(array)
        with np.errstate(all="ignore"):
            x = (np.abs(x) if np.iscomplexobj(x) else x).astype(np.float64).ravel()
            squares, zeros = float(np.einsum("i,i", x, x)), int(np.count_nonzero(x == 0))
            # By far the commonest: all is finite, and no square is out of range.
            if 1e-200 < squares < math.inf:
                ends = float(x.min()), float(x.max())
                return cls(*ends, float(x.sum()), squares**0.5, x.size, zeros=zeros)
            finite = x[np.isfinite(x)]
            nan = int(np.isnan(x).sum())
            inf = x.size - finite.size - nan
            if not finite.size:
                return cls(nan=nan, inf=inf)
            low, high = float(finite.min()), float(finite.max())
            scale = max(-low, high) or 1.0
            norm = scale * math.sqrt(np.square(finite / scale).sum())
            return cls(low, high, float(finite.sum()), norm, finite.size, nan, inf, zeros)

    @classmethod
    def of_row(cls, row: Rows) -> "PartialSummary":
        low, high, sum_, norm, *counts = row.tolist()
        return cls(low, high, sum_, norm, *map(round, counts))

    def __add__(self, other: "PartialSummary") -> "PartialSummary":  # type: ignore
        return PartialSummary(
            min(self.min, other.min),
            max(self.max, other.max),
            self.sum + other.sum,
            math.hypot(self.norm, other.norm),
            self.finite + other.finite,
            self.nan + other.nan,
            self.inf + other.inf,
            self.zeros + other.zeros,
        )

    def __bool__(self) -> bool:
        return bool(self.finite or self.nan or self.inf)

    @property
    def largest(self) -> float:
        return max(0.0, -self.min, self.max)

    def summary(self) -> Summary:
        if not self.finite:
            return Summary(None, None, None, None, self.nan, self.inf)
        return Summary(self.min, self.max, self.sum / self.finite, self.norm, self.nan, self.inf)


MIN, MAX, SUM, NORM, FINITE, NAN, INF, ZEROS = range(8)
_BLANK = np.array(PartialSummary(), np.float64)


def blank(*shape: int) -> Rows:
    return np.tile(_BLANK, (*shape, 1))


def rows_of(arrays: Sequence[np.ndarray]) -> list[Rows]:
    """A row for each row of each. Those of one width go together: a model has many small ones."""
    alike: dict[int, list[int]] = {}
    for position, array in enumerate(arrays):
        alike.setdefault(array.shape[1], []).append(position)
    found: dict[int, Rows] = {}
    for positions in alike.values():
        for start in range(0, len(positions), _ARRAYS_AT_ONCE):
            batch = positions[start : start + _ARRAYS_AT_ONCE]
            rows, end = _rows_of_matrix(np.concatenate([_real(arrays[n]) for n in batch])), 0
            for position in batch:
                found[position] = rows[end : (end := end + len(arrays[position]))]
    return [found[position] for position in range(len(arrays))]


def _real(x: np.ndarray) -> np.ndarray:
    return (np.abs(x) if x.dtype.kind == "c" else x).astype(np.float64)


def _rows_of_matrix(x: np.ndarray) -> Rows:
    rows = blank(len(x))
    if not x.size:
        return rows
    with np.errstate(all="ignore"):
        squares, zeros = np.einsum("ij,ij->i", x, x), (x == 0).sum(1)
        rows[:, MIN], rows[:, MAX], rows[:, SUM] = x.min(1), x.max(1), x.sum(1)
        rows[:, NORM], rows[:, FINITE], rows[:, ZEROS] = np.sqrt(squares), x.shape[1], zeros
    is_usual = ((squares > 1e-200) & (squares < math.inf)) | (zeros == x.shape[1])
    for position in np.flatnonzero(~is_usual):
        rows[position] = PartialSummary.of(x[position])
    return rows


def pool(rows: Rows, axes: tuple[int, ...]) -> Rows:
    if all(rows.shape[axis] == 1 for axis in axes):
        return rows.squeeze(axes)
    with np.errstate(all="ignore"):
        pooled = rows.sum(axes)
        pooled[..., MIN], pooled[..., MAX] = rows[..., MIN].min(axes), rows[..., MAX].max(axes)
        pooled[..., NORM] = np.hypot.reduce(rows[..., NORM], axes)
    return pooled


def pool_into(rows: Rows, targets: list[int], count: int) -> Rows:
    """Each row along the axis before the last goes to its target, of which there are `count`."""
    pooled = blank(*rows.shape[:-2], count)
    if len(set(targets)) == len(targets):
        pooled[..., targets, :] = rows
        return pooled
    order = np.argsort(targets)
    present, starts = np.unique(np.asarray(targets)[order], return_index=True)
    with np.errstate(all="ignore"):
        for column, ufunc in enumerate((np.minimum, np.maximum, np.add, np.hypot, *[np.add] * 4)):
            pooled[..., present, column] = ufunc.reduceat(rows[..., order, column], starts, -1)
    return pooled


def counts(rows: Rows) -> np.ndarray:
    return rows[..., FINITE] + rows[..., NAN] + rows[..., INF]


def blank_on_device(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    row = np.array([-np.inf] * 2 + [0] * (DEVICE_COLUMNS - 2), dtype)
    return jnp.broadcast_to(row, (*shape, DEVICE_COLUMNS))


def merge_on_device(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where(np.arange(DEVICE_COLUMNS) < 2, jnp.maximum(first, second), first + second)


@jax.jit
def reduce_on_device(x: Any) -> jax.Array:
    """Minus the minimum, the maximum, four sums and four counts, in one pass."""
    finite = jnp.isfinite(x)
    kept = jnp.where(finite, x, 0)
    columns = [jnp.where(finite, -x, -np.inf), jnp.where(finite, x, -np.inf), kept]
    # With nothing between the two products, XLA squares the scale first, which overflows.
    columns += [jnp.square(jnp.where(finite, x * s, 0)) for s in (1.0, 1 / _SCALE, _SCALE)]
    columns += [flags.astype(x.dtype) for flags in (finite, jnp.isnan(x), jnp.isinf(x), x == 0)]
    starts = [np.array(start, x.dtype) for start in (-np.inf, -np.inf, *[0] * 8)]

    def combine(first: Any, second: Any) -> Any:
        pairs = list(zip(first, second))
        return [*(lax.max(*pair) for pair in pairs[:2]), *(lax.add(*pair) for pair in pairs[2:])]

    if x.size > 4096:
        # One long running sum in float32 would lose digits, and its count would stop at 2**24.
        # The axes stay as they are where they can, since reshaping gathers a sharded array.
        kept = max(n for n in range(x.ndim) if math.prod(x.shape[:n]) ** 2 <= 64 * x.size)
        if math.prod(x.shape[kept:]) > max(4096, 8 * math.isqrt(x.size)):
            width = max(d for d in range(1, math.isqrt(x.size) + 1) if x.size % d == 0)
            columns, kept = [c.reshape(-1, width) for c in columns], 1
        columns = lax.reduce(columns, starts, combine, tuple(range(kept, columns[0].ndim)))
    return jnp.stack(lax.reduce(columns, starts, combine, tuple(range(columns[0].ndim))))


def from_device(readings: np.ndarray) -> Rows:
    minus_min, high, sum_, squares, shrunk, grown, *counted = np.moveaxis(
        readings.astype(np.float64), -1, 0
    )
    norm = np.where(squares < 1e-20, np.sqrt(grown) / _SCALE, np.sqrt(squares))
    norm = np.where(np.isfinite(squares), norm, np.sqrt(shrunk) * _SCALE)
    return np.stack([-minus_min, high, sum_, norm, *counted], -1)
