"""Cutting a process's one session into sections: tests, cells and `watch()` blocks."""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from jaxscope.engine import guard
from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.session import forks, sudden_ends
from jaxscope.engine.session.children import inheritance
from jaxscope.engine.session.children.inheritance import Link
from jaxscope.engine.session.session import Session
from jaxscope.engine.watch.findings import Findings
from jaxscope.model.children import with_children
from jaxscope.model.findings import Finding, Span
from jaxscope.model.merging import merge_findings, mistake_of
from jaxscope.model.runs import Run
from jaxscope.model.store import find_root
from jaxscope.source.settings import read_settings

if TYPE_CHECKING:
    from jaxscope.engine.session.features import Features
    from jaxscope.engine.taps.value_table import ValueTable

_SAVE_SECONDS = 1.0

_Told = dict[str, set[object]]
"""The mistakes of each child process, by its id."""


class _HostedSession(Session):
    """A session with no program of its own. It watches only while a section is open."""

    def __init__(self, root: Path, command: Sequence[str], is_stored: bool) -> None:
        super().__init__(root, command)
        self.is_stored = is_stored
        self.is_idle = True
        self._childrens_calls = 0
        self.past: dict[Hashable, tuple[Finding, ...]] = {}
        """The findings of sections that have ended, by their keys."""
        self.project.on_reload.append(self._forget)

    def _forget(self, file: str) -> None:
        past = list(self.past.items())
        self.past = {key: tuple(f for f in found if f.file != file) for key, found in past}
        if self.features:
            self.features.values.forget(file)

    def save(self) -> None:
        with guard.guarded("saving the run"):
            self._save()

    def _save(self) -> Run:
        return super()._save() if self.is_stored and self.is_own_process() else self._run

    def snapshot(self) -> Run:
        if not self._link:
            self._run = replace(self._run, status="finished" if self.is_idle else "running")
        run = super().snapshot()
        return replace(run, calls=run.calls + self._childrens_calls)

    def count_children(self, children: list[Run]) -> None:
        for child in filter(lambda child: child.jax, children):
            self._run = replace(self._run, jax=self._run.jax or child.jax)
            if child.status == "finished":
                self._run = replace(self._run, children=self._run.children + 1)
                self._childrens_calls += child.calls

    def become_child(self, link: Link) -> None:
        self.is_stored, self.past, self._childrens_calls = True, {}, 0
        super().become_child(link)

    def _findings(self) -> tuple[Finding, ...]:
        past = [finding for findings in list(self.past.values()) for finding in findings]
        return merge_findings([*past, *super()._findings()])


@dataclass(eq=False)
class Section:
    """A test, a cell or a block, which has just the findings that came while it was open."""

    findings: Findings
    since: int
    """How many calls came before it."""
    known_gaps: list[Finding]
    trace_twice: bool
    told: _Told
    """What children had found before it."""
    keeps_numbers: bool
    values: "ValueTable | None" = None
    """Once JAX is imported, if it keeps its numbers."""


