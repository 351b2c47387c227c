"""The course of one loss over the sampled steps, and whether it ends in a rise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxscope.engine.history.examined import Steps
from jaxscope.engine.history.thinning import least_missed
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.summaries import FINITE, INF, NAN, NORM, SUM
from jaxscope.engine.taps.tap import Tap, Variable

LEAP, STAYS = 100, 10
"""It rises by the first factor, and ends at least the second above where it was."""
_FROM_THE_START = 1000
"""A loss that never fell may be one that is maximised."""
_GRADUAL_STEPS, _LEVEL = 10, 0.6
"""Steps of one size in the wrong direction at least double a loss in the second half of a run."""
_MAX_POINTS, _CALM_POINTS = 256, 3

Key = tuple[Variable, bool]
"""With whether it is its gradient."""


class Point(NamedTuple):
    step: int
    call: int | None
    iterations: tuple[int, ...]
    loss: float
    weights: float
    gradient: float
    update: float
    """These three are norms. That of an update which was not measured is 0."""
    norms: dict[Key, float]


class Rise(NamedTuple):
    calm: list[Point]
    """Those before it."""
    high: list[Point]
    best: Point
    peak: Point
    has_fallen: bool
    """Otherwise it has risen from the start."""

    @property
    def is_leap(self) -> bool:
        return (
            self.peak.step - self.calm[-1].step <= 5
            or self.high[0].loss > LEAP * self.calm[-1].loss
        )

    @property
    def has_levelled_off(self) -> bool:
        """Little by little, as a reward does, or a sampler's energy that began at its least."""
        points, top = self.calm + self.high, self.peak.loss
        is_gradual = all(p.loss < top / 2 for p in points if p.step <= _GRADUAL_STEPS)
        middle = min(points, key=lambda p: abs(p.step - points[-1].step / 2))
        late = [p.loss for p in points if p.step >= middle.step]
        return is_gradual and len(late) > 1 and min(late) > _LEVEL * top

    @property
    def has_outgrown_its_past(self) -> bool:
        """A run that starts afresh, as one for each seed does, only repeats what was before."""
        return any(
            max(getattr(p, name) for p in self.high + self.calm[-1:])
            > factor * max(abs(getattr(p, name)) for p in self.calm[:-1] or self.calm)
            for name, factor in (("loss", STAYS), ("update", STAYS), ("weights", 3))
        )

    @property
    def is_training_to_blame(self) -> bool:
        """By the numbers alone. At a new task the loss is highest at once, and steps lower it."""
        rates = [p.update / p.gradient if p.gradient else 0 for p in self.calm + self.high[:1]]
        has_rate_leapt = len(rates) > 2 and max(rates[-2:]) > 30 * max(rates[:-2]) > 0
        end = self.high[-1]
        has_grown = end.weights > 2 * self.best.weights and end.loss > self.peak.loss / STAYS
        return has_rate_leapt or (has_grown and self.peak.loss > 3 * self.high[0].loss)

    def grew_first(self) -> tuple[Key, float, Point] | None:
        """The first variable to leap, in the step before the loss did or else in the same."""
        points = [*self.calm, self.high[0]]
        for end in (len(points) - 2, len(points) - 1):
            point, before = points[end], points[max(end - _CALM_POINTS, 0) : end]
            usual = {
                key: max((p.norms.get(key, 0) for p in before), default=0) for key in point.norms
            }
            factors = {key: norm / usual[key] for key, norm in point.norms.items() if usual[key]}
            least = max(STAYS, math.sqrt(max(factors.values(), default=0)))
            if grown := [key for key, factor in factors.items() if factor >= least]:
                key = min(grown, key=list(point.norms).index)
                return key, factors[key], point
        return None


