"""Judging a rise of the loss by what the training did, and finding the line that grew first."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.divergence.course import STAYS, Course, Point, Rise, points_of
from jaxscope.engine.checks.wording import dated, warning_at
from jaxscope.engine.history.examined import Examined, OtherCalls
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import Flow, maker
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import OBSERVATION, CannotExamine, Op, Program
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.taps import objectives, parameters
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.tap import Variable
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.records import Sample, Value
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.engine.watch.resources import attempt
from jaxscope.model.findings import Finding, Moment
from jaxscope.model.spelling import spell_number

_MAX_KEPT_BYTES = 2**24
_STEPS_TO_COME_BACK, _MAX_LOOKS = 100, 24
_HELP = "lower the learning rate or mend its schedule, and check the update's sign"
_HELP_AT_VARIABLE = "find what makes it leap at that step; clipping the gradient limits the damage"


@dataclass
class _Training:
    """One loss of one function."""

    objective: Objective
    sample: Sample
    """The latest, with its arguments on the host if they are small."""
    course: Course = field(default_factory=Course)
    best: tuple[Point, Sample] | None = None
    """Of the samples whose arguments are kept, that with the lowest loss."""
    finding: Finding | None = None
    judged: int = 0
    """The step up to which a rise was last judged."""


class Divergence(Check):
    urgency = 4
    follows = "its function"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.restart()

    def restart(self) -> None:
        self._trainings: dict[object, _Training] = {}

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        seen = set()
        for objective in objectives.find(examined.program):
            key = examined.sample.function.sites, objective.loss_tap.binding.variable
            if key in seen or not objective.gradients:
                continue
            seen.add(key)
            training = self._trainings.setdefault(key, _Training(objective, _bare(examined.sample)))
            self._note(training, objective, examined)
            if self.context.is_replay and not examined.steps_of(objective.loss_tap).loop:  # type: ignore
                self._try_one_step(training, examined)
            elif examined.is_thorough and not examined.is_last:
                self._judge(training, examined.others, _STEPS_TO_COME_BACK)

    def conclude(self, others: OtherCalls) -> None:
        for training in self._trainings.values():
            if not (self.context.is_replay and training.finding):
                with precision_of(training.sample.function):
                    self._judge(training, others, 0)
            training.sample, training.best = _bare(training.sample), None

    def _note(self, training: _Training, objective: Objective, examined: Examined) -> None:
        sample, steps = examined.sample, examined.steps_of(objective.loss_tap)
        points = training.course.add(objective, steps, sample.info.number) if steps else []
        if not points:
            return
        is_best = training.best is None or points[0].loss < training.best[0].loss
        is_latest = sample.info.serial >= training.sample.info.serial
        kept = _on_host(sample) if is_best or is_latest else _bare(sample)
        if is_latest:
            training.objective, training.sample = objective, kept
        if is_best and kept.arguments and not points[0].iterations:
            training.best = points[0], kept

    def _judge(self, training: _Training, others: OtherCalls, patience: int) -> None:
        rise = training.course.rise()
        if rise and rise.high[-1].step - rise.high[0].step < patience:
            return
        if rise and patience and rise.high[-1].step < 2 * training.judged:
            return
        old, training.finding = training.finding, None
        if old:
            self.context.withdraw(old)
        if rise is None:
            return
        training.judged = rise.high[-1].step
        if not rise.has_fallen and _is_projected(
            training.objective, training.sample.function.program
        ):
            return
        with contextlib.suppress(CannotExamine):
            self._look_closer(training, others)
        if (rise := training.course.rise()) is None:
            return
        before = self._loss_with_old_weights(training, others)
        if rise.is_training_to_blame if before is None else _is_far_below(before, rise):
            self._report(training, rise, before, others)

    def _look_closer(self, training: _Training, others: OtherCalls) -> None:
        """Halve the gap in which it began, and then take the steps before."""
        seen = set()
        while (rise := training.course.rise()) and len(seen) < _MAX_LOOKS:
            last, first = rise.calm[-1], rise.high[0]
            if last.iterations:
                return
            known, function = {point.step for point in rise.calm}, training.sample.function
            calls = others.onsets.between(function, last.step, first.step)
            calls = calls or others.onsets.between(function, last.step - 4, last.step)
            calls = [c for c in calls if c.function is function and c.number not in known | seen]
            if not calls:
                return
            call = calls[len(calls) // 2]
            seen.add(call.number)
            self._note(training, training.objective, others.examine(others.sample(call)))

    def _loss_with_old_weights(self, training: _Training, others: OtherCalls) -> float | None:
        """On the latest batch. At a new task they do no better than the weights of now."""
        latest, positions = training.sample, _positions(training.objective, training.sample)
        if not (training.best and latest.arguments and positions):
            return None
        old = training.best[1]
        if old.function is not latest.function:
            return None
        with contextlib.suppress(CannotExamine):
            return _loss_with(
                training.objective, latest, {n: old.arguments[n] for n in positions}, others
            )
        return None

    def _report(
        self, training: _Training, rise: Rise, before: float | None, others: OtherCalls
    ) -> None:
        program, grown = training.sample.function.program, rise.grew_first()
        when, cause, fields = rise.calm[-1], "the updates drive it up", {"help": _HELP}
        op = _update_op(training.objective, program)
        if grown and (found := _line_of(grown[0][0], training.objective, program)):
            ((variable, is_gradient), factor, when), op = grown, found
            name = f"`{variable.site.name}`" if variable.site.role != "return" else "this result"
            cause = f"{'the gradient of ' * is_gradient}{name} grew first"
            fields["label"] = f"grew {spell_number(factor)}-fold at step {when.step:,}"
            is_model = is_gradient or _is_in_model(found)
            fields["help"] = _HELP_AT_VARIABLE if is_model else _HELP
        low, end = rise.calm[-1] if rise.is_leap else rise.best, rise.high[-1]
        message = (
            f"the loss {'leapt' if rise.is_leap else 'climbed'} from {spell_number(low.loss)} at "
            f"step {low.step:,} to {spell_number(rise.peak.loss)} at step {rise.peak.step:,}"
        )
        if end is not rise.peak:
            message += f", and is still {spell_number(end.loss)} at step {end.step:,}"
        notes = []
        if before is not None and training.best:
            notes.append(
                f"on the last batch, the weights of step {training.best[0].step:,} "
                f"give a loss of {spell_number(before)}"
            )
        if rise.high[0].step > rise.calm[-1].step + 1:
            notes.append(
                f"it began between steps {rise.calm[-1].step:,} and {rise.high[0].step:,}, "
                "and those in between were not examined"
            )
        info = replace(training.sample.info, number=when.call)
        finding = self._finding(training, op, info, when, f"{message}: {cause}", notes, fields)
        if finding:
            training.finding = finding
            self.report(finding, 0, self._to_save(training, when, others))

    def _finding(
        self,
        training: _Training,
        op: Op | None,
        info: CallInfo,
        when: Point,
        message: str,
        notes: list[str],
        fields: dict[str, Any],
    ) -> Finding | None:
        fields = {"label": "updates the weights" if op else "updated by the caller", **fields}
        fields["notes"] = tuple(notes)
        if op:
            finding = warning_at(
                self.code, op, info, self.project, message, when.iterations, **fields
            )
            return finding and dated(finding)
        span = next(iter(training.objective.parameters)).binding.variable.site.span
        moment = Moment(info.function, info.number)
        return dated(Finding(self.code, "warning", span, message, moment=moment, **fields))

    def _to_save(self, training: _Training, when: Point, others: OtherCalls) -> Sample:
        """The step that did the damage, if it is kept."""
        number = when.call or 0
        with contextlib.suppress(CannotExamine):
            for call in others.onsets.between(training.sample.function, number - 1, number + 1):
                return others.sample(call)
        return training.sample

    def _try_one_step(self, training: _Training, examined: Examined) -> None:
        """A replay has one step, which is at fault if it raises the loss of its own batch."""
        objective, sample, program = training.objective, examined.sample, examined.program
        updates = {
            program.inputs.index(old): op.outputs[0]
            for each in parameters.find(program)
            if each.update and each.tap in objective.parameters
            for old, op in [each.update]
            if old in program.inputs and op in program.ops
        }
        stepping = Program(program.inputs, program.ops, list(updates.values()))

        def step(*values: Value) -> Any:
            return rewrite.evaluate(stepping, values, examined.runner.mesh), (), None

        new = attempt(lambda: examined.runner.launch({}, None, step, *sample.arguments)[0])
        now, after = (
            _loss_with(objective, sample, dict(zip(updates, values)), examined.others)
            for values in ((), new)
        )
        if after > now + 1e-3 * abs(now):
            message = (
                f"this step raises the loss from {spell_number(now, 4)} to {spell_number(after, 4)}"
            )
            point = Point(1, sample.info.number, (), now, 0, 0, 0, {})
            training.finding = self._finding(
                training,
                _update_op(training.objective, program),
                sample.info,
                point,
                message,
                [],
                {"help": _HELP},
            )
            if training.finding:
                self.report(training.finding)


def _is_far_below(before: float, rise: Rise) -> bool:
    end = rise.high[-1].loss
    return end > 0 and before * STAYS <= end


def _is_in_model(op: Op) -> bool:
    return phase_of(op.place.full_stack, op.name).differentiated


def _bare(sample: Sample) -> Sample:
    return Sample(sample.call.bare(), sample.info, [])


def _on_host(sample: Sample) -> Sample:
    is_small = sample.function.total_in_bytes <= _MAX_KEPT_BYTES
    if not is_small or sample.call.executable.spans_processes:
        return _bare(sample)
    return replace(sample, arguments=reruns.off_devices(sample.call, sample.arguments))


def _positions(objective: Objective, sample: Sample) -> list[int]:
    """Of the parameters among the arguments. None at all, unless each is one."""
    inputs = {var: position for position, var in enumerate(sample.function.program.inputs)}
    found = [
        next((inputs[x] for x in parameters.outwards(op.inputs[0]) if x in inputs), None)
        for op in objective.parameters.values()
    ]
    return [] if None in found else [n for n in found if n is not None]


def _loss_with(
    objective: Objective, sample: Sample, weights: Mapping[int, Value], others: OtherCalls
) -> float:
    arguments = [weights.get(n, value) for n, value in enumerate(sample.arguments)]
    steps = others.examine(replace(sample, arguments=arguments)).steps_of(objective.loss_tap)
    if steps is None:
        raise CannotExamine("the loss was not computed")
    return points_of(objective, steps, None)[0].loss


def _update_op(objective: Objective, program: Program) -> Op | None:
    return next(iter(objective.updates(Flow.of(program)).values()), None)


def _is_projected(objective: Objective, program: Program) -> bool:
    """Whether each step is clipped into bounds, as one that is meant to raise the loss must be."""
    update = _update_op(objective, program)
    users = Flow.of(program).users.get(update.outputs[0], ()) if update else ()
    return any(op.name in ("max", "min", "clamp") for op in users)


def _line_of(variable: Variable, objective: Objective, program: Program) -> Op | None:
    """The op that makes it, or first reads it. None for the weights and the optimiser's state."""
    flow = Flow.of(program)
    weights = {x for op in objective.parameters.values() for x in parameters.outwards(op.inputs[0])}
    for op in program.walk():
        if op.name == OBSERVATION and not op.params["is_gradient"]:
            tap, (atom,) = op.params["tap"], op.inputs
            if tap.binding.variable is variable and tap.is_inexact:
                is_given = variable.site.role == "parameter"
                if atom in weights or (
                    is_given and tap.binding.container and not tap.binding.differentiated
                ):
                    return None
                return next(iter(flow.users.get(atom, ())), None) if is_given else maker(atom)
    return None
