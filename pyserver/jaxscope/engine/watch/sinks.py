"""NaNs that no result shows: one that is handed to a callback, and one that decides something.

A call that is suspected of one is given a twin, whose results are a witness for each such op. Those
are then examined as any results are.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import replace

from jaxscope.engine.ir import decisions
from jaxscope.engine.ir.program import CannotExamine, Op
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.project import Project
from jaxscope.engine.watch import intent, reruns
from jaxscope.engine.watch.callbacks import Callbacks
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.records import READ, Call, Function, Slot, Taint, Value, Window
from jaxscope.engine.watch.resources import Budget, Limits, attempt
from jaxscope.engine.watch.roll_forward import RollForward

_SLOW_SECONDS, _LONG_SECONDS = 0.05, 2.0


class Sinks:
    """A suspected call is examined, or named in `skipped`, unless a fault is already known."""

    def __init__(
        self, project: Project, faults: Faults, examiner: Examiner, log: Callbacks
    ) -> None:
        self._project, self._faults, self._examiner, self._log = project, faults, examiner, log
        self.restart()

    def restart(self) -> None:
        self._budget = Budget(allowance=10.0, share=0.02)
        self._tried: set[Hashable] = set()
        self._twins: dict[Executable, Executable] = {}
        self.skipped: dict[str, str] = {}
        """Why some suspected calls of a function were not examined, by its name."""

    def suspects(self, window: Window) -> list[Call]:
        """On the checker's thread, once the window's results have been checked."""
        with contextlib.suppress(RuntimeError):
            if window.token:
                window.token.block_until_ready()
        was_handed = self._log.sightings > window.sightings
        return [
            call
            for call in window.with_sinks
            if (was_handed and call.function.calls_back)
            or (call.function.may_decide and _is_given_unreported_nan(call))
        ]

    def skip(self, calls: list[Call]) -> None:
        for call in calls if self._faults.first_error is None else ():
            self.skipped[call.function.name] = "time ran out"

    def note_failure(self, call: Call, reason: CannotExamine) -> None:
        self.skipped[call.function.name] = str(reason)

    def decides(self, call: Call, arguments: list[Value], limits: Limits) -> list[Op]:
        """The ops at which a NaN decides something that matters."""
        function, runner = call.function, limits.runner(call.executable)
        if not function.deciding:
            return []
        if not function.is_named and not function.sites:
            # Its result is all that it does, and later calls may mask that.
            is_masked = intent.is_masked_later(call.source, self._project)
            return [] if is_masked else function.deciding
        with reruns.precision_of(function):
            values, is_slow = (
                reruns.placed(call, arguments, runner),
                function.seconds > _SLOW_SECONDS,
            )
            return decisions.that_matter(
                function.program, function.deciding, values, runner, is_slow
            )

    def examine(self, calls: list[Call], note: str | None = None) -> None:
        """On the examiner's thread. `note` goes with what is found."""
        calls = [call for call in calls if self._is_due(call)]
        if not calls:
            return
        self._tried.update(map(_place, calls))
        history, slots = RollForward(self._project, self._examiner.limits()), []
        with self._budget.spending():
            try:
                attempt(lambda: self._witness_all(history, calls, slots, note))
            except CannotExamine as reason:
                self.note_failure(calls[0], reason)
            if slots:
                self._faults.examine(slots, at_exit=False)

    def is_worth_examining(self, call: Call) -> bool:
        """Once a call's results have shown a fault, a slow one is not run again for the same."""
        is_slow = call.function.seconds > _LONG_SECONDS or not call.function.is_light
        return not is_slow or call.serial < (self._faults.first_error or call.serial + 1)

    def _is_due(self, call: Call) -> bool:
        if not self.is_worth_examining(call):
            return False
        if call.executable.spans_processes:
            self.skipped[call.function.name] = "it spans the processes of a job"
            return False
        has_time = self._budget.allows() or _place(call) not in self._tried
        self.skip([call] * (not has_time))
        return has_time

    def _witness_all(
        self, history: RollForward, calls: list[Call], slots: list[Slot], note: str | None
    ) -> None:
        for call, arguments in history.each_with_arguments(calls):
            slots += self._witness(call, arguments, history.limits, note)

    def _witness(
        self, call: Call, arguments: Callable[[], list[Value]], limits: Limits, note: str | None
    ) -> list[Slot]:
        function = call.function
        limits.deadline.allow_for(function.seconds + function.compile_seconds)
        twin, runner = self._twin(call), limits.runner(call.executable)
        with reruns.precision_of(function):
            values = reruns.placed(call, arguments(), runner)
            witnesses = reruns.results(twin, values, runner, set())
        if any(witness is None for witness in witnesses):
            self.skipped[function.name] = "it depends on a callback that could not be recorded"
        counts, sinks = runner.count(witnesses), twin.function.sinks
        hit = [index for index in range(len(sinks)) if any(counts[index])]
        if any(index < len(function.deciding) for index in hit):
            ops = self.decides(call, values, limits)
            hit = [i for i in hit if sinks[i].operand is not None or function.deciding[i] in ops]
        slots = [Slot(twin, twin.function, i, runner.fetch(witnesses[i]), None) for i in hit]
        for slot in slots:
            slot.reading = READ
            slot.taint = Taint(twin.bare(), slot.index, *counts[slot.index], note=note)
        return slots

    def _twin(self, call: Call) -> Call:
        if call.executable not in self._twins:
            function: Function = call.function.with_witnesses
            self._twins[call.executable] = replace(call.executable, function=function, rerun=None)
        twin = call.with_inputs(call.inputs)
        twin.executable = self._twins[call.executable]
        twin.function = twin.executable.function
        return twin


def _place(call: Call) -> Hashable:
    function = call.function
    return id(function.counter), None if function.is_named else hash(call.source.traceback)


def _is_given_unreported_nan(call: Call) -> bool:
    taints = (source.taint for source in call.sources)
    return any(t and t.nans and not t.is_state and not t.is_reported for t in taints)
