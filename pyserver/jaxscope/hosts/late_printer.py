"""Printing during a `watch()` block. One that ends soon is left to tell of its findings itself."""

import contextlib
import queue
import threading
import time

from jaxscope.engine import guard

_DELAY_SECONDS = 3.0


class LatePrinter:
    """Texts come out in order, a while after they were written, unless it is closed by then."""

    def __init__(self) -> None:
        self.is_muted = False
        self._queue: queue.SimpleQueue[tuple[float, str]] = queue.SimpleQueue()
        self._is_closed, self._is_started = threading.Event(), threading.Lock()

    def write(self, text: str) -> None:
        if self.is_muted:
            return
        self._queue.put((time.monotonic() + _DELAY_SECONDS, text))
        if self._is_started.acquire(blocking=False):
            # Python refuses new threads while it shuts down.
            with contextlib.suppress(RuntimeError):
                guard.start_thread("live", self._print)

    def close(self) -> None:
        self._is_closed.set()
        self._queue.put((0.0, ""))

    def _print(self) -> None:
        while True:
            when, text = self._queue.get()
            if self._is_closed.wait(when - time.monotonic()):
                return
            guard.interject(text)
