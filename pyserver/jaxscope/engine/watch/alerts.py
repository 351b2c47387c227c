"""Saying that a NaN has come out, before its origin is known."""

import contextlib
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

from jaxscope.engine import guard
from jaxscope.engine.nans.explanation import unexamined
from jaxscope.engine.project import Project
from jaxscope.engine.watch import intent
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.records import Call, Slot, Taint
from jaxscope.engine.watch.unexplained import describe, origin_unknown
from jaxscope.model.findings import Finding

_SECONDS, _SECONDS_FOR_ARRAYS = 1.0, 5.0
"""In which the examination may clear it. An array may well have NaNs that mark missing data."""
_SECONDS_AT_END = 3.0
"""More, once the program has ended: the report is likely to come first."""
_NOT_YET = "jaxscope was still looking for its origin"


@dataclass(eq=False)
class Alert:
    """It goes through its stages in order: whoever reads its line may kill the run."""

    finding: Finding
    line: str
    stage: Literal["quiet", "stored", "told"] = "quiet"


class Alerts:
    """There is one for each result of a function, the first time that it is NaN."""

    def __init__(self, project: Project, events: Events) -> None:
        self._project, self._events = project, events
        self.has_ended = False
        self._lock = threading.RLock()
        self.restart()

    def restart(self) -> None:
        self._places: set[Hashable] = set()
        self._open: list[Alert] = []

    def of_results(self, slots: list[Slot]) -> Alert | None:
        """Results that are examined together get one line."""
        new = [slot for slot in slots if self._is_new(slot)]
        self._places.update((id(slot.function.counter), slot.index) for slot in new)
        if not new or not (taint := new[0].taint):
            return None
        is_plain = any(s.nbytes <= 8 or (s.taint and s.taint.is_state) for s in new)
        return self._raise(taint, describe(taint), _SECONDS if is_plain else _SECONDS_FOR_ARRAYS)

    def _is_new(self, slot: Slot) -> bool:
        taint = slot.taint
        if not (taint and taint.nans and slot.call) or taint.verdict.fallback:
            return False
        is_out = taint.is_state or slot.reading.is_seen
        is_new = (id(slot.function.counter), slot.index) not in self._places
        return is_out and is_new and not intent.passed_over(slot, self._project)

    def of_callback(self, call: Call, is_number: bool) -> Alert | None:
        """On the callback's thread, as its call, or an earlier one, may run for days yet."""
        if (place := id(call.function.counter)) in self._places:
            return None
        self._places.add(place)
        when = f", by call {call.number}" if call.function.is_named else ""
        line = f"a NaN left {unexamined.subject(call.function.own_name)} through a callback{when}"
        taint = Taint(call, index=-1, nans=1, infs=0)
        return self._raise(taint, line, _SECONDS if is_number else _SECONDS_FOR_ARRAYS)

    def _raise(self, taint: Taint, line: str, seconds: float) -> Alert | None:
        if not (finding := origin_unknown(taint, self._project)):
            return None
        alert = Alert(finding, line)
        with self._lock:
            self._open.append(alert)
        self._events.alert_raised.emit()
        self._tell_after(seconds, alert)
        return alert

    def _tell_after(self, seconds: float, alert: Alert) -> None:
        def tell() -> None:
            time.sleep(seconds)
            self._tell_late(alert)

        # Python refuses new threads while it shuts down.
        with contextlib.suppress(RuntimeError):
            guard.start_thread("alert", tell)

    def _tell_late(self, alert: Alert) -> None:
        with guard.guarded("telling of a NaN"), self._lock:
            if alert not in self._open or any(other is not alert for other in self._stored()):
                return
            was_quiet, alert.stage = alert.stage == "quiet", "stored"
            self._events.changed.emit()
            if self.has_ended and was_quiet:
                self._tell_after(_SECONDS_AT_END, alert)
            else:
                alert.stage = "told"
                self._events.message.emit(f"{alert.line}. Looking for its origin")

    def close(self, alert: Alert | None, is_fault: bool | None) -> None:
        """With no verdict, something else has told of it."""
        with self._lock:
            if alert is None or alert not in self._open:
                return
            self._open.remove(alert)
        if alert.stage == "told" and is_fault is False:
            self._events.message.emit("that NaN is no error")
        elif is_fault and alert.stage != "told" and not self.has_ended:
            self._events.message.emit(alert.line)
        if alert.stage != "quiet":
            self._events.changed.emit()

    def findings(self) -> tuple[Finding, ...]:
        """For a run that is killed meanwhile."""
        told = (alert.finding for alert in self._stored())
        return tuple(replace(f, notes=(*f.notes, _NOT_YET), pending=True) for f in told)

    def _stored(self) -> list[Alert]:
        return [alert for alert in list(self._open) if alert.stage != "quiet"]

    def take_open(self) -> list[Finding]:
        with self._lock:
            alerts, self._open = self._open, []
        return [alert.finding for alert in alerts]
