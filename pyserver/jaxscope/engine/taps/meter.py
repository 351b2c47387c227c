"""The rule that reduces each observed array, on the device, to a row of numbers."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_small
from jaxscope.engine.taps import objectives, summaries
from jaxscope.engine.taps.layout import Layout, Observed
from jaxscope.engine.taps.parameters import Parameter
from jaxscope.engine.taps.summaries import DEVICE_COLUMNS, Rows
from jaxscope.model.timelines import MAX_LANES

MAX_INNER_ARRAYS = 500
"""In loops and branches. Compiling their reductions takes longer than linearly."""

# Small arrays go to the host whole, since each reduction on the device adds to compile time.
_WHOLE_ARRAYS_BYTES = 32 * 2**20

Axis = tuple[Op, bool]
"""A loop, and whether its iterations are taken as steps, and not as instances."""


@dataclass(frozen=True)
class Gauge:
    """One more number to read: the largest that `measure` gives at any of `ops`, at any time."""

    ops: tuple[Op, ...]
    measure: Callable[[Op, list[jax.Array], list[jax.Array]], ArrayLike]


class Reduction(NamedTuple):
    """What is measured at one op. The reading has an axis for each of `axes`, whose last row pools
    the iterations that have none of their own, and then one for the array's own parts."""

    op: Op
    before: Atom | None
    """If given, it is the op's result less this that is measured."""
    lanes: tuple[tuple[int | None, ...], ...]
    """Of each term."""
    axes: tuple[Axis, ...] = ()
    parts: int = 1
    is_by_lane: bool = False
    """Otherwise its parts are layers, which are stacked along its first axis."""


class Reductions:
    """An array that is handed from function to function has a tap in each, and one reduction."""

    def __init__(self, program: Program, layout: Layout) -> None:
        top = set(program.ops)
        stacked = {p.tap for p in layout.parameters if p.stacked_in is not None}
        alike: dict[Hashable, list[Observed]] = {}
        for each in layout.observed:
            alike.setdefault(
                tuple(each.op.inputs) if _is_own(each.op, top) else each.op, []
            ).append(each)
        inner = [group for group in alike.values() if group[0].op not in top]
        first = {o.loss for o in objectives.find(program)} | {
            p.observation for p in layout.parameters
        }
        inner.sort(key=lambda group: min(_rank(each, first) for each in group))
        left_out = {group[0] for group in inner[MAX_INNER_ARRAYS:]}
        self.listed: list[Reduction] = []
        self.key: dict[Op | Parameter, int] = {}
        for group in (group for group in alike.values() if group[0] not in left_out):
            self.key.update(dict.fromkeys((each.op for each in group), len(self.listed)))
            self.listed.append(_of_group(group, any(each.tap in stacked for each in group)))
        for parameter in layout.parameters:
            if parameter.update and parameter.observation in self.key:
                self.key[parameter] = len(self.listed)
                self.listed.append(
                    _of_update(parameter, self.listed[self.key[parameter.observation]])
                )
        self.slow_to_compile = sum(
            each.op not in top or not is_small((each.before or each.op.inputs[0]).aval)
            for each in self.listed
        )


def _rank(observed: Observed, first: set[Op]) -> tuple[bool, ...]:
    """The loss, the parameters and then the gradients are what the checks need."""
    is_needed = observed.op in first or (
        observed.is_gradient and observed.tap.binding.is_differentiated_argument
    )
    is_loss = is_needed and observed.tap.binding.variable.site.role == "return"
    return not is_loss, not is_needed, not observed.is_gradient


def _is_own(op: Op, top: set[Op]) -> bool:
    """A constant may be observed in several bodies, each of which runs its own number of times."""
    return op in top or not any(isinstance(atom, Const) for atom in op.inputs)


def _of_group(group: Sequence[Observed], is_stacked: bool) -> Reduction:
    op, steps = group[0].op, group[0].steps
    lanes = tuple(op.params["lanes"])
    loops = [loop for loop in group[0].loops if any(loop in each.axes for each in group)]
    axes = (*([(steps.op, True)] if steps else []), *((loop, False) for loop in loops))
    if steps and steps.lanes > 1 and any(each[-1] is not None for each in lanes):
        return Reduction(op, None, lanes, axes, min(steps.lanes, MAX_LANES + 1), is_by_lane=True)
    shape = list(op.inputs[0].aval.shape)
    for axis in reversed(lanes[0]):
        if axis is not None:
            del shape[axis]
    return Reduction(op, None, lanes, axes, shape[0] if is_stacked else 1)


def _of_update(parameter: Parameter, value: Reduction) -> Reduction:
    """It is split as the parameter is, if it lies as that does."""
    assert parameter.update
    before, op = parameter.update
    steps = tuple(axis for axis in value.axes if axis[1] and op in set(axis[0].bodies[-1].walk()))
    lies_alike = op.outputs[0].aval.shape == parameter.observation.inputs[0].aval.shape
    if lies_alike and not value.is_by_lane:
        return Reduction(op, before, value.lanes, steps, value.parts)
    return Reduction(op, before, ((),), steps)


