"""What waits for the checker's thread, and keeping the program from running away from it."""

import queue
import threading
import time
from collections import deque
from typing import NamedTuple

from jaxscope.engine.watch.examiner import TICK_SECONDS, Task
from jaxscope.engine.watch.records import Slot, Window

MAX_WINDOWS, _SECONDS_WHEN_BEHIND = 3, 5.0
"""With more windows unchecked, the program waits. Not for long: the checker may itself be waiting
for a slow call, or for one whose callback waits for the program."""
_MAX_CALLS, _SECONDS_WHEN_FULL = 2**17, 120.0


class _Unchecked(NamedTuple):
    checked: threading.Event
    nbytes: int
    calls: int


class CheckQueue:
    """Unchecked windows hold little more than `max_bytes`: past that the program waits, and if the
    checker is stuck, later windows are left out."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._items: queue.SimpleQueue[Window | Slot | Task] = queue.SimpleQueue()
        self._unchecked: deque[_Unchecked] = deque()
        self._since = time.monotonic()
        """When the oldest of them became that."""

    def put(self, item: Slot | Task) -> None:
        """A slot is a checked result that has since been read or dropped."""
        self._items.put(item)

    def put_window(self, window: Window) -> None:
        if not self._unchecked:
            self._since = time.monotonic()
        held = sum(slot.nbytes for slot in window.slots if slot.value is not None)
        self._unchecked.append(_Unchecked(window.checked, window.input_bytes + held, window.calls))
        self._items.put(window)

    def get(self) -> Window | Slot | Task | None:
        """None if nothing comes for a while."""
        try:
            return self._items.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return None

    def note_checked(self) -> None:
        """Windows are checked in order."""
        self._since = time.monotonic()
        self._unchecked.popleft().checked.set()

    @property
    def has_windows(self) -> bool:
        return bool(self._unchecked)

    @property
    def is_stuck(self) -> bool:
        return self._is_full() and self.seconds_to_wait() <= 0

    def seconds_to_wait(self) -> float:
        """How much longer the program should wait for the oldest window's check."""
        if self._is_full():
            return self._since + _SECONDS_WHEN_FULL - time.monotonic()
        if len(self._unchecked) > MAX_WINDOWS:
            return self._since + _SECONDS_WHEN_BEHIND - time.monotonic()
        return 0.0

    def wait_if_behind(self) -> None:
        """On the program's thread, with no lock held."""
        while (seconds := self.seconds_to_wait()) > 0 and (unchecked := list(self._unchecked)):
            # In slices, since Ctrl+C does not interrupt a lock on Windows.
            unchecked[0].checked.wait(min(seconds, TICK_SECONDS))

    def _is_full(self) -> bool:
        unchecked = list(self._unchecked)
        return len(unchecked) > 1 and (
            sum(each.nbytes for each in unchecked) > self._max_bytes
            or sum(each.calls for each in unchecked) > _MAX_CALLS
        )
