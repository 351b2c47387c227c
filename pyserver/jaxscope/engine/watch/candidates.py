"""The calls from which statistics may be taken: the first and the latest of each function."""

import threading

from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.records import Call, Window


class Candidates:
    """Functions that observe the same variables, as a function's signatures do, count as one."""

    def __init__(self, lock: threading.RLock, max_bytes: int) -> None:
        self._lock, self._max_bytes = lock, max_bytes
        self._latest: dict[Sites, Call] = {}
        self._since_snapshot: set[Sites] = set()
        self._first: dict[Sites, Call | None] = {}

    def offer(self, call: Call, window: Window) -> None:
        """Call this with the lock held."""
        function = call.function
        if function.is_light:
            self._latest[function.sites] = call
            window.offered.append(call)
        elif function.sites not in self._since_snapshot:
            # Only the first call after a snapshot has its arguments there.
            self._latest[function.sites] = call
            self._since_snapshot.add(function.sites)
        if function.sites not in self._first:
            self._first[function.sites] = call if function.is_light else None

    def latest(self) -> list[Call]:
        return list(self._latest.values())

    def first(self) -> list[Call]:
        return [call for call in list(self._first.values()) if call]

    def take_first(self) -> list[Call]:
        calls = self.first()
        self._first.update((call.function.sites, None) for call in calls)
        return calls

    def withdraw(self, call: Call) -> None:
        with self._lock:
            if self._latest.get(call.function.sites) is call:
                del self._latest[call.function.sites]

    def withdraw_large(self) -> None:
        """They lead to a snapshot that is about to be replaced."""
        self._since_snapshot = set()
        for call in self.latest():
            if not call.function.is_light or call.function.total_in_bytes > self._max_bytes:
                self.withdraw(call)

    def clear(self) -> None:
        with self._lock:
            self._latest.clear()
            self._since_snapshot = set()
            self.take_first()

    def restart(self) -> None:
        """Each function's next call is a first one again."""
        self._first, self._since_snapshot = {}, set()
