"""Saying that a NaN has come out, before its origin is known."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxscope.engine import guard
from jaxscope.model.findings import Finding

_NOT_YET = "the run ended before its origin was found"


@dataclass(eq=False)
class Alert:
    finding: Finding
    line: str
    is_told: bool = False


class Alerts:
    """One for each place. It waits a moment, in which a NaN that is meant may be cleared."""

    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self.on_line: Callable[[str], None] = lambda _: None
        self.on_raised: Callable[[], None] = lambda: None
        self._places: set[Any] = set()
        self._open: list[Alert] = []
        self._lock = threading.RLock()

    def restart(self) -> None:
        self._places, self._open = set(), []

    def is_new(self, place: Any) -> bool:
        return place not in self._places

    def raise_(self, place: Any, finding: Finding, line: str, seconds: float) -> Alert:
        alert = Alert(replace(finding, notes=(*finding.notes, _NOT_YET)), line)
        with self._lock:
            self._places.add(place)
            self._open.append(alert)
        self.on_raised()
        timer = threading.Timer(seconds, self._tell_late, [alert])
        timer.name, timer.daemon = "jaxscope alert", True
        # Python refuses new threads while it shuts down.
        with contextlib.suppress(RuntimeError):
            timer.start()
        return alert

    def _tell_late(self, alert: Alert) -> None:
        with guard.guarded("telling of a NaN"):
            with self._lock:
                if alert not in self._open or any(other.is_told for other in self._open):
                    return
                alert.is_told = True
            # It is stored first: whoever reads the line may kill the run.
            self._on_change()
            self.on_line(f"{alert.line}. Looking for its origin")

    def close(self, alert: Alert, is_fault: bool | None) -> None:
        """With no verdict, something else tells of it from now on."""
        with self._lock:
            if alert not in self._open:
                return
            self._open.remove(alert)
        if alert.is_told:
            self._on_change()
        if alert.is_told and is_fault is False:
            self.on_line("that NaN is no error")
        elif is_fault and not alert.is_told:
            self.on_line(alert.line)

    def findings(self) -> tuple[Finding, ...]:
        """For a run that is killed meanwhile."""
        return tuple(alert.finding for alert in list(self._open) if alert.is_told)
