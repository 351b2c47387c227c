"""A variable's norm over the run, as a line of text that any client can show."""

import bisect
import itertools
import math
from collections.abc import Sequence

from jaxscope.model.spelling import spell_number
from jaxscope.model.tracks import Row, Track, has_broken
from jaxscope.model.values import Summary, Value
from jaxscope.server.lsp import markdown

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
    (first, start), (last, end) = points[0], points[-1]
    # The end has a mark of its own, which leaves the last bar to show the climb before it.
    heights = _highest(points) if math.isfinite(end) else [*_highest(points[:-1]), end]
    bars, is_log = _bars(heights)
    change = f"{spell_number(start)} → {spell_number(end)}"
    scale = ", log scale" * is_log
    return f"{markdown.code(bars)} {title} {change}, calls {first:,}–{last:,}{scale}"


def _bars(heights: list[float]) -> tuple[str, bool]:
    """And whether their scale is logarithmic."""
    finite = [height for height in heights if math.isfinite(height)] or [0.0]
    least = min((height for height in finite if height > 0), default=0.0)
    # The last leap before an overflow would flatten all the rest.
    top = min(max(finite), _LOG_FROM * max(finite[:-1], default=0.0) or math.inf)
    is_log = max(finite) > _LOG_FROM * least > 0

    def scaled(height: float) -> float:
        return math.log(min(max(height, least), top)) if is_log else height

    low, high = scaled(min(finite)), scaled(max(finite))
    levels = ((scaled(height) - low) / (high - low or 1) * (len(_BARS) - 1) for height in heights)
    return "".join(
        _BARS[round(level)] if math.isfinite(height) else _BROKEN
        for height, level in zip(heights, levels)
    ), is_log


def _norm(summary: Summary, first: Summary) -> float:
    if summary.norm is not None and not has_broken(summary, first):
        return summary.norm
    return math.nan if summary.nan and (summary.norm is None or not first.nan) else math.inf


def _highest(points: list[tuple[int, float]]) -> list[float]:
    """In equal stretches of steps. One with no sample repeats the sample before it."""
    steps, norms = zip(*points)
    span = steps[-1] - steps[0] + 1
    width = min(_WIDTH, span)
    edges = [bisect.bisect_left(steps, steps[0] + span * i / width) for i in range(width + 1)]
    return [
        max(norms[min(start, end - 1) : end], key=lambda norm: (math.isnan(norm), norm))
        for start, end in itertools.pairwise(edges)
    ]
