"""Looking for a NaN that decides something, in the calls that are sampled and in those kept."""

import contextlib
from collections.abc import Callable

from jaxscope.engine.history.onsets import Onsets, Test
from jaxscope.engine.ir.program import CannotExamine, Op
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.records import Call, Sample, Value
from jaxscope.engine.watch.resources import Budget, Limits, attempt
from jaxscope.engine.watch.sinks import Sinks

_FIRST_LOOK_SECONDS = 2.0
_MIN_COST_SECONDS = 0.02
_LAST_SCAN_SECONDS = 0.3


class DecidingNans:
    """A NaN that is seen at a deciding op is followed up, or is named in `Sinks.skipped`."""

    def __init__(
        self,
        sinks: Sinks,
        onsets: Onsets,
        examiner: Examiner,
        has_decided: Test,
        is_quick: Callable[[Call], bool],
        is_free: Callable[[Call], bool],
    ) -> None:
        """`has_decided` says whether a NaN reached any deciding op. It compiles nothing more than
        the statistics do, and what `is_quick` may be given to it. The first look at a function
        compiles them, and so waits until that `is_free`."""
        self._sinks, self._onsets, self._examiner = sinks, onsets, examiner
        self._has_decided, self._is_quick, self._is_free = has_decided, is_quick, is_free
        self.restart()

    def restart(self) -> None:
        self._looking = Budget(allowance=-0.01 * _FIRST_LOOK_SECONDS, share=0.01)
        self._following = Budget(allowance=5.0, share=0.01)
        self._looked: dict[Sites, int] = {}
        self._followed: set[Sites] = set()
        self._found: set[Op] = set()

    def look_at_latest(self) -> None:
        """Look at each function's latest call, while the calls before it are still kept."""
        for call in self._onsets.latest() if self._looking.allows() else ():
            looked = self._looked.get(call.function.sites)
            if (looked or 0) >= call.serial or not self._is_worth_a_look(call):
                continue
            if looked or self._is_free(call):
                self._looked[call.function.sites] = call.serial
                with self._looking.spending(_MIN_COST_SECONDS, is_free=not looked):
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
        def look(call: Call, arguments: list[Value]) -> bool:
            limits = self._examiner.limits(locks_devices=False)
            return self._has_decided(call, arguments) and self.follow_up(
                Sample.of(call, arguments), limits
            )

        self._onsets.scan(calls, look, seconds)

    def follow_up(self, sample: Sample, limits: Limits) -> bool:
        """A NaN has reached a deciding op in this call. Returns whether that is a new fault."""
        call, function = sample.call, sample.function
        if self._found.issuperset(function.deciding) or not self._sinks.is_worth_examining(call):
            return False
        is_first = function.sites not in self._followed
        self._followed.add(function.sites)
        if not is_first and not self._following.allows():
            self._sinks.skip([call])
            return False
        with self._following.spending(is_free=is_first):
            try:
                ops = attempt(lambda: self._sinks.decides(call, sample.arguments, limits))
            except CannotExamine as reason:
                self._sinks.note_failure(call, reason)
                return False
            if new := set(ops) - self._found:
                self._found |= new
                self._examine_first(sample, new)
        return bool(new)

    def _examine_first(self, sample: Sample, ops: set[Op]) -> None:
        def has_it(earlier: Call, given: list[Value]) -> bool:
            if not self._has_decided(earlier, given):
                return False
            found = self._sinks.decides(earlier, given, self._examiner.limits(locks_devices=False))
            is_other_signature = earlier.function is not sample.function
            return bool(found) and (is_other_signature or not ops.isdisjoint(found))

        onset = self._onsets.first(sample.call.with_inputs(list(sample.arguments)), has_it)
        self._sinks.examine([onset.call], onset.note)
