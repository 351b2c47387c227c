"""Following each parameter over the samples, until it is sure that it does not learn."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.no_gradient import causes
from jaxscope.engine.checks.no_gradient.causes import Cause
from jaxscope.engine.checks.wording import spell_names, warning_at
from jaxscope.engine.history.examined import Examined, Steps
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.taps import objectives
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.summaries import INF, MAX, MIN, NAN, NORM, SUM, Rows
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.watch.records import Call, Sample, Value
from jaxscope.engine.watch.resources import attempt
from jaxscope.model.findings import Finding, Moment, Span

_MANY_STEPS = 20
"""So many make it a training, and are more than a layer that starts at zero holds others back."""
_STEPS_WHILE_RUNNING = {"unused": 1000, "dropped": 1000, "gate": 100}
"""A later phase may train it, or it may come back to life."""
_NUMERIC = ("gate", "zeros")


@dataclass(eq=False)
class _Parameter:
    """One of a function's, over all of its samples."""

    tap: Tap
    siblings: list["_Parameter"]
    first_row: Rows
    steps: int = 0
    """The latest that was seen."""
    last_gradient: int = 0
    """The latest step in which it was seen to have one."""
    zero_steps: set[int] = field(default_factory=set)
    """Those since."""
    has_changed: bool = False
    has_moved: bool = False
    """By more than weight decay, which only scales it."""
    is_stepped: bool = False
    """Whether the function itself adds to it."""
    cause: Cause | None = None
    call: CallInfo | None = None
    """The first in which `cause` is known to hold."""
    is_explained: bool = False
    """Whether the cause of its zeros has been looked for."""

    @property
    def kind(self) -> tuple[str, str]:
        """What it is known by in other functions."""
        return self.tap.path, self.tap.type

    @property
    def idle_steps(self) -> int:
        is_numeric = self.cause is None or self.cause.kind in _NUMERIC
        since = min(self.zero_steps, default=self.steps + 1) if is_numeric else 1
        return self.steps + 1 - since

    def note(self, steps: Steps, rows: Rows, gradients: Rows | None) -> None:
        self.steps = max(self.steps, steps.numbers[-1])
        if gradients is not None:
            is_zero = ~gradients[:, [NORM, NAN, INF]].any(1)
            numbers = np.array(steps.numbers)
            self.last_gradient = max(self.last_gradient, numbers[~is_zero].max(initial=0))
            zero = sorted(n for n in {*self.zero_steps, *numbers[is_zero].tolist()})
            self.zero_steps = set([n for n in zero if n > self.last_gradient][:1])
        if not self.has_moved:
            self.has_changed |= bool((rows != self.first_row).any())
            self.has_moved = not np.allclose(_form(rows), _form(self.first_row), atol=1e-4)


def _form(rows: Rows) -> Rows:
    with np.errstate(all="ignore"):
        return np.nan_to_num(rows[..., [MIN, MAX, SUM]] / rows[..., [NORM]])


