"""Traces the open files' functions as the user types, where their arguments are known."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jaxscope.model.findings import Span
from jaxscope.server.file_versions import FileVersion
from jaxscope.server.lsp.documents import Document
from jaxscope.server.on_type import impure
from jaxscope.server.state import State
from jaxscope.server.tracing.pool import ENDS_THE_WORKER, WorkerPool, versions_of
from jaxscope.server.tracing.targets import Target, declared_layout
from jaxscope.source.calls import calls_of
from jaxscope.source.functions import Module
from jaxscope.source.reach import may_use_jax
from jaxscope.source.settings import read_settings
from jaxscope.source.traces import CANCELLED, Answer, Output, Request

_PAUSE_SECONDS = 0.4
_MAX_FUNCTIONS_PER_FILE = 60
_WARNING_CODES = {"broadcast", "no-gradient", "out-of-bounds"}

_Requests = AsyncIterator[tuple[Target, Request]]

_log = logging.getLogger("jaxscope")


@dataclass(frozen=True)
class FunctionTrace:
    target: Target
    answer: Answer
    versions: list[FileVersion]
    """Of the files on disk that the answer depends on."""

    def locate(self, file: str, line: int, document: Document) -> int | None:
        """Where a line that the trace saw now is in `document`, unless it has been edited."""
        if file != str(document.path):
            return None
        span = document.follow(Span(file, line), self.target.texts.get(file, document.text))
        return span and span.line


@dataclass(frozen=True)
class DryRun:
    texts: dict[str, str]
    answer: Answer
    versions: list[FileVersion]
    fatal_line: str | None
    """If it cost a worker its life. There is no other until that line changes."""


class OpenFileTraces:
    """The latest trace of each function. A file's traces are replaced all at once."""

    def __init__(self, state: State, on_change: Callable[[], None]) -> None:
        self._state, self._on_change = state, on_change
        self._latest: dict[Path, dict[str, FunctionTrace]] = {}
        self._twice: dict[Path, list[FunctionTrace]] = {}
        self._dry_runs: dict[Path, DryRun] = {}
        self._warnings: dict[Path, DryRun] = {}
        self._fatal: set[tuple[Path, str]] = set()
        """Functions that cost a worker its life, and are not worth another at each keystroke."""
        self._looked_at: set[Path] = set()
        self._due: set[Path] = set()
        """The files whose traces are being replaced, or soon will be."""
        self._task: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[FunctionTrace]:
        return (trace for traces in self._latest.values() for trace in traces.values())

    def traced_twice(self) -> Iterator[FunctionTrace]:
        return itertools.chain.from_iterable(self._twice.values())

    def dry_runs(self) -> Iterable[DryRun]:
        return self._dry_runs.values()

    def warning_runs(self) -> Iterable[DryRun]:
        return self._warnings.values()

    def of(self, path: Path) -> dict[str, FunctionTrace]:
        """By the function's key."""
        return self._latest.get(path, {})

    async def pending(self, path: Path, module: Module) -> list[Target]:
        """The functions that are about to get their first trace, on given arguments."""
        traced = self.of(path)
        failures = (trace.answer.failure for trace in traced.values())
        if path not in self._due or any(f and f.kind == "interpreter" for f in failures):
            return []
        targets = [self._state.target(path, module, function) for function in module.functions]
        untraced = [t for t in targets if t.key not in traced and (path, t.key) not in self._fatal]
        found = await asyncio.to_thread(
            lambda: [t for t in untraced if _has_known_arguments(t, may_reach_jax=False)]
        )
        return found[: max(_MAX_FUNCTIONS_PER_FILE - len(traced), 0)]

    def follow(self, target: Target, answer: Answer) -> None:
        """A function that the user has pointed at is traced from now on, even on guesses."""
        if answer.failure is None and answer.parameters is None:
            self._fatal.discard((target.path, target.key))
            traces = self._latest.setdefault(target.path, {})
            traces.setdefault(target.key, FunctionTrace(target, answer, versions_of(answer)))

    def schedule(self, first: Path | None = None) -> None:
        self.cancel()
        if self._state.tracer:
            self._state.tracer.cancel_outdated(self._state.documents.texts())
        self._due = set(self._paths_to_trace())
        self._task = asyncio.create_task(self._trace_all(first))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def notice_changes_on_disk(self) -> None:
        is_idle = self._task is None or self._task.done()
        traces = itertools.chain(self, self.traced_twice(), self.dry_runs())
        if is_idle and any(trace.versions != versions_of(trace.answer) for trace in traces):
            self.schedule()

    async def settled(self) -> None:
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task])

    def _paths_to_trace(self) -> list[Path]:
        is_on = self._state.tracer and self._state.settings.traces_on_type
        return self._state.documents.paths() if is_on else []

    async def _trace_all(self, first: Path | None) -> None:
        if (workers := self._state.tracer) is None:
            return
        await self._warm_up(workers)
        paths = self._paths_to_trace()
        if closed := {*self._latest, *self._dry_runs}.difference(paths):
            self._latest = {path: kept for path, kept in self._latest.items() if path not in closed}
            self._twice = {path: kept for path, kept in self._twice.items() if path not in closed}
            self._dry_runs = {
                path: run for path, run in self._dry_runs.items() if path not in closed
            }
            self._warnings = {p: run for p, run in self._warnings.items() if p not in closed}
            self._fatal = {entry for entry in self._fatal if entry[0] not in closed}
            self._on_change()
        await asyncio.sleep(_PAUSE_SECONDS if paths else 0)
        for path in sorted(paths, key=lambda path: path != first):
            try:
                await self._trace_file(workers, path)
            except Exception:
                _log.exception("cannot check %s", path)
                self._latest.pop(path, None)
                self._twice.pop(path, None)
                self._dry_runs.pop(path, None)
                self._due.discard(path)
                self._on_change()
        # Last of all, so that no error and no hint waits for it.
        for path in sorted(paths, key=lambda path: path != first):
            try:
                await self._look_for_warnings(workers, path)
            except Exception:
                _log.exception("cannot look for silent faults in %s", path)

    async def _warm_up(self, workers: WorkerPool) -> None:
        """Not before there is JAX in sight: the server runs in every Python project."""
        paths = self._state.documents.paths()
        self._looked_at &= set(paths)
        for path in paths:
            if not workers.has_started and path not in self._looked_at:
                if await asyncio.to_thread(self._may_use_jax, path):
                    workers.warm_up(path)
                self._looked_at.add(path)

    def _may_use_jax(self, path: Path) -> bool:
        state = self._state
        module, texts = state.module(path), state.documents.texts()
        return module is not None and may_use_jax(module, path, state.root_of(path), texts)

    async def _trace_file(self, workers: WorkerPool, path: Path) -> None:
        before, twice_before = self.of(path), self._twice.get(path, [])
        if (module := self._state.module(path)) is None:
            # The last traces stand until the file parses again.
            self._latest[path] = {key: _seen(trace) for key, trace in before.items()}
            self._twice[path] = list(map(_seen, twice_before))
            if run := self._dry_runs.get(path):
                self._dry_runs[path] = replace(run, versions=versions_of(run.answer))
            self._due.discard(path)
            return
        may_reach_jax = await asyncio.to_thread(self._may_use_jax, path)
        called = await self._dry_run(workers, path, module) if may_reach_jax else ()
        wanted = self._for_hints(path, module, may_reach_jax, called)
        traces = await self._trace_each(workers, wanted)
        self._latest[path] = {trace.target.key: trace for trace in traces}
        self._due.discard(path)
        if traces or before:
            self._on_change()
        # Afterwards, so that hints do not wait for it.
        twice = await self._trace_each(workers, self._for_impure(path, module, may_reach_jax))
        self._twice[path] = twice
        if any(trace.answer.findings for trace in (*twice, *twice_before)):
            self._on_change()

    async def _dry_run(self, workers: WorkerPool, path: Path, module: Module) -> tuple[int, ...]:
        """Returns the lines of the functions that it called."""
        before = self._dry_runs.get(path)
        if before and before.fatal_line in module.lines:
            return ()
        run = self._dry_runs[path] = await self._follow_script(workers, path, module, "refusals")
        if run.answer.findings or (before and before.answer.findings):
            self._on_change()
        return run.answer.called

    async def _look_for_warnings(self, workers: WorkerPool, path: Path) -> None:
        module, before = self._state.module(path), self._warnings.get(path)
        if module is None or (before and before.fatal_line in module.lines):
            return
        ignored = read_settings(self._state.root_of(path))[0].ignore
        first = self._dry_runs.get(path)
        if first and not first.answer.failure and not _WARNING_CODES.issubset(ignored):
            self._warnings[path] = await self._follow_script(workers, path, module, "warnings")
        else:
            self._warnings.pop(path, None)
        if any(run and run.answer.findings for run in (before, self._warnings.get(path))):
            self._on_change()

    async def _follow_script(
        self, workers: WorkerPool, path: Path, module: Module, ir: Output
    ) -> DryRun:
        state, texts = self._state, self._state.documents.texts()
        root, layout = state.root_of(path), declared_layout(module)
        request = Request(
            str(path), 0, str(root), texts, ir=ir, limits=state.settings.limits, layout=layout
        )
        while (answer := await workers.trace(request, None)).failure == CANCELLED:
            pass  # It gave way to a hover.
        fatal_line = None
        if (failure := answer.failure) and failure.kind in ENDS_THE_WORKER:
            is_here = failure.place and failure.place.file == str(path)
            fatal_line = module.lines[failure.place.line - 1 if failure.place and is_here else 0]
        ignored = read_settings(root)[0].ignore
        answer = replace(
            answer, findings=tuple(f for f in answer.findings if f.code not in ignored)
        )
        return DryRun(texts, answer, versions_of(answer), fatal_line)

    async def _for_hints(
        self, path: Path, module: Module, may_reach_jax: bool, called: tuple[int, ...]
    ) -> _Requests:
        before = self.of(path)
        guessed = {key for key, trace in before.items() if trace.answer.is_guess}
        for function in module.functions:
            target = self._state.target(path, module, function)
            # One at a time, since the next keystroke cannot cancel a thread.
            if target.key in before or await asyncio.to_thread(
                _has_known_arguments, target, may_reach_jax, function.node.lineno in called
            ):
                yield target, target.request(ir="profile", may_guess=target.key in guessed)

    async def _for_impure(self, path: Path, module: Module, may_reach_jax: bool) -> _Requests:
        if not may_reach_jax or impure.CODE in read_settings(self._state.root_of(path))[0].ignore:
            return
        compiled, compiling = impure.compiled_functions(module)
        for function in module.functions:
            target = self._state.target(path, module, function)
            if request := impure.request_for(target, compiled, compiling):
                yield target, request

    async def _trace_each(self, workers: WorkerPool, requests: _Requests) -> list[FunctionTrace]:
        traces = []
        async for target, request in requests:
            if (target.path, target.key) in self._fatal:
                continue
            answer = await workers.trace(request, None)
            traces.append(FunctionTrace(target, answer, versions_of(answer)))
            kind = answer.failure and answer.failure.kind
            if kind in ENDS_THE_WORKER:
                self._fatal.add((target.path, target.key))
            if kind == "interpreter" or len(traces) == _MAX_FUNCTIONS_PER_FILE:
                break
        return traces


def _seen(trace: FunctionTrace) -> FunctionTrace:
    """So that a change on disk is noticed only once."""
    return replace(trace, versions=versions_of(trace.answer))


def _has_known_arguments(target: Target, may_reach_jax: bool, is_called: bool = False) -> bool:
    """One that takes nothing is left alone: it is far more often a script than a computation."""
    function = target.function
    if not function.parameters or function.is_constructor:
        return False
    with contextlib.suppress(RecursionError):
        if target.has_given_arguments:
            return target.is_traceable
        is_annotated = any(parameter.annotation for parameter in function.parameters)
        if may_reach_jax and (is_called or is_annotated or calls_of(target.module, function)):
            return target.is_traceable
    return False
