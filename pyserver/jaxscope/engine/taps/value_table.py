"""The numbers to show for each variable, chosen from all that the run observed."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxscope.engine.taps import measurements
from jaxscope.engine.taps.measurements import Measurement
from jaxscope.engine.taps.summaries import PartialSummary, Rows
from jaxscope.engine.taps.tap import Tap, Variable
from jaxscope.model.findings import Span
from jaxscope.model.spelling import spell_types
from jaxscope.model.values import MAX_INSTANCES, GradientStop, Instance, Leaf, Summary, Value

Rank = tuple[bool, bool, int]
"""The call that gave birth to a fault wins, then one that was differentiated, then the later."""

_MAX_INSTANCES_IN_ALL, _MIN_INSTANCES = 20_000, 16


@dataclass
class _Entry:
    rank: Rank
    call: int | None
    measured: dict[Hashable, Measurement] = field(default_factory=dict)
    """One for each place in the call where the site was passed."""


class ValueTable:
    """Each leaf of a variable has the numbers of one call: the highest in `Rank` that saw it."""

    def __init__(self) -> None:
        self._entries: dict[Variable, dict[tuple[str, bool], _Entry]] = {}
        self._values: dict[Variable, Value] = {}
        """Of the variables that have had nothing posted since they were last listed."""
        self._lock = threading.Lock()
        self.branches: list[ValueTable] = []
        """Those of the `watch()` blocks under way, which get each post too."""

    def post(self, found: Sequence[Measurement], rank: Rank, call: int | None) -> None:
        """Numbers from the same place in the same call take the place of those that it has."""
        for branch in self.branches:
            branch.post(found, rank, call)
        with self._lock:
            for each in found:
                tap, variable = each.tap, each.tap.binding.variable
                entries = self._entries.setdefault(variable, {})
                entry = entries.get((tap.path, each.is_gradient))
                if entry is None or entry.rank < rank:
                    entry = entries[tap.path, each.is_gradient] = _Entry(rank, call)
                if entry.rank == rank:
                    entry.measured[tap, each.instances[0].order] = each
                    self._values.pop(variable, None)

    def age(self) -> None:
        """Let later numbers take the place of a fault's, which a notebook's user goes on to fix."""
        with self._lock:
            for entries in self._entries.values():
                for entry in entries.values():
                    entry.rank = False, *entry.rank[1:]

    def forget(self, file: str) -> None:
        with self._lock:
            self._entries = {v: e for v, e in self._entries.items() if v.site.span.file != file}
            self._values = {}

    def magnitude(self, tap: Tap) -> float | None:
        """The largest size that the tapped value was seen to have."""
        with self._lock:
            entry = self._entries.get(tap.binding.variable, {}).get((tap.path, False))
            total = entry and _pooled(list(entry.measured.values()))
        return total.largest if total and total.finite else None

    def listed(self) -> list[Value]:
        with self._lock:
            for variable in self._entries.keys() - self._values.keys():
                self._values[variable] = _value(variable, self._entries[variable])
            values = dict(self._values)
        limit = MAX_INSTANCES
        if sum(min(len(v.instances), limit) for v in values.values()) > _MAX_INSTANCES_IN_ALL:
            sharing = sum(len(value.instances) > _MIN_INSTANCES for value in values.values())
            limit = min(max(_MAX_INSTANCES_IN_ALL // max(sharing, 1), _MIN_INSTANCES), limit)
        listed = (_finished(value, variable.note, limit) for variable, value in values.items())
        return sorted(listed, key=lambda v: (v.span.file, v.span.line, v.span.column))


def _value(variable: Variable, entries: dict[tuple[str, bool], _Entry]) -> Value:
    """If it has a note, its instances are only some of a loop's."""
    best = max(entries.values(), key=lambda entry: entry.rank)
    binding = next(iter(best.measured.values())).tap.binding
    by_leaf: dict[str, list[Measurement]] = {}
    for (path, _), entry in entries.items():
        # A function that is called with several kinds of pytree shows only the chosen call's.
        kinds = ((m.tap.binding.container, m.tap.binding.leaves) for m in entry.measured.values())
        if (binding.container, binding.leaves) in kinds:
            by_leaf.setdefault(path, []).extend(entry.measured.values())
    leaves = [
        Leaf(path, spell_types(each.tap.type for each in measured), *_value_and_grad(measured))
        for path, measured in sorted(by_leaf.items(), key=lambda item: item[1][0].tap.position)
    ]
    every = [each for measured in by_leaf.values() for each in measured]
    instances, site = _instances(every), variable.site
    return Value(
        site.span,
        site.name,
        site.role,
        site.function,
        binding.container or leaves[0].type,
        *_value_and_grad(measurements.weights(every)),
        leaves=tuple(leaves) if binding.container else (),
        call=best.call,
        note="thinned" if instances and any(each.is_thinned for each in every) else None,
        instances=instances,
        stops=_stops(by_leaf),
    )


def _stops(by_leaf: dict[str, list[Measurement]]) -> tuple[GradientStop, ...]:
    paths: dict[tuple[Span, str], list[str]] = {}
    floats = {path: own for path, own in by_leaf.items() if own[0].tap.is_inexact}
    for path, measured in sorted(floats.items(), key=lambda item: item[1][0].tap.position):
        # One that is cut off in only some layers has a gradient, pooled.
        stops = [each.stop for each in measured if each.is_gradient]
        if stops and all(stops) and (stop := stops[0]):
            paths.setdefault((Span(stop.span.file, stop.span.line), stop.message), []).append(path)
    return tuple(
        GradientStop(span, reason, tuple(own) if len(own) < len(floats) else ())
        for (span, reason), own in paths.items()
    )


def _finished(value: Value, note: str | None, limit: int) -> Value:
    instances = value.instances
    if len(instances) > limit:
        kept = np.linspace(0, len(instances) - 1, limit).round().astype(int)
        instances = tuple(instances[position] for position in kept)
    if value.note or len(instances) < len(value.instances):
        thinned = f"Its instances are thinned to {len(instances)}. The pooled numbers cover all."
        note = f"{note} {thinned}" if note else thinned
    return replace(value, note=note, instances=instances)


def _instances(measured: list[Measurement]) -> tuple[Instance, ...]:
    if (found := measurements.by_instance(measured)) is None:
        return ()
    unmeasured = [None] * len(found.labels)
    values, gradients = (
        map(_rounded, found.rows[kind]) if kind in found.rows else unmeasured
        for kind in (False, True)
    )
    return tuple(map(Instance, found.labels, values, gradients, found.types))


def _rounded(row: Rows) -> Summary | None:
    """There are many of them, and the digits past float32's would double the file."""
    if not (partial := PartialSummary.of_row(row)):
        return None
    s = partial.summary()
    low, high, mean, norm = (n and float(f"{n:.7g}") for n in (s.min, s.max, s.mean, s.norm))
    return Summary(low, high, mean, norm, s.nan, s.inf)


def _value_and_grad(measured: Sequence[Measurement]) -> tuple[Summary | None, Summary | None]:
    value, grad = (
        _pooled([m for m in measured if m.is_gradient == kind]) for kind in (False, True)
    )
    return value.summary() if value else None, grad.summary() if grad else None


def _pooled(measured: list[Measurement]) -> PartialSummary:
    return sum((PartialSummary.of_row(each.total) for each in measured), PartialSummary())
