"""The thread that runs calls again, and waiting for it no longer than its deadlines allow."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from jaxscope.engine import guard
from jaxscope.engine.ir.runner import Deadline
from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.watch.device_lock import DeviceLock
from jaxscope.engine.watch.resources import Limits

TICK_SECONDS = 0.2
USUAL_SECONDS = 120.0

Task = Callable[[], None]


class Examiner:
    """It runs one task at a time, and gives the devices back to the program after each."""

    def __init__(self, examine_seconds: float | None, when_idle: Task) -> None:
        self.examine_seconds, self._when_idle = examine_seconds, when_idle
        self.device_lock = DeviceLock()
        self.tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self.is_stopped = False
        self.end = math.inf
        """No deadline lies beyond it."""
        self._deadline: Deadline | None = None
        """Of the work under way."""

    @property
    def is_busy(self) -> bool:
        return self._deadline is not None or not self.tasks.empty()

    @property
    def is_abandoned(self) -> bool:
        return self.end == -math.inf

    def limits(self, seconds: float | None = None, locks_devices: bool = True) -> Limits:
        """The setting is firm. The default grows with the calls that are examined."""
        seconds = self.examine_seconds if seconds is None else seconds
        deadline = Deadline(USUAL_SECONDS if seconds is None else seconds, grows=seconds is None)
        if self.end < math.inf:
            deadline.limit(self.end - time.monotonic())
        self._deadline = deadline
        return Limits(deadline, self.device_lock if locks_devices else None)

    def run_forever(self) -> None:
        with isolation.ours():
            while not self.is_stopped:
                with guard.guarded("examining calls"):
                    self._run_next()

    def _run_next(self) -> None:
        task = self._when_idle
        with contextlib.suppress(queue.Empty):
            task = self.tasks.get(timeout=TICK_SECONDS)
        try:
            with isolation.steady_precision():
                task()
        finally:
            self._deadline = None
            self.device_lock.release()

    def wait_for(self, task: Task, meanwhile: Callable[[float], None] = lambda _: None) -> bool:
        """False if a launch has outlasted its deadline. `meanwhile` is told the seconds so far."""
        done, start = threading.Event(), time.monotonic()
        self.tasks.put(task)
        self.tasks.put(done.set)
        # In slices, since Ctrl+C does not interrupt a lock on Windows.
        while not done.wait(TICK_SECONDS):
            meanwhile(time.monotonic() - start)
            deadline = self._deadline
            if (deadline and deadline.is_overdue) or time.monotonic() > self.end + 2:
                return False
        return True

    def abandon(self) -> None:
        """Nothing more is launched."""
        self.end = -math.inf
        if deadline := self._deadline:
            deadline.expire()
