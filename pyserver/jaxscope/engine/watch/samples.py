"""Statistics of healthy calls: each function's first and latest, and others as time allows."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxscope.engine.examine import gains, statistics
from jaxscope.engine.examine.statistics import Observation
from jaxscope.engine.explain import gradients
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.board import Board
from jaxscope.engine.watch.chronicle import Chronicle
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.history import History, precision_of
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Function
from jaxscope.engine.watch.resources import Budget, attempt
from jaxscope.engine.watch.timelines import Key
from jaxscope.model.findings import Finding
from jaxscope.source.settings import Settings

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
    invocation: Any = None


class Samples:
    def __init__(
        self,
        project: Project,
        ledger: Ledger,
        board: Board,
        findings: Findings,
        settings: Settings,
        on_checker: Callable[[Callable[[], None]], None],
        on_sample: Callable[[Sample], None],
        on_finding: Callable[[Sample, Finding], None],
    ) -> None:
        """`on_sample` is told of each healthy call that is examined for the hints."""
        self._project, self._candidates, self._board = project, ledger.candidates, board
        self._findings, self._seconds = findings, settings.examine_seconds
        self._detaching = Budget(allowance=3.0, share=0.01)
        self._examining = Budget(allowance=0.0, share=0.02)
        self._settling = Budget(allowance=5.0, share=0.02)
        self._waiting: dict[tuple[Any, bool], Sample] = {}
        self._last_seen: dict[Any, tuple[int, float]] = {}
        self._examined: set[Any] = set()
        self.failures: dict[str, str] = {}
        """Why a function has no statistics, by its name."""
        self._on_sample, self._on_finding = on_sample, on_finding
        self.chronicle = Chronicle(
            project, ledger, settings.hold_bytes, on_checker, self._examine_in_passing
        )
        board.on_eager = self.chronicle.timelines.note_eager
        self._explained: dict[tuple[Any, str], float] = {}
        """By a function's variables and a code, the size of the last suspect followed up."""
        self._blamed: set[tuple[Any, str]] = set()

    def tend(self) -> bool:
        """Free what idle functions' calls hold, and examine one if it is time. True if one was."""
        has_news = self.chronicle.tend()
        now = time.monotonic()
        self._detach_first_calls()
        for call in self._candidates.ready():
            sites = call.function.sites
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
                self._candidates.withdraw(call)
        for key in sorted(self._waiting, key=lambda key: key[1]):
            too_much = (
                sum(x.nbytes for s in self._waiting.values() for x in s.arguments) > _MAX_HOST_BYTES
            )
            if too_much or self._examining.allows(self._cost(key[0])):
                with self._examining.spending(at_least=_MIN_COST_SECONDS):
                    self._examine(self._waiting.pop(key))
                    self.chronicle.work_for(_MIN_COST_SECONDS / 2)
                return True
        return has_news

    def finish(self, is_thrifty: bool = False) -> None:
        """Examine all that waits. Thrift limits the time for calls that can give no finding."""
        calls = (*self._candidates.latest(), *self._candidates.first(), *self._waiting.values())
        if not is_thrifty or any(call.function.has_gradients for call in calls):
            self._examine_all()
        elif self._settling.allows():
            with self._settling.spending():
                self._examine_all()
        self._waiting.clear()
        self.chronicle.let_go()
        self._candidates.clear()

    def restart(self) -> None:
        self._candidates.restart()
        self.failures, self._last_seen = {}, {}
        self._explained, self._blamed = {}, set()
        self.chronicle.timelines.restart()

    def _examine_all(self) -> None:
        deadline = time.monotonic() + self._seconds
        self._detach_first_calls()
        for call in self._candidates.latest():
            self._detach(call, first=False)
        # In the order of the calls, so that a backward call finds its forward call's values.
        for sample in sorted(
            {s.info.serial: s for s in self._waiting.values()}.values(), key=lambda s: s.info.serial
        ):
            if time.monotonic() < deadline:
                self._examine(sample)
            else:
                self.failures[sample.function.name] = "time ran out"
        self.chronicle.finish()

    def examine_faulty(self, call: Call, arguments: list[Any]) -> None:
        self.chronicle.note_fault(call)
        self._examine(Sample(call.function, call.info(), arguments), faulty=True)

    def _cost(self, sites: Any) -> float:
        return _MIN_COST_SECONDS if sites in self._examined else _FIRST_COST_SECONDS

    def _detach_first_calls(self) -> None:
        for call in self._candidates.take_first():
            self._detach(call, first=True)

    def _detach(self, call: Call, first: bool) -> None:
        history = History(self._project, time.monotonic() + self._seconds)
        with contextlib.suppress(CannotExamine), self._detaching.spending():
            arguments = [cell.value for cell in attempt(lambda: history.arguments(call))]
            self._waiting[call.function.sites, first] = Sample(
                call.function, call.info(), arguments, call.invocation
            )

    def _examine(self, sample: Sample, faulty: bool = False) -> None:
        function, info = sample.function, sample.info
        if not faulty:
            self._on_sample(sample)
        try:
            with precision_of(function):
                observations = self._observe(sample)
                rank = faulty, _is_differentiated(sample), info.serial
                self._board.post(observations, rank, info.number)
                for suspect in self._suspects(observations):
                    self._examine_gains(sample, suspect)
        except CannotExamine as reason:
            self.failures[function.name] = str(reason)

    def _examine_in_passing(self, call: Call, arguments: list[Any]) -> None:
        """For the timeline. Following a suspect is slow, so most of its repeats are passed over."""
        sample = Sample(call.function, call.info(), arguments, call.invocation)
        with precision_of(call.function):
            for suspect in self._suspects(self._observe(sample)):
                key = call.function.sites, suspect.code
                before = self._explained.get(key)
                is_new = before is None or _is_much_worse(suspect, before)
                if is_new and key not in self._blamed and self.chronicle.timelines.fault is None:
                    self._examine_gains(sample, suspect)

    def _observe(self, sample: Sample) -> list[Observation]:
        function, info = sample.function, sample.info
        self._examined.add(function.sites)
        observations = attempt(lambda: statistics.observe(function.program, sample.arguments))
        if info.number and observations:
            self.chronicle.timelines.record(_key(sample), info.number, info.serial, observations)
        return observations

    def _suspects(self, observations: list[Observation]) -> list[gains.Suspect]:
        # A backward call has no values of its own.
        values = {tap: t.largest for tap, is_gradient, t in observations if not is_gradient}
        return gains.find_suspects(
            observations, lambda tap: values[tap] if tap in values else self._board.magnitude(tap)
        )

    def _examine_gains(self, sample: Sample, suspect: gains.Suspect) -> None:
        program, info = sample.function.program, sample.info
        key = sample.function.sites, suspect.code
        self._explained[key] = suspect.size
        # An exact zero is ordinary, as under a layer that starts at zero, unless a loop led to it.
        if suspect.size == 0 and not any(op.name == "scan" for op in program.walk()):
            return
        deadline = time.monotonic() + self._seconds / 4
        path = attempt(
            lambda: gains.path_to(suspect.tap, program, sample.arguments, info, deadline)
        )
        if finding := gradients.explain(suspect, path, info, self._project):
            self._blamed.add(key)
            if self._findings.add(finding, (info.serial, 0), follows="its function"):
                self._on_finding(sample, finding)


def _is_differentiated(sample: Sample) -> bool:
    return sample.function.has_gradients or phase_of(sample.info.stack, "").differentiated


def _key(sample: Sample) -> Key:
    """A loop that runs outside `jit` belongs with the eager function that called it, if any."""
    function, name = sample.function, sample.info.function
    place = function.definition if function.is_named else None if name else function.sites
    return name or function.name, _is_differentiated(sample), place


def _is_much_worse(suspect: gains.Suspect, size: float) -> bool:
    is_blowup = suspect.code == "blowup"
    return suspect.size > 100 * size if is_blowup else 0 < suspect.size < (size or 1) / 100
