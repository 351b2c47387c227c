"""Statistics of healthy calls: each function's first and latest, as the budget allows."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxscope.engine.examine import gains, statistics
from jaxscope.engine.examine.origins import CallInfo
from jaxscope.engine.examine.places import phase_of
from jaxscope.engine.examine.program import CannotExamine
from jaxscope.engine.explain import gradients
from jaxscope.engine.project import Project
from jaxscope.engine.taps.board import Board
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.history import History, precision_of
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Function
from jaxscope.engine.watch.resources import Budget, attempt

_IDLE_SECONDS = 1.0
_FIRST_COST_SECONDS = 1.0
"""What the first examination of a function, which compiles, is taken to cost."""
_MIN_COST_SECONDS = 0.2
_MAX_HOST_BYTES = 2**30


@dataclass
class Sample:
    function: Function
    info: CallInfo
    arguments: list[Any]
    """On the host."""


class Samples:
    def __init__(
        self, project: Project, ledger: Ledger, board: Board, findings: Findings, seconds: float
    ) -> None:
        self._project, self._ledger, self._board = project, ledger, board
        self._findings, self._seconds = findings, seconds
        self._detaching = Budget(allowance=3.0, share=0.01)
        self._examining = Budget(allowance=0.0, share=0.02)
        self._settling = Budget(allowance=5.0, share=0.02)
        self._waiting: dict[tuple[Any, bool], Sample] = {}
        self._last_seen: dict[Any, tuple[int, float]] = {}
        self._examined: set[Any] = set()
        self.failures: dict[str, str] = {}
        """Why a function has no statistics, by its name."""
        self.on_sample: list[Callable[[Sample], None]] = []
        """Told of each healthy call that is examined."""

    def tend(self) -> bool:
        """Free what idle functions' calls hold, and examine one if it is time. True if one was."""
        now = time.monotonic()
        self._detach_first_calls()
        for sites, call in list(self._ledger.latest.items()):
            serial, since = self._last_seen.get(sites, (None, now))
            self._last_seen[sites] = call.serial, since if serial == call.serial else now
            is_idle = serial == call.serial and now - since >= _IDLE_SECONDS
            is_due = not self._waiting and self._examining.allows(self._cost(sites))
            if is_due:
                with self._examining.spending():
                    self._detach(call, first=False)
            elif is_idle and (self._detaching.allows() or sites not in self._examined):
                self._detach(call, first=False)
            if is_due or is_idle:
                with self._ledger.lock:
                    if self._ledger.latest.get(sites) is call:
                        del self._ledger.latest[sites]
        for key in sorted(self._waiting, key=lambda key: key[1]):
            too_much = (
                sum(x.nbytes for s in self._waiting.values() for x in s.arguments) > _MAX_HOST_BYTES
            )
            if too_much or self._examining.allows(self._cost(key[0])):
                with self._examining.spending(at_least=_MIN_COST_SECONDS):
                    self._examine(self._waiting.pop(key))
                return True
        return False

    def finish(self, is_thrifty: bool = False) -> None:
        """Examine all that waits. Thrift limits the time for calls that can give no finding."""
        latest = list(self._ledger.latest)
        first = [sites for sites, call in list(self._ledger.first.items()) if call]
        pending = (*latest, *first, *(sites for sites, _ in self._waiting))
        if not is_thrifty or any(is_gradient for sites in pending for _, is_gradient in sites):
            self._examine_all()
        elif self._settling.allows():
            with self._settling.spending():
                self._examine_all()
        self._waiting.clear()
        with self._ledger.lock:
            self._ledger.latest.clear()
            self._ledger.first = dict.fromkeys(self._ledger.first)

    def restart(self) -> None:
        self.failures = {}
        self._last_seen = {}
        self._ledger.first = {}

    def _examine_all(self) -> None:
        deadline = time.monotonic() + self._seconds
        self._detach_first_calls()
        for call in list(self._ledger.latest.values()):
            self._detach(call, first=False)
        # In the order of the calls, so that a backward call finds its forward call's values.
        for sample in sorted(
            {s.info.serial: s for s in self._waiting.values()}.values(), key=lambda s: s.info.serial
        ):
            if time.monotonic() < deadline:
                self._examine(sample)
            else:
                self.failures[sample.function.name] = "time ran out"

    def examine_faulty(self, call: Call, arguments: list[Any]) -> None:
        self._examine(Sample(call.function, call.info(), arguments), faulty=True)

    def _cost(self, sites: Any) -> float:
        return _MIN_COST_SECONDS if sites in self._examined else _FIRST_COST_SECONDS

    def _detach_first_calls(self) -> None:
        for sites, call in list(self._ledger.first.items()):
            if call is not None:
                self._ledger.first[sites] = None
                self._detach(call, first=True)

    def _detach(self, call: Call, first: bool) -> None:
        history = History(self._project, time.monotonic() + self._seconds)
        with contextlib.suppress(CannotExamine), self._detaching.spending():
            arguments = [cell.value for cell in attempt(lambda: history.arguments(call))]
            self._waiting[call.function.sites, first] = Sample(
                call.function, call.info(), arguments
            )

    def _examine(self, sample: Sample, faulty: bool = False) -> None:
        function, info = sample.function, sample.info
        self._examined.add(function.sites)
        for listener in () if faulty else self.on_sample:
            listener(sample)
        try:
            with precision_of(function):
                observations = attempt(
                    lambda: statistics.observe(function.program, sample.arguments)
                )
                outer = phase_of(info.stack, "")
                differentiated = outer.differentiated or any(
                    is_gradient for _, is_gradient in function.sites
                )
                self._board.post(observations, (faulty, differentiated, info.serial), info.number)
                for suspect in gains.find_suspects(observations, self._board.magnitude):
                    attempt(lambda suspect=suspect: self._examine_gains(sample, suspect))
        except CannotExamine as reason:
            self.failures[function.name] = str(reason)

    def _examine_gains(self, sample: Sample, suspect: gains.Suspect) -> None:
        program, info = sample.function.program, sample.info
        # An exact zero is ordinary, as under a layer that starts at zero, unless a loop led to it.
        if suspect.size == 0 and not any(op.name == "scan" for op in program.walk()):
            return
        path = gains.path_to(
            suspect.tap, program, sample.arguments, info, time.monotonic() + self._seconds / 4
        )
        if finding := gradients.explain(suspect, path, info, self._project):
            self._findings.add(finding, (info.serial, 0), follows="its function")
