"""One timeline as it is gathered: a column for each series, and a row of them for each step."""

import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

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

_NO_COLUMN = -1

_Block = tuple[list[int], Rows]
"""Some columns, and their rows by step and then by column."""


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
    described: list[object]
    """Its type, and the file and the line that use it."""
    size: int
    columns: dict[str, int] = field(default_factory=dict)
    """Of its `value`, its `gradient` and its `update`."""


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
        """`steps` gives each one's `when`. For a loop, the measurements have axes for those."""
        self._packed = None
        gradients = parameters.among(each.tap for each in measured if each.is_gradient)
        self.parameters.update(tap.binding.variable for tap in gradients)
        by_variable: dict[Variable, list[Measurement]] = {}
        for each in measured:
            by_variable.setdefault(each.tap.binding.variable, []).append(each)
        totals = [
            self._by_lane(m.total)[:, 0] for m in measured if m.is_gradient and m.tap in gradients
        ]
        largest = np.array(totals)[..., NORM].max(0).tolist() if totals else ()
        self.peak = max([self.peak, *zip(largest, steps)], key=lambda peak: peak[0])
        blocks = [block for item in by_variable.items() for block in self._blocks_of(*item)]
        columns = np.array([column for own, _ in blocks for column in own])
        rows = np.concatenate([rows for _, rows in blocks], 1)[:, columns >= 0]
        for (step, when), new in zip(steps.items(), rows):
            point = self.points.setdefault(step, Point(when))
            point.rows, point.spelt = self._widened(point), []
            point.rows[columns[columns >= 0]] = new

    def packed(self) -> Timeline:
        self._packed = self._packed or self._pack()
        return self._packed

    def _by_lane(self, rows: Rows) -> Rows:
        """With axes for steps and lanes, of which a call has one each."""
        return rows if self.loop else rows[None, None]

    def _blocks_of(self, variable: Variable, measured: list[Measurement]) -> Iterator[_Block]:
        is_parameter = variable in self.parameters
        by_series: dict[tuple[Variable, str, bool], list[Measurement]] = {}
        for each in measured:
            by_series.setdefault((variable, "", each.is_gradient), []).append(each)
            if is_parameter and each.tap.path and each.tap.is_inexact:
                by_series.setdefault((variable, each.tap.path, each.is_gradient), []).append(each)
        for key, alike in by_series.items():
            if key not in self._series and (not key[1] or self.series < _MAX_LEAF_SERIES):
                container = not key[1] and alike[0].tap.binding.container
                kind = container or spell_types(each.tap.type for each in alike)
                self._series[key] = self._new_column(), kind
            if key in self._series:
                total = self._by_lane(measurements.total_of(alike))
                lanes = (self._part(key, None, lane) for lane in range(total.shape[1] - 1))
                yield [self._series[key][0], *lanes], total
        if found := measurements.by_instance(measured):
            count = min(len(found.labels), _MAX_LAYERS if found.are_layers else _MAX_ITERATIONS)
            chosen = np.linspace(0, len(found.labels) - 1, count).round().astype(int).tolist()
            for is_gradient, rows in found.rows.items():
                for lane, own in enumerate(self._by_lane(rows).swapaxes(0, 1), -1):
                    key, number = (variable, "", is_gradient), None if lane < 0 else lane
                    yield [self._part(key, found.labels[n], number) for n in chosen], own[:, chosen]
        if is_parameter:
            detailed = {each.tap.keys for each in measured if each.parameter}
            # A step may differentiate it several times, as over microbatches.
            by_columns: dict[tuple[int, ...], list[Rows]] = {}
            for each in measured:
                if each.tap.is_inexact and (each.parameter or each.tap.keys not in detailed):
                    for columns, rows in self._blocks_of_parameter(variable, each):
                        by_columns.setdefault(tuple(columns), []).append(rows)
            for columns, every in by_columns.items():
                yield (
                    list(columns),
                    summaries.pool(np.array(every), (0,)) if every[1:] else every[0],
                )

    def _part(self, series: Hashable, label: str | None, lane: int | None) -> int:
        if (key := (series, label, lane)) not in self._parts and len(self._parts) < _MAX_PARTS:
            self._parts[key] = self._new_column()
        return self._parts.get(key, _NO_COLUMN)

    def _blocks_of_parameter(self, variable: Variable, measured: Measurement) -> Iterator[_Block]:
        more, kind = measured.parameter, "gradient" if measured.is_gradient else "value"
        kinds = {kind: more.layers, "update": more.updates} if more else {kind: measured.total}
        layers = more.layers.shape[-2] if more else 1
        arrays = [self._parameter(variable, measured, layer, layers) for layer in range(layers)]
        for kind, rows in kinds.items():
            if rows is None or (more and rows.shape[-2] != layers):
                continue
            for array in (array for array in arrays if array and kind not in array.columns):
                array.columns[kind] = self._new_column()
            rows = (rows if self.loop else rows[None]) if more else self._by_lane(rows)[:, :1]
            yield [array.columns[kind] if array else _NO_COLUMN for array in arrays], rows

    def _parameter(
        self, variable: Variable, measured: Measurement, layer: int, layers: int
    ) -> _Parameter | None:
        tap, more = measured.tap, measured.parameter
        keys = tap.keys
        if more and layers > 1:
            depth = len(more.stacked_in or ())
            keys = (*keys[:depth], f"[{layer}]", *keys[depth:])
        if (variable, keys) not in self._arrays and len(self._arrays) < _MAX_PARAMETERS:
            site, place = variable.site, more and more.used_at
            span = (place and user_span(place, self._project)) or site.span
            kind = re.sub(r"\[\d+,?", "[", tap.type) if layers > 1 else tap.type
            name = [kind, span.file, span.line]
            self._arrays[variable, keys] = _Parameter(name, tap.size // layers)
        return self._arrays.get((variable, keys))

    def _parameter_names(self) -> Iterator[list[object]]:
        """Two models, as a generator and its critic, may both be called `params`."""
        counts = Counter(variable.site.name for variable in {v for v, _ in self._arrays})
        for (variable, keys), each in self._arrays.items():
            name, function = variable.site.name, variable.site.function
            yield [(f"{function}:{name}" if counts[name] > 1 else name, *keys), *each.described]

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
            ratios = np.array([_ratios(each, rows) for each in self._arrays.values()])
            model = _table(list(self._parameter_names()), ratios)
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