class Course:
    def __init__(self) -> None:
        self._points: dict[int, Point] = {}

    def add(self, objective: Objective, steps: Steps, call: int | None) -> list[Point]:
        points = [p for p in points_of(objective, steps, call) if math.isfinite(p.loss)]
        self._points.update((point.step, point) for point in points)
        while len(self._points) > _MAX_POINTS:
            by_loss = sorted(self._points, key=lambda step: self._points[step].loss)
            del self._points[least_missed(sorted(by_loss[1:-1]))]
        return points

    def rise(self) -> Rise | None:
        points = [self._points[step] for step in sorted(self._points)]
        if len(points) < 2:
            return None
        losses = _above_floor([point.loss for point in points])
        smooth = [_typical(losses, n) for n in range(len(losses))]
        best = int(np.argmin(smooth))
        base, end = smooth[best], min(losses[-1], smooth[-1])
        if end < STAYS * base or end < smooth[0] / STAYS:
            return None
        onset = len(points) - 1
        while onset > best + 1 and smooth[onset - 1] > math.sqrt(base * end):
            onset -= 1
        # Back down the slope, to its foot.
        while (
            onset > best + 1
            and losses[onset] > losses[onset - 1] > 3 * min(losses[best:onset])
            and losses[onset - 1] > 1.5 * losses[onset - 2]
        ):
            onset -= 1
        peak = onset + int(np.argmax(losses[onset:]))
        has_fallen = base < 0.9 * losses[0] or points[peak].step <= 5
        rise = Rise(points[:onset], points[onset:], points[best], points[peak], has_fallen)
        is_steep = losses[peak] >= base * (LEAP if has_fallen else _FROM_THE_START)
        has_stayed = points[-1].step - points[onset - 1].step >= 5 or end > _FROM_THE_START * base
        if not has_fallen and rise.has_levelled_off:
            return None
        return rise if is_steep and has_stayed and rise.has_outgrown_its_past else None


def _above_floor(losses: Sequence[float]) -> list[float]:
    """A loss that can be negative has no natural zero, so it is measured in its own first fall."""
    low, first = min(losses), losses[0]
    if low < 0:
        return [loss - low + max(-low, first - low) for loss in losses]
    return [max(loss, 1e-6 * first, 1e-30) for loss in losses]


def _typical(losses: Sequence[float], position: int) -> float:
    """One batch may be easy, or hard."""
    if len(losses) < 5:
        return losses[position]
    start = min(max(position - 1, 0), len(losses) - 3)
    return losses[0] if position == 0 else statistics.median(losses[start : start + 3])


def points_of(objective: Objective, steps: Steps, call: int | None) -> list[Point]:
    def norms(rows: Iterable[np.ndarray | None]) -> np.ndarray:
        known = (each[:, NORM] for each in rows if each is not None)
        return np.hypot.reduce([np.zeros(len(steps.numbers)), *known])

    loss = steps.rows(objective.loss_tap)
    assert loss is not None
    with np.errstate(all="ignore"):
        losses = np.where(loss[:, [NAN, INF]].any(1), np.nan, loss[:, SUM] / loss[:, FINITE])
    weights, gradient = (
        norms(steps.rows(t, k) for t in objective.parameters) for k in (False, True)
    )
    updates = (each for each in map(steps.update_norms, objective.parameters) if each is not None)
    update = np.hypot.reduce([np.zeros(len(losses)), *updates])
    rows: dict[Key, list[np.ndarray | None]] = defaultdict(list)
    for tap, is_gradient in sorted(steps.measured, key=lambda key: _stage(*key)):
        if tap.is_inexact:
            rows[tap.binding.variable, is_gradient].append(steps.rows(tap, is_gradient))
    table = np.array([losses, weights, gradient, update, *map(norms, rows.values())]).T.tolist()
    iterations = [(each,) for each in steps.iterations] or [()]
    return [
        Point(step, call, iteration, row[0], row[1], row[2], row[3], dict(zip(rows, row[4:])))
        for step, iteration, row in zip(steps.numbers, iterations, table)
    ]


def _stage(tap: Tap, is_gradient: bool) -> int:
    """A gradient is observed only once all of its terms are there, which may be at the very end."""
    is_early = tap.binding.differentiated or tap.binding.variable.site.role == "parameter"
    return 1 if is_gradient else 0 if is_early else 2
