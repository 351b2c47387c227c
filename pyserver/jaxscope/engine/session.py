"""One run of a program: watching begins when it imports JAX, and the store is kept up to date."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jaxscope.engine import guard, snapshots
from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Span
from jaxscope.model.jobs import awaits_origin
from jaxscope.model.runs import Part, Run
from jaxscope.model.store import Store, StoreError, group_of, new_run_id
from jaxscope.model.versions import OLDEST_JAX, is_too_old
from jaxscope.source.settings import read_settings

if TYPE_CHECKING:
    from jaxscope.engine.compat.distributed import Peers
    from jaxscope.engine.watch.watcher import Watcher

_WAIT_FOR_PARTS_SECONDS = 30


class Session:
    current: "Session | None" = None
    """JAX can be hooked only once, so whoever comes later shares this one."""

    def __init__(
        self,
        root: Path,
        command: Sequence[str],
        script: str | None = None,
        trace_twice: bool = False,
    ) -> None:
        self._trace_twice = trace_twice
        self._settings, problems = read_settings(root)
        for problem in problems:
            guard.warn(f"warning: {problem}")
        self.project = Project(root, self._settings.libraries)
        self._store = Store(root)
        self._run = Run(new_run_id(), tuple(command), time.time())
        self._script = self.project.display(script) if script else None
        self._watcher: Watcher | None = None
        self._process = os.getpid()
        self._saving = threading.RLock()
        self._has_failed_to_save = False
        self._uses_store = True
        self._gaps: list[str] = []
        self._is_finished = self._may_release_arrays = False
        self.on_findings: Callable[[Run], None] = lambda _: None
        """Given the run so far, if at its end the statistics keep it waiting."""

    def start(self) -> None:
        Session.current = self
        if self._script:
            self.project.text(self._script)
        when_imported("jax", self._attach)

    def own_the_process(self) -> None:
        """It ends with the program, whose arrays may then be deleted to make room for examining.

        An exit handler that the user registers before importing JAX runs later, and may need them.
        """
        self._may_release_arrays, register = True, atexit.register

        @functools.wraps(register)
        def note_and_register(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_users = self.project.owner(sys._getframe(1).f_code.co_filename) == "user"
            self._may_release_arrays &= not (is_users and self._watcher is None)
            return register(handler, *args, **kwargs)

        atexit.register = note_and_register

    def leave_store_alone(self) -> None:
        self._uses_store = False
        if self._watcher:
            self._watcher.captures.run = None

    def is_own_process(self) -> bool:
        """False in a child that the program forked."""
        return os.getpid() == self._process

    @property
    def watcher(self) -> "Watcher | None":
        """None until JAX is imported, once finished, and in a forked child."""
        return self._watcher if self.is_own_process() and not self._is_finished else None

    def died_of(self, error: Exception) -> None:
        """The program, or a test or a cell of it, ended in this error."""
        if self._watcher and self.is_own_process():
            with guard.guarded("explaining the program's error"):
                self._watcher.died_of(error)

    def _attach(self, jax: ModuleType) -> None:
        self._run = replace(self._run, jax=jax.__version__)
        if is_too_old(jax.__version__):
            self._gaps.append(
                f"nothing was watched: JAX {jax.__version__} is too old. "
                f"Upgrade it to {OLDEST_JAX} or later"
            )
            return
        with guard.guarded("watching JAX"):
            from jaxscope.engine.compat import distributed
            from jaxscope.engine.watch.watcher import Watcher

            watcher = Watcher(self.project, self._settings, self._save, self._trace_twice)
            watcher.captures.run = self._run.id if self._uses_store else None
            watcher.start()
            self._watcher = watcher
            distributed.install(self._run.id, self._join)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_leave_child_alone)
            # Handlers run last first: after the program's own, and before JAX shuts down. The
            # one of `weakref.finalize` must come later too, as it would wreck a trace under way.
            weakref.finalize(self, int)
            atexit.register(self._finish_watching)

    def _join(self, part: Part, peers: "Peers") -> None:
        self._run = replace(self._run, part=part)
        if self._watcher:
            self._watcher.join(peers)
        self._save()

    def _finish_watching(self) -> None:
        if self._watcher and self.is_own_process() and not self._is_finished:
            self._is_finished = True
            self._watcher.faults.may_release_arrays = self._may_release_arrays
            with guard.guarded("examining the last calls"):
                self._watcher.finish(lambda: self.on_findings(self._save()))
            if self._run.part:
                # JAX's own exit handler waits for the other processes, which then find this.
                self._save_finished()

    def finish(self) -> Run:
        self._finish_watching()
        run, deadline = self._save_finished(), time.monotonic() + _WAIT_FOR_PARTS_SECONDS
        while awaits_origin(whole := self._store.whole(run)) and time.monotonic() < deadline:
            time.sleep(0.5)
        return whole

    def can_finish_now(self) -> bool:
        """False in a signal handler that has interrupted the recording of a call."""
        return not (self._watcher and self._watcher.ledger.is_locked_by_this_thread())

    def finish_within(self, seconds: float) -> Run:
        """For a signal handler, whose thread may hold locks that examining needs."""
        self._may_release_arrays = False
        finishing = threading.Thread(target=self._finish_watching, daemon=True)
        was_finishing = self._is_finished
        with contextlib.suppress(RuntimeError):  # Python refuses new threads while it shuts down.
            finishing.start()
            finishing.join(seconds)
        if was_finishing or finishing.is_alive():
            self._gaps.append("the program was told to stop, so its last calls may be unchecked")
        return self._store.whole(self._save_finished())

    def is_overtaken(self) -> bool:
        """Whether the store has a run that started after this one."""
        mine = self._store.path_of(self._run)
        return any(group_of(path) > group_of(mine) for path in self._store.paths()[:1])

    def _save_finished(self) -> Run:
        self._run = replace(self._run, status="finished")
        return self._save()

    def _save(self) -> Run:
        with self._saving:
            run = self.snapshot()
            if self._uses_store and (run.jax or run.findings):
                try:
                    self._store.write(run)
                except StoreError as error:
                    # Later saves are still tried, as space may be freed.
                    if not self._has_failed_to_save:
                        guard.warn(f"warning: {error}")
                    self._has_failed_to_save = True
            return run

    def snapshot(self) -> Run:
        run, watcher = self._run, self._watcher
        if watcher:
            run = snapshots.with_results(run, watcher, self._findings(watcher))
        run = replace(run, findings=(*run.findings, *self.unchecked()))
        return snapshots.with_sources(run, self.project, self._script)

    def _findings(self, watcher: "Watcher") -> tuple[Finding, ...]:
        return watcher.findings.listed()

    def unchecked(self) -> list[Finding]:
        """What a reader would otherwise take for clean."""
        if "unchecked" in self._settings.ignore:
            return []
        return snapshots.unchecked(Span(self._script or "", 1), self._gaps, self._watcher)


def _leave_child_alone() -> None:
    """A forked child has none of our threads, and may have our locks held."""
    guard.thread.ours = True
