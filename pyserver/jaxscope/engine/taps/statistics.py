"""The values and gradients of a call's variables, from one compiled run of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Op, Program, is_small
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.jax_internals import aliases
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.values import Summary

MAX_INNER_ARRAYS = 500
"""In loops and branches, gradients first. Compiling their reductions takes longer than linearly."""

# Small arrays go to the host whole, since each reduction on the device adds to compile time.
_WHOLE_ARRAYS_BYTES = 32 * 2**20
# Squares are summed at three scales, so that 1e30 and 1e-30 both have a norm in float32.
_SCALE = 2.0**70


@dataclass(frozen=True)
class PartialSummary:
    """A summary that can still be pooled with others."""

    min: float = math.inf
    max: float = -math.inf
    sum: float = 0.0
    norm: float = 0.0
    finite: int = 0
    nan: int = 0
    inf: int = 0

    @classmethod
    def of(cls, array: Any) -> "PartialSummary":
        x = aliases.read(array)
        with np.errstate(all="ignore"):
            x = (np.abs(x) if np.iscomplexobj(x) else x).astype(np.float64).ravel()
            squares = float(np.einsum("i,i", x, x))
            # By far the commonest: all is finite, and no square is out of range.
            if 1e-200 < squares < math.inf:
                return cls(float(x.min()), float(x.max()), float(x.sum()), squares**0.5, x.size)
            finite = x[np.isfinite(x)]
            nan = int(np.isnan(x).sum())
            if not finite.size:
                return cls(nan=nan, inf=x.size - nan)
            low, high = float(finite.min()), float(finite.max())
            scale = max(-low, high) or 1.0
            norm = scale * math.sqrt(np.square(finite / scale).sum())
            return cls(
                low, high, float(finite.sum()), norm, finite.size, nan, x.size - finite.size - nan
            )

    def __add__(self, other: "PartialSummary") -> "PartialSummary":
        return PartialSummary(
            min(self.min, other.min),
            max(self.max, other.max),
            self.sum + other.sum,
            math.hypot(self.norm, other.norm),
            self.finite + other.finite,
            self.nan + other.nan,
            self.inf + other.inf,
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


Observation = tuple[Tap, bool, PartialSummary]
"""A tap, whether this is its gradient, and the numbers."""


@dataclass(frozen=True)
class Gauge:
    """One more number to read: the largest that `measure` gives at any of `ops`, at any time."""

    ops: tuple[Op, ...]
    measure: Callable[[Op, list[jax.Array], list[jax.Array]], ArrayLike]


def read(
    program: Program,
    gauges: Sequence[Gauge],
    arguments: Sequence[Any],
    runner: Runner,
    is_brief: bool,
) -> tuple[list[Observation], dict[Gauge, float]]:
    """A gauge whose ops did not run has no reading."""

    def measuring(*values: Any) -> Any:
        runnable = replace(program.without_callbacks(), outputs=[])
        meter = _StatisticsMeter(runnable, gauges)
        return (), rewrite.rewrite(runnable, values, meter, runner.mesh)[1], meter

    _, readings, meter = runner.launch(
        program.compiled, ("statistics", *gauges), measuring, *arguments, is_brief=is_brief
    )
    numbers = {g: float(readings[~n][0]) for n, g in enumerate(gauges) if ~n in readings}
    observations, numbers = [], {g: x for g, x in numbers.items() if x != -math.inf}
    for top in program.ops:
        inside = [top, *(op for body in top.bodies for op in body.walk())]
        tallies = [
            (op, _tally(readings[meter.key[op]])) for op in inside if meter.key.get(op) in readings
        ]
        # What follows a callback that a branch reached was computed from zeros.
        if any(op.name == CALLBACK and tally for op, tally in tallies):
            numbers = {}
            break
        observations += [(op.params["tap"], op.params["is_gradient"], t) for op, t in tallies if t]
    return observations, numbers


def count_reductions(program: Program) -> int:
    """They are what takes longer to compile than the program itself did."""
    if "reductions" not in program.compiled:
        top = set(program.ops)
        observed = {op.inputs[0]: op for op in program.walk() if op.name == OBSERVATION}
        large = sum(op in top and not is_small(x.aval) for x, op in observed.items())
        inner = sum(op not in top for op in observed.values())
        program.compiled["reductions"] = large + min(inner, MAX_INNER_ARRAYS)
    return program.compiled["reductions"]


class _StatisticsMeter(rewrite.Rule):
    """The keys of gauges are negative."""

    def __init__(self, program: Program, gauges: Sequence[Gauge]) -> None:
        self._gauges: dict[Op, dict[int, Gauge]] = {}
        for number, gauge in enumerate(gauges):
            for op in gauge.ops:
                self._gauges.setdefault(op, {})[~number] = gauge
        alike: dict[object, list[Op]] = {}
        for op in program.walk():
            if op.name in (OBSERVATION, CALLBACK):
                # An array that is handed from function to function has a tap in each.
                is_shared = op.name == OBSERVATION and len(op.inputs) == 1
                alike.setdefault(op.inputs[0] if is_shared else op, []).append(op)
        top = set(program.ops)
        inner = [ops for ops in alike.values() if ops[0] not in top and ops[0].name == OBSERVATION]
        inner.sort(key=lambda ops: not any(op.params["is_gradient"] for op in ops))
        left_out = {ops[0] for ops in inner[MAX_INNER_ARRAYS:]}
        groups = [ops for ops in alike.values() if ops[0] not in left_out]
        self.key = {op: key for key, ops in enumerate(groups) for op in ops}
        self._measured = {ops[0] for ops in groups}
        self._dtype = jax.dtypes.canonicalize_dtype(np.float64)
        self._whole_bytes = 0

    def keys(self, program: Program) -> list[int]:
        gauged = [key for op in program.walk() for key in self._gauges.get(op, ())]
        return [self.key[op] for op in program.walk() if op in self._measured] + gauged

    def operands(self, op: Op, inputs: list[Any]) -> list[Any]:
        # Otherwise XLA compiles a long chain of elementwise ops again for each reading.
        # A large array is left to fuse into its reduction, so that it needs no memory.
        is_read = op.name == OBSERVATION and op in self._measured and is_small(op.inputs[0].aval)
        return lax.optimization_barrier(inputs) if is_read else inputs

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        readings: rewrite.Readings = {
            key: jnp.full(9, gauge.measure(op, inputs, outputs), self._dtype)
            for key, gauge in self._gauges.get(op, {}).items()
        }
        if op in self._measured:
            readings[self.key[op]] = self._summarise(op, inputs, nested)
        return readings

    def _summarise(self, op: Op, inputs: list[Any], nested: bool) -> Any:
        x = jnp.asarray(rewrite.total(op, inputs) if op.name == OBSERVATION else 0.0)
        if not nested and is_small(x) and self._whole_bytes < _WHOLE_ARRAYS_BYTES:
            self._whole_bytes += x.nbytes
            return {"whole": x}
        x = jnp.abs(x) if jnp.iscomplexobj(x) else x
        return _reduce(x.astype(self._dtype))

    def blank(self) -> Any:
        return np.array([-np.inf, -np.inf, 0, 0, 0, 0, 0, 0, 0], self._dtype)

    def merge(self, first: Any, second: Any) -> Any:
        return jnp.where(np.arange(9) < 2, jnp.maximum(first, second), first + second)


@jax.jit
def _reduce(x: Any) -> Any:
    """Minus the minimum, the maximum, four sums and three counts, in one pass."""
    finite = jnp.isfinite(x)
    kept = jnp.where(finite, x, 0)
    columns = [jnp.where(finite, -x, -np.inf), jnp.where(finite, x, -np.inf), kept]
    columns += [jnp.square(kept * scale) for scale in (1.0, 1 / _SCALE, _SCALE)]
    columns += [flags.astype(x.dtype) for flags in (finite, jnp.isnan(x), jnp.isinf(x))]
    starts = [np.array(start, x.dtype) for start in (-np.inf, -np.inf, *[0] * 7)]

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


def _tally(reading: Any) -> PartialSummary:
    if isinstance(reading, dict):
        return PartialSummary.of(reading["whole"])
    minus_min, high, sum_, squares, shrunk, grown, finite, nan, inf = map(float, reading)
    if not math.isfinite(squares):
        norm = math.sqrt(shrunk) * _SCALE
    elif squares < 1e-20:
        norm = math.sqrt(grown) / _SCALE
    else:
        norm = math.sqrt(squares)
    return PartialSummary(-minus_min, high, sum_, norm, round(finite), round(nan), round(inf))
