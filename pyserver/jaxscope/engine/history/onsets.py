"""Going back from a sampled call that has a fault to the first call that had it."""

import bisect
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from jaxscope.engine.history.recent import held_bytes
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.records import Call, Function, Value, Window
from jaxscope.engine.watch.resources import attempt
from jaxscope.engine.watch.roll_forward import RollForward

_MAX_CALLS = 2**14
_EARLY_CALLS = 2**12
"""Of most quick functions, only the start of the run is kept: holding calls for long busies the
garbage collector, which a small step would feel."""
_SLOW_CALL_SECONDS = 2e-3
SCAN_SECONDS = 1.0
EARLIER = "this call was sampled, and it may have begun in an earlier one that was not kept"
NOT_ALL_EARLIER = (
    "the call before did not have this, but not all calls before that were examined, "
    "so it may have come and gone"
)

Test = Callable[[Call, list[Value]], bool]
"""Whether a call, with these arguments, has the fault."""


class Onset(NamedTuple):
    call: Call
    note: str | None
    """None only if every earlier call of its function was seen not to have the fault."""


class Onsets:
    """It keeps the latest windows that fit its cap."""

    def __init__(self, max_bytes: int, history: Callable[[], RollForward]) -> None:
        self._max_bytes, self._history = max_bytes, history
        self._windows: deque[tuple[list[Call], int, int]] = deque()
        """The calls of interest in each, the bytes that they hold, and the number of all calls."""
        self._bytes = self._calls = 0
        self.wanted: set[Sites] = set()
        """The functions that are kept however quick they are, besides those that decide."""

    def note_window(self, window: Window) -> None:
        """On the checker's thread."""
        offered = window.offered
        is_early = bool(offered) and offered[-1].serial <= _EARLY_CALLS
        is_slow = time.monotonic() - window.opened > _SLOW_CALL_SECONDS * window.calls
        wanted = {
            function
            for function in {call.function for call in offered}
            if ((is_early or is_slow) and _may_go_wrong_late(function))
            or function.may_decide
            or function.sites in self.wanted
        }
        if wanted:
            size = held_bytes(window)
            self._windows.append(([c for c in offered if c.function in wanted], size, window.calls))
            self._bytes, self._calls = self._bytes + size, self._calls + window.calls
        while self._bytes > self._max_bytes or self._calls > _MAX_CALLS:
            _, size, calls = self._windows.popleft()
            self._bytes, self._calls = self._bytes - size, self._calls - calls

    def clear(self) -> None:
        self._windows, self._bytes, self._calls = deque(), 0, 0

    def calls(self, function: Function | None = None) -> list[Call]:
        """Those that are kept, of any signature of the function."""
        calls = (call for kept, _, _ in list(self._windows) for call in kept)
        return [call for call in calls if not function or call.function.sites == function.sites]

    def between(self, function: Function, after: int, before: int) -> list[Call]:
        """Those that are kept, by their numbers."""
        return [call for call in self.calls(function) if after < (call.number or 0) < before]

    def latest(self) -> list[Call]:
        """Of each function in the last two windows."""
        calls = (call for kept, _, _ in list(self._windows)[-2:] for call in kept)
        return list({call.function: call for call in calls}.values())

    def arguments(self, call: Call) -> list[Value]:
        return attempt(lambda: self._history().arguments(call))

    def first(self, faulty: Call, test: Test) -> Onset:
        """The faulty call itself is given back as it is kept, with its history, if it still is."""
        calls = [call for call in self.calls(faulty.function) if call.serial <= faulty.serial]
        if not calls or calls[-1].serial < faulty.serial:
            calls.append(faulty)

        def has_it(call: Call) -> bool:
            return test(call, self.arguments(call))

        try:
            at = attempt(lambda: bisect.bisect_left(calls, True, hi=len(calls) - 1, key=has_it))
        except CannotExamine:
            return Onset(faulty, _doubt(faulty, set()))
        # It may have come and gone before.
        clean, earlier = self.scan(calls[:at], test, SCAN_SECONDS)
        if earlier is None and at:
            clean.append(calls[at - 1])
        call = earlier or calls[at]
        return Onset(call, _doubt(call, {each.number for each in clean}))

    def start_of_run(self, faulty: Call, test: Test, after: int) -> Call:
        """For a fault that stays once it has come, and that call number `after` did not have."""
        calls = [*self.between(faulty.function, after, faulty.number or 0), faulty]

        def has_it(call: Call) -> bool:
            return test(call, self.arguments(call))

        try:
            return calls[
                attempt(lambda: bisect.bisect_left(calls, True, hi=len(calls) - 1, key=has_it))
            ]
        except CannotExamine:
            return faulty

    def scan(self, calls: list[Call], test: Test, seconds: float) -> tuple[list[Call], Call | None]:
        """Test them in order while there is time. Returns those that were seen not to have the
        fault, and the first that has it."""
        deadline, clean = time.monotonic() + seconds, []
        with contextlib.suppress(CannotExamine):
            for call, arguments in self._history().each_with_arguments(calls):
                if time.monotonic() > deadline:
                    break
                if attempt(lambda call=call, arguments=arguments: test(call, arguments())):
                    return clean, call
                clean.append(call)
        return clean, None


def _may_go_wrong_late(function: Function) -> bool:
    """Keeping any other's calls would only keep its batches alive."""
    return function.may_have_findings or function.is_fed_back or not all(function.floats)


def _doubt(call: Call, clean: set[int | None]) -> str | None:
    """`clean` has the numbers of the calls that were seen not to have the fault."""
    number = call.number or 1
    if all(earlier in clean for earlier in range(1, number)):
        return None
    return NOT_ALL_EARLIER if number - 1 in clean else EARLIER
