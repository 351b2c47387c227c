"""Starts the tracing worker in the user's interpreter, and replaces it when it dies."""

import asyncio
import collections
import contextlib
import os
import signal
from asyncio.subprocess import PIPE, STDOUT, Process
from typing import Any

from jaxscope import workers
from jaxscope.model.codec import decode
from jaxscope.source.traces import (
    CANCEL,
    Answer,
    Failure,
    Greeting,
    Request,
    frame,
    out_of_time,
    unframe,
)

_START_SECONDS = 120
_GRACE_SECONDS = 2
"""The worker gets this long to report its own timeout, since it knows the line."""
_MAX_MESSAGE_BYTES = 2**30
_KILLED_FROM_OUTSIDE = ("SIGKILL", "SIGTERM")


class Worker:
    """Takes one request at a time: callers must not overlap."""

    def __init__(self, interpreter: str) -> None:
        self.interpreter = interpreter
        self.devices = 1
        """How many CPU devices it emulates. JAX fixes that when it starts."""
        self.jax: str | None = None
        self._process: Process | None = None
        self._is_tracing = False
        self._output: collections.deque[str] = collections.deque(maxlen=1)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def is_running_with(self, devices: int, interpreter: str) -> bool:
        return self.is_running and (devices, interpreter) == (self.devices, self.interpreter)

    async def start(self, devices: int = 1, interpreter: str | None = None) -> Failure | None:
        """Make sure that a worker is running, or say why none can."""
        interpreter = interpreter or self.interpreter
        if self.is_running_with(devices, interpreter):
            return None
        await self.stop()
        self.devices, self.interpreter = devices, interpreter
        if (problem := await self._launch()) is None:
            return None
        await self.stop()
        message = f"jaxscope cannot use `{self.interpreter}`: {problem}"
        return Failure("interpreter", f"{message}, or choose another interpreter")

    async def trace(self, request: Request, retries: int = 1) -> Answer:
        if failure := await self.start(request.layout.devices):
            return Answer(failure=failure)
        process = self._process
        assert process and process.stdin
        try:
            process.stdin.write(frame(request))
            self._is_tracing = True
            data = await asyncio.wait_for(self._receive(), request.limits.seconds + _GRACE_SECONDS)
        except asyncio.TimeoutError:
            await self.stop()
            return Answer(failure=out_of_time(request.limits))
        except BaseException:
            await self.stop()
            raise
        finally:
            self._is_tracing = False
        if data is None:
            code = await self._exit_code()
            # The function is not to blame, unless it happens again.
            if retries and _spell_exit(code) in _KILLED_FROM_OUTSIDE:
                return await self.trace(request, retries - 1)
            return Answer(failure=_crash(code))
        answer = decode(Answer, data)
        if answer.is_last or (answer.failure and answer.failure.kind in ("time", "memory")):
            await self.stop()
        return answer

    def cancel(self) -> bool:
        """Interrupt the trace that is under way. False if it has yet to begin."""
        if self._is_tracing and self._process and self._process.stdin:
            self._process.stdin.write(CANCEL)
        return self._is_tracing

    async def stop(self) -> None:
        """If this is cancelled, calling it again finishes the job."""
        if (process := self._process) is None:
            return
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        # Reading to the end is what lets asyncio close the pipes.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(process.communicate(), _GRACE_SECONDS)
        self._process = None

    async def _launch(self) -> str | None:
        self._output.clear()
        try:
            self._process = await asyncio.create_subprocess_exec(
                *workers.command("engine.hover.worker:serve", python=self.interpreter),
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
                env=os.environ
                | ({"JAX_NUM_CPU_DEVICES": str(self.devices)} if self.devices > 1 else {}),
                limit=_MAX_MESSAGE_BYTES,
            )
        except (OSError, ValueError) as error:
            return f"it does not start ({getattr(error, 'strerror', error)}). Check the path"
        try:
            data = await asyncio.wait_for(self._receive(), _START_SECONDS)
        except asyncio.TimeoutError:
            return f"it did not load JAX in {_START_SECONDS} s. Check that `import jax` works there"
        if data is None:
            code = await self._exit_code()
            cause = next(iter(self._output), None) or _spell_exit(code)
            if code == workers.TOO_OLD:
                return f"{cause}. Upgrade it"
            return f"it stopped before it loaded JAX ({cause}). Check that `import jax` works there"
        greeting = decode(Greeting, data)
        self.jax = greeting.jax
        return greeting.problem

    async def _receive(self) -> Any | None:
        """The next message, or None if the worker is gone."""
        assert self._process and self._process.stdout
        async for line in self._process.stdout:
            if line.endswith(b"\n") and (data := unframe(line)) is not None:
                return data
            if text := line.decode(errors="replace").strip():
                self._output.append(text[:300])
        return None

    async def _exit_code(self) -> int | None:
        process = self._process
        if process is not None:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
        await self.stop()
        return process and process.returncode


def _crash(code: int | None) -> Failure:
    return Failure(
        "crash",
        f"it ended the tracing process ({_spell_exit(code)})",
        "Look for `os._exit`, or a crash in native code.",
    )


def _spell_exit(code: int | None) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-(code or 0)).name
    return f"exit code {code}"
