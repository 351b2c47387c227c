"""From non-finite results to findings. Runs on the examiner's thread."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxscope.engine import guard
from jaxscope.engine.ir import decisions
from jaxscope.engine.ir.memory import OutOfMemory
from jaxscope.engine.ir.places import Place, locate, phase_of
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.jax_internals import early_work
from jaxscope.engine.nans.explanation import non_finite, unexamined
from jaxscope.engine.nans.explanation.non_finite import Arrival
from jaxscope.engine.nans.origins import ELEMENT_MASK, Birth, Origins, Tags, Trail
from jaxscope.engine.project import Project
from jaxscope.engine.watch import intent
from jaxscope.engine.watch.checker import has_come_out
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.examiner import USUAL_SECONDS, Examiner
from jaxscope.engine.watch.findings import Findings, Follows
from jaxscope.engine.watch.lineage import follow_reported
from jaxscope.engine.watch.lookalikes import Lookalikes
from jaxscope.engine.watch.pass_through import PassThrough
from jaxscope.engine.watch.records import Call, Failure, Function, Held, Slot, StandIn, Taint
from jaxscope.engine.watch.releasing import release_all_but
from jaxscope.engine.watch.resources import Budget, Limits, attempt
from jaxscope.engine.watch.roll_forward import NOT_REPRODUCED, RollForward
from jaxscope.engine.watch.unexplained import describe, origin_unknown, span_of, unchecked
from jaxscope.model.findings import Finding, Moment

_MAX_TRAILS_PER_RESULT = 64
_MAX_HELD_FIRSTS = 4
_TRACED_EARLY = (
    "it was traced before watching began, so this may be an operation of the line's derivative"
)
_NOT_EVERY_CALL = (
    "some of the calls that passed this array on were not examined, "
    "so one of them may have computed a NaN in place of the one that was written"
)


_Line = tuple[str, int] | None


@dataclass(eq=False)
class _First:
    """The first birth on a line that reached a result which the program dropped."""

    tag: int
    held: Held | None


class Faults:
    """A birth is reported once, and only after a result that it spoilt has come out."""

    def __init__(
        self, project: Project, findings: Findings, examiner: Examiner, events: Events
    ) -> None:
        self._project, self._findings, self._examiner = project, findings, examiner
        self._events = events
        self.may_release_arrays = False
        self.lookalikes = Lookalikes(project)
        self._announced: list[tuple[Taint, Finding | None]] = []
        self._under_way: tuple[RollForward, list[Slot]] | None = None
        self._origins = Origins()
        self._reported: dict[Birth, Finding] = {}
        self.restart()

    def restart(self) -> None:
        """Forget all but the origins of the non-finite results that are still about."""
        self._budget = Budget(allowance=10.0, share=0.02)
        self.lookalikes.restart()
        self._pass_through = PassThrough(self._origins)
        self._dated: set[tuple[Function, int]] = set()
        self._firsts: dict[tuple[Function, int, _Line], _First] = {}
        self.first_error: int | None = None
        """The serial of the earliest call that gave birth to one."""
        self.presumed_benign = 0
        """Results that were taken for masks because earlier ones from the same place were."""
        births = self._origins.prune()
        self._reported = {b: finding for b, finding in self._reported.items() if b in births}

    def history(self, limits: Limits) -> RollForward:
        self._pass_through.spreads = 0
        return RollForward(self._project, limits, self._pass_through)

    def examine(self, slots: list[Slot], at_exit: bool) -> None:
        follow_reported(slots)
        unexplained = [slot for slot in slots if slot.call is not None]
        history = self.history(self._examiner.limits())
        if unexplained := self.presume_if_late(unexplained):
            try:
                self.explain(history, unexplained, may_defer=True)
            except OutOfMemory:
                self.announce(slots)
                for slot in slots:
                    self.lookalikes.defer(slot)
                return
        self.conclude(history, slots, at_exit)

    @property
    def has_deferred(self) -> bool:
        return self.lookalikes.has_deferred

    @property
    def has_deferred_state(self) -> bool:
        return any(taint.is_state for taint, _ in self._announced)

    @property
    def has_announced(self) -> bool:
        return bool(self._announced)

    def examine_deferred(self) -> None:
        """Call this while the program stands still, and may have let go of its arrays."""
        if slots := self.lookalikes.take_deferred():
            self.make_room(slots)
            history = self.history(self._examiner.limits())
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
            found = None if self._announced else origin_unknown(taint, self._project)
            if found:
                self._findings.add(replace(found, pending=True), (taint.call.serial, 0))
                guard.interject(
                    f"jaxscope: {describe(taint)}. There is no room to examine it "
                    "beside the program, so its line is named when that ends."
                )
            taint.verdict.is_reported = True
            self._announced.append((taint, found))
        self._events.examination_ended.emit([])

    def give_up(self, slots: list[Slot], reason: str) -> None:
        """From another thread, which cannot wait for these results' examination any longer."""
        history, under_way = self._under_way or (None, [])
        for slot in dict.fromkeys([*under_way, *slots]):
            if (taint := slot.taint) and not taint.tags and has_come_out(slot, True):
                failure = Failure(reason, history.first_seen if history else None)
                taint.verdict.explanation = taint.verdict.explanation or failure
                self._report_unchecked(taint, failure)

    def conclude(self, history: RollForward, slots: list[Slot], at_exit: bool) -> None:
        """Report what has come out, of results that have been examined."""
        known, taints = set(self._reported), {slot.taint for slot in slots}
        for taint, found in [pair for pair in self._announced if pair[0].root in taints]:
            self._announced.remove((taint, found))
            taint.verdict.is_reported = False
            if found:
                self._findings.withdraw(found)
        arrived = [
            (each, slot)
            for slot in slots
            if has_come_out(slot, at_exit)
            for tag in self._faults_in(slot, at_exit)
            for each in (self._first_like(tag, slot, history), tag)
        ]
        told, new_nans = set(), []
        for tag, slot in sorted(
            arrived, key=lambda pair: self._origins.trail(pair[0]).birth.serial
        ):
            trail = self._origins.trail(tag)
            arrival = self._arrival(slot, trail)
            if (key := (trail, arrival.excuse)) not in told:
                told.add(key)
                was_known = trail.birth in self._reported
                is_early = early_work.hides_its_derivatives(slot.function.jaxpr)
                assert slot.taint
                self._add(tag, arrival, _TRACED_EARLY if is_early else slot.taint.note)
                if trail.nan and not was_known and trail.birth in self._reported:
                    new_nans.append((trail.birth, tag & ELEMENT_MASK))
        for slot in slots:
            assert slot.taint
            births = self._origins.births([slot.taint.tags])
            if births and births <= self._reported.keys():
                slot.taint.root.verdict.is_reported = True
        self._tell_births(history, known)
        if new_nans:
            birth, element = new_nans[0]
            held = history.birth_calls.get(birth.call.serial)
            self._events.new_nan.emit(birth, element, self._reported[birth], [held] if held else [])
        serials = {birth.call.serial for birth in self._reported.keys() - known}
        self._events.examination_ended.emit(
            [held for serial, held in history.birth_calls.items() if serial in serials]
        )

    def _first_like(self, tag: int, slot: Slot, history: RollForward) -> int:
        """A fault may go on for long in results that are dropped, before one of them is read."""
        birth = self._origins.trail(tag).birth
        first = self._firsts.get((slot.function, slot.index, self._line_of(birth)))
        earlier = first and self._origins.trail(first.tag).birth
        if not first or not earlier or earlier.call.serial >= birth.call.serial:
            return tag
        if first.held:
            history.birth_calls = {earlier.call.serial: first.held, **history.birth_calls}
        return first.tag

    def _line_of(self, birth: Birth) -> _Line:
        span = birth.op and locate(birth.op.place, birth.call.caller, self._project).span
        return span and (span.file, span.line)

    def _note_firsts(self, history: RollForward, slots: list[Slot]) -> None:
        dropped = (
            s for s in slots if s.taint and not (s.reading.is_read or s.used or s.taint.is_state)
        )
        found = [(call.function, index, tags) for call, index, tags in history.earlier]
        found += [
            (s.function, s.index, tags) for s in dropped if s.taint and (tags := s.taint.tags)
        ]
        for function, index, tags in found:
            for tag in tags.firsts[:_MAX_TRAILS_PER_RESULT] if function.is_named else ():
                birth = self._origins.trail(tag).birth
                if (
                    birth.kind != "given"
                    and (key := (function, index, self._line_of(birth))) not in self._firsts
                ):
                    has_room = function.is_light and len(self._firsts) < _MAX_HELD_FIRSTS
                    held = history.birth_calls.get(birth.call.serial) if has_room else None
                    self._firsts[key] = _First(tag, held)
                    self._origins.hold(Tags((tag,)), self._firsts[key])

    def _tell_births(self, history: RollForward, known: set[Birth]) -> None:
        new = [(b.call.serial, f) for b, f in self._reported.items() if b not in known]
        # Writing a large capture is no part of the examination, and must not be cut short.
        with history.limits.deadline.paused():
            self._events.births_found.emit(history, new)

    def explain(self, history: RollForward, slots: list[Slot], may_defer: bool) -> None:
        """Give each result its tags or a reason. Raises `OutOfMemory` if it may be deferred."""
        self._under_way = history, slots
        beside = (s for s in slots if s.taint and s.taint.is_beside_state)
        undated = [slot for slot in beside if (slot.function, slot.index) not in self._dated]
        try:
            with self._budget.spending():
                attempt(lambda: history.explain(slots, not may_defer, undated))
        except CannotExamine as reason:
            if may_defer and isinstance(reason, OutOfMemory):
                raise
            self.fail(slots, str(reason), history.first_seen)
        finally:
            self._under_way = None
        self._dated.update((slot.function, slot.index) for slot in undated)
        self._note_firsts(history, slots)
        self._note_examined(slots)

    def fail(self, slots: list[Slot], reason: str, first_seen: Moment | None = None) -> None:
        for slot in slots:
            if slot.taint and slot.call is not None:
                slot.explain(Failure(reason, first_seen))

    def take_over(self, pairs: list[tuple[Slot, Slot]]) -> None:
        """Give each first result what the examination found for the second, which is its twin."""
        for slot, twin in pairs:
            assert slot.taint and twin.taint
            slot.explain(twin.taint.verdict.explanation or Failure(NOT_REPRODUCED))
            if tags := slot.taint.tags:
                self._origins.hold(tags, slot.taint)
        self._note_examined([slot for slot, _ in pairs])

    def _note_examined(self, slots: list[Slot]) -> None:
        for slot in slots:
            assert slot.taint
            verdict = slot.taint.verdict
            if type(verdict.explanation) is Failure and verdict.fallback:
                verdict.explanation = StandIn(verdict.fallback)
            if type(verdict.explanation) is not StandIn:
                self.lookalikes.note_examined(slot)

    def presume_if_late(self, slots: list[Slot]) -> list[Slot]:
        """Returns those that are left to examine."""
        is_late = not self._budget.allows()
        self.presume([s for s in slots if is_late or intent.passed_over(s, self._project)])
        return [slot for slot in slots if slot.call is not None]

    def presume(self, slots: list[Slot]) -> None:
        """Save time by taking each result that has a lookalike to be like it."""
        repeated = set()
        for slot in (slot for slot in slots if slot.call):
            may_hide_fault, taint = self.lookalikes.presume(slot), slot.taint
            if taint and taint.is_presumed:
                reported = self._origins.births([taint.tags]) & self._reported.keys()
                repeated |= {(self._reported[birth], taint.call.serial) for birth in reported}
                self.presumed_benign += may_hide_fault and not reported
        for finding, _ in repeated:
            self._findings.repeat(finding)

    def _faults_in(self, slot: Slot, at_exit: bool) -> Iterator[int]:
        taint = slot.taint
        assert taint
        if (tags := taint.tags) is None:
            matters = (slot.reading.is_seen or taint.nans) and not taint.is_presumed
            if (
                (failure := taint.failure)
                and matters
                and not intent.passed_over(slot, self._project)
            ):
                is_own = taint.root is taint
                self._report_unchecked(taint, failure if is_own else Failure(failure.reason))
            return
        for tag in tags.firsts[:_MAX_TRAILS_PER_RESULT]:
            trail = self._origins.trail(tag)
            if trail.birth.kind != "given" and (
                slot.reading.is_seen or intent.matters_unread(slot, trail, at_exit, self._project)
            ):
                yield tag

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
            self.first_error = min(self.first_error or birth.call.serial, birth.call.serial)

    def _arrival(self, slot: Slot, trail: Trail) -> Arrival:
        assert slot.taint
        call, index, excuse = slot.taint.call, slot.index, intent.excuse(slot, trail, self._project)
        if sinks := call.function.sinks:
            sink, operand = sinks[index]
            effect = decisions.effect_of(sink) if operand is None else "left through this callback"
            span = locate(sink.place, Place.of(call.source), self._project).span
            return Arrival(span, None, None, None, excuse, effect)
        # A spoilt state makes every result of the next call NaN, but it came out of this one.
        first, position = trail.birth.came_out or (call, index)
        is_derivative = phase_of(first.source.name_stack.stack, "").differentiated
        if first.serial < call.serial and first.function.is_named and not is_derivative:
            call, index = first, position
        function = call.function
        if not function.is_named:
            return Arrival(span_of(call, self._project), None, None, None, excuse)
        path, like = function.output_path(index), function.matching_argument(index)
        return Arrival(span_of(call, self._project), function.name, path, like, excuse)

    def _report_unchecked(self, taint: Taint, failure: Failure) -> None:
        order = taint.call.serial, 0
        # An infinity may be a mask, and without its origin there is no telling.
        if taint.nans and (found := origin_unknown(taint, self._project, failure.first_seen)):
            taint.verdict.is_reported = self._findings.add(found, order)
        if gap := unchecked(taint, self._project, failure.reason):
            self._findings.add(gap, order)

    def examine_failure(self, call: Call) -> None:
        """The program died of this call's run-time error, which a masked NaN may have caused."""
        taints = (x.taint for x in call.sources if x.taint and x.taint.nans)
        births = self._origins.births(taint.tags for taint in taints) & self._reported.keys()
        if birth := min(births, key=lambda birth: birth.serial, default=None):
            subject = unexamined.subject(call.function.own_name)
            later = f"call {call.number} of {subject}" if call.name else subject
            note = (
                f"{later} was given this NaN and ended in an error, of which it is the likely cause"
            )
            self._findings.add_note(self._reported[birth], note)
            return
        history = self.history(
            self._examiner.limits((self._examiner.examine_seconds or USUAL_SECONDS) / 4)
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
