"""Looking for a NaN that decides something, in the calls that are sampled and in those kept."""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxscope.engine.history.onsets import Onsets, Test
from jaxscope.engine.ir.program import CannotExamine, Op
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.records import Call
from jaxscope.engine.watch.resources import Budget, Terms, attempt
from jaxscope.engine.watch.sinks import Sinks

_FIRST_LOOK_SECONDS = 2.0
_MIN_COST_SECONDS = 0.02
_LAST_SCAN_SECONDS = 0.3


class DecidingNans:
    def __init__(
        self,
        sinks: Sinks,
        onsets: Onsets,
        examiner: Examiner,
        has_decided: Test,
        is_quick: Callable[[Call], bool],
    ) -> None:
        """`has_decided` says whether a NaN reached any deciding op. It compiles nothing more than
        the statistics do, and what `is_quick` may be given to it."""
        self._sinks, self._onsets, self._examiner = sinks, onsets, examiner
        self._has_decided, self._is_quick = has_decided, is_quick
        self.restart()

    def restart(self) -> None:
        self._looking = Budget(allowance=-0.01 * _FIRST_LOOK_SECONDS, share=0.01)
        self._following = Budget(allowance=5.0, share=0.01)
        self._looked: dict[Any, int] = {}
        self._followed: set[Any] = set()
        self._found: set[Op] = set()

    def tend(self) -> None:
        """Look at each function's latest call, while the calls before it are still kept."""
        for call in self._onsets.latest() if self._looking.allows() else ():
            is_new = self._looked.get(call.function.sites, 0) < call.serial
            if is_new and (call.number or 0) > 1 and self._is_worth_a_look(call):
                # The first look compiles the statistics, which the run would do anyway.
                is_first = call.function.sites not in self._looked
                self._looked[call.function.sites] = call.serial
                with self._looking.spending(_MIN_COST_SECONDS, is_free=is_first):
                    self._scan([call], float("inf"))

    def finish(self) -> None:
        """A NaN may decide in a few calls only. A short run has time for a look at each."""
        calls = self._onsets.calls()
        worth = {c.function: c for c in calls}
        worth = {function for function, call in worth.items() if self._is_worth_a_look(call)}
        self._scan([call for call in calls if call.function in worth][1:-1], _LAST_SCAN_SECONDS)

    def _is_worth_a_look(self, call: Call) -> bool:
        with contextlib.suppress(CannotExamine):
            deciding = call.function.may_decide and attempt(lambda: call.function.deciding)
            return bool(deciding) and not self._found.issuperset(deciding) and self._is_quick(call)
        return False

    def _scan(self, calls: list[Call], seconds: float) -> None:
        def look(call: Call, arguments: list[Any]) -> bool:
            terms = self._examiner.terms(locks_devices=False)
            return self._has_decided(call, arguments) and self.follow_up(call, arguments, terms)

        next(self._onsets.scan(calls, look, seconds), None)

    def follow_up(self, call: Call, arguments: list[Any], terms: Terms) -> bool:
        """A NaN has reached a deciding op in this call. Returns whether that is a new fault."""
        function = call.function
        if self._found.issuperset(function.deciding) or not self._sinks.is_worth_examining(call):
            return False
        is_first = function.sites not in self._followed
        self._followed.add(function.sites)
        if not is_first and not self._following.allows():
            self._sinks.skip([call])
            return False
        with contextlib.suppress(CannotExamine), self._following.spending(is_free=is_first):
            ops = set(attempt(lambda: self._sinks.decides(call, arguments, terms))) - self._found
            if not ops:
                return False
            self._found |= ops

            def has_it(earlier: Call, given: list[Any]) -> bool:
                if not self._has_decided(earlier, given):
                    return False
                found = self._sinks.decides(
                    earlier, given, self._examiner.terms(locks_devices=False)
                )
                return bool(found) and (
                    earlier.function is not function or not ops.isdisjoint(found)
                )

            held = call.with_inputs(list(arguments))
            held.invocation = call.invocation
            onset = self._onsets.first(held, has_it)
            self._sinks.examine([onset.call], onset.note)
            return True
        return False