class NoGradient(Check):
    urgency = 5
    follows = "its function"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.restart()

    def restart(self) -> None:
        self._parameters: dict[object, dict[str, _Parameter]] = defaultdict(dict)
        self._read: set[Objective] = set()
        self._reported: dict[tuple[str, int], Finding] = {}

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        for objective in objectives.find(examined.program):
            if steps := examined.steps_of(objective.loss_tap):
                own = self._note(objective, steps, examined)
                if objective not in self._read:
                    self._read.add(objective)
                    self._read_program(objective, steps, own, examined)
                self._explain_zeros(objective, steps, own, examined)
                self._explain_stillness(objective, steps, own, examined)
        self._update_findings(examined)

    def _note(
        self, objective: Objective, steps: Steps, examined: Examined
    ) -> dict[Tap, _Parameter]:
        key = examined.sample.function.sites, objective.loss_tap.binding.variable
        known, own = self._parameters[key], {}
        siblings = next(iter(known.values())).siblings if known else []
        for tap in objective.parameters:
            if (rows := steps.rows(tap)) is not None:
                if (name := tap.name + tap.type) not in known:
                    known[name] = _Parameter(tap, siblings, rows[0])
                    siblings.append(known[name])
                own[tap] = known[name]
                own[tap].note(steps, rows, steps.rows(tap, is_gradient=True))
        return own

    def _read_program(
        self, objective: Objective, steps: Steps, own: dict[Tap, _Parameter], examined: Examined
    ) -> None:
        found: dict[Tap, Cause] = {}
        flow = Flow.of(examined.program)
        without = [tap for tap, each in own.items() if not each.last_gradient]
        frozen = causes.frozen(objective, flow) if without else ()
        if without := [tap for tap in without if tap not in frozen]:
            found |= causes.structural(objective, examined.sample, without, self.project)
            # A gradient that is zero for now is no closure's doing.
            found = {
                tap: cause
                for tap, cause in found.items()
                if cause.kind != "closure" or tap not in objective.gradients
            }
        if any(steps.updates(tap) is None for tap in objective.gradients):
            found = causes.discarded(objective, flow) | found
        for tap in found.keys() & own.keys():
            atom = objective.parameters[tap].inputs[0]
            own[tap].cause, own[tap].call = found[tap], examined.sample.info
            own[tap].is_stepped = (
                causes.is_returned(atom, flow)
                if found[tap].kind == "discarded"
                else bool(objectives.sums_with(atom, flow))
            )

    def _explain_zeros(
        self, objective: Objective, steps: Steps, own: dict[Tap, _Parameter], examined: Examined
    ) -> None:
        now = steps.numbers[-1]
        for each in own.values():
            if each.is_explained and not each.zero_steps:
                each.is_explained = False
                each.cause = None if each.cause and each.cause.kind in _NUMERIC else each.cause
        zero = [tap for tap, p in own.items() if p.zero_steps and p.last_gradient < now]
        new = [tap for tap in zero if not (own[tap].is_explained or own[tap].cause)]
        is_due = self.context.is_replay or (examined.is_thorough and now >= _MANY_STEPS)
        if not (new and is_due):
            return
        since = max(min(own[tap].zero_steps) for tap in new)
        iteration = next((i for i, n in zip(steps.iterations, steps.numbers) if n >= since), 0)
        found = attempt(
            lambda: causes.numeric(objective, examined, steps, iteration, zero, self.project)
        )
        for tap in causes.frozen(objective, Flow.of(examined.program)):
            found.pop(tap, None)
        for tap in new:
            own[tap].is_explained, own[tap].cause = True, found.get(tap)
            own[tap].call = examined.sample.info
        if (stuck := [tap for tap in new if tap in found]) and not steps.loop:
            self._go_back(stuck[0], [own[tap] for tap in stuck], examined)

    def _go_back(self, tap: Tap, stuck: list[_Parameter], examined: Examined) -> None:
        others, sample = examined.others, examined.sample

        def is_stuck(call: Call, arguments: list[Value]) -> bool:
            steps = others.examine(Sample.of(call, arguments)).steps_of(tap)
            rows = steps and steps.rows(tap, is_gradient=True)
            return rows is not None and rows[0, NORM] == 0

        if (
            first := others.onsets.start_of_run(sample.call, is_stuck, stuck[0].last_gradient)
        ).number:
            for each in stuck:
                if first.number > each.last_gradient:
                    each.zero_steps = {min(first.number, *each.zero_steps)}
                    each.call = replace(first.info(), number=min(each.zero_steps))

    def _explain_stillness(
        self, objective: Objective, steps: Steps, own: dict[Tap, _Parameter], examined: Examined
    ) -> None:
        is_still = not any(each.has_changed or each.cause for each in own.values())
        if not (is_still and examined.is_thorough) or steps.loop or steps.numbers[0] < _MANY_STEPS:
            return
        moved = [t for t in own if (norms := steps.update_norms(t)) is not None and norms[0] > 0]
        if moved and (cause := causes.ignored(objective, moved[0], examined.sample, self.project)):
            for tap in moved:
                own[tap].cause, own[tap].call = cause, examined.sample.info

    def _update_findings(self, examined: Examined) -> None:
        every = [each for known in self._parameters.values() for each in known.values()]
        blamed = [each for each in every if each.cause]
        if not (blamed or self._reported):
            return
        learning = {each.kind for each in every if each.last_gradient and not each.cause}
        lines: dict[tuple[str, int], list[_Parameter]] = defaultdict(list)
        for each in blamed:
            if self._is_sure(each, learning, examined.is_last) and (span := self._span(each)):
                lines[span.file, span.line].append(each)
        for line in self._reported.keys() - lines.keys():
            self.context.withdraw(self._reported.pop(line))
        for line, group in lines.items():
            finding, old = self._finding(group), self._reported.get(line)
            if finding and finding != old:
                if old:
                    self.context.withdraw(old)
                self._reported[line] = finding
                is_shown = (
                    finding.moment and finding.moment.function == examined.sample.info.function
                )
                can_replay = is_shown and group[0].cause and group[0].cause.kind != "ignored"
                self.report(finding, 0, examined.sample if can_replay else None)

    def _is_sure(self, each: _Parameter, learning: set[tuple[str, str]], is_last: bool) -> bool:
        assert each.cause
        kind = each.cause.kind
        if self.context.is_replay:
            return True
        if kind in ("discarded", "ignored"):
            is_idle = not each.has_changed and each.kind not in learning
        elif kind in _NUMERIC:
            is_idle = each.idle_steps >= _MANY_STEPS and any(
                p.is_stepped or p.has_changed or not p.last_gradient for p in each.siblings
            )
        else:
            is_training = (
                each.is_stepped or kind != "unused" or any(p.has_moved for p in each.siblings)
            )
            # A bare array has only its type to be known by, which is too little to excuse a cut.
            learns_elsewhere = each.kind in learning and (kind != "flat" or bool(each.tap.path))
            is_idle = is_training and not (each.has_moved or each.last_gradient or learns_elsewhere)
        if not is_last:
            return is_idle and each.idle_steps >= _STEPS_WHILE_RUNNING.get(kind, _MANY_STEPS)
        is_certain = each.is_stepped and kind in ("flat", "closure", "discarded")
        return is_idle and (is_certain or each.idle_steps >= _MANY_STEPS)

    def _span(self, each: _Parameter) -> Span | None:
        assert each.cause
        place = each.cause.place
        return user_span(place.place, self.project) if isinstance(place, Op) else place

    def _finding(self, group: list[_Parameter]) -> Finding | None:
        cause, call = group[0].cause, group[0].call
        assert cause and call
        group = [each for each in group if each.cause and each.cause.kind == cause.kind]
        names = list(dict.fromkeys(each.tap.name for each in group))
        steps, is_many = min(each.idle_steps for each in group), len(names) > 1
        why, label, help = causes.WORDS[cause.kind]
        state = "not changed" if cause.kind in ("discarded", "ignored") else "had no gradient"
        span = f" for {steps:,} steps" * (steps > 1 and not self.context.is_replay)
        why = why.format(op=cause.called, them="them" if is_many else "it")
        message = f"{spell_names(names)} {'have' if is_many else 'has'} {state}{span}: {why}"
        if not isinstance(cause.place, Op):
            moment = Moment(call.function, call.number)
            return Finding(
                self.code, "warning", cause.place, message, label=label, help=help, moment=moment
            )
        finding = warning_at(
            self.code, cause.place, call, self.project, message, label=label, help=help
        )
        if finding and cause.kind == "flat":
            text = self.project.text_with_imports(finding.file)
            return replace(finding, fix=causes.straight_through(finding.span, text))
        if finding and cause.kind in _NUMERIC:
            first = min(group[0].zero_steps)
            return replace(
                finding,
                notes=(f"its gradient is exactly 0 in every sampled step from step {first:,} on",),
            )
        return finding
