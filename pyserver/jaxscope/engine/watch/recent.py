"""The last few windows of calls, from which the steps before a fault can be computed again."""

from collections import deque
from typing import NamedTuple

from jaxscope.engine.watch.records import Call, Window

_MAX_CALLS = 100


class _Closed(NamedTuple):
    calls: list[Call]
    """Those that have variables. Through their inputs, they hold the others."""
    length: int
    """Their number, or more if there are many others."""
    size: int


class Recent:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._windows: deque[_Closed] = deque()

    def add(self, window: Window) -> bool:
        """Returns whether it has room. Call this, and `clear`, with the ledger's lock held."""
        size = window.input_bytes + sum(slot.nbytes for slot in window.slots)
        size += sum(getattr(slot.value, "nbytes", 0) for slot in window.copies)
        size += max((call.function.total_in_bytes for call in window.offered), default=0)
        windows = self._windows
        windows.append(
            _Closed(window.offered, max(len(window.offered), window.calls // 4, 1), size)
        )
        while (
            sum(closed.length for closed in windows) > _MAX_CALLS
            or sum(closed.size for closed in windows) > self._max_bytes
        ):
            windows.popleft()
        return bool(windows)

    def calls(self) -> list[Call]:
        return [call for closed in self._windows.copy() for call in closed.calls]

    def clear(self) -> None:
        self._windows.clear()
