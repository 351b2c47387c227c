"""Telling of findings while the program runs, and stopping it at one."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace

from jaxscope.engine import guard
from jaxscope.engine.session.children import inheritance
from jaxscope.engine.session.session import Session
from jaxscope.engine.session.stopping import Stopper
from jaxscope.model.findings import Finding, Severity, is_at_least
from jaxscope.model.merging import mistake_of
from jaxscope.model.runs import Run

_POLL_SECONDS = 1.0


class Live:
    """A listener to the session. It tells of each mistake once, and only after that is stored."""

    def __init__(
        self,
        session: Session,
        stop_on: Severity | None,
        spell: Callable[[Finding, Run], str],
        write: Callable[[str], None],
        own: Callable[[], tuple[Finding, ...]] | None = None,
    ) -> None:
        """Make it on the thread that is to be stopped.

        `own` gives the findings that concern it, if they are not all of the session's.
        """
        self._session, self._spell, self._write, self._own = session, spell, write, own
        self._stop_on: Severity | None = stop_on
        self._stopper = Stopper(session.project) if stop_on else None
        self._told: set[object] = set()
        self._lock = threading.RLock()
        self._is_over = threading.Event()
        self._is_polling = False
        session.listen(self)
        inheritance.on_child.append(self._follow_children)

    @property
    def stops(self) -> bool:
        return self._stop_on is not None and not self._is_over.is_set()

    @property
    def reason(self) -> str | None:
        """Why the program was stopped, or was about to be."""
        return self._stopper and self._stopper.reason

    def close(self) -> None:
        """The report follows. A whole program still tells that a NaN is being examined."""
        self._is_over.set()
        with contextlib.suppress(ValueError):
            inheritance.on_child.remove(self._follow_children)
        if self._stopper:
            self._stopper.close()
        self._session.listen(self, is_on=self._own is None)

    def note_line(self, line: str) -> None:
        self._write(f"jaxscope: {line}")

    def note_change(self, run: Run) -> None:
        """From any thread, once `run` has been stored."""
        self._note(replace(run, findings=self._own()) if self._own else run)

    def _note(self, run: Run) -> None:
        if self._is_over.is_set() or not self._session.is_own_process():
            return
        with self._lock:
            new = [f for f in run.findings if not f.pending and _identity(f) not in self._told]
            self._told.update(map(_identity, new))
            for finding in (f for f in new if f.severity != "info" and f.code != "unchecked"):
                self._write(self._spell(finding, run))
        if self._stopper and self._stop_on and (reason := self._why_stop(new, self._stop_on)):
            self._stopper.stop(reason)

    def _why_stop(self, findings: list[Finding], level: Severity) -> str | None:
        if first := next((f for f in findings if is_at_least(f, level)), None):
            return spell_reason(first)
        watcher = self._session.watcher
        if watcher and watcher.faults.has_deferred_state:
            return "its state is NaN, and there is no room to examine that beside it"
        return None

    def _follow_children(self) -> None:
        """They print nothing themselves, as the program may be reading what they print."""
        if not self._is_polling and self._session.is_own_process():
            self._is_polling = True
            # Python refuses new threads while it shuts down.
            with contextlib.suppress(RuntimeError):
                guard.start_thread("live", self._poll)

    def _poll(self) -> None:
        seen: set[object] = set()
        while not self._is_over.wait(_POLL_SECONDS):
            with guard.guarded("following child processes"):
                seen, run = self._session.children_since(seen)
                for finding in run.findings if run else ():
                    if finding.pending and (key := ("pending", finding.span)) not in self._told:
                        self._told.add(key)
                        self.note_line(f"in a child process, {finding.message.split(', and')[0]}")
                if run:
                    self._note(run)


def spell_reason(finding: Finding) -> str:
    place = f"{finding.file}:{finding.line}: " if finding.file else ""
    return f"{place}{finding.severity}[{finding.code}]: {finding.message}"


def _identity(finding: Finding) -> object:
    return mistake_of(finding), finding.severity
