"""A variable's norm over the run, as a line of text that any client can show."""

import bisect
import itertools
import math

from jaxscope.model.bars import bars
from jaxscope.model.spelling import spell_number
from jaxscope.model.tracks import Row, Track, has_broken
from jaxscope.model.values import Summary, Value
from jaxscope.server.lsp import markdown

_WIDTH = 24


def sparklines(track: Track, value: Value, layer: str | None, lane: int | None) -> str | None:
    drawn = [
        _sparkline("gradient" if series.is_gradient else "norm", track, row)
        for series, pooled in track.rows_of(value)
        if not series.path
        if sum(map(bool, row := track.narrowed(series, pooled, layer, lane))) > 1
    ]
    return markdown.lines(*drawn) or None


def _sparkline(title: str, track: Track, row: Row) -> str:
    summaries = [(step, summary) for step, summary in zip(track.steps, row) if summary]
    points = [(step, _norm(summary, summaries[0][1])) for step, summary in summaries]
    # A program may go on for long after its fault, with nothing more to show.
    while len(points) > 2 and not any(math.isfinite(norm) for _, norm in points[-2:]):
        points.pop()
    (first, start), (last, end) = points[0], points[-1]
    # The end has a mark of its own, which leaves the last bar to show the climb before it.
    heights = _highest(points) if math.isfinite(end) else [*_highest(points[:-1]), end]
    drawn, is_log = bars(heights)
    change = f"{spell_number(start)} → {spell_number(end)}"
    scale = ", log scale" * is_log
    return f"{markdown.code(drawn)} {title} {change}, {track.unit}s {first:,}–{last:,}{scale}"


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
