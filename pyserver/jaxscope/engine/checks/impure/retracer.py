"""Deciding which suspects are faults, by tracing again. Only for a worker process."""

import itertools
import time
from dataclasses import dataclass, replace

from jaxscope.engine.checks.impure import clocks, reordering, wording
from jaxscope.engine.checks.impure.evidence import Evidence, Suspect
from jaxscope.engine.checks.impure.jaxpr_diff import Difference, JaxprSummary, summarize
from jaxscope.engine.checks.impure.observer import Observer
from jaxscope.engine.ir.places import Place
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.jax_internals.retracing import RepeatedTrace
from jaxscope.model.findings import Finding

_MAX_TRACES = 12
_SECONDS_FOR_MORE_TRACES = 2.0
_MAX_SETS = 4
_EFFECTS = ("generator", "iterator", "counter", "container", "store")
_NEED_A_DIFFERENCE = ("clock", "entropy")
_SAME_WITHIN_A_PROCESS = ("calendar", "hash")


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    baseline: JaxprSummary | None = None
    """What tracing gives as long as nothing changes, if it is always the same."""


@dataclass(frozen=True)
class Attempt:
    evidence: Evidence | None
    summary: JaxprSummary


def without_second_trace(evidence: Evidence) -> list[Finding]:
    """Only what is evidently a fault."""
    return [
        wording.finding(suspect, evidence.function)
        for suspect in evidence.suspects
        if suspect.is_evident and (suspect.flows or suspect.kind in (*_EFFECTS, "tracer"))
    ]


class Retracer:
    def __init__(self, observer: Observer, repeat: RepeatedTrace) -> None:
        self._observer, self._repeat = observer, repeat
        self._attempts = itertools.count(1)
        self._clocks: list[clocks.Binding] = []

    def summary_now(self) -> JaxprSummary:
        with traces.past_the_caches(next(self._attempts)):
            return summarize(self._repeat())

    def judge(self, first: Attempt, is_exact: bool = True) -> Verdict:
        """Unless it `is_exact`, what is traced here may differ from `first` through no fault."""
        evidence = first.evidence
        assert evidence
        self._clocks = evidence.clocks
        second = self._again()
        if second.evidence is None:
            # JAX keeps a derivative's rule once it has been traced.
            return Verdict(without_second_trace(evidence))
        is_exact &= not any(suspect.kind in ("set", "hash") for suspect in evidence.suspects)
        is_unlike = not is_exact and first.summary.digest != second.summary.digest
        if is_unlike:
            first, second = Attempt(evidence, second.summary), self._again()
        faults, difference = self._compare(first, second)
        if difference and not any(map(_explains, faults)):
            # The first trace may have used an inner function's older trace, or have set a flag.
            third = self._again()
            later, lasting = self._compare(second, third)
            if lasting is None:
                faults += [s for s in evidence.suspects if s.kind in _EFFECTS and s.flows][:1]
            else:
                difference = lasting
                faults += [*filter(_explains, later)] or [self._unknown(second, third, lasting)]
        culprit = next(filter(_explains, faults), None)
        findings = [
            wording.finding(fault, evidence.function, difference if fault is culprit else None)
            for fault in faults
        ]
        is_excused = any(s.flows and s.kind != "set" and s not in faults for s in evidence.suspects)
        if is_excused and (is_unlike or difference) and not culprit:
            name, definition = evidence.function, evidence.definition
            findings.append(wording.not_traced_twice(name, definition, wording.NOT_EXACT))
        if difference and culprit:
            sets = [suspect for suspect in evidence.suspects if suspect.iterated]
            return Verdict([*findings, *without_second_trace(replace(evidence, suspects=sets))])
        return Verdict([*findings, *self._try_sets(evidence, second)], second.summary.as_data())

    def _again(self) -> Attempt:
        attempt = next(self._attempts)
        with (
            traces.past_the_caches(attempt),
            clocks.shifted(attempt, self._clocks),
            self._observer.observing(self._repeat.request()) as trace,
        ):
            traced = self._repeat()
        return Attempt(trace.observation and trace.observation.evidence, summarize(traced))

    def _compare(self, one: Attempt, other: Attempt) -> tuple[list[Suspect], Difference | None]:
        difference = one.summary.difference(other.summary)
        if not (one.evidence and other.evidence):
            return [], difference
        # A memo is filled, and a seed is set, to the same effect however often it is done.
        again = {suspect.key for suspect in other.evidence.suspects}
        suspects = [
            suspect
            for suspect in one.evidence.suspects
            if suspect.kind == "tracer" or (suspect.key in again and suspect.kind != "set")
        ]
        if difference is None and any(s.flows and _explains(s) for s in suspects):
            difference = self._seek_difference(one.summary)
        return [suspect for suspect in suspects if _stands(suspect, difference)], difference

    def _seek_difference(self, summary: JaxprSummary) -> Difference | None:
        """A coin may fall the same way twice, and a counter may be far from its threshold."""
        started = time.thread_time()
        for tries in range(_MAX_TRACES - 2):
            if tries > 1 and time.thread_time() - started > _SECONDS_FOR_MORE_TRACES:
                break
            try:
                if difference := summary.difference(self._again().summary):
                    return difference
            except Exception:
                break  # An iterator has run out.
        return None

    def _try_sets(self, evidence: Evidence, usual: Attempt) -> list[Finding]:
        findings = []
        sets = sorted((s for s in evidence.suspects if s.iterated), key=lambda s: not s.is_evident)
        for position, suspect in enumerate(sets):
            assert suspect.iterated
            difference, was_reversed = None, []
            if position < _MAX_SETS:
                with reordering.reversing(*suspect.iterated) as was_reversed:
                    difference = usual.summary.difference(self._again().summary)
            if difference if was_reversed else suspect.is_evident and suspect.flows:
                findings.append(wording.finding(suspect, evidence.function, difference))
        return findings

    def _unknown(self, one: Attempt, other: Attempt, difference: Difference) -> Suspect:
        """The state is a library's. It enters at the first statement to bind another value."""
        assert one.evidence
        pairs = zip(one.evidence.values, other.evidence.values if other.evidence else ())
        timers = {s.span.line for s in one.evidence.suspects if s.kind == "clock"}
        unequal = (a[0] for a, b in pairs if a[0] == b[0] and a[1] != b[1])
        frames = Place.of(difference.source).frames() if difference.source else ()
        used = (self._observer.files.locate(*frame) for frame in frames)
        spans = itertools.chain((s for s in unequal if s.line not in timers), filter(None, used))
        return Suspect("unknown", next(spans, one.evidence.definition), "", flows=True)


def _stands(suspect: Suspect, difference: Difference | None) -> bool:
    """Whether something that both traces did is a fault."""
    if suspect.kind in _SAME_WITHIN_A_PROCESS:
        return suspect.flows and suspect.is_evident
    return suspect.kind not in _NEED_A_DIFFERENCE or (suspect.flows and difference is not None)


def _explains(suspect: Suspect) -> bool:
    """Whether it would account for a difference between two traces."""
    if suspect.kind in ("tracer", *_SAME_WITHIN_A_PROCESS):
        return False
    return suspect.flows or suspect.kind in ("generator", "iterator")
