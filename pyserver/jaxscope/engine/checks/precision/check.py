"""The ways to lose digits, each taken from its reading to a finding."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.consequences import Consequences
from jaxscope.engine.checks.precision import cancellation, eigenvalues, totals
from jaxscope.engine.checks.precision.updates import Stall
from jaxscope.engine.checks.wording import warning_at
from jaxscope.engine.history.examined import Examined
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.program import Op, Program
from jaxscope.engine.ir.trials import Hit
from jaxscope.engine.taps import objectives
from jaxscope.engine.watch.resources import attempt
from jaxscope.model.findings import Finding

_MANY_CALLS = 20


class Precision(Check):
    urgency = 5
    follows = "its function"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._totals: dict[Op, totals.Total] = {}
        self._consequences = Consequences(
            self, "digits are lost", _RoundedOtherwise(), lambda *_: False, _describe
        )
        self.restart()

    def restart(self) -> None:
        self._consequences.restart()
        self._tried: set[Op] = set()
        self._stalls: dict[object, Stall] = defaultdict(Stall)
        self._reported: dict[object, Finding] = {}

    def ops_in(self, program: Program) -> Iterable[Op]:
        for op in program.walk():
            if op.name in ("add", "sub") and authors.is_forward(op):
                if total := totals.find(op, program):
                    self._totals[op] = total
                is_suspect = total or cancellation.may_cancel(op, Flow.of(program))
                if is_suspect and authors.is_asked_for(op, (None, "subtract"), self.project):
                    yield op
            elif eigenvalues.is_differentiated(op):
                yield op

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        if op.name == "add":
            return totals.error_per_step(self._totals[op], inputs)
        if op.name == "sub":
            return cancellation.share(inputs, outputs)
        return eigenvalues.facts(op, outputs)[0]

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        new = {op: number for op, number in readings.items() if number and op not in self._tried}
        self._follow_cancellations(examined, {op: n for op, n in new.items() if op.name != "add"})
        self._follow_totals(examined, {self._totals[op]: new[op] for op in new if op.name == "add"})
        self._follow_updates(examined)

    def _follow_cancellations(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        program, sample = examined.program, examined.sample
        # A loss that has fallen to nothing is all rounding, and that is success.
        may_have_converged = sample.function.has_gradients and (sample.info.number or 1) > 1
        ops = [
            op
            for op, share in readings.items()
            if op.name == "sub" and share >= cancellation.SHARE
            if not may_have_converged
            or cancellation.cure(op, Flow.of(program)) == cancellation.VARIANCE
        ]
        gaps = [op for op in readings if op.name != "sub"]
        self._tried.update(ops, gaps)
        if ops:
            ops = attempt(
                lambda: cancellation.unstable(program, ops, sample.arguments, examined.runner)
            )
        self._consequences.follow_up(examined, dict.fromkeys([*ops, *gaps], 1.0))

    def _follow_totals(self, examined: Examined, readings: Mapping[totals.Total, float]) -> None:
        sample, calls = examined.sample, examined.sample.info.number or 1
        steps = {t: t.length or calls * (calls >= _MANY_CALLS) for t in readings}
        suspects = [t for t, error in readings.items() if error * steps[t] >= totals.LOST]
        if self.context.is_replay:
            suspects += [total for total in readings if not total.length]
        lost: dict[totals.Total, float | None] = {t: None for t in suspects if not t.length}
        if looped := [total for total in suspects if total.length]:
            arguments = examined.program, looped, sample.arguments, examined.runner
            shares = attempt(lambda: totals.lost_in_loops(*arguments))
            lost |= {total: share for total, share in shares.items() if share >= totals.LOST}
        self._tried.update(total.op for total in suspects)
        for total, share in lost.items():
            self._warn(
                total, total.op, totals.describe(total, share, Flow.of(examined.program)), examined
            )

    def _follow_updates(self, examined: Examined) -> None:
        for objective in objectives.find(examined.program):
            if (steps := examined.steps_of(objective.loss_tap)) is None:
                continue
            key = examined.sample.function.sites, objective.loss_tap.binding.variable
            stall = self._stalls[key]
            still = stall.note(objective, steps)
            is_due = stall.has_lasted or self.context.is_replay
            if still and is_due and not stall.is_tried:
                attempt(lambda: stall.explain(objective, still, examined))  # noqa: B023
            if key in self._reported and not is_due:
                self.context.withdraw(self._reported.pop(key))
            elif stall.found and is_due and key not in self._reported:
                self._warn(key, *stall.found, examined)

    def _warn(self, key: object, op: Op, fields: dict[str, Any], examined: Examined) -> None:
        sample = examined.sample
        if finding := warning_at(self.code, op, sample.info, self.project, **fields):
            self._reported[key] = finding
            self.report(finding, sample.info.serial, sample)


def _describe(op: Op, hit: Hit, program: Program) -> dict[str, Any]:
    if op.name == "sub":
        return cancellation.describe(op, hit, Flow.of(program))
    return eigenvalues.describe(op, hit)


class _RoundedOtherwise:
    least_change = 0.005

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if op.name == "sub":
            return cancellation.facts(inputs, outputs)
        return eigenvalues.facts(op, outputs)

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        if op.name == "sub":
            return cancellation.rounded_otherwise(inputs, outputs, shift)
        return eigenvalues.rounded_otherwise(op, outputs, shift)