class Sections:
    """Sections may nest, and may lie within a `jaxscope run` or a debug session."""

    _instance: "Sections | None" = None
    _lock = threading.RLock()

    @classmethod
    def of_process(cls, folder: Path, command: Sequence[str], stored: bool = True) -> "Sections":
        """The arguments count only if nothing is watching this process yet."""
        with cls._lock:
            if cls._instance is None:
                inheritance.begin_watching()
                session = Session.current or _HostedSession(find_root(folder), command, stored)
                cls._instance = cls(session)
            return cls._instance

    def __init__(self, session: Session) -> None:
        self.session = session
        self._hosted = session if isinstance(session, _HostedSession) else None
        self.is_within_a_run = self._hosted is None
        self._open: list[Section] = []
        self._always_twice = False
        self._jax: str | None = None
        self._settings = read_settings(session.project.root)[0]
        self._saved = 0.0
        self._told: _Told = {}
        self._link: Link | None = None
        if self._hosted:
            forks.start_following(session)
            # Its children's findings go to the section under way, and are stored with that.
            self._link = session.link_to(session.spare.path())
            atexit.register(session.spare.remove)
            atexit.register(self._hosted.save)
            sudden_ends.on_exit(self._before_exit, self._end_all, self._before_exec)
        when_imported("jax", self._attach)

    def _before_exit(self, status: int) -> int:
        self._end_all()
        return status

    def _before_exec(self, _: str, command: Sequence[str]) -> Sequence[str]:
        self._end_all()
        return command

    def _end_all(self) -> None:
        """The process is about to vanish, without leaving its blocks."""
        if self._hosted and self._hosted.is_stored and self.session.can_finish_now():
            for section in self._open[::-1]:
                self.end(section)
            self._hosted.save()
        self.session.spare.remove()

    def _attach(self, jax: ModuleType) -> None:
        self._jax = jax.__version__
        self._always_twice = bool((features := self.session.features) and features.trace_twice)
        self._configure()

    def leave_children_alone(self) -> None:
        """They report for themselves, as xdist's workers do."""
        self._link = None
        self._configure()

    @property
    def is_latest_within_another(self) -> bool:
        """Whether the latest section lies in a run, a test, a cell or a block."""
        return self.is_within_a_run or len(self._open) > 1

    def when_watching(self, action: Callable[["Features"], None]) -> None:
        """At once, or else when the program imports JAX."""

        def act(_: ModuleType) -> None:
            if features := self.session.features:
                action(features)

        when_imported("jax", act)

    def begin(
        self,
        trace_twice: bool = False,
        after_unwatched_calls: bool = False,
        keeps_numbers: bool = False,
    ) -> Section:
        with self._lock:
            session, watcher = self.session, self.session.watcher
            if watcher:
                with guard.guarded("examining the last calls"):
                    if self._open or not self._hosted:
                        watcher.settle(survivors_since=watcher.ledger.serial)
                    elif after_unwatched_calls:
                        from jaxscope.engine.jax_internals import early_work

                        # Only on the slow path can a donated argument be copied in time.
                        early_work.forget_fast_paths()
            section = Section(
                Findings(session.project, self._settings),
                watcher.ledger.serial if watcher else 0,
                session.unchecked() if watcher else [],
                trace_twice,
                _mistakes(session.spare.read()) if self._open else self._told,
                keeps_numbers,
            )
            self._open.append(section)
            self._configure()
            return section

    def so_far(self, section: Section) -> Run:
        """What has come out by now. A result that is merely held may yet be masked."""
        with self._lock:
            if watcher := self.session.watcher:
                with guard.guarded("examining the last calls"):
                    watcher.settle(survivors_since=watcher.ledger.serial)
            return self._account(section, _news(self.session.spare.read(), section, "running"))

    def end(self, section: Section, error: object = None, key: Hashable = None) -> Run:
        """Examine it as if the program ended here.

        In the store, it takes the place of an earlier section with the same `key`, if it has one.
        """
        with self._lock:
            children = self.session.spare.read(consume=len(self._open) == 1)
            news = _news(children, section, "finished")
            try:
                if isinstance(error, Exception):
                    self.session.note_crash(error)
                if watcher := self.session.watcher:
                    with guard.guarded("examining the last calls"):
                        watcher.settle(survivors_since=section.since)
                return self._account(section, news)
            finally:
                self._open.remove(section)
                self._configure()
                with guard.guarded("keeping findings"):
                    self._put_away(section, key, children, news)

    def _configure(self) -> None:
        if self._hosted:
            self._hosted.is_idle = not self._open
            inheritance.pass_on(self._link if self._open else None)
        if features := self.session.features:
            watcher = features.watcher
            watcher.findings.branches = [section.findings for section in self._open]
            for section in (each for each in self._open if each.keeps_numbers):
                section.values = section.values or type(features.values)()
            features.values.branches = [each.values for each in self._open if each.values]
            features.trace_twice = self._always_twice or any(s.trace_twice for s in self._open)
            watcher.ledger.is_stopped = bool(self._hosted) and not self._open

    def _account(self, section: Section, children: Run) -> Run:
        session, watcher = self.session, self.session.watcher
        calls = watcher.ledger.serial - section.since if watcher else 0
        # A feature that failed earlier may be off for these calls too.
        gaps = [
            gap
            for gap in session.unchecked()
            if gap not in section.known_gaps or (calls and gap.severity == "warning")
        ]
        if watcher is None and not gaps and "jax" in sys.modules:
            why = "is exiting" if session.is_own_process() else "was forked from a watched one"
            message = f"nothing was watched: this process {why}"
            gaps.append(Finding("unchecked", "warning", Span("", 1), message))
        findings = (*merge_findings((*section.findings.listed(), *children.findings)), *gaps)
        files = {finding.span.file for finding in findings} - {""}
        run = Run(
            "",
            status="finished",
            jax=self._jax or children.jax,
            calls=calls + children.calls,
            findings=findings,
            sources={file: session.project.text(file) for file in files},
        )
        if not (section.values and (features := session.features)):
            return run
        return replace(
            run,
            values=tuple(section.values.listed()),
            timelines=features.samples.recorder.timelines.listed(section.since),
            deferred=dict(features.samples.deferred),
        )

    def _put_away(self, section: Section, key: Hashable, children: list[Run], news: Run) -> None:
        hosted, watcher = self._hosted, self.session.watcher
        if hosted is None or self._open or not (watcher or children):
            return
        self._told = _mistakes(children)
        hosted.count_children(children)
        notices = [gap for gap in hosted.unchecked() if gap.severity == "info"]
        found = (*(watcher.findings.listed() if watcher else ()), *news.findings, *notices)
        before = hosted.past.pop(key, ())
        hosted.past[key] = merge_findings((*before, *found)) if key is None else found
        has_calls = bool(children or (watcher and watcher.ledger.serial > section.since))
        if watcher and (has_calls or found):
            watcher.restart()
        # A block in a hot loop must not write the store each time round.
        is_due = key is not None or time.monotonic() > self._saved + _SAVE_SECONDS
        if found or (key is not None and before) or (has_calls and is_due):
            hosted.save()
            self._saved = time.monotonic()
        if found and key is not None and (features := self.session.features):
            features.values.age()


def _mistakes(children: list[Run]) -> _Told:
    return {child.id: set(map(mistake_of, child.findings)) for child in children}


def _news(children: list[Run], section: Section, status: Literal["running", "finished"]) -> Run:
    """What children have found since the section began. One that lives on is told of once."""
    records = []
    for child in children:
        if (told := section.told.get(child.id)) is not None:
            findings = tuple(f for f in child.findings if mistake_of(f) not in told)
            child = replace(child, findings=findings, status="finished", calls=0)
        records.append(child)
    return with_children(Run("", status=status), records)
