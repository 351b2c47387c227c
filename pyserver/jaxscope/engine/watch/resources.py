"""Limits on the time and the memory that examining may take from the program."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from jaxscope.engine import guard
from jaxscope.engine.ir.memory import OutOfMemory
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.ir.runner import Deadline, Runner
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.watch.device_lock import DeviceLock

T = TypeVar("T")

Vote = Callable[[str], list[str]]
"""Tells the processes of a job this one's vote, and returns all of theirs."""

_PROGRESS_SECONDS = 10.0


class Budget:
    """So many seconds to begin with, and then a share of the time that the program has run."""

    def __init__(self, allowance: float, share: float) -> None:
        self._allowance, self._share = allowance, share
        self._started, self._spent = time.monotonic(), 0.0

    def allows(self, seconds: float = 0.0) -> bool:
        return self._spent + seconds <= self._allowance + self._share * (
            time.monotonic() - self._started
        )

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    @contextlib.contextmanager
    def spending(self, at_least: float = 0.0, is_free: bool = False) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += at_least if is_free else max(time.monotonic() - start, at_least)


@dataclass
class Limits:
    """What one examination may use."""

    deadline: Deadline
    device_lock: DeviceLock | None = None
    """With this it runs on the program's own devices. Without, it gathers a call on one."""
    agree: Vote | None = None
    """For the processes of a job, which examine together."""
    _runners: dict[Executable, Runner] = field(default_factory=dict)

    def runner(self, executable: Executable) -> Runner:
        if executable not in self._runners:
            if executable.spans_processes and not (self.agree and self.device_lock):
                raise CannotExamine("the job's other processes did not come to examine it")
            device_lock, shardings = self.device_lock, executable.all_shardings
            if device_lock and executable.is_spread:
                with self.deadline.paused():
                    device_lock.acquire(self.deadline)
            elif executable.is_spread:
                shardings = []
            is_beside = not (device_lock and device_lock.is_program_waiting)
            agree = self.agree if executable.spans_processes else None
            self._runners[executable] = Runner(self.deadline, shardings, is_beside, agree)
        return self._runners[executable]


def is_exhaustion(error: BaseException) -> bool:
    """Of a device's memory. A call that is given a failed result has other words."""
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def attempt(work: Callable[[], T]) -> T:
    """Whatever goes wrong in `work` becomes `CannotExamine`."""
    try:
        return work()
    except CannotExamine:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or is_exhaustion(error):
            raise OutOfMemory("there was not enough free memory to run it again") from error
        guard.show_traceback(error)
        raise CannotExamine(f"running it again failed ({guard.describe_error(error)})") from error


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    """Say what is going on, if it takes long."""
    done, start = threading.Event(), time.monotonic()

    def tell() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            guard.warn(f"{what} ({time.monotonic() - start:.0f} s so far)")

    # Python refuses new threads while it shuts down.
    with contextlib.suppress(RuntimeError):
        guard.start_thread("progress", tell)
    try:
        yield
    finally:
        done.set()
