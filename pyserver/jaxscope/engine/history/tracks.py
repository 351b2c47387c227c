"""One timeline as it is gathered: a column for each series, and a row of them for each step."""

import json
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaxscope.engine.ir.places import user_span
from jaxscope.engine.project import Project
from jaxscope.engine.taps import measurements, parameters, summaries
from jaxscope.engine.taps.layers import Keys
from jaxscope.engine.taps.measurements import Measurement
from jaxscope.engine.taps.summaries import FINITE, INF, MAX, MIN, NAN, NORM, SUM, ZEROS, Rows
from jaxscope.engine.taps.tap import Variable
from jaxscope.model.packing import pack, pack_bytes
from jaxscope.model.spelling import spell_types
from jaxscope.model.timelines import Loop, Series, Table, Timeline

_MAX_LEAF_SERIES = 1000
_MAX_PARTS, _MAX_PARAMETERS = 6000, 2500
_MAX_LAYERS, _MAX_ITERATIONS = 128, 16
"""So many of a variable's instances have a history."""
_KEPT_BITS = 16
"""Of a stored number's mantissa. They give four digits, and the zeros after them pack well."""

_Kind = Literal["value", "gradient", "update"]


@dataclass
class Point:
    when: tuple[int, int]
    """The serial of its call, and its iteration."""
    rows: Rows = field(default_factory=lambda: summaries.blank(0))
    """By column, as far as there were any then."""
    spelt: list[str] = field(default_factory=list)
    """By series, as JSON. Empty until it is first packed."""


@dataclass
class _Parameter:
    name: list[object]
    size: int
    columns: dict[_Kind, int] = field(default_factory=dict)


