"""A variable's norm over the run, as a line of text that any client can show."""

import bisect
import itertools
import math
from collections.abc import Sequence

from jaxscope.model.spelling import spell_number
from jaxscope.model.values import Summary, Value
from jaxscope.server import markdown
from jaxscope.server.timelines import Row, Track

_BARS = "▁▂▃▄▅▆▇█"
_BROKEN = "×"
_WIDTH = 24
_LOG_FROM = 100
"""Norms that differ by more than this factor are drawn on a log scale."""


def sparklines(track: Track, value: Value) -> str | None:
    drawn = [
        _sparkline("gradient" if series.is_gradient else "norm", track.steps, row)
        for series, row in track.rows_of(value)
        if not series.path and sum(summary is not None for summary in row) > 1
    ]
    return markdown.lines(*drawn) or None


def _sparkline(title: str, steps: Sequence[int], row: Row) -> str:
    summaries = [(step, summary) for step, summary in zip(steps, row) if summary]
    points = [(step, _norm(summary, summaries[0][1])) for step, summary in summaries]
    # A program may go on for long after its fault, with nothing more to show.
    while len(points) > 2 and not any(math.isfinite(norm) for _, norm in points[-2:]):
        points.pop()
    finite = [norm for _, norm in points if math.isfinite(norm)]
    least = min((norm for norm in finite if norm > 0), default=0.0)
    is_log = max(finite, default=0.0) > _LOG_FROM * least > 0

    def scaled(norm: float) -> float:
        return math.log(max(norm, least)) if is_log else norm

    low, high = (end(map(scaled, finite), default=0.0) for end in (min, max))

    def bar(norms: list[float]) -> str:
        if not all(map(math.isfinite, norms)):
            return _BROKEN
        return _BARS[round((scaled(max(norms)) - low) / (high - low or 1) * (len(_BARS) - 1))]

    (first, start), (last, end) = points[0], points[-1]
    bars = markdown.code("".join(map(bar, _buckets(points))))
    change = f"{spell_number(start)} → {spell_number(end)}"
    return f"{bars} {title} {change}, calls {first:,}–{last:,}" + ", log scale" * is_log


def _norm(summary: Summary, first: Summary) -> float:
    """NaNs and infinities that were there from the start are a mask, and leave the rest a norm."""
    if summary.nan and (summary.norm is None or not first.nan):
        return math.nan
    if summary.norm is None or (summary.inf and not first.inf):
        return math.inf
    return summary.norm


def _buckets(points: list[tuple[int, float]]) -> list[list[float]]:
    """Equal stretches of steps. One with no sample repeats the sample before it."""
    steps = [step for step, _ in points]
    span = steps[-1] - steps[0] + 1
    width = min(_WIDTH, span)
    edges = [bisect.bisect_left(steps, steps[0] + span * i / width) for i in range(width + 1)]
    return [
        [norm for _, norm in points[min(start, end - 1) : end]]
        for start, end in itertools.pairwise(edges)
    ]
