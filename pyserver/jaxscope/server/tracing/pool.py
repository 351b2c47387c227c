"""Shares a few workers among traces, caches their answers, and reports their state."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from jaxscope.server.file_versions import FileVersion, file_version
from jaxscope.server.tracing.worker import Worker
from jaxscope.source.traces import CANCELLED, Answer, Failure, Request

T = TypeVar("T")
Status = Literal["ready", "tracing", "untrusted", "error"]

ENDS_THE_WORKER = ("time", "memory", "crash")
"""The kinds of failure after which a worker has to be started again."""

_CACHE_SECONDS = 60
"""Only so long, since an answer may rest on data files and packages that are not watched."""
_MAX_CACHED = 200
_MAX_WORKERS = 3
_PATIENCE_SECONDS = 0.5
"""How long a trace waits for a busy worker before another is started."""
_GLANCE_SECONDS = 0.1
"""How long it waits for a dry run before that is interrupted."""
_SPARE_SECONDS = 60
"""How long that other worker is kept."""
_ABANDONED_SECONDS = 3
"""How long a trace runs on when nobody waits for it, as the pointer may come back."""


@dataclass(frozen=True)
class _Cached:
    request: Request
    answer: Answer
    versions: list[FileVersion]
    expires: float


@dataclass(eq=False)
class _Running:
    request: Request
    worker: Worker
    task: asyncio.Task[Answer]
    waiters: int = 0
    stopping: asyncio.Task[None] | None = None


class WorkerPool:
    def __init__(
        self,
        interpreter: str,
        report: Callable[[Status, str], None],
        by_folder: Mapping[Path, str] | None = None,
    ) -> None:
        """`by_folder` has the interpreters of those workspace folders that have their own."""
        self._interpreter, self._by_folder, self._report = interpreter, by_folder or {}, report
        self._workers = [Worker(interpreter)]
        self._busy: dict[Worker, str | None] = {}
        """With the name of the function, if the user is waiting for it."""
        self._starting: set[Worker] = set()
        self._freed = asyncio.Event()
        self._waiting: list[str] = []
        """The functions for which the user is waiting, and which have no worker yet."""
        self.has_started = False
        """Whether anything has called for a worker yet."""
        self._running: list[_Running] = []
        self._texts: Mapping[str, str] = {}
        self._cache: list[_Cached] = []
        self._tasks: set[asyncio.Task[object]] = set()

    def warm_up(self, file: Path) -> None:
        """Start the first worker, unless that has been done."""
        if not self.has_started:
            self.has_started = True
            self._start_in_background(self._workers[0], 1, self.interpreter_for(file))

    async def trace(self, request: Request, name: str | None) -> Answer:
        """With no `name`, nobody is waiting: the trace gives way to others, and is not reported."""
        if answer := self._cached(request):
            return answer
        self.has_started = True
        running = next((other for other in self._running if other.request == request), None)
        if running is None:
            worker = await self._take_worker(request, name)
            running = _Running(request, worker, self._spawn(self._trace(worker, request)))
            self._running.append(running)
        running.waiters += 1
        if running.stopping:
            running.stopping.cancel()
        try:
            return await asyncio.shield(running.task)
        finally:
            running.waiters -= 1
            if not running.waiters and not running.task.done():
                running.stopping = self._spawn(self._stop_soon(running))

    def trace_to_the_end(self, request: Request, name: str) -> Awaitable[Answer]:
        """Even if the caller gives up, so that the answer is there when it asks again."""
        return asyncio.shield(self._spawn(self.trace(request, name)))

    def cancel_outdated(self, texts: Mapping[str, str]) -> None:
        """Those that nobody waits for, and that are of other text than these open files have."""
        self._texts = texts
        for running in [r for r in self._running if not r.waiters and self._is_outdated(r)]:
            if running.stopping:
                running.stopping.cancel()
            running.stopping = self._spawn(self._stop_soon(running))

    def _is_outdated(self, running: _Running) -> bool:
        file, texts = running.request.file, running.request.texts
        return file in texts and self._texts.get(file, texts[file]) != texts[file]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _stop_soon(self, running: _Running) -> None:
        seconds = 0 if self._is_outdated(running) else _ABANDONED_SECONDS
        while not (await asyncio.wait([running.task], timeout=seconds))[0]:
            if running.worker.cancel():
                self._running = [other for other in self._running if other is not running]
                return
            seconds = _PATIENCE_SECONDS

    def interpreter_for(self, file: Path) -> str:
        folders = (folder for folder in file.parents if folder in self._by_folder)
        return next((self._by_folder[folder] for folder in folders), self._interpreter)

    async def _take_worker(self, request: Request, name: str | None) -> Worker:
        devices, interpreter = request.layout.devices, self.interpreter_for(Path(request.file))
        since = time.monotonic()
        if name:
            self._waiting.append(name)
        try:
            while True:
                gives_way = not name and (self._waiting or None in self._busy.values())
                if not gives_way and (worker := self._idle_worker(devices, interpreter)):
                    self._busy[worker] = name
                    return worker
                if name and not any(self._busy.values()):
                    self._report_waiting()
                if name:
                    self._interrupt("warnings")
                if name and time.monotonic() > since + _GLANCE_SECONDS:
                    self._interrupt("refusals")
                is_held_up = name and time.monotonic() > since + _PATIENCE_SECONDS
                if is_held_up and not self._starting and len(self._workers) < _MAX_WORKERS:
                    self._start_in_background(spare := self._add_worker(), devices, interpreter)
                    self._spawn(self._dismiss_later(spare))
                self._freed.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), _GLANCE_SECONDS)
        finally:
            if name:
                self._waiting.remove(name)

    def _interrupt(self, ir: str) -> None:
        """A dry run may take seconds, and is asked for again."""
        for running in [each for each in self._running if each.request.ir == ir]:
            if running.worker.cancel():
                self._running.remove(running)

    async def _dismiss_later(self, spare: Worker) -> None:
        await asyncio.sleep(_SPARE_SECONDS)
        while spare in self._busy or spare in self._starting:
            await asyncio.sleep(_SPARE_SECONDS)
        self._workers.remove(spare)
        await spare.stop()

    def _idle_worker(self, devices: int, interpreter: str) -> Worker | None:
        idle = [w for w in self._workers if w not in self._busy and w not in self._starting]
        suited = [worker for worker in idle if worker.is_running_with(devices, interpreter)]
        if suited or not idle:
            return next(iter(suited), None)
        stopped = [worker for worker in idle if not worker.is_running]
        if stopped or len(self._workers) == _MAX_WORKERS:
            return (stopped or idle)[-1]
        return self._add_worker()

    def _add_worker(self) -> Worker:
        self._workers.append(Worker(self._interpreter))
        return self._workers[-1]

    def _start_in_background(self, worker: Worker, devices: int, interpreter: str) -> None:
        self._starting.add(worker)
        self._spawn(self._start(worker, devices, interpreter))

    async def _start(self, worker: Worker, devices: int, interpreter: str) -> Failure | None:
        self._starting.add(worker)
        try:
            failure = await worker.start(devices, interpreter)
        finally:
            self._starting.discard(worker)
            self._freed.set()
        self._report_status(worker, failure)
        return failure

    async def _trace(self, worker: Worker, request: Request) -> Answer:
        interpreter = self.interpreter_for(Path(request.file))
        try:
            if answer := self._cached(request):
                return answer
            if failure := await self._start(worker, request.layout.devices, interpreter):
                return Answer(failure=failure)
            answer = await worker.trace(request)
            was_cancelled = not any(running.worker is worker for running in self._running)
        finally:
            self._running = [running for running in self._running if running.worker is not worker]
            del self._busy[worker]
            self._freed.set()
        self._report_status(worker, None)
        if was_cancelled and answer.failure and answer.failure.kind == "crash":
            answer = Answer(failure=CANCELLED)
        kind = answer.failure and answer.failure.kind
        if not worker.is_running and kind != "interpreter":
            self._start_in_background(worker, worker.devices, interpreter)
        # A failed import is quick to try again, and the user may just have installed the package.
        if kind not in ("source", "interpreter", "cancelled"):
            now = time.monotonic()
            kept = [old for old in self._cache[-_MAX_CACHED:] if now < old.expires]
            new = _Cached(request, answer, versions_of(answer), now + _CACHE_SECONDS)
            self._cache = [*kept, new]
        return answer

    def _cached(self, request: Request) -> Answer | None:
        for old in self._cache:
            is_fresh = old.request == request and time.monotonic() < old.expires
            if is_fresh and old.versions == versions_of(old.answer):
                return old.answer
        return None

    def _report_status(self, worker: Worker, failure: Failure | None) -> None:
        if failure is not None:
            self._report("error", f"{failure.message}.")
        elif names := [name for name in self._busy.values() if name]:
            self._report("tracing", f"Tracing {names[-1]}")
        elif self._waiting:
            self._report_waiting()
        else:
            self._report("ready", f"JAX {worker.jax}")

    def _report_waiting(self) -> None:
        self._report("tracing", f"Waiting to trace {self._waiting[-1]}")

    def _spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def versions_of(answer: Answer) -> list[FileVersion]:
    return [file_version(Path(file)) for file in answer.files]
