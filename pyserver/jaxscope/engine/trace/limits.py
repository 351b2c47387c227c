"""The worker's caps on time and memory."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from jaxscope.engine.trace import places
from jaxscope.source.traces import Answer, Failure, Limits, out_of_memory, out_of_time

_CHECK_EVERY_SECONDS = 0.1


class Watchdog:
    """Past a cap, answers for the main thread, saying where that is, and ends the process.

    Interrupting the main thread instead would leave libraries half imported.
    """

    def __init__(self, send: Callable[[Answer], None]) -> None:
        self._send = send
        self._parent = os.getppid()
        self._changed = threading.Condition()
        self._watched: tuple[Limits, float] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def watching(self, limits: Limits) -> Iterator[None]:
        self._set((limits, time.monotonic() + limits.seconds))
        try:
            with _allocations_capped(limits.megabytes):
                yield
        finally:
            self._set(None)

    def _set(self, watched: tuple[Limits, float] | None) -> None:
        with self._changed:
            self._watched = watched
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while True:
                self._changed.wait(_CHECK_EVERY_SECONDS if self._watched else None)
                if self._watched is None:
                    continue
                limits, deadline = self._watched
                if os.getppid() != self._parent:
                    os._exit(1)
                if time.monotonic() > deadline:
                    self._give_up(out_of_time, limits)
                if _peak_megabytes() > limits.megabytes:
                    self._give_up(out_of_memory, limits)

    def _give_up(self, explain: Callable[..., Failure], limits: Limits) -> NoReturn:
        try:
            stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
            place = next(iter(places.users_lines(stack)), None)
            self._send(Answer(failure=explain(limits, place), files=tuple(places.sliced_files)))
        finally:
            os._exit(1)


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":
        # `ru_maxrss` would count the process that started this one.
        return _status_bytes("VmHWM") / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextlib.contextmanager
def _allocations_capped(megabytes: float) -> Iterator[None]:
    """One huge allocation can hold the interpreter's lock, and so outrun the watchdog."""
    if sys.platform != "linux" or not (used := _status_bytes("VmData")):
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    # Thread stacks count towards this limit while they use no memory, hence the slack.
    cap = used + int(min(megabytes, 2**30) * 2**20) + 2**30
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _status_bytes(field: str) -> int:
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(field.encode()):
                return int(line.split()[1]) * 1024
    return 0
