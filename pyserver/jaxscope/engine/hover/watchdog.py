"""The worker's caps on time and memory, and the interruption of a trace that is cancelled."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from jaxscope.engine.hover import worker_memory
from jaxscope.engine.loading import frames
from jaxscope.source.traces import Answer, Failure, Limits, out_of_memory, out_of_time

_CHECK_EVERY_SECONDS = 0.1
_SECONDS_TO_YIELD = 1.0

_Watched = tuple[Limits, float, threading.Event]


class Watchdog:
    """Past a cap, answers for the main thread, saying where that is, and ends the process.

    Interrupting the main thread instead could leave libraries half imported.
    """

    def __init__(self, send: Callable[[Answer], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._watched: _Watched | None = None
        self._interrupted: float | None = None
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def watching(self, limits: Limits, cancelled: threading.Event) -> Iterator[None]:
        self._set((limits, time.monotonic() + limits.seconds, cancelled))
        try:
            with worker_memory.allocations_capped(limits.megabytes):
                yield
        finally:
            self._set(None)

    def _set(self, watched: _Watched | None) -> None:
        with self._changed:
            self._watched, self._interrupted = watched, None
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while True:
                self._changed.wait(_CHECK_EVERY_SECONDS if self._watched else None)
                if self._watched is None:
                    continue
                limits, deadline, cancelled = self._watched
                # A slow library would never get loaded if every hover that met it were cut off.
                if cancelled.is_set() and not _is_importing():
                    self._interrupt()
                if time.monotonic() > deadline:
                    self._give_up(out_of_time, limits)
                if worker_memory.peak_megabytes() > limits.megabytes:
                    self._give_up(out_of_memory, limits)

    def _interrupt(self) -> None:
        if self._interrupted is None:
            self._interrupted = time.monotonic()
            _thread.interrupt_main()
        elif time.monotonic() > self._interrupted + _SECONDS_TO_YIELD:
            os._exit(1)

    def _on_interrupt(self, *_: object) -> None:
        if self._watched and self._interrupted is not None:
            raise KeyboardInterrupt

    def _give_up(self, explain: Callable[..., Failure], limits: Limits) -> NoReturn:
        try:
            place = next(iter(frames.users_lines(_main_stack())), None)
            self._send(Answer(failure=explain(limits, place), files=tuple(frames.sliced_files)))
        finally:
            os._exit(1)


def _main_stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])


def _is_importing() -> bool:
    files = (frame.f_code.co_filename for frame, _ in _main_stack())
    return any(file.startswith("<frozen importlib") for file in files)
