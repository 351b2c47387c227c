"""The thread that runs calls again, and waiting for it no longer than its deadlines allow."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from jaxscope.engine import guard
from jaxscope.engine.ir.running import Deadline
from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.watch.resources import Terms
from jaxscope.engine.watch.turns import Turns

TICK_SECONDS = 0.2
USUAL_SECONDS = 120.0

Job = Callable[[], None]


class Examiner:
    def __init__(self, examine_seconds: float | None, turns: Turns, when_idle: Job) -> None:
        self.examine_seconds, self._turns, self._when_idle = examine_seconds, turns, when_idle
        self.jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.is_stopped = False
        self.end = math.inf
        """No deadline lies beyond it."""
        self._deadline: Deadline | None = None
        """Of the work under way."""

    @property
    def is_busy(self) -> bool:
        return self._deadline is not None or not self.jobs.empty()

    @property
    def is_abandoned(self) -> bool:
        return self.end == -math.inf

    def terms(self, seconds: float | None = None, takes_turns: bool = True) -> Terms:
        """The setting is firm. The default grows with the calls that are examined."""
        seconds = self.examine_seconds if seconds is None else seconds
        deadline = Deadline(USUAL_SECONDS if seconds is None else seconds, grows=seconds is None)
        if self.end < math.inf:
            deadline.limit(self.end - time.monotonic())
        self._deadline = deadline
        return Terms(deadline, self._turns if takes_turns else None)

    def run_forever(self) -> None:
        with isolation.ours():
            while not self.is_stopped:
                with guard.guarded("examining calls"):
                    self._run_next()

    def _run_next(self) -> None:
        job = self._when_idle
        with contextlib.suppress(queue.Empty):
            job = self.jobs.get(timeout=TICK_SECONDS)
        try:
            with isolation.steady_precision():
                job()
        finally:
            self._deadline = None
            self._turns.give_back()

    def wait_for(self, job: Job, meanwhile: Callable[[float], None] = lambda _: None) -> bool:
        """False if a launch has outlasted its deadline. `meanwhile` is told the seconds so far."""
        done, start = threading.Event(), time.monotonic()
        self.jobs.put(job)
        self.jobs.put(done.set)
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