class Track:
    def __init__(
        self, name: str, project: Project, loop: Loop | None = None, lanes: int = 0
    ) -> None:
        self.name, self._project, self.loop, self._lanes = name, project, loop, lanes
        self.points: dict[int, Point] = {}
        self.parameters: set[Variable] = set()
        self.peak = 0.0, 0
        """The largest gradient of a parameter, and its step. A spike must outlast the thinning."""
        self.is_over = False
        self.columns = 0
        self._series: dict[tuple[Variable, str, bool], tuple[int, str]] = {}
        """By a leaf's path and whether it is the gradient, the column and the type."""
        self._parts: dict[tuple[Hashable, str | None, int | None], int] = {}
        self._arrays: dict[tuple[Variable, Keys], _Parameter] = {}
        self._packed: Timeline | None = None

    @property
    def series(self) -> int:
        return len(self._series)

    def record(self, steps: dict[int, tuple[int, int]], measured: Sequence[Measurement]) -> None:
        """`steps` gives each one's `when`. The measurements have axes for steps and lanes."""
        self._packed = None
        gradients = parameters.among(each.tap for each in measured if each.is_gradient)
        self.parameters.update(tap.binding.variable for tap in gradients)
        by_variable: dict[Variable, list[Measurement]] = {}
        for each in measured:
            by_variable.setdefault(each.tap.binding.variable, []).append(each)
            if each.is_gradient and each.tap in gradients:
                largest = zip(each.total[:, 0, NORM].tolist(), steps)
                self.peak = max(self.peak, *largest, key=lambda peak: peak[0])
        found = [pair for item in by_variable.items() for pair in self._columns_of(*item)]
        columns, rows = [column for column, _ in found], np.stack([rows for _, rows in found], 1)
        for (step, when), new in zip(steps.items(), rows):
            point = self.points.setdefault(step, Point(when))
            point.rows, point.spelt = self._widened(point), []
            point.rows[columns] = new

    def packed(self) -> Timeline:
        self._packed = self._packed or self._pack()
        return self._packed

    def _columns_of(
        self, variable: Variable, measured: list[Measurement]
    ) -> Iterator[tuple[int, Rows]]:
        by_series: dict[tuple[Variable, str, bool], list[Measurement]] = {}
        for each in measured:
            by_series.setdefault((variable, "", each.is_gradient), []).append(each)
            if each.tap.path and variable in self.parameters and each.tap.is_inexact:
                by_series.setdefault((variable, each.tap.path, each.is_gradient), []).append(each)
        for key, alike in by_series.items():
            if key not in self._series and (not key[1] or self.series < _MAX_LEAF_SERIES):
                container = not key[1] and alike[0].tap.binding.container
                kind = container or spell_types(each.tap.type for each in alike)
                self._series[key] = self._new_column(), kind
            if key in self._series:
                total = measurements.total_of(alike)
                yield self._series[key][0], total[:, 0]
                for lane in range(1, total.shape[1]):
                    yield from self._part(key, None, lane - 1, total[:, lane])
        if found := measurements.by_instance(measured):
            count = min(len(found.labels), _MAX_LAYERS if found.are_layers else _MAX_ITERATIONS)
            for n in np.linspace(0, len(found.labels) - 1, count).round().astype(int):
                for is_gradient, rows in found.rows.items():
                    for lane in range(rows.shape[1]):
                        part = found.labels[n], lane - 1 if lane else None, rows[:, lane, n]
                        yield from self._part((variable, "", is_gradient), *part)
        if variable in self.parameters:
            yield from self._parameter_columns(variable, measured)

    def _part(
        self, series: Hashable, label: str | None, lane: int | None, rows: Rows
    ) -> Iterator[tuple[int, Rows]]:
        if (key := (series, label, lane)) not in self._parts and len(self._parts) < _MAX_PARTS:
            self._parts[key] = self._new_column()
        if key in self._parts:
            yield self._parts[key], rows

    def _parameter_columns(
        self, variable: Variable, measured: list[Measurement]
    ) -> Iterator[tuple[int, Rows]]:
        detailed = {each.tap.keys for each in measured if each.parameter}
        for each in measured:
            tap, more = each.tap, each.parameter
            if not tap.is_inexact or (tap.keys in detailed and not more):
                continue
            kinds: dict[_Kind, Rows | None] = {
                "gradient" if each.is_gradient else "value": more.layers
                if more
                else each.total[:, :1],
                "update": more and more.updates,
            }
            layers = next(iter(kinds.values())).shape[1]  # type: ignore
            for layer in range(layers):
                if parameter := self._parameter(variable, each, layer, layers):
                    for kind, rows in kinds.items():
                        if rows is not None and rows.shape[1] == layers:
                            if kind not in parameter.columns:
                                parameter.columns[kind] = self._new_column()
                            yield parameter.columns[kind], rows[:, layer]

    def _parameter(
        self, variable: Variable, measured: Measurement, layer: int, layers: int
    ) -> _Parameter | None:
        tap, more = measured.tap, measured.parameter
        keys, kind = tap.keys, tap.type
        if more and layers > 1:
            depth = len(more.stacked_in or ())
            keys = (*keys[:depth], f"[{layer}]", *keys[depth:])
            kind = re.sub(r"\[\d+,?", "[", kind)
        if (variable, keys) not in self._arrays and len(self._arrays) < _MAX_PARAMETERS:
            site, place = variable.site, more and more.used_at
            span = (place and user_span(place, self._project)) or site.span
            name = [(site.name, *keys), kind, span.file, span.line]
            self._arrays[variable, keys] = _Parameter(name, tap.size // layers)
        return self._arrays.get((variable, keys))

    def _new_column(self) -> int:
        self.columns += 1
        return self.columns - 1

    def _widened(self, point: Point) -> Rows:
        missing = self.columns - len(point.rows)
        return np.concatenate([point.rows, summaries.blank(missing)]) if missing else point.rows

    def _pack(self) -> Timeline:
        steps = sorted(self.points)
        points = [self.points[step] for step in steps]
        rows = np.stack([self._widened(point) for point in points], 1)
        listed = list(self._series.items())
        for index, point in enumerate(points):
            unspelt = listed[len(point.spelt) :]
            point.spelt += [_spell(rows[n, index], bool(key[1])) for key, (n, _) in unspelt]
        numbers = ",".join(f"[{','.join(row)}]" for row in zip(*(p.spelt for p in points)))
        series = tuple(
            Series(
                v.site.span,
                v.site.name,
                v.site.function,
                kind,
                path,
                is_gradient,
                v in self.parameters,
            )
            for (v, path, is_gradient), (_, kind) in listed
        )
        indices: dict[Hashable, int] = {key: index for index, key in enumerate(self._series)}
        names = [[indices[key], *rest] for key, *rest in self._parts]
        with np.errstate(all="ignore"):
            parts = _table(names, _entries(rows[list(self._parts.values())]))
            arrays = self._arrays.values()
            model = _table([a.name for a in arrays], np.array([_ratios(a, rows) for a in arrays]))
        packed = pack(f"[{numbers}]")
        return Timeline(
            self.name, tuple(steps), series, packed, self.loop, self._lanes, parts, model
        )


def _spell(row: Rows, is_leaf: bool) -> str:
    if not (summary := summaries.PartialSummary.of_row(row)):
        return "null"
    numbers = [summary.norm] if summary.finite else []
    if numbers and not is_leaf:
        numbers += [summary.min, summary.max, summary.sum / summary.finite]
    # Rounding must not carry a number past the largest float.
    spelt = [f"{n:.4g}" if math.isfinite(n * 1.001) else "null" for n in numbers]
    return f"[{','.join([str(summary.nan), str(summary.inf), *spelt])}]"


def _entries(rows: Rows) -> np.ndarray:
    numbers = rows[..., [NAN, INF, NORM, MIN, MAX, SUM]]
    numbers[..., -1] /= rows[..., FINITE]
    numbers[..., 2:] = _shortened(numbers[..., 2:])
    numbers[rows[..., FINITE] == 0, 2:] = np.nan
    numbers[summaries.counts(rows) == 0] = np.nan
    return numbers


def _ratios(parameter: _Parameter, rows: Rows) -> np.ndarray:
    """A step may see the array many times, as in minibatches or lanes. These are for one."""
    norms, zeros = {}, {}
    for kind in ("value", "gradient", "update"):
        column = parameter.columns.get(kind)
        own = summaries.blank(rows.shape[1]) if column is None else rows[column]
        count = summaries.counts(own)
        norm = own[:, NORM] / np.sqrt(count / parameter.size)
        norms[kind] = np.where(own[:, FINITE] < count, np.inf, norm)
        zeros[kind] = own[:, ZEROS] / count
    ratio = np.where(norms["value"] > 0, norms["update"] / norms["value"], np.nan)
    columns = norms["value"], norms["gradient"], ratio, zeros["value"], zeros["gradient"]
    return _shortened(np.stack(columns, -1))


def _shortened(numbers: np.ndarray) -> np.ndarray:
    mantissa, exponent = np.frexp(numbers)
    return np.ldexp(np.round(mantissa * 2**_KEPT_BITS), exponent - _KEPT_BITS)


def _table(names: list[list[object]], numbers: np.ndarray) -> Table | None:
    data = numbers.astype("<f8").tobytes()
    return Table(pack(json.dumps(names)), pack_bytes(data, level=1)) if names else None
