"""One run of a program: watching begins when it imports JAX, and the store is kept up to date."""

import atexit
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
from typing import TYPE_CHECKING, Protocol

from jaxscope.engine import guard
from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.project import Project
from jaxscope.engine.session import snapshots
from jaxscope.engine.session.children import inheritance
from jaxscope.engine.session.children.inheritance import Link
from jaxscope.engine.session.children.spare_store import SpareStore
from jaxscope.engine.session.sudden_ends import PATIENCE_SECONDS
from jaxscope.model.children import with_children
from jaxscope.model.findings import Finding, Severity, Span
from jaxscope.model.jobs import awaits_origin
from jaxscope.model.runs import Part, Run
from jaxscope.model.store import Store, StoreError, new_run_id
from jaxscope.model.versions import OLDEST_JAX, is_too_old
from jaxscope.source.settings import read_settings

if TYPE_CHECKING:
    from jaxscope.engine.jax_internals.distributed import Peers
    from jaxscope.engine.session.features import Features
    from jaxscope.engine.watch.watcher import Watcher

_WAIT_FOR_PARTS_SECONDS = 30
_SECONDS_IN_CALLBACK = 20


class RunListener(Protocol):
    @property
    def stops(self) -> bool:
        """Whether it ends the program at a finding."""
        ...

    def note_change(self, run: Run) -> None:
        """From any thread, once `run` has been stored."""

    def note_line(self, line: str) -> None: ...


