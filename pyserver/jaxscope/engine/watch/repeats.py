"""Sparing the examination of calls that only hand on what they were given, as those before did."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from jaxscope.engine.ir.running import Runner
from jaxscope.engine.nans import stacks
from jaxscope.engine.nans.origins import Origins, Tagged
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.records import Call, Function
from jaxscope.engine.watch.reruns import Counts

_CALLS_BEFORE_SHORTCUT = 3


@dataclass
class _Precedent:
    found: list[Tagged]
    counts: Counts
    own_nans: int


class Repeats:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._handed_on: Counter[Function] = Counter()
        self._precedents: dict[Function, _Precedent] = {}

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
            self._precedents[function] = _Precedent(
                tags, counts, self._own_nans(call, inputs, runner, counts)
            )

    def alike(
        self,
        call: Call,
        inputs: list[Tagged],
        runner: Runner,
        counts: Counts,
        results: list[Any] | None,
    ) -> list[Tagged] | None:
        """The origins of the precedent's results, unless these show something that they did not."""
        precedent, births = self._precedents.get(call.function), self._origins.births
        if not precedent or births(f.tags for f in precedent.found) != births(
            i.tags for i in inputs
        ):
            return None
        for each, (_, infs_before), (nans, infs) in zip(precedent.found, precedent.counts, counts):
            is_explained = not (nans or infs) or (each.tags and each.tags.explains(nans, infs))
            if not is_explained or (not nans and infs > infs_before):
                return None
        if self._own_nans(call, inputs, runner, counts) > precedent.own_nans:
            return None
        if results is None:
            return [
                Tagged((), f.tags and f.tags.of_kinds(*n)) for f, n in zip(precedent.found, counts)
            ]
        return [stacks.fitted(runner, y, f.tags) for y, f in zip(results, precedent.found)]

    def _own_nans(self, call: Call, inputs: list[Tagged], runner: Runner, counts: Counts) -> int:
        """Those that it makes when it is given none: one that is born where a placeholder was
        would otherwise pass for that placeholder."""
        program = call.function.program
        if self._origins.births(each.tags for each in inputs):
            return 0
        has_nans = [bool(each.tags and each.tags.has_nan) for each in inputs]
        # With other arguments, a `while` loop may never end.
        if any(has_nans) and not program.has_while:
            cleaned = [
                reruns.without_nans(each.value, runner, program.compiled) if has else each.value
                for each, has in zip(inputs, has_nans)
            ]
            if call.function.is_light:
                counts = runner.count(reruns.results(call, cleaned, runner, set()))
            else:
                counts = reruns.counts(call, cleaned, runner) or counts
        return sum(nans for nans, _ in counts)
