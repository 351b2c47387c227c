"""Limits on the time and the memory that examining may take from the program."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from jaxscope.engine import guard
from jaxscope.engine.ir.program import CannotExamine

T = TypeVar("T")

_PROGRESS_SECONDS = 10.0
# Op by op, a call needs a few times the memory that it does compiled.
_MAX_PEAK_SHARE = 0.25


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
    def spending(self, at_least: float = 0.0) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += max(time.monotonic() - start, at_least)


def attempt(work: Callable[[], T]) -> T:
    """Do `work` on the device if it has room to spare, or else on the CPU."""
    try:
        if _device_has_room():
            try:
                return work()
            except RuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return work()
    except CannotExamine:
        raise
    except Exception as error:
        guard.show_traceback(error)
        raise CannotExamine(f"running it again failed ({guard.describe_error(error)})") from error


def _device_has_room() -> bool:
    """Our allocations must never be the reason that one of the program's fails."""
    stats = jax.local_devices()[0].memory_stats()
    if not stats or not stats.get("bytes_limit"):
        return True
    return stats.get("peak_bytes_in_use", 0) <= _MAX_PEAK_SHARE * stats["bytes_limit"]


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    """Say what is going on, if it takes long."""
    done, start = threading.Event(), time.monotonic()

    def tell() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            guard.warn(f"{what} ({time.monotonic() - start:.0f} s so far)")

    # Python refuses new threads while it shuts down.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=tell, name="jaxscope progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
