"""Sparing the examination of calls that only hand on what they were given, as those before did."""

from collections import Counter
from dataclasses import dataclass

from jaxscope.engine.ir.program import Op
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.nans import stacked_tags
from jaxscope.engine.nans.origins import Origins, Tagged
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.records import Call, Function, Value
from jaxscope.engine.watch.reruns import Counts

_CALLS_BEFORE_SHORTCUT = 3
_MAX_SPREADS = 16
"""So many calls are examined because they have more NaNs than the one before."""


@dataclass
class _Usual:
    """The results of the latest call that was examined, and gave birth to nothing."""

    found: list[Tagged]
    counts: Counts
    markers: frozenset[Op]
    """The ops that write NaNs of the program's own."""
    own_nans: int


class PassThrough:
    """A call is spared only if its counts show nothing that the usual origins do not explain."""

    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self._handed_on: Counter[Function] = Counter()
        self.spreads = 0
        self._usual: dict[Function, _Usual] = {}

    def note(
        self,
        call: Call,
        inputs: list[Tagged],
        runner: Runner,
        counts: Counts | None,
        found: list[Tagged],
    ) -> None:
        """This call gave birth to nothing that came out of it."""
        function = call.function
        self._handed_on[function] += 1
        if counts and function.is_named and self._handed_on[function] >= _CALLS_BEFORE_SHORTCUT:
            tags = [Tagged((), each.tags) for each in found]
            births = (self.origins.trail(t).birth for f in tags if f.tags for t in f.tags.firsts)
            markers = frozenset(b.op for b in births if b.op and b.kind == "given")
            if known := self._usual.get(function):
                markers |= known.markers
            own_nans = self._own_nans(call, inputs, runner, counts, markers)
            self._usual[function] = _Usual(tags, counts, markers, own_nans)

    def alike(
        self,
        call: Call,
        inputs: list[Tagged],
        runner: Runner,
        counts: Counts,
        results: list[Value] | None,
    ) -> list[Tagged] | None:
        """The origins that its function's results usually have, unless these show more."""
        usual, births = self._usual.get(call.function), self.origins.births
        if not usual or births(f.tags for f in usual.found) != births(i.tags for i in inputs):
            return None
        for each, (_, infs_before), (nans, infs) in zip(usual.found, usual.counts, counts):
            is_explained = not (nans or infs) or (each.tags and each.tags.explains(nans, infs))
            if not is_explained or (not nans and infs > infs_before):
                return None
        has_spread = any(now[0] > before[0] for now, before in zip(counts, usual.counts))
        is_patient = call.function.is_light and self.spreads < _MAX_SPREADS
        if has_spread and is_patient and births(i.tags for i in inputs):
            self.spreads += 1
            return None
        if self._own_nans(call, inputs, runner, counts, usual.markers) > usual.own_nans:
            return None
        if results is None:
            return [Tagged((), f.tags and f.tags.of_kinds(*n)) for f, n in zip(usual.found, counts)]
        return [stacked_tags.fitted(runner, y, f.tags) for y, f in zip(results, usual.found)]

    def _own_nans(
        self,
        call: Call,
        inputs: list[Tagged],
        runner: Runner,
        counts: Counts,
        markers: frozenset[Op],
    ) -> int:
        """Those that it makes when it is given none and writes none: one that is born where a
        placeholder was would otherwise pass for that placeholder."""
        program = call.function.program
        if self.origins.births(each.tags for each in inputs):
            return 0
        has_nans = [bool(each.tags and each.tags.has_nan) for each in inputs]
        if any(has_nans) or (markers and any(nans for nans, _ in counts)):
            cleaned = [
                reruns.without_nans(each.value, runner, program.compiled) if has else each.value
                for each, has in zip(inputs, has_nans)
            ]
            if call.function.is_light and not markers and not program.has_while:
                counts = runner.count(reruns.results(call, cleaned, runner, set()))
            else:
                counts = reruns.counts(call, cleaned, runner, markers) or counts
        return sum(nans for nans, _ in counts)
