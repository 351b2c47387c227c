"""Sampling the run for its timelines: calls along the way, and the steps before a fault."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

from jaxscope.engine.history.backlog import MAX_BYTES, Backlog
from jaxscope.engine.history.jumps import Jumps
from jaxscope.engine.history.recent import Recent
from jaxscope.engine.history.sampler import Sampler
from jaxscope.engine.history.timelines import Timelines
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.project import Project
from jaxscope.engine.taps.layout import LEAD_UP_STEPS
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Slot, Value, Window
from jaxscope.engine.watch.resources import Budget, attempt
from jaxscope.engine.watch.roll_forward import RollForward

_IDLE_SECONDS = 1.0
_STEPS_SECONDS, _ROLLING_SECONDS = 2.0, 30.0
_SECONDS_PER_LOOK = 7e-4
"""What looking for a leap costs. For a very small step, every window would be too often."""
_FINISHING_SECONDS, _FINISHING_SHARE, _MAX_FINISHING_SECONDS = 1.0, 0.05, 3.0
_MIN_FINISHING_SECONDS = 0.3
_SHARE_OF_CAP = 8
"""Samples on their way to the host may take this fraction of the cap, and recent calls another."""


class TimelineRecorder:
    """Calls are set aside as they come, and wait for the examiner's thread."""

    def __init__(
        self,
        project: Project,
        ledger: Ledger,
        examiner: Examiner,
        max_bytes: int,
        on_checker: Callable[[Callable[[], None]], None],
        observe: Callable[[Call, list[Value]], None],
        is_affordable: Callable[[Call], bool],
    ) -> None:
        """`observe` takes a call's statistics, given its arguments, and records them."""
        self._project, self._ledger, self._observe = project, ledger, observe
        self._examiner, self._on_checker = examiner, on_checker
        self._is_affordable = is_affordable
        self.timelines = Timelines(project)
        self._backlog = Backlog()
        self.sampler = Sampler(ledger, self._backlog, max_bytes // _SHARE_OF_CAP, on_checker)
        self._recent = Recent(max_bytes // _SHARE_OF_CAP)
        self._detaching = Budget(allowance=1.0, share=0.005)
        self._detached: dict[Sites, int] = {}
        self._jumps = Jumps(ledger)
        self._looking = Budget(allowance=0.1, share=0.005)
        self._leaping = Budget(allowance=1.0, share=0.005)
        self._leap: list[Call] = []
        self._lead_up: list[Call] = []
        self._fault: Call | None = None
        self._started = time.monotonic()
        self._last_seen = 0, self._started

    def note_window(self, window: Window) -> None:
        """On the checker's thread, before the window's check."""
        is_kept = self._recent.add(window) and self._looking.allows()
        if is_kept and any(call.function.has_gradients for call in window.offered):
            self._looking.spend(_SECONDS_PER_LOOK)
            self._on_checker(partial(self._look_for_leap, window))

    def hold_lead_up(self) -> None:
        """A non-finite result has turned up. The program runs on while it is examined."""
        self._lead_up = self._lead_up or self._recent.calls()

    def note_fault(self, call: Call, iteration: int | None) -> None:
        if self.timelines.fault is None:
            self.timelines.fault, self.timelines.fault_iteration = call.serial, iteration
            # The steps before it are computed again on one device, beside the faulty one.
            self._fault = call if self.sampler.can_take(call.function) else None

    def use_idle_time(self) -> bool:
        """Returns whether there are new steps to show."""
        had_fault = self._fault is not None
        has_news = self._examine_events()
        if had_fault:
            self.work_for(self._finishing_seconds())
        self._detach_large_calls()
        serial, since = self._last_seen
        if serial != self._ledger.serial:
            self._last_seen = self._ledger.serial, time.monotonic()
        elif time.monotonic() - since >= _IDLE_SECONDS:
            self._release()
        return has_news

    def work_for(self, seconds: float) -> None:
        """Examine waiting calls: one at least, so that a slow function has a timeline too."""
        deadline = time.monotonic() + seconds
        for call in self._backlog.in_turn():
            self._backlog.remove(call)
            if not self._is_affordable(call):
                continue
            with contextlib.suppress(CannotExamine):
                self._observe(call, self._arguments(call))
            if time.monotonic() >= deadline:
                return

    def finish(self) -> None:
        self._examine_events()
        self.work_for(self._finishing_seconds())

    def let_go(self) -> None:
        self._backlog.clear()
        self._fault, self._lead_up, self._leap, self._detached = None, [], [], {}
        self._release()
        self._started = time.monotonic()

    def _look_for_leap(self, window: Window) -> None:
        is_wanted = self.timelines.fault is None and not self._leap and self._leaping.allows()
        if is_wanted and self._jumps.has_leapt(window):
            self._leap = window.offered

    def _finishing_seconds(self) -> float:
        share = _FINISHING_SHARE * (time.monotonic() - self._started)
        if self.timelines.fault is None:
            return min(max(share, _MIN_FINISHING_SECONDS), _MAX_FINISHING_SECONDS)
        return min(_FINISHING_SECONDS + share, _MAX_FINISHING_SECONDS)

    def _release(self) -> None:
        self.sampler.release()
        self._on_checker(self._recent.clear)

    def _history(self) -> RollForward:
        return RollForward(
            self._project, self._examiner.limits(_ROLLING_SECONDS, locks_devices=False)
        )

    def _arguments(self, call: Call) -> list[Value]:
        return attempt(lambda: reruns.off_devices(call, self._history().arguments(call)))

    def _detach_large_calls(self) -> None:
        """What the sampler has no room for is taken from the copy that the ledger holds anyway."""
        for call in self._ledger.candidates.latest():
            sites, size = call.function.sites, call.function.total_in_bytes
            is_ours = size <= MAX_BYTES and not self.sampler.can_take(call.function)
            # Rolling forward would put one more state on the device.
            is_ours &= all(type(x) is not Slot or x.value is not None for x in call.inputs)
            if is_ours and self._detached.get(sites) != call.serial and self._detaching.allows():
                self._detached[sites] = call.serial
                with contextlib.suppress(CannotExamine), self._detaching.spending():
                    self._backlog.add(call.with_inputs(self._arguments(call)), size)

    def _examine_events(self) -> bool:
        """Take every step before a fault, and around a leap. Returns whether there was either."""
        fault, earlier, self._fault, self._lead_up = self._fault, self._lead_up, None, []
        leap, self._leap = self._leap, []
        if fault and self._is_affordable(fault):
            ends = [call for call in earlier if call.serial < fault.serial]
            self._examine_steps([fault, *ends], LEAD_UP_STEPS, {fault.serial})
        if leap:
            with self._leaping.spending():
                self._examine_steps(leap, len(leap), set())
        return bool(fault or leap)

    def _examine_steps(self, ends: list[Call], steps: int, seen: set[int]) -> None:
        """These calls and those that led to them, so many steps back, but for `seen` serials."""
        deadline = time.monotonic() + _STEPS_SECONDS
        last, *earlier = sorted(ends, key=lambda call: -call.serial)

        def is_wanted(call: Call) -> bool:
            return call.serial not in seen and _steps_between(call, last) <= steps

        def examine_up_to(end: Call) -> None:
            cost = 0.0
            for call, arguments in self._history().calls_up_to(end):
                if (start := time.monotonic()) > deadline:
                    return
                # When there is no time for all, the later steps matter more.
                has_time = start + cost * _steps_between(call, end) < deadline
                if call.function.sites and is_wanted(call) and has_time:
                    seen.add(call.serial)
                    self._observe(call, arguments())
                    spent = time.monotonic() - start
                    cost = min(cost or spent, spent)

        for end in (last, *earlier):
            if (end is last or is_wanted(end)) and time.monotonic() < deadline:
                with contextlib.suppress(CannotExamine):
                    attempt(partial(examine_up_to, end))


def _steps_between(call: Call, later: Call) -> int:
    """0 for calls of different functions, whose numbers cannot be compared."""
    is_same = call.function.counter is later.function.counter
    return (later.number or 0) - (call.number or 0) if is_same else 0
