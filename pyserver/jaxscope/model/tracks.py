"""A stored timeline, unpacked. What is damaged is left out, and the rest stays readable."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jaxscope.model.captures import CAPTURED_CODES
from jaxscope.model.codec import decode
from jaxscope.model.findings import Finding, Moment, Span
from jaxscope.model.packing import unpack, unpack_bytes
from jaxscope.model.timelines import Series, Table, Timeline
from jaxscope.model.values import Instance, Leaf, Summary, Value, are_nested, pooled

Row = list[Summary | None]
"""A series' numbers at each step."""

PARAMETER_COLUMNS = ("norm", "grad_norm", "update_ratio", "zeros", "grad_zeros")


class Part(NamedTuple):
    instance: str | None
    lane: int | None
    position: int


class Parameter(NamedTuple):
    keys: tuple[str, ...]
    """The variable's name, and then each step into it, as in `.blocks` and `[2]`."""
    type: str
    span: Span
    rows: list[list[float | None]]
    """For each of `PARAMETER_COLUMNS`, its number at each step."""

    @property
    def name(self) -> str:
        return "".join(self.keys)


class Track:
    def __init__(self, timeline: Timeline) -> None:
        self.function, self.steps, self.loop = timeline.function, timeline.steps, timeline.loop
        self.lanes = timeline.lanes
        self.unit = "iteration" if timeline.loop else "call"
        self.is_training = timeline.parameters is not None
        self._timeline = timeline
        self._parts = _Table(timeline.parts, len(self.steps), 6)

    @cached_property
    def rows(self) -> list[tuple[Series, Row]]:
        """With all instances and lanes pooled."""
        try:
            data = json.loads(unpack(self._timeline.numbers) or "")
            rows = [[_summary(entry) for entry in row] for row in data]
        except (ValueError, TypeError, OverflowError, RecursionError):
            return []
        steps, series = self.steps, self._timeline.series
        is_ordered = all(earlier < later for earlier, later in zip((-1, *steps), steps))
        is_whole = len(rows) == len(series) and all(len(row) == len(steps) for row in rows)
        return list(zip(series, rows)) if steps and is_ordered and is_whole else []

    def rows_of(self, value: Value) -> list[tuple[Series, Row]]:
        return self._by_variable.get((value.span, value.name), [])

    def parts_of(self, series: Series) -> list[Part]:
        return self._by_series.get(series, [])

    def row_of(self, part: Part) -> Row:
        return [_summary(entry) for entry in self._parts.row(part.position)]

    def has_layer(self, series: Series, layer: str | None) -> bool:
        labels = (part.instance for part in self.parts_of(series) if part.instance)
        return layer is not None and any(are_nested(label, layer) for label in labels)

    def narrowed(self, series: Series, row: Row, layer: str | None, lane: int | None) -> Row:
        """`row`, in that layer and that lane as far as the series has them."""
        parts = self.in_lane(series, lane)
        found = [p for p in parts if layer and p.instance and are_nested(p.instance, layer)]
        found = found or [part for part in parts if part.instance is None]
        return [pooled(list(step)) for step in zip(*map(self.row_of, found))] if found else row

    def step_of(self, moment: Moment) -> int | None:
        if self.loop is None:
            return moment.call if moment.function == self.function else None
        is_in_function = moment.function in (None, self.loop.function)
        if moment.call and is_in_function and moment.loops[:1] in ((None,), (self.function,)):
            return next((self.loop.step_of(moment.call, n) for n in moment.iterations), None)
        return None

    def finding_among(self, findings: Sequence[Finding]) -> tuple[Finding | None, int | None]:
        """The first of them that was born in one of its steps, and that step."""
        for finding in findings:
            is_numeric = finding.code in CAPTURED_CODES and finding.severity != "info"
            if is_numeric and finding.moment and (step := self.step_of(finding.moment)) is not None:
                return finding, step
        return None, None

    def telling_sample(self, findings: Sequence[Finding]) -> int:
        """The index of an error's, since all is NaN after it, or else of the last."""
        step = self.finding_among([f for f in findings if f.severity == "error"])[1]
        return self.nearest(self.steps[-1] if step is None else step)

    def nearest(self, step: int) -> int:
        """The index of the sample, since a run that goes on drops some of those it had."""
        return min(range(len(self.steps)), key=lambda index: abs(self.steps[index] - step))

    def at(self, value: Value, index: int, lane: int | None = None) -> Value | None:
        """The variable as it was at one sample, if it was observed there."""
        rows = self.rows_of(value)
        found: dict[tuple[str, str | None, bool], Summary | None] = {}
        for series, row in rows:
            found[series.path, None, series.is_gradient] = row[index]
            for part in self.in_lane(series, lane):
                entry = self._parts.entry(part.position, index)
                found[series.path, part.instance, series.is_gradient] = _summary(entry)

        def both(path: str, label: str | None) -> tuple[Summary | None, Summary | None]:
            return found.get((path, label, False)), found.get((path, label, True))

        whole, gradient = both("", None)
        if not (whole or gradient):
            return None
        types = {series.path: series.type for series, _ in rows}
        labels = dict.fromkeys(label for _, label, _ in found if label and any(both("", label)))
        return replace(
            value,
            type=types[""],
            value=whole,
            grad=gradient,
            leaves=tuple(
                Leaf(path, kind, *both(path, None)) for path, kind in types.items() if path
            ),
            instances=tuple(Instance(label, *both("", label)) for label in labels),
            call=None if self.loop else self.steps[index],
        )

    @cached_property
    def parameters(self) -> list[Parameter]:
        table = _Table(self._timeline.parameters, len(self.steps), len(PARAMETER_COLUMNS))
        names = table.names(tuple[str, ...], str, str, int)
        return [
            Parameter(keys, kind, Span(file, line), list(map(list, zip(*table.row(position)))))
            for position, (keys, kind, file, line) in enumerate(names)
            if keys
        ]

    def in_lane(self, series: Series, lane: int | None) -> list[Part]:
        """What is the same in all lanes is kept once."""
        parts = self.parts_of(series)
        lane = lane if any(part.lane == lane for part in parts) else None
        return [part for part in parts if part.lane == lane]

    @cached_property
    def _by_series(self) -> dict[Series, list[Part]]:
        series, grouped = self._timeline.series, dict[Series, list[Part]]()
        for position, (index, *rest) in enumerate(self._parts.names(int, str | None, int | None)):
            if 0 <= index < len(series):
                grouped.setdefault(series[index], []).append(Part(*rest, position))  # type: ignore
        return grouped

    @cached_property
    def _by_variable(self) -> dict[tuple[Span, str], list[tuple[Series, Row]]]:
        grouped: dict[tuple[Span, str], list[tuple[Series, Row]]] = {}
        for series, row in self.rows:
            grouped.setdefault((series.span, series.name), []).append((series, row))
        return grouped


