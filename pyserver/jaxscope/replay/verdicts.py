"""Whether a replay shows the fault gone, shows it still there, or shows neither."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from jaxscope.model.captures import Capture
from jaxscope.model.findings import Finding, Span
from jaxscope.model.replays import Replay, ReplayResult
from jaxscope.model.runs import Run
from jaxscope.replay.identity import is_same_fault, line_now, line_text
from jaxscope.source.changes import SourceChanges, StatementChange
from jaxscope.source.influence import Sources

_RUN_AGAIN = "Run the program again to find out."
_NOUNS = {
    "nan": "NaN",
    "inf": "infinity",
    "blowup": "blow-up",
    "vanish": "vanishing gradient",
    "out-of-bounds": "index out of bounds",
    "overflow": "overflow",
    "broadcast": "broadcast to a table",
    "no-gradient": "parameter that does not learn",
    "divergence": "rise of the loss",
    "precision": "loss of digits",
}
_MAX_PLACES = 3


def cannot_tell(
    capture: Capture,
    reason: str,
    at: Span | None = None,
    notes: Iterable[str] = (),
    sources: Mapping[str, str] | None = None,
) -> Replay:
    """Its report must read neither as clean nor as a fault."""
    fault = capture.findings[0]
    message = f"cannot tell whether {_spell(fault)} is gone: {reason.rstrip('.')}"
    span = at or Span(fault.span.file, fault.span.line)
    unchecked = Finding("unchecked", "warning", span, message, notes=tuple(notes))
    run = Run(capture.run, status="finished", findings=(unchecked,), sources=dict(sources or {}))
    return Replay("unknown", message, run, unchecked.notes)


class Comparison:
    def __init__(
        self,
        capture: Capture,
        now: Mapping[str, str],
        edits: SourceChanges,
        result: ReplayResult,
        control: ReplayResult | None,
    ) -> None:
        """There is a control whenever there are edits."""
        self._capture, self._now, self._result, self._control = capture, now, result, control
        self._fault = capture.findings[0]
        self._ran, self._ran_before = set(result.ran), set(control.ran if control else ())
        self._entered = {(u.span.file, u.owner) for u in edits.units if u.start in self._ran}
        self._read = frozenset().union(*(u.reads for u in edits.units if u.kind != "import"))
        stack = [self._follow(span) for span in capture.stack]
        self._sources = Sources(edits.units, stack, self._ran, result.kept)
        self._edits = [change for change in edits.changes if self._matters(change)]
        self._effective = [change for change in self._edits if self._took_effect(change)]
        self._skipped = [change for change in self._edits if not self._took_effect(change)]

    def needs_findings_of_control(self) -> bool:
        """Most often it is enough to count what the old code's results have that is not finite."""
        if faults := self._faults():
            return not all(map(self._is_captured, faults))
        return not self._result.failure and not self._is_reproduced()

    def decide(self) -> Replay:
        faults = self._faults()
        new = [fault for fault in faults if not self._is_captured(fault)]
        replay = self._verdict(next((fault for fault in faults if fault not in new), None), new)
        if replay.verdict != "unknown" or not new:
            return replay
        run = replace(self._report(), findings=(*replay.run.findings, *new))
        return replace(replay, run=run)

    def _verdict(self, old: Finding | None, new: list[Finding]) -> Replay:
        result = self._result
        if result.failure and not old:
            return self._failure()
        if result.doubts:
            return self._unknown(f"the call is not quite the program's. {' '.join(result.doubts)}")
        return self._with_fault(old) if old else self._without_fault(new)

    def _with_fault(self, first: Finding) -> Replay:
        seen = f"with the captured arguments, there is still {_spell(first, 'a')}"
        if skipped := self._skipped:
            return self._unknown(self._why_skipped(skipped), skipped[0], seen)
        if feeding := [change for change in self._effective if self._feeds(change)]:
            reason = (
                f"{_spell_edits(feeding)} may also change the call's data or initial state, "
                "which a replay takes from the capture"
            )
            return self._unknown(reason, feeding[0], seen)
        notes = []
        if not self._edits:
            notes.append("nothing that the call runs has been edited")
        elif (self._capture.number or 1) > 1:
            notes.append(
                "the old code made the arguments, so an edit that acts through earlier calls, as "
                "a smaller step does, needs a new run"
            )
        message = f"{_spell(first)} remains in {self._capture.title}"
        return Replay("remains", message, self._report(), tuple(notes))

    def _without_fault(self, new: list[Finding]) -> Replay:
        result, control = self._result, self._control
        gaps = (f for f in result.run.findings if (f.code, f.severity) == ("unchecked", "warning"))
        if gap := next(gaps, None):
            return self._unknown(gap.message)
        if not self._is_reproduced():
            if control and control.failure:
                return self._unknown(f"with the source as it ran, {control.failure}")
            return self._unknown(
                "making the call again does not reproduce it, even with the source as it ran. It "
                "may depend on a callback, on the device, or on an object that has since changed"
            )
        seen = f"with the captured arguments, there is no {_NOUNS[self._fault.code]}"
        if new and self._is_hidden_by_new_nan():
            return self._unknown("a new NaN reaches that line, and would hide it. Cure that first")
        if new:
            seen = f"with the captured arguments, {_spell(self._fault)} is not there"
        elif result.nans and not self._unreported():
            return self._unknown("a NaN still comes out of the call, and its origin is unknown")
        skipped = self._skipped
        feeding = [change for change in skipped if self._feeds(change)]
        if feeding or (skipped and not self._effective):
            return self._unknown(
                self._why_skipped(feeding or skipped), (feeding or skipped)[0], seen
            )
        if not self._effective:
            return self._unknown("it does not come every time, and no edit explains that")
        notes = [f"{_spell_edits(skipped)} did not run"] if skipped else []
        if any(map(self._feeds, self._effective)) or (self._capture.number or 1) > 1:
            notes.append("the old code made the arguments, and a new run may reach others")
        if not result.has_statistics:
            notes.append("the call is large, so the sizes of its gradients were not looked at")
        message = f"{_spell(self._fault)} is gone from {self._capture.title}"
        if new:
            message += f", but it now has {' and '.join(_spell(fault, 'a') for fault in new)}"
        return Replay("gone", message, self._report(), tuple(notes))

    def _is_hidden_by_new_nan(self) -> bool:
        """Whether the fault's line is as it was, and computes with a NaN from elsewhere."""
        place = self._follow(self._fault.span)
        if line_text(place, self._now) != line_text(self._fault.span, self._capture.sources):
            return False
        values = (v.value for v in self._result.run.values if _line(v.span) == _line(place))
        is_born_there = any(_line(fault.span) == _line(place) for fault in self._faults())
        return not is_born_there and any(value and value.nan for value in values)

    def _is_reproduced(self) -> bool:
        result, control = self._result, self._control
        if control is None or control.run.jax:
            return any(map(self._is_like_fault, control.run.findings if control else ()))
        return control.nans + control.infs > result.nans + result.infs

    def _failure(self) -> Replay:
        result, feeding = self._result, [change for change in self._edits if self._feeds(change)]
        note = f"{_spell_edits(feeding)} may change the arguments, which come from the capture"
        notes = [*[note] * bool(feeding), *result.setbacks]
        return cannot_tell(self._capture, result.failure or "", result.failed_at, notes, self._now)

    def _unknown(
        self, reason: str, edit: StatementChange | None = None, seen: str | None = None
    ) -> Replay:
        span = edit.unit.span if edit else self._follow(self._fault.span)
        span = self._follow(span) if edit and edit.is_removal else span
        notes = [*filter(None, [seen]), *self._result.setbacks]
        place = Span(span.file, span.line)
        return cannot_tell(
            self._capture, f"{reason.rstrip('.')}. {_RUN_AGAIN}", place, notes, self._now
        )

    def _why_skipped(self, skipped: list[StatementChange]) -> str:
        if feeding := [change for change in skipped if self._feeds(change)]:
            return (
                f"{_spell_edits(feeding)} cannot take effect in a replay, which takes the call's "
                "data, its initial state and the structure of its arguments from the capture"
            )
        edits = _spell_edits(skipped)
        return f"{edits} did not run, since a replay makes only {self._capture.title}"

    def _report(self) -> Run:
        unreported = self._unreported()
        note = "the program did not report this when it ran, so it may mask it later"
        findings = (
            replace(f, severity="info", notes=(*f.notes, note)) if f in unreported else f
            for f in self._result.run.findings
        )
        sources = {**self._result.run.sources, **self._now}
        return replace(self._result.run, findings=tuple(findings), sources=sources)

    def _faults(self) -> list[Finding]:
        unreported = self._unreported()
        return [
            finding
            for finding in self._result.run.findings
            if finding.severity == "error" or self._is_like_fault(finding)
            if finding not in unreported
        ]

    def _unreported(self) -> list[Finding]:
        """What came out of the old code's call too, and was no fault of the run."""
        findings = (self._control or self._result).run.findings
        if not any(map(self._capture.has, findings)):
            return []
        others = (f.span for f in findings if not self._capture.has(f) and f.severity == "error")
        lines = {_line(self._follow(span) if self._control else span) for span in others}
        return [finding for finding in self._result.run.findings if _line(finding.span) in lines]

    def _is_like_fault(self, finding: Finding) -> bool:
        codes = ("nan", "inf") if self._fault.severity == "error" else (self._fault.code,)
        return finding.code in codes and finding.severity != "info"

    def _is_captured(self, finding: Finding) -> bool:
        then = self._capture.sources
        return any(is_same_fault(old, finding, then, self._now) for old in self._capture.findings)

    def _follow(self, span: Span) -> Span:
        return line_now(span, self._capture.sources, self._now)

    def _matters(self, change: StatementChange) -> bool:
        """Printing is no cause and no cure, and a helper or an import acts where it is used."""
        unit = change.unit
        if unit.kind == "import":
            is_for_use = change.is_addition and not unit.binds.isdisjoint(self._read)
            return not (change.is_removal or is_for_use)
        if unit.kind == "output":
            return self._feeds(change) and not change.is_removal
        return not change.is_in_new_helper

    def _took_effect(self, change: StatementChange) -> bool:
        unit = change.unit
        is_old_field = unit.kind == "field" and not change.is_addition
        if is_old_field and unit.owner[-1] in self._result.classes:
            return False  # The captured instances have the old fields, with the old values.
        if not change.is_removal:
            return unit.start in self._ran
        if unit.locals and unit.start in self._ran_before:
            return (unit.span.file, unit.owner) in self._entered
        return not unit.binds.isdisjoint(self._result.recomputed)

    def _feeds(self, change: StatementChange) -> bool:
        unit = change.unit
        if "enable_x64" in unit.text:
            return True  # It runs, but the captured arrays keep their widths.
        # The lines of a removed statement now belong to others.
        return self._sources.feeds(
            replace(unit, span=Span(unit.span.file, 0)) if change.is_removal else unit
        )


def _spell(finding: Finding, article: str = "the") -> str:
    noun = _NOUNS[finding.code]
    article = "an" if article == "a" and noun[0] in "aeiou" else article
    return f"{article} {noun} at {finding.span.file}:{finding.span.line}"


def _spell_edits(edits: list[StatementChange]) -> str:
    places = list(dict.fromkeys(_places(edits)))
    more = f" and {len(places) - _MAX_PLACES} more" if len(places) > _MAX_PLACES else ""
    return f"the edit{'s' * (len(places) > 1)} at {', '.join(places[:_MAX_PLACES])}{more}"


def _places(edits: list[StatementChange]) -> Iterator[str]:
    for change in edits:
        span = change.unit.span
        yield f"{span.file}:{span.line}" + " (removed)" * change.is_removal


def _line(span: Span) -> tuple[str, int]:
    return span.file, span.line
