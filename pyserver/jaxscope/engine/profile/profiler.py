"""One run of a program under `jaxscope profile`. Importing this does not import JAX."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jaxscope.engine import guard
from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.profiles import LineCost
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError, new_run_id
from jaxscope.model.versions import OLDEST_JAX, is_too_old
from jaxscope.source.edits import follow
from jaxscope.source.settings import read_settings

if TYPE_CHECKING:
    from jaxscope.engine.profile.recorder import Recorder

_PATIENCE_SECONDS = 10


class Profiler:
    def __init__(self, root: Path, command: Sequence[str], script: str | None) -> None:
        self._project, self._store = Project(root, read_settings(root)[0].libraries), Store(root)
        script = script and self._project.display(script)
        self._run = Run(new_run_id(), tuple(command), time.time(), "finished", script=script)
        self._recorder: Recorder | None = None
        self._is_measured = self._is_finished = False
        self.obstacle = "the program did not import JAX"
        """Why there is no profile, if there is none."""
        when_imported("jax", self._attach)

    def _attach(self, jax: ModuleType) -> None:
        self._run = replace(self._run, jax=jax.__version__)
        if is_too_old(jax.__version__):
            self.obstacle = f"JAX {jax.__version__} is too old. Upgrade it to {OLDEST_JAX} or later"
            return
        self.obstacle = "this process made no compiled call, and too few eager ones"
        with guard.guarded("profiling"):
            from jaxscope.engine.profile.recorder import Recorder

            recorder = Recorder(self._project)
            recorder.windows.on_steady = lambda window: self._note_steady(bool(window.step))
            recorder.install()
            self._recorder = recorder

    def _note_steady(self, is_compiled: bool) -> None:
        def tell() -> None:
            time.sleep(_PATIENCE_SECONDS)
            if not self._is_finished:
                guard.interject(
                    "jaxscope: a step is profiled. Press Ctrl+C for the report, or just wait."
                )

        if is_compiled and not self._is_measured:
            self._is_measured = True
            guard.start_thread("note", tell)

    def finish(self, may_compile: bool = True) -> Run:
        """It is stored, if anything was measured."""
        run, self._is_finished = self._run, True
        if recorder := self._recorder:
            from jaxscope.engine.profile.summary import summarise

            with guard.guarded("profiling"):
                recorder.windows.finish()
                run = replace(run, compiled=recorder.compilations.listed())
                run = summarise(run, recorder, self._project, may_compile)
            if recorder.windows.is_theirs_open:
                self.obstacle = "the program started JAX's profiler, and never called `stop_trace`"
            elif recorder.windows.closed:
                self.obstacle = "JAX's profiler recorded nothing. Another may have had the device"
        self.obstacle = guard.failures.get("profiling", self.obstacle)
        if run.step is None:
            return run
        files = {each.file for each in run.lines} | {each.span.file for each in run.compiled}
        files |= self._project.loaded_files()
        run = replace(run, sources={file: self._project.text(file) for file in sorted(files)})
        run = self._beside_the_last(run)
        try:
            self._store.write(run)
        except StoreError as error:
            guard.warn(f"warning: {error}")
        return run

    def _beside_the_last(self, run: Run) -> Run:
        try:
            last = self._store.read(self._store.profile)
        except StoreError:
            return run
        is_same = (last.script or last.program) == (run.script or run.program)
        if not (is_same and last.step and run.step and last.step.function == run.step.function):
            return run
        before = {(each.file, each.line): 0.0 for each in run.lines}
        for each in (each for each in last.lines if each.file in run.sources):
            then, now = last.sources.get(each.file, ""), run.sources[each.file]
            key = each.file, follow(Span(each.file, each.line), then, now).span.line
            before[key] = before.get(key, 0.0) + each.seconds
        lines = {(each.file, each.line): each for each in run.lines}
        return replace(
            run,
            step=replace(run.step, seconds_before=last.step.seconds),
            lines=tuple(
                replace(lines.get(key) or LineCost(*key), seconds_before=s)
                for key, s in before.items()
            ),
        )
