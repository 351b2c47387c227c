"""Queues hovers for the worker, remembers its answers, and reports its state."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxscope.server.documents import stamp_of
from jaxscope.server.worker import Worker
from jaxscope.source.traces import Answer, Failure, Request

State = Literal["ready", "tracing", "untrusted", "error"]

_REMEMBER_SECONDS = 60
"""Only so long, since an answer may rest on data files and packages that are not watched."""


@dataclass(frozen=True)
class _Remembered:
    request: Request
    answer: Answer
    stamps: list[object]
    expires: float


class Tracer:
    def __init__(self, interpreter: str, report: Callable[[State, str], None]) -> None:
        self._worker = Worker(interpreter)
        self._report = report
        self._turn = asyncio.Lock()
        self._remembered: list[_Remembered] = []
        self._tasks: set[asyncio.Task[object]] = set()

    def warm_up(self) -> None:
        self._keep(asyncio.create_task(self._warm_up()))

    async def trace(self, request: Request, name: str) -> Answer:
        if answer := self._recall(request):
            return answer
        # A hover that is cancelled while it waits here costs nothing. One that has started runs to
        # its end, since stopping it would cost the warm worker, and its answer is kept.
        await self._turn.acquire()
        task = asyncio.create_task(self._trace(request, name))
        task.add_done_callback(lambda _: self._turn.release())
        self._keep(task)
        return await asyncio.shield(task)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._worker.stop()

    async def _warm_up(self) -> None:
        async with self._turn:
            self._report_rest(await self._worker.start())

    async def _trace(self, request: Request, name: str) -> Answer:
        if answer := self._recall(request):
            return answer
        if failure := await self._worker.start():
            self._report_rest(failure)
            return Answer(failure=failure)
        self._report("tracing", f"Tracing {name}")
        answer = await self._worker.trace(request)
        self._report_rest(None)
        kind = answer.failure and answer.failure.kind
        if kind in ("time", "memory", "crash"):
            self.warm_up()
        # A failed import is quick to try again, and the user may just have installed the package.
        if kind != "source":
            expires = time.monotonic() + _REMEMBER_SECONDS
            self._remembered.append(_Remembered(request, answer, _stamps(answer), expires))
            del self._remembered[:-32]
        return answer

    def _recall(self, request: Request) -> Answer | None:
        for old in self._remembered:
            is_fresh = old.request == request and time.monotonic() < old.expires
            if is_fresh and old.stamps == _stamps(old.answer):
                return old.answer
        return None

    def _report_rest(self, failure: Failure | None) -> None:
        if failure is None:
            self._report("ready", f"JAX {self._worker.jax}")
        else:
            self._report("error", f"{failure.message}.")

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _stamps(answer: Answer) -> list[object]:
    return [stamp_of(Path(file)) for file in answer.files]
