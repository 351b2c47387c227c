"""The last few windows of calls, from which the steps before a fault can be computed again."""

from collections import deque
from typing import NamedTuple

from jaxscope.engine.watch.records import Call, Window

_MAX_CALLS = 100


class _Ending(NamedTuple):
    calls: list[Call]
    """Each function's last call in a window. Through its inputs, it holds those before it."""
    count: int
    size: int


class Recent:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._endings: deque[_Ending] = deque()

    def add(self, window: Window, last_calls: list[Call]) -> bool:
        """Returns whether it has room. Call this, and `clear`, with the ledger's lock held."""
        size = window.input_bytes + sum(slot.nbytes for slot in window.slots)
        size += sum(getattr(slot.value, "nbytes", 0) for slot in window.copies)
        endings = self._endings
        endings.append(_Ending(last_calls, max(window.calls, 1), size))
        while (
            sum(ending.count for ending in endings) > _MAX_CALLS
            or sum(ending.size for ending in endings) > self._max_bytes
        ):
            endings.popleft()
        return bool(endings)

    def calls(self) -> list[Call]:
        return [call for ending in self._endings.copy() for call in ending.calls]

    def clear(self) -> None:
        self._endings.clear()
