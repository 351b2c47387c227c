"""A run's history as flat records, for a spreadsheet or a logger."""

import math
from collections.abc import Iterator
from typing import TypedDict

from jaxscope.model.findings import Span
from jaxscope.model.runs import Run
from jaxscope.model.timelines import Series
from jaxscope.model.tracks import PARAMETER_COLUMNS, Row, Track, has_broken
from jaxscope.model.values import Summary

_STATISTICS = ("min", "max", "mean", "norm", "grad_norm")


class Record(TypedDict):
    """One variable at one step. Once it has turned to NaN or infinity, so have its numbers."""

    function: str
    """Whose calls, or whose iterations as a loop's body, are the steps."""
    step: int
    file: str
    line: int
    name: str
    instance: str
    """A layer's label, a `vmap` lane, or both. Empty for all of them pooled."""
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    grad_norm: float | None


def records(run: Run) -> Iterator[Record]:
    """A variable that is on no timeline has the one step that was examined."""
    tracks = list(map(Track, run.timelines))
    for track in tracks:
        yield from (record for _, record in _of_track(track))
    for value in run.values:
        if not any(track.rows_of(value) for track in tracks):
            for label, each in (("", value), *((each.label, each) for each in value.instances)):
                own = (_numbers(summary, summary) for summary in (each.value, each.grad))
                yield _record(value.function, value.call or 1, value.span, value.name, label, *own)


def metrics(run: Run) -> dict[int, dict[str, float]]:
    """By step of its main timeline, each number under a name such as `loss/h:12/grad_norm`."""
    found: dict[int, dict[str, float]] = {}
    for track in map(Track, run.timelines[:1]):
        found = {step: {} for step in track.steps}
        for series, record in _of_track(track):
            parts = series.function, f"{series.name}:{series.span.line}", record["instance"]
            name = "/".join(filter(None, parts))
            numbers = {} if series.path else {f"{name}/{key}": record[key] for key in _STATISTICS}
            found[record["step"]] |= {key: n for key, n in numbers.items() if n is not None}
        for parameter in track.parameters:
            for column, row in zip(PARAMETER_COLUMNS, parameter.rows):
                for step, number in zip(track.steps, row):
                    found[step] |= {} if number is None else {f"{parameter.name}/{column}": number}
    return found


def _of_track(track: Track) -> Iterator[tuple[Series, Record]]:
    pairs: dict[tuple[Span, str, str], tuple[Series, dict[bool, list[_Numbers]]]] = {}
    for series, pooled in track.rows:
        rows: dict[str, Row] = {"": pooled}
        for part in track.parts_of(series):
            lane = None if part.lane is None else f"lane {part.lane}"
            rows[", ".join(filter(None, (lane, part.instance)))] = track.row_of(part)
        for label, row in rows.items():
            first = next(filter(None, row), None)
            _, both = pairs.setdefault(
                (series.span, series.name + series.path, label), (series, {})
            )
            both[series.is_gradient] = [_numbers(summary, first) for summary in row]
    for index, step in enumerate(track.steps):
        for (span, name, label), (series, both) in pairs.items():
            value, grad = (both[kind][index] if kind in both else None for kind in (False, True))
            if value or grad:
                yield series, _record(track.function, step, span, name, label, value, grad)


_Numbers = tuple[float | None, ...] | None


def _numbers(summary: Summary | None, first: Summary | None) -> _Numbers:
    if summary is None or first is None:
        return None
    if summary.norm is None or has_broken(summary, first):
        return (math.nan if summary.nan else math.inf,) * 4
    return summary.min, summary.max, summary.mean, summary.norm


def _record(
    function: str, step: int, span: Span, name: str, label: str, value: _Numbers, grad: _Numbers
) -> Record:
    fields = function, step, span.file, span.line, name, label, *(value or [None] * 4)
    return Record(**dict(zip(Record.__annotations__, (*fields, grad and grad[-1]))))  # type: ignore
