"""A stored timeline, unpacked."""

import json
import math
from dataclasses import replace
from functools import cached_property

from jaxscope.model.findings import Span
from jaxscope.model.timelines import Series, Timeline
from jaxscope.model.values import Leaf, Summary, Value
from jaxscope.source.listings import unpack

Row = list[Summary | None]
"""A series' numbers at each step."""


class Track:
    def __init__(self, timeline: Timeline) -> None:
        self.function, self.steps = timeline.function, timeline.steps
        self._timeline = timeline

    @cached_property
    def rows(self) -> list[tuple[Series, Row]]:
        """Empty if the numbers are damaged, which leaves the rest of the run readable."""
        try:
            data = json.loads(unpack(self._timeline.numbers) or "")
            rows = [[_summary(entry) for entry in row] for row in data]
        except (ValueError, TypeError, OverflowError, RecursionError):
            return []
        steps, series = self.steps, self._timeline.series
        is_ordered = all(earlier < later for earlier, later in zip((0, *steps), steps))
        is_whole = len(rows) == len(series) and all(len(row) == len(steps) for row in rows)
        return list(zip(series, rows)) if steps and is_ordered and is_whole else []

    def rows_of(self, value: Value) -> list[tuple[Series, Row]]:
        return self._by_variable.get((value.span, value.name), [])

    def nearest(self, step: int) -> int:
        """The index of the sample, since a run that goes on drops some of those it had."""
        return min(range(len(self.steps)), key=lambda index: abs(self.steps[index] - step))

    def at(self, value: Value, index: int) -> Value | None:
        """The variable as it was at one sample, if it was observed there."""
        rows = self.rows_of(value)
        found = {(series.path, series.is_gradient): row[index] for series, row in rows}
        whole, gradient = found.get(("", False)), found.get(("", True))
        if not (whole or gradient):
            return None
        types = {series.path: series.type for series, _ in rows}
        leaves = tuple(
            Leaf(path, kind, found.get((path, False)), found.get((path, True)))
            for path, kind in types.items()
            if path
        )
        return replace(
            value, type=types[""], value=whole, grad=gradient, leaves=leaves, call=self.steps[index]
        )

    @cached_property
    def _by_variable(self) -> dict[tuple[Span, str], list[tuple[Series, Row]]]:
        grouped: dict[tuple[Span, str], list[tuple[Series, Row]]] = {}
        for series, row in self.rows:
            grouped.setdefault((series.span, series.name), []).append((series, row))
        return grouped


def has_broken(summary: Summary, first: Summary) -> bool:
    """NaNs and infinities that were there from the start are a mask, and leave the rest a norm."""
    return bool((summary.nan and not first.nan) or (summary.inf and not first.inf))


def _summary(entry: list[float] | None) -> Summary | None:
    if entry is None:
        return None
    nan, inf, *numbers = entry
    finite = [float(n) if n is not None and math.isfinite(n) else None for n in numbers]
    norm, low, high, mean = (*finite, None, None, None, None)[:4]
    return Summary(low, high, mean, norm, int(nan), int(inf))
