"""The last few windows of calls, from which the steps before a fault can be computed again."""

from collections import deque
from typing import NamedTuple

from jaxscope.engine.history.timelines import LEAD_UP_STEPS
from jaxscope.engine.watch.records import Call, Window


class _Closed(NamedTuple):
    calls: list[Call]
    """Those that have variables. Through their inputs, they hold the others."""
    length: int
    """Their number, or more if there are many others."""
    size: int


class Recent:
    """Only the checker's thread may change it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._windows: deque[_Closed] = deque()

    def add(self, window: Window) -> bool:
        """Returns whether it has room."""
        arguments = max((call.function.total_in_bytes for call in window.offered), default=0)
        size, windows = held_bytes(window) + arguments, self._windows
        # Enough for a fault in this window's first call.
        while sum(closed.length for closed in list(windows)[1:]) >= LEAD_UP_STEPS:
            windows.popleft()
        length = max(len(window.offered), window.calls // 4, 1)
        windows.append(_Closed(window.offered, length, size))
        while sum(closed.size for closed in windows) > self._max_bytes:
            windows.popleft()
        return bool(windows)

    def calls(self) -> list[Call]:
        return [call for closed in self._windows for call in closed.calls]

    def clear(self) -> None:
        self._windows.clear()


def held_bytes(window: Window) -> int:
    """What keeping its calls keeps alive, apart from arguments that every call is given."""
    size = window.input_bytes + sum(slot.nbytes for slot in window.slots)
    return size + sum(getattr(slot.value, "nbytes", 0) for slot in window.copies)
