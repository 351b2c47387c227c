"""The examinations that wait for the examiner's thread, each with the alert that stands for it."""

from collections import deque

from jaxscope.engine.watch.alerts import Alert, Alerts
from jaxscope.engine.watch.checker import has_come_out
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.records import Call, Slot
from jaxscope.engine.watch.resources import progress
from jaxscope.engine.watch.sinks import Sinks

_MAX_QUEUED = 8
_BYTES_PER_CALL = 2**13


class Examinations:
    """`pending` has one entry for each task that it has given the examiner, in the same order."""

    def __init__(
        self, examiner: Examiner, faults: Faults, sinks: Sinks, alerts: Alerts, max_bytes: int
    ) -> None:
        """`max_bytes` is what the calls that wait may hold."""
        self._examiner, self._faults, self._sinks = examiner, faults, sinks
        self._alerts, self._max_bytes = alerts, max_bytes
        self.pending: deque[list[Slot]] = deque()
        """The results of each that is queued or under way. One of sinks has none."""
        self.under_way: Alert | None = None
        self.from_callback: Alert | None = None
        """It waits for its call to be checked."""

    def stand_ins_among(self, slots: list[Slot]) -> list[Slot]:
        """What descends from one need not wait to be examined, and need not be held."""
        is_long = len(self.pending) >= _MAX_QUEUED
        return [slot for slot in slots if is_long or has_come_out(slot)]

    def add_results(self, slots: list[Slot], at_exit: bool) -> None:
        if len(self.pending) >= _MAX_QUEUED:
            waiting = (slot for queued in list(self.pending) for slot in queued)
            size = sum(slot.function.total_in_bytes + _BYTES_PER_CALL for slot in waiting)
            is_full = size > self._max_bytes
            self._faults.presume([s for s in slots if is_full or (s.taint and s.taint.is_state)])
        if not all(slot.taint and slot.taint.is_presumed for slot in slots):
            self.pending.append(slots)
            alert = self._alerts.of_results(slots)
            self._examiner.tasks.put(lambda: self._examine_results(slots, alert, at_exit))

    def _examine_results(self, slots: list[Slot], alert: Alert | None, at_exit: bool) -> None:
        self.under_way = alert
        try:
            with progress("looking for the origin of a non-finite result"):
                self._faults.examine(slots, at_exit)
        finally:
            self._alerts.close(alert, None)
            self.under_way = None
            self.pending.popleft()

    def note_handed(self, call: Call | None, is_number: bool) -> None:
        """On its thread, a callback of this call or of an earlier one was handed a NaN."""
        if call and not (self.from_callback or self._faults.first_error):
            self.from_callback = self._alerts.of_callback(call, is_number)

    def add_suspects(self, calls: list[Call]) -> None:
        if len(self.pending) >= 2 * _MAX_QUEUED:
            self._sinks.skip(calls)
        elif calls:
            self.pending.append([])
            self._examiner.tasks.put(lambda: self._examine_suspects(calls))

    def _examine_suspects(self, calls: list[Call]) -> None:
        if any(call.function.calls_back for call in calls):
            self.under_way, self.from_callback = self.from_callback, None
        try:
            with progress("looking for the origin of a NaN that is in no result"):
                self._sinks.examine(calls)
        finally:
            # If it could not be examined, the alert is all that is known.
            if self._faults.first_error or not self._sinks.skipped:
                self._alerts.close(self.under_way, None if self._faults.first_error else False)
            self.under_way = None
            self.pending.popleft()
