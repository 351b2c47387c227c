"""A run's findings: one for each mistake, the most important first."""

import threading
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxscope.engine.project import Project
from jaxscope.model.findings import SEVERITIES, Finding, Related
from jaxscope.source.settings import Settings
from jaxscope.source.silencing import is_silenced

Follows = Literal["its function", "any"] | None
"""Which earlier faults readily cause a finding: one overflow in a step brings on others, and a NaN
that left for NumPy comes back as bad data."""

_MAX_RELATED = 8
_MAX_COUNTED_CALLS = 10_000


@dataclass
class _Entry:
    finding: Finding
    order: tuple[int, int]
    follows: Follows
    calls: set[int] = field(default_factory=set)
    repeats: int = 0


class Findings:
    """There is at most one for each code and line, and a branch has those since it began."""

    def __init__(self, project: Project, settings: Settings) -> None:
        self._project, self._settings = project, settings
        self.branches: list[Findings] = []
        """Those of the tests, cells and `watch()` blocks under way, which get each finding too."""
        self._entries: dict[tuple[str, str, int], _Entry] = {}
        self._lock = threading.Lock()

    def add(self, finding: Finding, order: tuple[int, int], follows: Follows = None) -> bool:
        """Returns False if the user has silenced it.

        `order` is its call's serial, then its place in the call.
        """
        text = self._project.text(finding.span.file)
        if finding.code in self._settings.ignore or is_silenced(text, finding.span, finding.code):
            return False
        with self._lock:
            entry = self._entries.setdefault(_key(finding), _Entry(finding, order, follows))
            if _is_better(finding, order, entry):
                entry.finding, entry.order, entry.follows = (
                    finding,
                    order,
                    follows,
                )
            if len(entry.calls) < _MAX_COUNTED_CALLS:
                entry.calls.add(order[0])
            else:
                entry.repeats += 1
        for branch in self.branches:
            branch.add(finding, order, follows)
        return True

    def repeat(self, finding: Finding) -> None:
        with self._lock:
            if entry := self._entries.get(_key(finding)):
                entry.repeats += 1
        for branch in self.branches:
            with branch._lock:
                # Its first occurrence may have come before the branch began.
                order = entry.order if entry else (0, 0)
                mine = branch._entries.setdefault(_key(finding), _Entry(finding, order, None))
                mine.repeats += 1

    def add_note(self, finding: Finding, note: str) -> None:
        with self._lock:
            if entry := self._entries.get(_key(finding)):
                entry.finding = replace(entry.finding, notes=(*entry.finding.notes, note))
        for branch in self.branches:
            branch.add_note(finding, note)

    def withdraw(self, finding: Finding) -> None:
        with self._lock:
            self._entries.pop(_key(finding), None)
        for branch in self.branches:
            branch.withdraw(finding)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def listed(self) -> tuple[Finding, ...]:
        with self._lock:
            entries = sorted(
                self._entries.values(),
                key=lambda e: (SEVERITIES.index(e.finding.severity), e.order),
            )
            # A tracer that was stored, and later killed the program, is one mistake.
            entries = [
                entry
                for entry in entries
                if entry.finding.code != "impure"
                or ("trace-error", *_key(entry.finding)[1:]) not in self._entries
            ]
        findings: list[Finding] = []
        for entry in entries:
            finding = replace(entry.finding, count=len(entry.calls) + entry.repeats)
            causes = (n for n, earlier in enumerate(findings) if _may_cause(earlier, entry))
            if (position := next(causes, None)) is None:
                findings.append(finding)
                continue
            related = (
                *findings[position].related,
                Related(finding.span, f"also: {finding.message}"),
            )
            findings[position] = replace(findings[position], related=related[:_MAX_RELATED])
        return tuple(findings)


def _may_cause(earlier: Finding, entry: _Entry) -> bool:
    if earlier.severity != "error" or entry.follows is None:
        return False
    mine, theirs = entry.finding.moment, earlier.moment
    return entry.follows == "any" or bool(mine and theirs and mine.function == theirs.function)


def _key(finding: Finding) -> tuple[str, str, int]:
    kind = "nan" if finding.code == "inf" else finding.code
    return kind, finding.span.file, finding.span.line


def _is_better(finding: Finding, order: tuple[int, int], entry: _Entry) -> bool:
    """The first birth on a line wins. Of one birth: a forward account, then one of a NaN."""

    def rank(finding: Finding, order: tuple[int, int]) -> tuple[object, ...]:
        return (
            SEVERITIES.index(finding.severity),
            order,
            finding.pass_ != "forward",
            finding.code != "nan",
        )

    return rank(finding, order) < rank(entry.finding, entry.order)  # type: ignore
