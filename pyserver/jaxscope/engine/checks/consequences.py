"""From a reading above zero to a finding: does it change a result, and when did it begin."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxscope.engine.checks.base import Check
from jaxscope.engine.checks.wording import dated, warning_at
from jaxscope.engine.history.examined import Examined
from jaxscope.engine.history.onsets import EARLIER
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import CannotExamine, Op, Program
from jaxscope.engine.ir.trials import Alteration, Hit, Trial
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.records import Call, Sample, Value
from jaxscope.engine.watch.resources import Limits, attempt

_SHIFTS = (1, -2, 16)

Describe = Callable[[Op, Hit, Program], dict[str, Any] | None]
"""The message and the other fields of a finding. None if it is meant after all."""


class Consequences:
    def __init__(
        self,
        check: Check,
        what: str,
        alteration: Alteration,
        is_meant: Callable[[Op, Program], bool],
        describe: Describe,
    ) -> None:
        """`what` happened at an op that has a reading, as in "an integer wraps"."""
        self._check, self._what, self._alteration = check, what, alteration
        self._is_meant, self._describe = is_meant, describe
        self.restart()

    def restart(self) -> None:
        self._reported: set[object] = set()
        self._tried: dict[Op, float] = {}
        """The highest reading with which each was found harmless."""
        self._meant: dict[Op, bool] = {}

    def is_open(self, op: Op, program: Program) -> bool:
        """Whether a finding may yet come of it."""
        if op not in self._meant:
            self._meant[op] = self._is_meant(op, program)
        return not self._meant[op] and self._line(op) not in self._reported

    def follow_up(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        ops = [op for op, n in readings.items() if n > 0 and self.is_open(op, examined.program)]
        if not any(examined.is_thorough or readings[op] > self._tried.get(op, 0) for op in ops):
            return
        self._tried.update((op, max(readings[op], self._tried.get(op, 0))) for op in ops)
        try:
            for op, hit in self.that_matter(examined.sample, ops, examined.limits):
                self._report_first(examined, ops, op, hit)
        except CannotExamine as reason:
            message = f"{self._what} here, and it was not examined whether that matters: {reason}"
            info = examined.sample.info
            if finding := warning_at("unchecked", ops[0], info, self._check.project, message):
                self._check.report(replace(dated(finding), severity="info"))

    def that_matter(
        self, sample: Sample, ops: Sequence[Op], limits: Limits, only: Op | None = None
    ) -> list[tuple[Op, Hit]]:
        """The first on each line, or on that of `only`."""
        program, runner = sample.function.program, limits.runner(sample.call.executable)

        def run() -> list[tuple[Op, Hit]]:
            arguments = reruns.placed(sample.call, sample.arguments, runner)
            trial = Trial(program, ops, self._alteration, arguments, runner)
            lines = defaultdict(list)
            for op, hit in trial.hits.items():
                is_wanted = only is None or self._line(op) == self._line(only)
                if is_wanted and self._describe(op, hit, program):
                    lines[self._line(op), op.name].append(op)
            found: dict[object, Op] = {}
            for (line, _), own in lines.items():
                if line not in found and (trial.has_unknown_results or trial.matter(own, _SHIFTS)):
                    found[line] = own[0]
            return [(op, trial.hits[op]) for op in found.values()]

        return attempt(run)

    def _report_first(self, examined: Examined, ops: list[Op], op: Op, hit: Hit) -> None:
        sample, others, doubt = examined.sample, examined.others, None

        def has_it(call: Call, arguments: list[Value]) -> bool:
            is_alike = call.function is sample.function
            earlier = Sample.of(call, arguments)
            return is_alike and bool(self.that_matter(earlier, ops, others.limits(), op))

        try:
            call, doubt = others.onsets.first(sample.call, has_it)
            if call.serial != sample.call.serial:
                first = others.sample(call)
                if found := self.that_matter(first, ops, others.limits(), op):
                    sample, (op, hit) = first, found[0]
        except CannotExamine:
            doubt = EARLIER
        self.report(sample, op, hit, doubt)

    def report(self, sample: Sample, op: Op, hit: Hit, doubt: str | None) -> None:
        """A sample with no arguments is not saved."""
        check, fields = self._check, self._describe(op, hit, sample.function.program) or {}
        self._reported.add(self._line(op))
        if finding := warning_at(
            check.code, op, sample.info, check.project, iterations=hit.iterations, **fields
        ):
            check.report(dated(finding, doubt), sample.info.serial, sample)

    def _line(self, op: Op) -> object:
        span = user_span(op.place, self._check.project)
        return (span.file, span.line) if span else op
