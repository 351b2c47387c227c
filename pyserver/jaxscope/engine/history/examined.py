"""A sampled call as the checks are given it, and the way from it to other calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from jaxscope.engine.history.onsets import Onsets
from jaxscope.engine.ir.program import Op, Program
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.taps.measurements import Measurement
from jaxscope.engine.taps.meter import Gauge
from jaxscope.engine.taps.statistics import Statistics
from jaxscope.engine.taps.summaries import NORM, Rows
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.watch.records import Call, Sample
from jaxscope.engine.watch.resources import Limits


class Steps(NamedTuple):
    """The iterations of a loop that trains, or else the call as one step."""

    numbers: list[int]
    """From 1, over all of the function's calls."""
    loop: Op | None
    iterations: list[int]
    """In `loop`."""
    measured: Mapping[tuple[Tap, bool], Measurement]
    """By a tap, and whether it is its gradient."""

    def rows(self, tap: Tap, is_gradient: bool = False) -> Rows | None:
        """One for each step."""
        if (found := self.measured.get((tap, is_gradient))) is None:
            return None
        return found.total[:, 0] if self.loop else found.total[None]

    def updates(self, tap: Tap) -> Rows | None:
        """By step and layer, what was added to a parameter, if the call returns the sum."""
        found = self.measured.get((tap, False))
        if not (found and found.parameter) or found.parameter.updates is None:
            return None
        rows = found.parameter.updates
        return rows.reshape(len(self.numbers), -1, rows.shape[-1])

    def update_norms(self, tap: Tap) -> np.ndarray | None:
        return None if (rows := self.updates(tap)) is None else np.hypot.reduce(rows[..., NORM], 1)


class OtherCalls(NamedTuple):
    onsets: Onsets
    limits: Callable[[], Limits]
    """For a call that is kept, which is never a large one."""
    measure: Callable[[Sample, Limits], Statistics]
    """It compiles nothing anew."""

    def sample(self, call: Call) -> Sample:
        return Sample.of(call, self.onsets.arguments(call))

    def examine(self, sample: Sample) -> "Examined":
        """No check is told of it."""
        limits = self.limits()
        return Examined(sample, self.measure(sample, limits), limits, self)


@dataclass(frozen=True)
class Examined:
    """Its sample's arguments are on the devices, so a check must not keep it."""

    sample: Sample
    statistics: Statistics
    limits: Limits
    others: OtherCalls
    is_thorough: bool = False
    """It is a function's first or latest call, and not one of many for the timeline."""
    is_last: bool = False
    """The program, or its test or cell, has ended."""

    @property
    def program(self) -> Program:
        return self.sample.function.program

    @cached_property
    def runner(self) -> Runner:
        return self.limits.runner(self.sample.call.executable)

    def steps_of(self, tap: Tap) -> Steps | None:
        """Those in which it was measured."""
        return next((steps for steps in self._steps if (tap, False) in steps.measured), None)

    @cached_property
    def _steps(self) -> list[Steps]:
        call, found = self.sample.info.number or 1, []
        for loop, iterations, measurements in self.statistics.loops:
            if loop.is_training and iterations:
                before = (call - 1) * (loop.op.length or iterations[-1] + 1)
                numbers = [before + iteration + 1 for iteration in iterations]
                found.append(Steps(numbers, loop.op, iterations, _by_tap(measurements)))
        return [*found, Steps([call], None, [], _by_tap(self.statistics.measurements))]


def _by_tap(measurements: list[Measurement]) -> dict[tuple[Tap, bool], Measurement]:
    return {(each.tap, each.is_gradient): each for each in measurements}


class SampleChecks(Protocol):
    """Whoever judges the sampled calls."""

    def gauges(self, program: Program) -> list[Gauge]:
        """Numbers to add to a call's statistics."""
        ...

    def on_program(self, sample: Sample) -> None:
        """Before its statistics, and in their place if there is no time for them."""

    def on_sample(self, examined: Examined) -> None: ...

    def conclude(self, others: OtherCalls) -> None:
        """The last sample has been examined, and earlier calls are still kept."""