class _Table:
    """A row's numbers are read only when they are wanted."""

    def __init__(self, table: Table | None, steps: int, width: int) -> None:
        self._table, self._steps, self._entry = (
            table or Table("", ""),
            steps,
            struct.Struct(f"<{width}d"),
        )

    def names(self, *kinds: object) -> list[list]:
        try:
            listed = json.loads(unpack(self._table.names) or "")
            names = [[decode(*pair) for pair in zip(kinds, name, strict=True)] for name in listed]  # type: ignore
        except (ValueError, TypeError, RecursionError):
            return []
        return names if len(self._data) == len(names) * self._steps * self._entry.size else []

    def row(self, position: int) -> Iterator[list[float | None]]:
        return (self.entry(position, index) for index in range(self._steps))

    def entry(self, position: int, index: int) -> list[float | None]:
        offset = (position * self._steps + index) * self._entry.size
        numbers = self._entry.unpack_from(self._data, offset)
        return [None if math.isnan(n) else n if n % 1 == 0 else float(f"{n:.4g}") for n in numbers]

    @cached_property
    def _data(self) -> bytes:
        return unpack_bytes(self._table.numbers) or b""


def training_sample(
    tracks: Sequence[Track], findings: Sequence[Finding], value: Value
) -> tuple[Track, int] | None:
    """In a loop that trains, one iteration says more of a variable than all of them pooled."""
    for track in tracks:
        if track.loop and track.is_training and track.rows_of(value):
            index = track.telling_sample(findings)
            # A branch may not be taken at each step.
            return (track, index) if any(row[index] for _, row in track.rows_of(value)) else None
    return None


def has_broken(summary: Summary, first: Summary) -> bool:
    """NaNs and infinities that were there from the start are a mask, and leave the rest a norm."""
    return bool((summary.nan and not first.nan) or (summary.inf and not first.inf))


def _summary(entry: Sequence[float | None] | None) -> Summary | None:
    if entry is None:
        return None
    nan, inf, *numbers = (n if n is not None and math.isfinite(n) else None for n in entry)
    if nan is None or inf is None:
        return None
    norm, low, high, mean = (*numbers, None, None, None, None)[:4]
    return Summary(low, high, mean, norm, int(nan), int(inf))
