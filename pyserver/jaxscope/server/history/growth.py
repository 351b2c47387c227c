"""Which variables' norms were climbing when a timeline ended, and when each began to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxscope.model.timelines import Series
from jaxscope.model.tracks import Track

ONSET = 4
"""A norm has started to grow once it stays this many times above its earlier level."""
TOTAL = 10
"""And it counts only if it ends this many times above what steady accumulation would give."""
_LEVEL_SAMPLES = 8
_FLOATS = re.compile(r"(?![iu]\d|bool\[)")


@dataclass(frozen=True)
class Growth:
    series: Series
    after: int
    """The last sampled step at which it had not started."""
    by: int
    factor: float


def find_growth(track: Track, fault: int | None) -> list[Growth]:
    """One for each line, the earliest first. Steps after the `fault` show only its spread."""
    found: dict[tuple[tuple[int, float], ...], Growth] = {}
    # One array may have several names, as when `grads` holds the gradient of `params`.
    rows = sorted(track.rows, key=lambda row: not (row[0].is_parameter and row[0].is_gradient))
    for series, row in rows:
        points = [
            (step, summary.norm)
            for step, summary in zip(track.steps, row)
            if summary and summary.norm is not None and (fault is None or step <= fault)
        ]
        # With no fault to vouch for it, one high sample may be noise.
        climb = _final_climb(points, samples=3 if fault is None else 1)
        if climb and _FLOATS.match(series.type):
            found.setdefault(tuple(points), Growth(series, *climb))
    by_line: dict[tuple[str, int], Growth] = {}
    for growth in sorted(found.values(), key=lambda growth: (growth.by, not growth.series.path)):
        by_line.setdefault((growth.series.span.file, growth.series.span.line), growth)
    order = {id(series): position for position, (series, _) in enumerate(track.rows)}
    return sorted(by_line.values(), key=lambda growth: (growth.by, order[id(growth.series)]))


def tied_for_first(found: Sequence[Growth]) -> list[Growth]:
    """Those that the samples do not show to have started later than another."""
    return [growth for growth in found if growth.after < found[0].by]


def _final_climb(points: list[tuple[int, float]], samples: int) -> tuple[int, int, float] | None:
    if len(points) <= samples:
        return None
    steps, norms = zip(*points)
    # Sums and moments grow with the step. What starts at zero, under a warm-up, with its square.
    power = 1 if norms[0] else 2
    # Iterations count from 0.
    counts = [step + (steps[0] == 0) for step in steps]
    # The highest of several samples, so that noise is no growth.
    levels = [max(norms[max(i + 1 - _LEVEL_SAMPLES, 0) : i + 1]) for i in range(len(norms))]
    foot = len(steps) - 1
    for i in reversed(range(foot)):
        if 2 * counts[i] < counts[foot]:
            break
        if 0 < levels[i] < levels[foot] * (counts[i] / counts[foot]) ** power:
            foot = i
    level, reached = levels[foot], min(norms[-samples:])
    if not level or reached < TOTAL * level * (counts[-1] / counts[foot]) ** power:
        return None
    last_below = max(i for i in range(foot, len(norms)) if norms[i] <= ONSET * level)
    return steps[last_below], steps[last_below + 1], min(norms[-1] / level, 1e300)