class Session:
    current: "Session | None" = None
    """JAX can be hooked only once, so whoever comes later shares this one."""
    is_replay = False

    def __init__(
        self,
        root: Path,
        command: Sequence[str],
        script: str | None = None,
        trace_twice: bool = False,
        run_id: str | None = None,
    ) -> None:
        self._trace_twice = trace_twice
        self._settings, problems = read_settings(root)
        self.stop_on: Severity | None = self._settings.stop_on
        self._listeners: list[RunListener] = []
        for problem in problems:
            guard.warn(f"warning: {problem}")
        self.project = Project(root, self._settings.libraries)
        self._store = Store(root)
        self._script = self.project.display(script) if script else None
        self._run = Run(run_id or new_run_id(), tuple(command), time.time(), script=self._script)
        self._link: Link | None = None
        """Set if this is a child, whose parent gives the report."""
        self.spare = SpareStore()
        self._features: Features | None = None
        self._process = os.getpid()
        self._saving = threading.RLock()
        self._has_failed_to_save = False
        self._uses_store = True
        self._gaps: list[str] = []
        self._is_finished = self._may_release_arrays = self._is_announced = False
        self._finisher: threading.Thread | None = None
        self._is_checked = threading.Event()
        self.at_exit: Callable[[], None] = self._finish_watching
        self.on_findings: Callable[[Run], None] = lambda _: None
        """Given the run so far, if at its end the statistics keep it waiting."""

    def start(self) -> None:
        Session.current = self
        if self._script:
            self.project.text(self._script)
        when_imported("jax", self._attach)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_fork_unwatched)

    def _leave_fork_unwatched(self) -> None:
        if self._features and not self.is_own_process():
            # On every thread, since our locks may be held for ever.
            guard.thread.ours = type(guard.thread).ours = True

    def announce(self) -> None:
        """Store the run now, so that there is a record of it however it ends."""
        with self._saving:
            self._is_announced = True
            self._write(snapshots.with_sources(self._run, self.project, self._script))

    def adopt_children(self) -> None:
        """Announce the run, and make each process that the program starts a part of it."""
        root, above = str(self.project.root), inheritance.inherited
        if above and above.store == root:
            self._run = replace(self._run, parent=above.run)
        elif above:
            message = "a child process is not in this report: it has a `jaxscope run` of its own"
            inheritance.tell_unwatched(message, "info")
        self.announce()
        inheritance.pass_on(self.link_to(self.spare.path() if self._has_failed_to_save else root))

    def link_to(self, store: str) -> Link:
        options = ["trace-twice"] * self._trace_twice
        options += ["ignore-unchecked"] * ("unchecked" in self._settings.ignore)
        root, script = str(self.project.root), self._script or ""
        return Link(self._run.id, root, store, script, " ".join(options))

    def become_child(self, link: Link) -> None:
        """From here on it is a part of that run. After a fork, it was the parent's session."""
        self._link, self._store, self._script = link, Store(Path(link.store)), link.script or None
        self._run = Run(new_run_id(), started=time.time(), jax=self._run.jax, parent=link.run)
        self._process, self._saving = os.getpid(), threading.RLock()
        self._is_announced = self._may_release_arrays = False
        self.on_findings, self._listeners = lambda _: None, []
        if self._features:
            self._features.watcher.waits_for_origins = False
            self._features.captures.run = self._run.id

    def hand_over(self) -> str:
        """Python is about to start again in this process, and go on with the run of this id."""
        run_id = self._run.id
        self._run = replace(self._run, id=new_run_id(), parent=run_id)
        self._is_announced = False
        self.finish_within(PATIENCE_SECONDS)
        inheritance.pass_on(inheritance.inherited)
        return run_id

    def listen(self, listener: RunListener, is_on: bool = True) -> None:
        self._listeners = [each for each in self._listeners if each is not listener]
        self._listeners += [listener] * is_on
        if self._watcher:
            self._watcher.waits_for_origins = any(each.stops for each in self._listeners)

    def _note_change(self) -> None:
        run = self._save()
        for listener in self._listeners:
            listener.note_change(run)

    def _note_line(self, line: str) -> None:
        for listener in self._listeners:
            listener.note_line(line)

    def children_since(self, seen: set[object]) -> tuple[set[object], Run | None]:
        """What children have stored, unless that is as it was when `seen` was given out."""
        paths = [*self._store.runs_folder.glob(f"{self._run.id}+*.json"), *self.spare.paths()]
        try:
            stamps = {(path, path.stat().st_mtime_ns) for path in paths}
            children = [self._store.read(path) for path, _ in stamps - seen]
        except (OSError, StoreError):
            return seen, None
        return {*stamps}, with_children(Run(""), children) if children else None

    def note_gap(self, message: str) -> None:
        self._gaps.append(message)

    def note_ending(self, ended_by: str | None) -> None:
        self._run = replace(self._run, ended_by=ended_by)

    def own_the_process(self) -> None:
        """It ends with the program, whose arrays may then be deleted to make room for examining.

        An exit handler that the user registers before importing JAX runs later, and may need them.
        """
        self._may_release_arrays, register = True, atexit.register

        @functools.wraps(register)
        def note_and_register(
            handler: Callable[..., object], /, *args: object, **kwargs: object
        ) -> object:
            is_users = self.project.owner(sys._getframe(1).f_code.co_filename) == "user"
            self._may_release_arrays &= not (is_users and self._watcher is None)
            return register(handler, *args, **kwargs)

        atexit.register = note_and_register

    def leave_store_alone(self) -> None:
        self._uses_store = False
        inheritance.disown()
        if self._features:
            self._features.captures.run = None

    def is_own_process(self) -> bool:
        """False in a fork that has not become a child."""
        return os.getpid() == self._process

    @property
    def is_in_a_job(self) -> bool:
        return self._run.part is not None

    @property
    def has_hooked_jax(self) -> bool:
        return self._watcher is not None

    @property
    def features(self) -> "Features | None":
        """None until JAX is imported, once finished, and in a fork that is not watched."""
        return self._features if self.is_own_process() and not self._is_finished else None

    @property
    def watcher(self) -> "Watcher | None":
        """None whenever `features` is."""
        return self._watcher if self.features else None

    @property
    def _watcher(self) -> "Watcher | None":
        return self._features and self._features.watcher

    def note_crash(self, error: Exception) -> None:
        """The program, or a test or a cell of it, ended in this error."""
        if self._watcher and self.is_own_process():
            with guard.guarded("explaining the program's error"):
                self._watcher.note_uncaught(error)

    def _attach(self, jax: ModuleType) -> None:
        self._run = replace(self._run, jax=jax.__version__)
        if is_too_old(jax.__version__):
            self._gaps.append(
                f"nothing was watched: JAX {jax.__version__} is too old. "
                f"Upgrade it to {OLDEST_JAX} or later"
            )
            return
        with guard.guarded("watching JAX"):
            from jaxscope.engine.jax_internals import distributed
            from jaxscope.engine.session.features import Features

            features = Features(self.project, self._settings, self._trace_twice, self.is_replay)
            watcher = features.watcher
            watcher.events.changed.append(self._note_change)
            watcher.events.message.append(self._note_line)
            watcher.waits_for_origins = any(each.stops for each in self._listeners)
            features.captures.run = self._run.id if self._uses_store else None
            features.start()
            self._features = features
            distributed.install(self._run.id, self._join)
            # Handlers run last first: after the program's own, and before JAX shuts down. The
            # one of `weakref.finalize` must come later too, as it would wreck a trace under way.
            weakref.finalize(self, int)
            atexit.register(lambda: self.at_exit())

    def _join(self, part: Part, peers: "Peers") -> None:
        self._run = replace(self._run, part=part)
        if self._watcher:
            self._watcher.join(peers)
        self._save()

    def _finish_watching(self) -> None:
        if self._watcher and self.is_own_process() and not self._is_finished:
            self._is_finished, self._finisher = True, threading.current_thread()
            self._watcher.faults.may_release_arrays = self._may_release_arrays
            with guard.guarded("examining the last calls"):
                self._watcher.finish(lambda: self.on_findings(self._save()))
            if self._run.part:
                # JAX's own exit handler waits for the other processes, which then find this.
                self.save_finished()
            self._is_checked.set()

    def finish(self) -> Run:
        self._finish_watching()
        run, deadline = self.save_finished(), time.monotonic() + _WAIT_FOR_PARTS_SECONDS
        while not self._link and run.part and time.monotonic() < deadline:
            if not awaits_origin(self._store.whole(run)):
                break
            time.sleep(0.5)
        return self._whole(run)

    def can_finish_now(self) -> bool:
        """False in a signal handler that has interrupted the recording of a call."""
        return not (self._watcher and self._watcher.ledger.is_locked_by_this_thread())

    def finish_within(self, seconds: float) -> Run:
        """For a sudden end, whose thread may hold locks that examining needs."""
        self._may_release_arrays = False
        # The callback's own call cannot end meanwhile, and may be waited for.
        seconds = min(seconds, _SECONDS_IN_CALLBACK) if guard.thread.is_in_callback else seconds
        if self._watcher and self._finisher is not threading.current_thread():
            try:
                if self.can_finish_now():
                    threading.Thread(target=self._finish_watching, daemon=True).start()
                    self._is_checked.wait(seconds)
            except RuntimeError:  # Python refuses new threads while it shuts down.
                self._finish_watching()
        if self._watcher and not self._is_checked.is_set():
            self._watcher.report_alerts()
            self.note_gap("the program was told to stop, so its last calls may be unchecked")
        return self._whole(self.save_finished())

    def _whole(self, run: Run) -> Run:
        if self._link:
            return run
        whole = with_children(self._store.whole(run), self.spare.read())
        self.spare.remove()
        return whole

    def is_overtaken(self) -> bool:
        """Whether the store has a run that started after this one."""
        groups, mine = self._store.groups(), self._store.path_of(self._run)
        return any(mine in parts for parts in groups[1:])

    def save_finished(self) -> Run:
        self._run = replace(self._run, status="finished")
        return self._save()

    def _save(self) -> Run:
        with self._saving:
            run = self.snapshot()
            if self._is_announced or run.findings or (run.part if self._link else run.jax):
                self._write(run)
            return run

    def _write(self, run: Run) -> None:
        if self._link and "unchecked" in self._settings.ignore:
            # The parent would otherwise tell of a child that was killed.
            run = replace(run, status="finished")
        # A child may outlive its run's folder.
        if self._uses_store and (not self._link or self._store.folder.is_dir()):
            try:
                self._store.write(run)
            except StoreError as error:
                # Later saves are still tried, as space may be freed.
                if not self._has_failed_to_save:
                    guard.warn(f"warning: {error}")
                self._has_failed_to_save = True

    def snapshot(self) -> Run:
        run = self._features.with_results(self._run) if self._features else self._run
        run = replace(run, findings=(*self._findings(), *self.unchecked()))
        return snapshots.with_sources(run, self.project, self._script)

    def _findings(self) -> tuple[Finding, ...]:
        watcher = self._watcher
        return (*watcher.findings.listed(), *watcher.alerts.findings()) if watcher else ()

    def unchecked(self) -> list[Finding]:
        """What a reader would otherwise take for clean."""
        if "unchecked" in self._settings.ignore:
            return []
        gaps = [*self._gaps, *(self._watcher.gaps() if self._watcher else ())]
        notices = self._features.notices() if self._features else []
        return snapshots.unchecked(Span(self._script or "", 1), gaps, notices)
