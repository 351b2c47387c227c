"""From non-finite results to findings. Runs on the examiner's thread."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxscope.engine.examine.origins import ELEMENT_MASK, Birth, Origins, first_of_each_trail
from jaxscope.engine.examine.places import Place, locate, phase_of
from jaxscope.engine.examine.program import CannotExamine
from jaxscope.engine.explain import non_finite
from jaxscope.engine.explain.non_finite import Arrival
from jaxscope.engine.project import Project
from jaxscope.engine.watch.checker import has_come_out
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.history import History
from jaxscope.engine.watch.records import Call, Slot, Taint
from jaxscope.engine.watch.resources import Budget, attempt
from jaxscope.model.findings import Finding, Moment, Span

_MAX_TRAILS_PER_RESULT = 64


class Faults:
    def __init__(self, project: Project, findings: Findings, seconds: float) -> None:
        self._project, self._findings, self._seconds = project, findings, seconds
        self._origins = Origins()
        self._budget = Budget(allowance=10.0, share=0.02)
        self._precedents: dict[Any, Taint] = {}
        self._reported: dict[Birth, Finding] = {}
        self.presumed_benign = 0
        """Results that were taken for masks because earlier ones from the same place were."""

    def examine(self, slots: list[Slot], at_exit: bool) -> list[tuple[Call, list[Any]]]:
        """Returns the calls that gave birth to new faults, with their arguments."""
        unexplained = [slot for slot in slots if slot.call is not None]
        history = History(self._project, time.monotonic() + self._seconds, self._origins)
        known = set(self._reported)
        if unexplained and (self._budget.allows() or not self.presume(unexplained)):
            with self._budget.spending():
                self._explain(history, unexplained)
        arrived = [
            pair
            for slot in slots
            if has_come_out(slot, at_exit)
            for pair in self._faults_in(slot, at_exit)
        ]
        told = set()
        for tag, slot in sorted(
            arrived, key=lambda pair: self._origins.trail(pair[0]).birth.serial
        ):
            if (trail := self._origins.trail(tag)) not in told:
                told.add(trail)
                self._add(tag, self._arrival(slot))
        for slot in slots:
            assert slot.taint
            tags = slot.taint.tags
            births = self._origins.births([tags])
            slot.taint.is_reported |= bool(births) and births <= self._reported.keys()
            slot.taint.is_queued = False
        serials = {birth.call.serial for birth in self._reported.keys() - known}
        return [held for serial, held in history.birth_calls.items() if serial in serials]

    def _explain(self, history: History, slots: list[Slot]) -> None:
        try:
            attempt(lambda: history.explain(slots))
        except CannotExamine as reason:
            for slot in slots:
                if slot.taint and slot.call is not None:
                    slot.taint.failure, slot.call = str(reason), None
        for slot in slots:
            if slot.taint and slot.taint.ancestor is None:
                self._precedents[self._likeness(slot)] = slot.taint

    def presume(self, slots: list[Slot]) -> bool:
        """Save time by taking each result to be like the last from its place, if all have one."""
        slots = [slot for slot in slots if slot.call is not None]
        precedents = [self._precedents.get(self._likeness(slot)) for slot in slots]
        if not precedents or not all(precedents):
            return False
        repeated = set()
        for slot, precedent in zip(slots, precedents):
            assert slot.taint and precedent
            slot.taint.ancestor, slot.taint.is_presumed, slot.call = precedent, True, None
            births = self._origins.births([precedent.tags]) & self._reported.keys()
            repeated |= {(self._reported[birth], slot.taint.call.serial) for birth in births}
            if not births and (slot.taint.nans, slot.taint.infs) != (
                precedent.nans,
                precedent.infs,
            ):
                self.presumed_benign += 1
        for finding, _ in repeated:
            self._findings.repeat(finding)
        return True

    def _likeness(self, slot: Slot) -> Any:
        assert slot.taint
        call = slot.taint.call
        where = call.function.definition if call.function.is_named else self._call_span(call)
        return call.function.name, where, slot.index, bool(slot.taint.nans)

    def _faults_in(self, slot: Slot, at_exit: bool) -> Iterator[tuple[int, Slot]]:
        taint = slot.taint
        assert taint
        if taint.is_presumed:
            return
        if taint.ancestor is not None and taint.ancestor.failure is None:
            taint.failure = "it came while an earlier non-finite result was being examined"
        if taint.tags is None:
            if taint.failure and (slot.read or taint.nans):
                self._report_unchecked(taint)
            return
        for tag in first_of_each_trail(taint.tags)[:_MAX_TRAILS_PER_RESULT]:
            trail = self._origins.trail(tag)
            if trail.birth.kind != "given" and (
                slot.read or self._matters_unread(slot, tag, at_exit)
            ):
                yield tag, slot

    def _matters_unread(self, slot: Slot, tag: int, at_exit: bool) -> bool:
        """Whether a result that the program never looked at is a fault all the same."""
        taint, trail = slot.taint, self._origins.trail(tag)
        assert taint and trail.birth.op
        phase = phase_of(taint.call.source.name_stack.stack, "")
        if phase.differentiated and phase.pass_ != "backward":
            return False  # A residual, or a value that `grad` throws away.
        if trail.pass_ == "backward" or not taint.call.touched:
            return True
        location = locate(trail.birth.op.place, trail.birth.call.caller, self._project)
        is_alive = at_exit and slot.ref is not None
        return location.inside_call and (
            is_alive or (taint.is_state and trail.nan and trail.birth.kind != "data")
        )

    def _add(self, tag: int, arrival: Arrival | None, note: str | None = None) -> None:
        trail = self._origins.trail(tag)
        explanation = non_finite.explain(trail, tag & ELEMENT_MASK, arrival, self._project)
        if explanation is None:
            return
        finding, birth = explanation.finding, trail.birth
        finding = replace(finding, notes=(*finding.notes, note)) if note else finding
        # One mask may turn into NaN on several lines, forward and backward.
        shares_mask = birth.parent and any(
            other.parent is birth.parent and other.serial < birth.serial for other in self._reported
        )
        follows_faults = explanation.overflow or birth.kind == "data" or bool(shares_mask)
        if self._findings.add(finding, (birth.call.serial, birth.serial), follows_faults):
            self._reported[birth] = finding

    def _arrival(self, slot: Slot) -> Arrival:
        assert slot.taint
        call, function = slot.taint.call, slot.function
        if not function.is_named:
            return Arrival(self._call_span(call), None, None, None)
        path, like = function.output_path(slot.index), function.matching_argument(slot.index)
        return Arrival(self._call_span(call), function.name, path, like)

    def _call_span(self, call: Call) -> Span | None:
        location = locate(Place.of(call.source), None, self._project)
        return location.span or location.library

    def _report_unchecked(self, taint: Taint) -> None:
        call = taint.call
        span = self._call_span(call)
        if span is None:
            return
        what = "a NaN" if taint.nans else "an infinity"
        subject = f"`{call.function.name}`" if call.function.is_named else "this operation"
        moment = Moment(call.name, call.number)
        # An infinity may be a mask, and without its origin there is no telling.
        if taint.nans:
            found = Finding(
                "nan",
                "error",
                span,
                f"a NaN came out of {subject}, and its origin is unknown",
                moment=moment,
                notes=(f"in call {call.number}",) if call.number else (),
            )
            taint.is_reported = self._findings.add(found, (call.serial, 0))
        message = f"{what} came out of {subject}, and could not be examined: {taint.failure}"
        self._findings.add(
            Finding("unchecked", "warning", span, message, moment=moment), (call.serial, 0)
        )

    def examine_failure(self, call: Call) -> None:
        """The program died of this call's run-time error, which a masked NaN may have caused."""
        history = History(self._project, time.monotonic() + self._seconds / 4, self._origins)
        try:
            tag = attempt(lambda: history.first_birth(call))
        except CannotExamine:
            return
        if tag is not None:
            note = "the call ended in an error; this is the first NaN in it, and the likely cause"
            self._add(tag, None, note)
