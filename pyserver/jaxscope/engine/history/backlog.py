"""Calls whose arguments wait on the host, until there is time to examine them."""

import threading

from jaxscope.engine.history.thinning import coarse_to_fine, least_missed
from jaxscope.engine.taps.layout import STEPS
from jaxscope.engine.watch.records import Call

_USUAL_BYTES = 64 * 2**20
MAX_BYTES = 2**27
_FEW_CALLS = 8
"""So many are kept of a function even past the usual size."""


class Backlog:
    """It keeps within its bytes and its steps, by dropping the calls that are missed the least."""

    def __init__(self) -> None:
        self._calls: dict[int, dict[int, tuple[Call, int]]] = {}
        """By the identity of a function's counter, and then by serial, with their sizes."""
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, call: Call, size: int) -> None:
        with self._lock:
            calls = self._calls.setdefault(id(call.function.counter), {})
            if call.serial not in calls:
                calls[call.serial] = call, size
                self._bytes += size
            while self._calls:
                key = max(self._calls, key=lambda key: len(self._calls[key]))
                count = len(self._calls[key])
                limit = _USUAL_BYTES if count > _FEW_CALLS else MAX_BYTES
                if count <= STEPS and self._bytes <= limit:
                    break
                self._remove(key, least_missed(sorted(self._calls[key])))

    def in_turn(self) -> list[Call]:
        """Every call, in an order that covers each function's whole run wherever it is cut."""
        with self._lock:
            ranked = []
            for calls in self._calls.values():
                serials = sorted(calls)
                order = coarse_to_fine(len(serials))
                ranked += [(rank, calls[serials[i]][0]) for rank, i in enumerate(order)]
        return [call for _, call in sorted(ranked, key=lambda pair: pair[0])]

    def remove(self, call: Call) -> None:
        with self._lock:
            if call.serial in self._calls.get(key := id(call.function.counter), ()):
                self._remove(key, call.serial)

    def clear(self) -> None:
        with self._lock:
            self._calls, self._bytes = {}, 0

    def _remove(self, key: int, serial: int) -> None:
        self._bytes -= self._calls[key].pop(serial)[1]
        if not self._calls[key]:
            del self._calls[key]
