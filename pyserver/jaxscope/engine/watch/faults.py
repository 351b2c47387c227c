"""From non-finite results to findings. Runs on the examiner's thread."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.compat import early_work
from jaxscope.engine.explain import non_finite, unexamined
from jaxscope.engine.explain.non_finite import Arrival
from jaxscope.engine.ir.memory import NoRoom
from jaxscope.engine.ir.places import Place, locate, phase_of
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.nans.origins import ELEMENT_MASK, Birth, Origins, Trail
from jaxscope.engine.project import Project
from jaxscope.engine.watch.checker import has_come_out
from jaxscope.engine.watch.examiner import USUAL_SECONDS, Examiner
from jaxscope.engine.watch.findings import Findings, Follows
from jaxscope.engine.watch.history import History
from jaxscope.engine.watch.lineage import follow_reported
from jaxscope.engine.watch.records import Call, Slot, Taint
from jaxscope.engine.watch.releasing import release_all_but
from jaxscope.engine.watch.resources import Budget, Terms, attempt
from jaxscope.model.findings import Finding, Moment, Span

_MAX_TRAILS_PER_RESULT = 64
_TRACED_EARLY = (
    "it was traced before watching began, so this may be an operation of the line's derivative"
)
_NOT_EVERY_CALL = (
    "some of the calls that passed this array on were not examined, "
    "so one of them may have computed a NaN in place of the one that was written"
)

Held = tuple[Call, list[Any]]
"""A call, with its arguments."""


class Faults:
    def __init__(
        self,
        project: Project,
        findings: Findings,
        examiner: Examiner,
        on_births: Callable[[History, list[tuple[int, Finding]]], None],
    ) -> None:
        """`on_births` is told of each examination's new findings, with their calls' serials."""
        self._project, self._findings, self._examiner = project, findings, examiner
        self.on_new_nan: Callable[[Birth, int, Finding, list[Held]], None] | None = None
        """Told of an examination's first new NaN: its birth, element and finding, and its call."""
        self._on_births = on_births
        self.on_conclusion: Callable[[list[Held]], None] = lambda _: None
        """Told of the calls that gave birth to new faults, with their arguments."""
        self.may_release_arrays = False
        self._deferred: dict[Any, Slot] = {}
        self._announced: list[tuple[Taint, Finding | None]] = []
        self._under_way: tuple[History, list[Slot]] | None = None
        self._origins = Origins()
        self._reported: dict[Birth, Finding] = {}
        self.restart()

    def restart(self) -> None:
        """Forget all but the origins of the non-finite results that are still about."""
        self._budget = Budget(allowance=10.0, share=0.02)
        self._precedents: dict[Any, Taint] = {}
        self.presumed_benign = 0
        """Results that were taken for masks because earlier ones from the same place were."""
        births = self._origins.prune()
        self._reported = {b: finding for b, finding in self._reported.items() if b in births}

    def history(self, terms: Terms) -> History:
        return History(self._project, terms, self._origins)

    def examine(self, slots: list[Slot], at_exit: bool) -> None:
        follow_reported(slots)
        unexplained = [slot for slot in slots if slot.call is not None]
        history = self.history(self._examiner.terms())
        if unexplained and not self.presume_if_late(unexplained):
            try:
                self.explain(history, unexplained, may_defer=True)
            except NoRoom:
                self._defer(slots)
                return
        self.conclude(history, slots, at_exit)

    def _defer(self, slots: list[Slot]) -> None:
        """Each holds its history, so the first from a place stands for the later ones."""
        self.announce(slots)
        for slot in slots:
            first = self._deferred.setdefault(self._likeness(slot), slot)
            if first is not slot and slot.taint and slot.call:
                slot.taint.ancestor, slot.call = first.taint, None
                first.read |= slot.read

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    @property
    def has_announced(self) -> bool:
        return bool(self._announced)

    def examine_deferred(self) -> None:
        """Call this while the program stands still, and may have let go of its arrays."""
        if slots := list(self._deferred.values()):
            self._deferred = {}
            self.make_room(slots)
            history = self.history(self._examiner.terms())
            self.explain(history, [slot for slot in slots if slot.call], may_defer=False)
            self.conclude(history, slots, at_exit=True)

    def make_room(self, slots: list[Slot]) -> None:
        if self.may_release_arrays:
            release_all_but(slots)

    def announce(self, slots: list[Slot]) -> None:
        """Say that a NaN came out, whose examination has to wait. It stands for those after it."""
        taints = [
            slot.taint for slot in slots if slot.taint and slot.taint.nans and has_come_out(slot)
        ]
        for taint in taints:
            found = None if self._announced else self._origin_unknown(taint)
            if found:
                self._findings.add(found, (taint.call.serial, 0))
                guard.warn(
                    f"a NaN came out of {_describe(taint)}. There is no room to examine it "
                    "beside the program, so its line is named when that ends."
                )
            taint.is_reported = True
            self._announced.append((taint, found))
        self.on_conclusion([])

    def give_up(self, slots: list[Slot], reason: str) -> None:
        """From another thread, which cannot wait for these results' examination any longer."""
        history, under_way = self._under_way or (None, [])
        for slot in dict.fromkeys([*under_way, *slots]):
            if (taint := slot.taint) and not taint.root.tags and has_come_out(slot, True):
                taint.failure, taint.lead = reason, history.lead if history else None
                self._report_unchecked(taint)

    def conclude(self, history: History, slots: list[Slot], at_exit: bool) -> None:
        """Report what has come out, of results that have been examined."""
        known, taints = set(self._reported), {slot.taint for slot in slots}
        for taint, found in [pair for pair in self._announced if pair[0].root in taints]:
            self._announced.remove((taint, found))
            taint.is_reported = False
            if found:
                self._findings.withdraw(found)
        arrived = [
            pair
            for slot in slots
            if has_come_out(slot, at_exit)
            for pair in self._faults_in(slot, at_exit)
        ]
        told, new_nans = set(), []
        for tag, slot in sorted(
            arrived, key=lambda pair: self._origins.trail(pair[0]).birth.serial
        ):
            trail = self._origins.trail(tag)
            if (key := (trail, _excuse(slot, trail))) not in told:
                told.add(key)
                was_known = trail.birth in self._reported
                is_early = early_work.hides_its_derivatives(slot.function.jaxpr)
                self._add(tag, self._arrival(slot, trail), _TRACED_EARLY if is_early else None)
                if trail.nan and not was_known and trail.birth in self._reported:
                    new_nans.append((trail.birth, tag & ELEMENT_MASK))
        for slot in slots:
            assert slot.taint
            births = self._origins.births([slot.taint.root.tags])
            slot.taint.root.is_reported |= bool(births) and births <= self._reported.keys()
            slot.taint.is_queued = False
        self._tell_births(history, known)
        if new_nans and self.on_new_nan:
            birth, element = new_nans[0]
            held = history.birth_calls.get(birth.call.serial)
            self.on_new_nan(birth, element, self._reported[birth], [held] if held else [])
        serials = {birth.call.serial for birth in self._reported.keys() - known}
        self.on_conclusion(
            [held for serial, held in history.birth_calls.items() if serial in serials]
        )

    def _tell_births(self, history: History, known: set[Birth]) -> None:
        new = [(b.call.serial, f) for b, f in self._reported.items() if b not in known]
        # Writing a large capture is no part of the examination, and must not be cut short.
        with history.terms.deadline.paused():
            self._on_births(history, new)

    def explain(self, history: History, slots: list[Slot], may_defer: bool) -> None:
        """Give each result its tags or a reason. Raises `NoRoom` if it may be deferred."""
        self._under_way = history, slots
        try:
            with self._budget.spending():
                attempt(lambda: history.explain(slots, is_last=not may_defer))
        except CannotExamine as reason:
            if may_defer and isinstance(reason, NoRoom):
                raise
            self.fail(slots, str(reason), history.lead)
        finally:
            self._under_way = None
        self._note_precedents(slots)

    def fail(self, slots: list[Slot], reason: str, lead: Moment | None = None) -> None:
        for slot in slots:
            if slot.taint and slot.call is not None:
                slot.taint.failure, slot.taint.lead, slot.call = reason, lead, None

    def take_over(self, pairs: list[tuple[Slot, Slot]]) -> None:
        """Give each first result what the examination found for the second, which is its twin."""
        for slot, twin in pairs:
            assert slot.taint and twin.taint
            mine, known = slot.taint, twin.taint
            mine.tags, mine.failure, mine.lead, slot.call = (
                known.tags,
                known.failure,
                known.lead,
                None,
            )
            if mine.tags:
                self._origins.hold(mine.tags, mine)
        self._note_precedents([slot for slot, _ in pairs])

    def _note_precedents(self, slots: list[Slot]) -> None:
        for slot in slots:
            if slot.taint and slot.taint.failure and slot.taint.likely_ancestor:
                slot.taint.ancestor = slot.taint.likely_ancestor
            if slot.taint and slot.taint.ancestor is None:
                self._precedents[self._likeness(slot)] = slot.taint

    def presume_if_late(self, slots: list[Slot]) -> bool:
        """Whether time is short, and they have been taken for repeats."""
        return not self._budget.allows() and self.presume(slots)

    def presume(self, slots: list[Slot]) -> bool:
        """Save time by taking each result to be like the last from its place, if all have one."""
        slots = [slot for slot in slots if slot.call is not None]
        precedents = [self._precedents.get(self._likeness(slot)) for slot in slots]
        is_unlike = any(slot.taint and slot.taint.breaks_pace for slot in slots)
        if is_unlike or not precedents or not all(precedents):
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
        if (tags := taint.root.tags) is None:
            taint.failure = taint.failure or taint.root.failure
            if taint.failure and (slot.read or slot.failed_test or taint.nans):
                self._report_unchecked(taint)
            return
        for tag in tags.firsts[:_MAX_TRAILS_PER_RESULT]:
            trail = self._origins.trail(tag)
            if trail.birth.kind != "given" and (
                slot.read or slot.failed_test or self._matters_unread(slot, tag, at_exit)
            ):
                yield tag, slot

    def _matters_unread(self, slot: Slot, tag: int, at_exit: bool) -> bool:
        """Whether a result that the program never looked at is a fault all the same."""
        taint, trail = slot.taint, self._origins.trail(tag)
        assert taint and trail.birth.op
        phase = phase_of(taint.call.source.name_stack.stack, "")
        if phase.differentiated and phase.pass_ != "backward":
            return False  # A residual, or a value that `grad` throws away.
        if trail.pass_ == "backward" or not taint.is_call_heeded:
            return True
        if trail.pass_ == "tangent" and not taint.is_state:
            return False  # A residual, inside a pullback that was returned.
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
        finding = replace(finding, pass_=None) if note is _TRACED_EARLY else finding
        if birth.kind == "data" and birth.parent and birth.parent.skips_calls:
            finding = replace(finding, notes=(*finding.notes, _NOT_EVERY_CALL))
        # One mask may turn into NaN on several lines, forward and backward.
        shares_mask = birth.parent and any(
            other.parent is birth.parent and other.serial < birth.serial for other in self._reported
        )
        follows: Follows = "its function" if explanation.overflow or shares_mask else None
        if birth.kind == "data":
            follows = "any"
        if arrival and arrival.excuse:
            excused = replace(finding, severity="info", notes=(*finding.notes, arrival.excuse))
            self._findings.add(excused, (birth.call.serial, birth.serial))
        elif self._findings.add(finding, (birth.call.serial, birth.serial), follows):
            self._reported[birth] = finding

    def _arrival(self, slot: Slot, trail: Trail) -> Arrival:
        assert slot.taint
        call, function = slot.taint.call, slot.function
        if not function.is_named:
            return Arrival(self._call_span(call), None, None, None, _excuse(slot, trail))
        path, like = function.output_path(slot.index), function.matching_argument(slot.index)
        return Arrival(self._call_span(call), function.name, path, like, _excuse(slot, trail))

    def _call_span(self, call: Call) -> Span | None:
        location = locate(Place.of(call.source), None, self._project)
        return location.span or location.library

    def _report_unchecked(self, taint: Taint) -> None:
        call = taint.call
        if (span := self._call_span(call)) is None:
            return
        # An infinity may be a mask, and without its origin there is no telling.
        if taint.nans and (found := self._origin_unknown(taint)):
            taint.is_reported = self._findings.add(found, (call.serial, 0))
        reason, name = taint.failure or "", call.function.name if call.function.is_named else None
        gap = unexamined.unchecked(
            span, name, Moment(call.name, call.number), bool(taint.nans), reason
        )
        self._findings.add(gap, (call.serial, 0))

    def _origin_unknown(self, taint: Taint) -> Finding | None:
        call, function = taint.call, taint.call.function
        name, output = (
            (function.name, function.output_path(taint.index))
            if function.is_named
            else (None, None)
        )
        span, moment = self._call_span(call), Moment(call.name, call.number, output=output)
        return span and unexamined.origin_unknown(span, name, moment, taint.lead)

    def examine_failure(self, call: Call) -> None:
        """The program died of this call's run-time error, which a masked NaN may have caused."""
        history = self.history(
            self._examiner.terms((self._examiner.examine_seconds or USUAL_SECONDS) / 4)
        )
        try:
            tag = attempt(lambda: history.first_birth(call))
        except CannotExamine:
            return
        if tag is not None:
            note = "the call ended in an error; this is the first NaN in it, and the likely cause"
            known = set(self._reported)
            self._add(tag, None, note)
            self._tell_births(history, known)