class Meter(rewrite.Rule):
    """A reduction's key is its position. Those of gauges are negative."""

    def __init__(
        self,
        reductions: Sequence[Reduction],
        gauges: Sequence[Gauge],
        iterations: Mapping[Axis, jax.Array | np.ndarray],
    ) -> None:
        """`iterations` are those that get a row, in order."""
        self._reductions, self._iterations = reductions, iterations
        self._keys: dict[Op, list[int]] = {}
        for key, reduction in enumerate(reductions):
            self._keys.setdefault(reduction.op, []).append(key)
        self._gauges = {~number: gauge for number, gauge in enumerate(gauges)}
        for key, gauge in self._gauges.items():
            for op in gauge.ops:
                self._keys.setdefault(op, []).append(key)
        self._before: dict[Atom, Any] = {each.before: None for each in reductions if each.before}
        self._rows: dict[Axis, jax.Array] = {}
        self._dtype = jax.dtypes.canonicalize_dtype(np.float64)
        self._whole_bytes = 0

    def keys(self, program: Program) -> list[int]:
        return [key for op in program.walk() for key in self._keys.get(op, ())]

    def counts(self, loop: Op) -> bool:
        return (loop, True) in self._iterations or (loop, False) in self._iterations

    def begin_iteration(self, loop: Op, number: jax.Array) -> None:
        for axis in ((loop, True), (loop, False)):
            if (wanted := self._iterations.get(axis)) is not None:
                is_all = not axis[1] and len(wanted) == loop.length
                rows = np.arange(len(wanted), dtype=np.int32)
                found = jnp.min(jnp.where(wanted == number, rows, len(wanted)))
                self._rows[axis] = number if is_all else found

    def operands(self, op: Op, inputs: list[Any]) -> list[Any]:
        self._before.update(pair for pair in zip(op.inputs, inputs) if pair[0] in self._before)
        # Otherwise XLA compiles a long chain of elementwise ops again for each reading.
        # A large array is left to fuse into its reduction, so that it needs no memory.
        is_read = "tap" in op.params and op in self._keys and is_small(op.inputs[0].aval)
        return lax.optimization_barrier(inputs) if is_read else inputs

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        readings: rewrite.Readings = {}
        for key in self._keys.get(op, ()):
            if key < 0:
                number = self._gauges[key].measure(op, inputs, outputs)
                readings[key] = jnp.full((1, DEVICE_COLUMNS), number, self._dtype)
                continue
            each = self._reductions[key]
            terms = [outputs[0], self._before[each.before]] if each.before else inputs
            if nested or not self._can_go_whole(each):
                found = self._summarise(each, [terms[0] - terms[1]] if each.before else terms)
                readings[key] = ([self._rows[a] for a in each.axes], found) if each.axes else found
            else:
                readings[key] = terms if each.before else [rewrite.total(op, terms)]
        return readings

    def _can_go_whole(self, reduction: Reduction) -> bool:
        aval = (reduction.op.outputs if reduction.before else reduction.op.inputs)[0].aval
        if not is_small(aval) or self._whole_bytes >= _WHOLE_ARRAYS_BYTES:
            return False
        self._whole_bytes += math.prod(aval.shape) * aval.dtype.itemsize
        return True

    def _summarise(self, reduction: Reduction, terms: list[Any]) -> jax.Array:
        is_plain = len(terms) == 1 and reduction.parts == 1
        x = jnp.asarray(terms[0]) if is_plain else _lanes_first(terms, reduction.lanes)
        x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(self._dtype)
        if reduction.parts == 1:
            return summaries.reduce_on_device(x)[None]
        x = x if reduction.is_by_lane else jnp.moveaxis(x, len(reduction.lanes[0]), 0)
        own = reduction.parts - (len(x) > reduction.parts)
        rest = [summaries.reduce_on_device(x[own:])[None]] if own < len(x) else []
        return jnp.concatenate([jax.vmap(summaries.reduce_on_device)(x[:own]), *rest])

    def blank(self, key: int) -> jax.Array:
        if key < 0:
            return summaries.blank_on_device((1,), self._dtype)
        each = self._reductions[key]
        sizes = (len(self._iterations[axis]) + 1 for axis in each.axes)
        return summaries.blank_on_device((*sizes, each.parts), self._dtype)

    def merge(self, first: jax.Array, second: Any) -> jax.Array:
        if not isinstance(second, tuple):
            return summaries.merge_on_device(first, second)
        rows, found = second
        start, size = (*rows, np.int32(0), np.int32(0)), (*[1] * len(rows), *found.shape)
        so_far = lax.dynamic_slice(first, start, size, allow_negative_indices=False)
        merged = summaries.merge_on_device(so_far, found)
        return lax.dynamic_update_slice(first, merged, start, allow_negative_indices=False)


def rows_of(reductions: Sequence[Reduction], readings: rewrite.Readings) -> dict[int, Rows]:
    """What the meter read, by key, but for its gauges."""
    found, whole = {}, {}
    for key, reading in readings.items():
        if isinstance(reading, list):
            whole[key] = _in_parts(reductions[key], reading)
        elif key >= 0:
            found[key] = summaries.from_device(reading)
    return found | dict(zip(whole, summaries.rows_of(list(whole.values()))))


def _in_parts(reduction: Reduction, arrays: list[np.ndarray]) -> np.ndarray:
    x = arrays[0]
    if reduction.before:
        with np.errstate(all="ignore"):
            x = np.subtract(x, arrays[1], dtype=complex if x.dtype.kind == "c" else float)
    if reduction.parts > 1:
        # Several terms were added with their lanes first already.
        lanes = reduction.lanes[0]
        x = rewrite.lanes_first(x, lanes, np) if len(reduction.lanes) == 1 else x
        x = np.moveaxis(x, len(lanes), 0)
    return np.reshape(x, (reduction.parts, x.size // reduction.parts))


def _lanes_first(terms: Sequence[Any], lanes: Sequence[Sequence[int | None]]) -> jax.Array:
    moved = (rewrite.lanes_first(jnp.asarray(x), own, jnp) for x, own in zip(terms, lanes))
    return functools.reduce(jnp.add, moved)
