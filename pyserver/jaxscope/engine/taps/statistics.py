"""The values and gradients of a call's variables, from one compiled run of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.program import CALLBACK, Op, Program
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.taps import labels, layout, meter, summaries
from jaxscope.engine.taps.layout import Layout, Observed, StepLoop
from jaxscope.engine.taps.measurements import Measurement, Observation, OfParameter
from jaxscope.engine.taps.meter import Axis, Gauge, Meter, Reduction, Reductions
from jaxscope.engine.taps.summaries import FINITE, INF, Rows
from jaxscope.model.timelines import MAX_LANES


class LoopHistory(NamedTuple):
    loop: StepLoop
    iterations: list[int]
    measurements: list[Measurement]


@dataclass(frozen=True)
class Statistics:
    measurements: list[Measurement]
    """Of the whole call."""
    outside_training: list[Measurement]
    """Those of them that are in no counted loop that trains."""
    loops: list[LoopHistory]
    readings: dict[Gauge, float]
    """A gauge whose ops did not run has none."""

    @cached_property
    def observations(self) -> list[Observation]:
        return [each.observation for each in self.measurements]


def read(
    program: Program,
    gauges: Sequence[Gauge],
    arguments: Sequence[Any],
    runner: Runner,
    is_brief: bool,
    caller: Place | None = None,
    fault: int | None = None,
) -> Statistics:
    """`fault` is the iteration, of its outermost loop, in which a fault was born."""
    return _plan(program, caller).read(gauges, arguments, runner, is_brief, fault)


def count_reductions(program: Program) -> int:
    """They are what takes longer to compile than the program itself did."""
    return _plan(program, None).reductions.slow_to_compile


def _plan(program: Program, caller: Place | None) -> "_Plan":
    # In eager code, it is the caller who knows what a loop is over.
    has_bodies = any(op.bodies for op in program.ops)
    outer = labels.callers_of(caller.stack)[-1:] if caller and has_bodies else ()
    key = _Plan, *((mark.layer, mark.given) for mark in outer)
    if key not in program.compiled:
        program.compiled[key] = _Plan(program, caller if outer else None)
    return program.compiled[key]


class _Plan:
    def __init__(self, program: Program, caller: Place | None) -> None:
        runnable = program.without_callbacks()
        self._layout = Layout(runnable, caller)
        self._program = replace(runnable, outputs=[])
        self.reductions = Reductions(runnable, self._layout)
        self._parameters = {parameter.tap: parameter for parameter in self._layout.parameters}
        axes = {axis for reduction in self.reductions.listed for axis in reduction.axes}
        self._instances = {axis: layout.iterations(axis[0]) for axis in axes if not axis[1]}
        self._callbacks: dict[Gauge, int] = {}
        """Each says whether the op at that position came to a callback, in a branch."""
        for position, op in enumerate(runnable.ops):
            inner = (each for body in op.bodies for each in body.walk())
            if reached := tuple(each for each in inner if each.name == CALLBACK):
                self._callbacks[Gauge(reached, lambda *_: 1)] = position

    def read(
        self,
        gauges: Sequence[Gauge],
        arguments: Sequence[Any],
        runner: Runner,
        is_brief: bool,
        fault: int | None,
    ) -> Statistics:
        loops, every = self._layout.step_loops, [*gauges, *self._callbacks]

        def measuring(steps: list[Any], *values: Any) -> Any:
            iterations: dict[Axis, Any] = {(each.op, True): s for each, s in zip(loops, steps)}
            rule = Meter(self.reductions.listed, every, self._instances | iterations)
            return (), rewrite.rewrite(self._program, values, rule, runner.mesh)[1], None

        def launch(lengths: Sequence[int | None]) -> tuple[list[np.ndarray], rewrite.Readings]:
            steps = [layout.steps(length, fault) for length in lengths]
            cache, key = self._program.compiled, tuple(gauges)
            _, found, _ = runner.launch(cache, key, measuring, steps, *arguments, is_brief=is_brief)
            return steps, found

        steps, found = launch([loop.op.length or None for loop in loops])
        lengths = [loop.op.length or self._length_of(loop, found) for loop in loops]
        if any(loop.op.is_while and n > layout.STEPS for loop, n in zip(loops, lengths)):
            # Only now can the steps be spread over all of it.
            steps, found = launch(lengths)
        numbers = {g: float(found[~n][0, 0]) for n, g in enumerate(every) if ~n in found}
        numbers = {gauge: number for gauge, number in numbers.items() if number != -math.inf}
        observed = self._layout.observed
        if reached := [position for gauge, position in self._callbacks.items() if gauge in numbers]:
            # What follows was computed from zeros.
            sound = set(Program([], self._program.ops[: reached[0]]).walk())
            observed, numbers = [each for each in observed if each.op in sound], {}
        rows = meter.rows_of(self.reductions.listed, found)
        seen = {key for key, own in rows.items() if own[..., FINITE : INF + 1].any()}
        observed = [each for each in observed if self.reductions.key.get(each.op) in seen]
        whole = [(each, self._measurement(each, rows, None)) for each in observed]
        return Statistics(
            [measurement for _, measurement in whole],
            [m for o, m in whole if not (o.steps and o.steps.is_training and o.steps.op.length)],
            [self._history(*pair, observed, rows) for pair in zip(loops, steps)],
            numbers,
        )

    def _length_of(self, loop: StepLoop, found: rewrite.Readings) -> int:
        """Of a `while_loop`: the most iterations' worth that any of its arrays has pooled."""
        lengths = [0]
        for key, reduction in enumerate(self.reductions.listed):
            if (loop.op, True) in reduction.axes and reduction.op in loop.op.bodies[-1].ops:
                counts = summaries.counts(summaries.from_device(found[key]))
                lengths.append(round(counts.sum() / max(counts[0].sum(), 1)))
        return max(lengths)

    def _history(
        self, loop: StepLoop, steps: np.ndarray, observed: list[Observed], rows: dict[int, Rows]
    ) -> LoopHistory:
        inside = [each for each in observed if each.steps is loop]
        seen = np.zeros(len(steps), bool)
        for each in inside:
            counts = summaries.counts(rows[self.reductions.key[each.op]][:-1])
            seen |= counts.reshape(len(steps), -1).any(1)
        kept = np.flatnonzero(seen)
        measurements = [self._measurement(each, rows, kept) for each in inside]
        return LoopHistory(loop, steps[kept].tolist(), measurements)

    def _measurement(
        self, observed: Observed, rows: dict[int, Rows], steps: np.ndarray | None
    ) -> Measurement:
        """Over these rows of its loop's steps, or else over the whole call."""
        key = self.reductions.key[observed.op]
        reduction, found = self.reductions.listed[key], rows[key]
        of_steps = steps is not None and observed.steps and observed.steps.op
        loops = tuple(loop for loop in observed.axes if loop is not of_steps)
        instances, more = observed.instances(loops), self._of_parameter(observed, rows, steps)
        if found.shape[:-1] == (1,):
            # By far the commonest, in a model that is unrolled.
            return Measurement(
                observed.tap, observed.is_gradient, found[0], instances, found, False, more
            )
        apart = _pooled(reduction, found, steps, loops)
        leading = 0 if steps is None else 2
        total = summaries.pool(apart, tuple(range(leading, apart.ndim - 1)))
        own = apart[(*[slice(None)] * leading, *[slice(-1)] * len(loops))]
        own = own.reshape(*total.shape[:-1], -1, total.shape[-1])
        is_thinned = bool(loops) and summaries.counts(own).sum() < summaries.counts(total).sum()
        return Measurement(
            observed.tap, observed.is_gradient, total, instances, own, is_thinned, more
        )

    def _of_parameter(
        self, observed: Observed, rows: dict[int, Rows], steps: np.ndarray | None
    ) -> OfParameter | None:
        if (parameter := self._parameters.get(observed.tap)) is None:
            return None
        keys = self.reductions.key[observed.op], self.reductions.key.get(parameter)
        layers, updates = (
            _by_layer(self.reductions.listed[key], rows[key], steps) if key in rows else None
            for key in keys
        )
        assert layers is not None
        updates = None if observed.is_gradient else updates
        return OfParameter(parameter.used_at, parameter.stacked_in, layers, updates)


def _pooled(
    reduction: Reduction, rows: Rows, steps: np.ndarray | None, loops: Sequence[Op]
) -> Rows:
    """With an axis for each of `loops`, after those for any `steps` and their lanes."""
    kept = {(loop, False) for loop in loops}
    has_steps = steps is not None
    others = (n for n, axis in enumerate(reduction.axes) if axis not in kept and n >= has_steps)
    rows = summaries.pool(rows if steps is None else rows[steps], tuple(others))
    together = summaries.pool(rows, (rows.ndim - 2,))
    if not has_steps:
        return together
    lanes = np.moveaxis(rows[..., : MAX_LANES * reduction.is_by_lane, :], -2, 1)
    return np.concatenate([together[:, None], lanes], 1)


def _by_layer(reduction: Reduction, rows: Rows, steps: np.ndarray | None) -> Rows | None:
    if steps is not None and not any(is_steps for _, is_steps in reduction.axes):
        return None
    others = tuple(range(steps is not None, len(reduction.axes)))
    rows = summaries.pool(rows if steps is None else rows[steps], others)
    return summaries.pool(rows, (rows.ndim - 2,))[..., None, :] if reduction.is_by_lane else rows