def _describe(taint: Taint) -> str:
    call, path = taint.call, taint.call.function.output_path(taint.index)
    subject = unexamined.subject(call.function.name if call.function.is_named else None)
    return f"{subject} in call {call.number}" + (f", in `{path}`" if path else "")


def _excuse(slot: Slot, trail: Trail) -> str | None:
    """Why a value that came out is most likely meant to."""
    taint, birth = slot.taint, trail.birth
    assert taint and birth.op
    is_number = slot.function.out_avals[slot.index].shape == ()
    if birth.kind == "data" and birth.parent and trail.pass_ == "forward" and not taint.is_state:
        if slot.failed_test and not slot.read and not is_number:
            return "the program tests for it, and may well handle it"
        if birth.parent.name is None and taint.nans < math.prod(
            slot.function.out_avals[slot.index].shape
        ):
            return "the program wrote this NaN itself, most likely to mark a missing value"
    if birth.kind != "computed" or birth.dtype != np.float16 or np.isnan(birth.results).any():
        return None
    is_backward = phase_of(birth.call.stack + birth.op.place.full_stack, "").pass_ == "backward"
    is_skipped = slot.failed_test or (taint.is_beside_state and not taint.is_state)
    if is_backward and is_skipped:
        return "the program goes on without this gradient, as dynamic loss scaling does"
    return None
