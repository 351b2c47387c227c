"""Statistics of healthy calls: each function's first and latest, and others as time allows."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxscope.engine import guard
from jaxscope.engine.gradients import zeros
from jaxscope.engine.history import sampler
from jaxscope.engine.history.deciding_nans import DecidingNans
from jaxscope.engine.history.examined import Examined, OtherCalls, SampleChecks
from jaxscope.engine.history.gradient_sizes import GradientSizes
from jaxscope.engine.history.onsets import Onsets
from jaxscope.engine.history.timeline_recorder import TimelineRecorder
from jaxscope.engine.history.timelines import Key
from jaxscope.engine.ir import decisions
from jaxscope.engine.ir.memory import OutOfMemory
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.ir.runner import OutOfTime
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.project import Project
from jaxscope.engine.taps import statistics
from jaxscope.engine.taps.meter import Gauge
from jaxscope.engine.taps.statistics import Statistics
from jaxscope.engine.taps.value_table import ValueTable
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.liveness import move_to_host
from jaxscope.engine.watch.records import Call, Function, Held, Sample, Value, Window
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.engine.watch.resources import Budget, Limits, Vote, attempt
from jaxscope.engine.watch.roll_forward import RollForward
from jaxscope.engine.watch.watcher import Watcher
from jaxscope.model.findings import Finding
from jaxscope.source.settings import Settings

_IDLE_SECONDS = 1.0
_STEPS_BEFORE_FIRST_LOOK = 8
_FIRST_COST_SECONDS = 1.0
"""What the first examination of a function, which compiles, is taken to cost at least."""
_MIN_COST_SECONDS = 0.2
_TIMES_OWN_SECONDS = 3
_SECONDS_PER_REDUCTION = {False: 0.025, True: 0.005}
"""To compile, by whether the program is brief."""
_QUICK_SECONDS = 3.0
"""What one more step of a timeline may cost."""
_LAST_SECONDS, _HEALTHY_SHARE, _FAULTY_SHARE = 8.0, 0.1, 0.5
"""By default, the last calls' statistics may take so long, or that share of the run's time."""


class _Measured(NamedTuple):
    statistics: Statistics
    has_decided: bool
    """Whether a NaN reached any deciding op."""


class Samples:
    """A function that has variables gets statistics of a call, or an entry in `failures`."""

    def __init__(
        self,
        project: Project,
        settings: Settings,
        watcher: Watcher,
        values: ValueTable,
        checks: SampleChecks,
        on_sample: Callable[[Sample], Path | None],
        on_finding: Callable[[Sample, Finding], None],
    ) -> None:
        """`on_sample` may save a call that was chosen for the hints, and says where."""
        ledger, findings, examiner = watcher.ledger, watcher.findings, watcher.examiner
        self._project, self._candidates, self._values = project, ledger.candidates, values
        self._findings, self._examiner, self._max_bytes = findings, examiner, settings.hold_bytes
        self._max_saved_bytes = settings.capture_megabytes * 2**20 / 4
        self._started = time.monotonic()
        self._ended: float | None = None
        """When the program ended."""
        self._faulty: Sample | None = None
        self._detaching = Budget(allowance=3.0, share=0.01)
        self._examining = Budget(allowance=0.0, share=0.02)
        self._settling = Budget(allowance=5.0, share=0.02)
        self._waiting: dict[tuple[Sites, bool], Sample] = {}
        self._last_seen: dict[Sites, tuple[int, float]] = {}
        self._examined: set[Sites] = set()
        self.failures: dict[str, str] = {}
        """Why a function has no statistics, by its name."""
        self.deferred: dict[str, str] = {}
        """For those that had no time for them, the capture from which they can be computed."""
        self._checks, self._on_sample = checks, on_sample
        self.recorder = TimelineRecorder(
            project,
            ledger,
            examiner,
            settings.hold_bytes,
            watcher.on_checker,
            self._examine_in_passing,
            self._is_quick,
        )
        self.onsets = Onsets(settings.hold_bytes // 8, self._history)
        self._others = OtherCalls(
            self.onsets,
            partial(examiner.limits, locks_devices=False),
            lambda *arguments: self._measure(*arguments).statistics,
        )
        self._is_finishing = False
        self._deciding_nans = DecidingNans(
            watcher.sinks,
            self.onsets,
            examiner,
            self._has_decided,
            self._is_quick,
            partial(self._is_free, is_first=False),
        )
        self._sizes = GradientSizes(
            project,
            values,
            findings,
            self.onsets,
            lambda *a: self._measure(*a).statistics.observations,
            on_finding,
        )
        self._compiled_early: set[tuple[Sites, bool]] = set()
        self._measured: set[Sites] = set()
        self._shown_faulty: set[Sites] = set()

    def note_window(self, window: Window) -> None:
        """On the checker's thread."""
        with guard.guarded(sampler.FEATURE):
            self.recorder.note_window(window)
            self.onsets.note_window(window)

    def note_end(self) -> None:
        self._ended = time.monotonic()

    def use_idle_time(self) -> bool:
        """Free what idle functions' calls hold, and examine one if it is time. True if one was."""
        has_news = self._examine_faulty() | self.recorder.use_idle_time()
        self._deciding_nans.look_at_latest()
        now = time.monotonic()
        self._detach_first_calls()
        has_news |= self._examine_a_first_call()
        for call in self._candidates.latest():
            sites = call.function.sites
            serial, since = self._last_seen.get(sites, (None, now))
            self._last_seen[sites] = call.serial, since if serial == call.serial else now
            is_idle = serial == call.serial and now - since >= _IDLE_SECONDS
            is_due = not self._waiting and self.can_afford([call])
            if self._is_large(call):
                has_news |= self._see_to_large(call, is_due, is_idle)
                continue
            if is_due:
                with self._examining.spending():
                    self._detach(call, first=False)
            elif is_idle and (self._detaching.allows() or sites not in self._examined):
                self._detach(call, first=False)
            if is_due or is_idle:
                self._candidates.withdraw(call)
        for key in sorted(self._waiting, key=lambda key: key[1]):
            size = sum(x.nbytes for s in self._waiting.values() for x in s.arguments)
            if size > self._max_bytes // 2 or self.can_afford([self._waiting[key].call]):
                with self._examining.spending(at_least=_MIN_COST_SECONDS):
                    self._examine(
                        self._waiting.pop(key), self._examiner.limits(locks_devices=False)
                    )
                    self.recorder.work_for(_MIN_COST_SECONDS / 2)
                return True
        return has_news

    def _examine_a_first_call(self) -> bool:
        for (sites, is_first), sample in self._waiting.items():
            if is_first and self._is_free(sample.call, is_first):
                del self._waiting[sites, is_first]
                self._examine(sample, self._examiner.limits(locks_devices=False))
                return True
        return False

    def _is_free(self, call: Call, is_first: bool) -> bool:
        """True once for a function's first call, and once for its latest. Their statistics are
        compiled at the end anyway, and beside a loop of steps that keeps nobody waiting."""
        key = call.function.sites, is_first
        is_stepping = max(call.function.counter[0], call.number or 0) >= _STEPS_BEFORE_FIRST_LOOK
        if key in self._compiled_early or not (is_stepping and self._is_quick(call)):
            return False
        self._compiled_early.add(key)
        return True

    def can_afford(self, calls: list[Call]) -> bool:
        return self._examining.allows(sum(map(self._cost, calls)))

    def _see_to_large(self, call: Call, is_due: bool, is_idle: bool) -> bool:
        """It is examined from what the ledger holds anyway, on its own devices."""
        if is_due and not (is_idle and call.executable.is_spread):
            self._candidates.withdraw(call)
            with self._examining.spending():
                self._examine_held(call, self._examiner.limits())
            return True
        if is_idle:
            move_to_host(
                [(call.inputs, i) for i, x in enumerate(call.inputs) if type(x) is ArrayImpl]
            )
        return False

    def _is_large(self, call: Call) -> bool:
        """Too large for a copy of its own, or to be gathered on one device."""
        function, executable = call.function, call.executable
        is_wide = executable.is_spread and executable.scratch_bytes > self._max_bytes // 8
        return not function.is_light or function.total_in_bytes > self._max_bytes // 4 or is_wide

    def finish(self, is_thrifty: bool = False) -> None:
        """Examine all that waits. Thrift limits the time for calls that can give no finding."""
        self._examine_faulty()
        calls = (*self._candidates.latest(), *self._candidates.first(), *self._waiting.values())
        self._is_finishing = True
        if not is_thrifty or any(call.function.may_have_findings for call in calls):
            self._examine_all()
        elif self._settling.allows():
            with self._settling.spending():
                self._examine_all()
        self._checks.conclude(self._others)
        self._is_finishing = False
        self._waiting.clear()
        self.recorder.let_go()
        self.onsets.clear()
        self._candidates.clear()

    def restart(self) -> None:
        self._candidates.restart()
        self._deciding_nans.restart()
        self.failures, self._last_seen, self.deferred = {}, {}, {}
        self._sizes.restart()
        self._compiled_early = set()
        self._measured, self._shown_faulty, self._started = set(), set(), time.monotonic()
        self.recorder.timelines.restart()

    def _examine_all(self) -> None:
        end = time.monotonic() + self._allowance(_HEALTHY_SHARE)
        self._detach_first_calls()
        large = [call for call in self._candidates.latest() if self._is_large(call)]
        for call in (call for call in self._candidates.latest() if call not in large):
            self._detach(call, first=False)
        waiting: dict[int, Sample | Call] = {s.info.serial: s for s in self._waiting.values()}
        waiting.pop(self.recorder.timelines.fault or 0, None)
        waiting |= {call.serial: call for call in large if not self._is_overtaken(call)}
        # In the order of the calls, so that a backward call finds its forward call's values.
        for _, held in sorted(waiting.items()):
            call = held if isinstance(held, Call) else held.call
            start, known = time.monotonic(), len(self._findings.listed())
            limits = self._limits_within(call, end - start)
            if limits and isinstance(held, Sample):
                self._examine(held, limits)
            elif limits:
                self._examine_held(call, limits)
            elif isinstance(held, Call):
                self._save_held(call)
            elif not self._is_overtaken(call):
                self._defer(held)
            # Following one function's fault must not leave the next one unchecked.
            if len(self._findings.listed()) > known:
                end += time.monotonic() - start
        self.recorder.finish()
        self._deciding_nans.finish()

    def _is_overtaken(self, call: Call) -> bool:
        """The faulty call of its function is the one that is shown."""
        return call.function.sites in self._shown_faulty

    def _allowance(self, share: float) -> float:
        default = max(_LAST_SECONDS, share * ((self._ended or time.monotonic()) - self._started))
        return self._examiner.examine_seconds or default

    def _limits_within(self, call: Call, seconds: float) -> Limits | None:
        """None for work that would not fit. What is begun may take longer than was reckoned."""
        if (cost := self._estimate(call.function)) <= seconds:
            return self._examiner.limits(locks_devices=self._is_large(call))
        self._checks.on_program(Sample.of(call, []))
        if call.function.sites not in self._measured:
            self.failures[call.function.name] = (
                f"they would take about {max(cost, 1):.0f} s more. To wait for them, "
                "raise `examine-seconds` in [tool.jaxscope]"
            )
        return None

    def note_faulty(self, call: Call, arguments: list[Value], iteration: int | None) -> None:
        """Its statistics wait until the findings are out. `iteration` is of its outermost loop."""
        self.recorder.note_fault(call, iteration)
        self._faulty = Sample.of(call, arguments)
        self._shown_faulty.add(call.function.sites)

    def _examine_faulty(self) -> bool:
        sample, self._faulty = self._faulty, None
        if sample and (limits := self._limits_within(sample.call, self._allowance(_FAULTY_SHARE))):
            self._examine(sample, limits, faulty=True)
        elif sample:
            self._defer(sample)
        return sample is not None

    def _defer(self, sample: Sample) -> None:
        name = sample.function.name
        if name in self.failures and (path := self._on_sample(sample)):
            self.deferred[name] = path.name

    def examine_jointly(
        self,
        calls: list[Call],
        faulty: Held | None,
        agree: Vote,
        is_last: bool,
    ) -> None:
        """Calls that span processes, all of which are here too."""
        end = time.monotonic() + self._allowance(_FAULTY_SHARE if faulty else _HEALTHY_SHARE)
        for call in [faulty[0]] if faulty else calls:
            if (faulty or is_last) and not self._limits_within(call, end - time.monotonic()):
                return
            limits = replace(self._examiner.limits(), agree=agree)
            with self._examining.spending():
                if faulty:
                    self._examine(Sample.of(*faulty), limits, faulty=True)
                else:
                    self._examine_held(call, limits)

    def _is_quick(self, call: Call) -> bool:
        return self._estimate(call.function) <= min(self._allowance(0), _QUICK_SECONDS)

    def _cost(self, call: Call) -> float:
        is_compiled = call.function.sites in self._examined
        return max(
            self._estimate(call.function), _MIN_COST_SECONDS if is_compiled else _FIRST_COST_SECONDS
        )

    def _estimate(self, function: Function) -> float:
        """The seconds that its statistics would take."""
        seconds = _TIMES_OWN_SECONDS * function.seconds
        if function.sites in self._examined:
            return seconds
        with contextlib.suppress(CannotExamine), precision_of(function):
            reductions = attempt(lambda: statistics.count_reductions(function.program))
            seconds += reductions * _SECONDS_PER_REDUCTION[_is_brief(function)]
        return seconds + function.compile_seconds

    def _detach_first_calls(self) -> None:
        for call in self._candidates.take_first():
            if not self._is_large(call):
                self._detach(call, first=True)

    def _history(self) -> RollForward:
        return RollForward(self._project, self._examiner.limits(locks_devices=False))

    def _detach(self, call: Call, first: bool) -> None:
        history = self._history()
        with contextlib.suppress(CannotExamine), self._detaching.spending():
            arguments = attempt(lambda: reruns.off_devices(call, history.arguments(call)))
            self._waiting[call.function.sites, first] = Sample.of(call, arguments)

    def _examine_held(self, call: Call, limits: Limits) -> None:
        try:
            if self._ended and not call.executable.spans_processes:
                attempt(lambda: reruns.move_to_devices(call, limits.runner(call.executable)))
            arguments = attempt(lambda: RollForward(self._project, limits).arguments(call))
        except CannotExamine as reason:
            self._note_failure(call.function, reason)
        else:
            self._examine(Sample.of(call, arguments), limits)

    def _save_held(self, call: Call) -> None:
        """It is slow to examine, and may yet be compared. One that has no room leaves word."""
        with contextlib.suppress(CannotExamine):
            fits = call.function.total_in_bytes <= self._max_saved_bytes
            arguments = attempt(lambda: self._history().arguments(call)) if fits else []
            self._defer(Sample.of(call, arguments))

    def _note_failure(self, function: Function, reason: CannotExamine) -> None:
        if function.sites not in self._measured:
            self.failures[function.name] = (
                "time ran out" if isinstance(reason, OutOfTime) else str(reason)
            )

    def _examine(self, sample: Sample, limits: Limits, faulty: bool = False) -> None:
        function, info = sample.function, sample.info
        limits.deadline.allow_for(function.seconds + function.compile_seconds)
        if not faulty:
            self._on_sample(sample)
        try:
            with precision_of(function):
                found = self._observe(sample, limits, is_thorough=True)
                rank = faulty, _is_differentiated(sample), info.serial
                self._values.post(self._shown(sample, found).measurements, rank, info.number)
                self._measured.add(function.sites)
                self.failures.pop(function.name, None)
                self.deferred.pop(function.name, None)
                self._sizes.check(sample, found.observations, limits, is_thorough=True)
        except CannotExamine as reason:
            self._note_failure(function, reason)

    def _examine_in_passing(self, call: Call, arguments: list[Value]) -> None:
        """For the timeline."""
        sample, limits = Sample.of(call, arguments), self._examiner.limits(locks_devices=False)
        with precision_of(call.function):
            found = self._observe(sample, limits, is_thorough=False)
            if self.recorder.timelines.fault is None:
                self._sizes.check(sample, found.observations, limits, is_thorough=False)

    def _observe(self, sample: Sample, limits: Limits, is_thorough: bool) -> Statistics:
        self._checks.on_program(sample)
        found, has_decided = self._measure(sample, limits)
        info = sample.info
        if info.number:
            shown = self._shown(sample, found)
            self.recorder.timelines.record(_key(sample), info.number, info.serial, shown)
        if has_decided:
            self._deciding_nans.follow_up(sample, limits)
        self._checks.on_sample(
            Examined(sample, found, limits, self._others, is_thorough, self._is_finishing)
        )
        return found

    def _shown(self, sample: Sample, found: Statistics) -> Statistics:
        """The checks see only what was measured."""
        function = sample.function
        with guard.guarded("showing gradients that are exactly zero"):
            return zeros.with_zeros(found, function.program, function.jaxpr, self._project)
        return found

    def _measure(self, sample: Sample, limits: Limits) -> _Measured:
        function, runner = sample.function, limits.runner(sample.call.executable)
        self._examined.add(function.sites)
        if function.is_too_large:
            # Fused with its statistics it might fit, and then take hours.
            raise CannotExamine("it ran out of memory")

        def measure(has_checks: bool) -> _Measured:
            values = sample.arguments = reruns.placed(sample.call, sample.arguments, runner)
            program, deciding = function.program, Gauge(tuple(function.deciding), decisions.has_nan)
            gauges = [deciding, *(self._checks.gauges(program) if has_checks else ())]
            timelines, info = self.recorder.timelines, sample.info
            fault = timelines.fault_iteration if info.serial == timelines.fault else None
            found = statistics.read(
                program, gauges, values, runner, _is_brief(function), info.caller, fault
            )
            return _Measured(found, found.readings.get(deciding, 0) > 0)

        with precision_of(function):
            try:
                return attempt(partial(measure, True))
            except OutOfMemory:
                # The values that led to a NaN matter more than what else may be wrong in its call.
                if sample.info.serial != self.recorder.timelines.fault:
                    raise
                return attempt(partial(measure, False))

    def _has_decided(self, call: Call, arguments: list[Value]) -> bool:
        limits = self._examiner.limits(locks_devices=False)
        return self._measure(Sample.of(call, arguments), limits).has_decided


def _is_brief(function: Function) -> bool:
    """Whether it runs in no time, so that compiling is all of the cost."""
    return function.program.is_brief and not function.seconds


def _is_differentiated(sample: Sample) -> bool:
    return sample.function.has_gradients or phase_of(sample.info.stack, "").differentiated


def _key(sample: Sample) -> Key:
    """A loop that runs outside `jit` belongs with the eager function that called it, if any."""
    function, name = sample.function, sample.info.function
    place = function.definition if function.is_named else None if name else function.sites
    return name or function.name, _is_differentiated(sample), place
