"""The finding for a finite gradient that blows up or vanishes."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from jaxscope.engine.gradients import slopes
from jaxscope.engine.gradients.gains import BLOWUP, SATURATED, VANISH, Path, Suspect
from jaxscope.engine.ir.places import Location, Place, locate, phase_of, stack_of
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.explanation.moments import spell_moment
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import layer_at
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.findings import Finding, Moment, Related, Span
from jaxscope.model.spelling import spell_number

_MIN_REPEATS_TO_VANISH = 8
_PULL_ON_LOSS = 1e-5, 1e3
"""Below this, the gradient was faint before the unit. Above it, the loss has nothing to gain."""
_STEPS_TO_LOG = 8
_RIGHT_ANSWERS = 0.01

_DAMP = "shorten the chain with `stop_gradient`, or damp this line's factor; clipping only hides it"
_BOUND = "look for a division by, or a root of, something near zero; a larger epsilon bounds it"
_KEEP = "keep this line's factor near 1, with orthogonal weights, a gate or a residual path"
_RESCALE = "scale its input down: normalise the data, shrink the weights, or raise a temperature"


@dataclass(frozen=True)
class _Blame:
    step: Path
    what: str
    label: str
    help: str
    note: str | None = None
    is_in_one_place: bool = True


class _Locations:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[tuple[Op, Place | None], Location] = {}

    def of(self, step: Path) -> Location:
        assert step.op
        if (step.op, step.caller) not in self._known:
            self._known[step.op, step.caller] = locate(step.op.place, step.caller, self._project)
        return self._known[step.op, step.caller]


def explain(
    suspect: Suspect, paths: dict[Tap, Path], call: CallInfo, project: Project
) -> Finding | None:
    """None if no line accounts for the gradient's size."""
    locations = _Locations(project)
    for tap in filter(paths.__contains__, suspect.sizes):
        steps = paths[tap].steps()
        blame = _compounding(suspect, steps, locations) if tap is suspect.tap else None
        if not blame and suspect.code == "vanish":
            blame = _saturation(suspect, steps, locations)
        if blame:
            return _finding(suspect, tap, blame, call, project)
    return None


def _compounding(suspect: Suspect, steps: list[Path], locations: _Locations) -> _Blame | None:
    """The line whose factors, taken together, account for it."""
    direction, threshold = (1, BLOWUP) if suspect.code == "blowup" else (-1, 1 / VANISH)
    by_line: dict[tuple[str, int], float] = defaultdict(float)
    excess: dict[tuple[str, int], float] = defaultdict(float)
    by_operation: dict[tuple[Span, str], list[Path]] = defaultdict(list)
    for step in steps:
        assert step.op
        # Past an underflow to zero there is nothing left to multiply.
        if (span := locations.of(step).span) and step.size:
            by_line[span.file, span.line] += direction * step.log_gain
            excess[span.file, span.line] += step.log_excess
            by_operation[span, step.op.name].append(step)
    if not by_line:
        return None
    evidence = by_line if suspect.is_extreme else excess
    line = max(evidence, key=evidence.__getitem__)
    log_gain = by_line[line]
    if min(evidence[line], sum(by_line.values())) < math.log(threshold) or log_gain <= 0:
        return None
    _, visits = max(
        (item for item in by_operation.items() if (item[0][0].file, item[0][0].line) == line),
        key=lambda item: direction * sum(step.log_gain for step in item[1]),
    )
    in_loop = any(step.iterations for step in visits)
    # An unrolled pass may be several ops, which all have the traceback of that one call.
    repeats = len({step.iterations if in_loop else _execution(step) for step in visits})
    if suspect.code == "vanish" and (repeats < _MIN_REPEATS_TO_VANISH or not suspect.is_extreme):
        return None
    total = _spell_factor(direction * log_gain)
    if repeats == 1:
        return _Blame(visits[0], f"×{total}", f"multiplies the gradient by {total}", _BOUND)
    unit = "iterations" if in_loop else "passes"
    return _Blame(
        visits[0],
        f"×{_spell_factor(direction * log_gain / repeats)} at each of {repeats} {unit}",
        f"multiplies the gradient by {total} in all",
        _DAMP if suspect.code == "blowup" else _KEEP,
        "the factor is a geometric mean over the path that contributes most",
        is_in_one_place=False,
    )


def _saturation(suspect: Suspect, steps: list[Path], locations: _Locations) -> _Blame | None:
    """One execution of a unit whose slope is next to nothing, wherever the loss pulls on it."""

    def visit(step: Path) -> tuple[object, ...]:
        is_one_op = step.unit not in slopes.WITH_OWN_RULE
        return (
            step.unit,
            step.iterations,
            _execution(step) if is_one_op else locations.of(step).span,
        )

    for _, group in itertools.groupby(steps, visit):
        first, *rest = group
        unit, location, last = first.unit, locations.of(first), (first, *rest)[-1]
        given = first.previous.size if first.previous else 0
        if unit and location.span and last.size < SATURATED * given and _is_stuck(first, suspect):
            name = location.library_function or location.called or unit
            name = "sigmoid" if name == "logistic" else name if name.isidentifier() else unit
            factor = spell_number(last.size / given) if last.size else "0"
            note = "it is flat at each of its inputs that the loss depends on"
            label = f"multiplies the gradient by {factor}"
            return _Blame(first, f"`{name}` is saturated", label, _RESCALE, note)
    return None


def _is_stuck(unit: Path, suspect: Suspect) -> bool:
    """Whether the loss wants the unit's outputs elsewhere."""
    low, high = (bound * suspect.loss for bound in _PULL_ON_LOSS)
    for step in unit.steps()[-_STEPS_TO_LOG:]:
        assert step.op
        stack = (step.caller.stack if step.caller else ()) + step.op.place.full_stack
        if step.op.name == "div" and phase_of(stack, step.op.name).derivative_of == "log":
            # The slope of a log-likelihood is 1 only if every answer is right.
            return abs(step.log_gain) > _RIGHT_ANSWERS and unit.pull > low
    return low < unit.pull < high


def _finding(
    suspect: Suspect, tap: Tap, blame: _Blame, call: CallInfo, project: Project
) -> Finding:
    assert blame.step.op
    stack = stack_of(blame.step.op.place, blame.step.caller, project)
    site, size = tap.binding.variable.site, suspect.sizes[tap]
    step = blame.step
    layer = layer_at(blame.step.op.place, step.caller, step.iterations)
    layer = layer if blame.is_in_one_place else None
    moment = Moment(call.function, call.number, output=site.name + tap.path, layer=layer)
    verb = "blows up" if suspect.code == "blowup" else "vanishes"
    return Finding(
        code=suspect.code,
        severity="warning",
        span=stack[-1].span,
        message=f"the gradient {verb} here: {blame.what}",
        pass_="backward",
        label=blame.label,
        notes=tuple(note for note in (blame.note, spell_moment(moment)) if note),
        help=blame.help,
        cause="blowup-and-vanish",
        moment=moment,
        related=(
            Related(
                site.span, f"the gradient of `{moment.output}` is at most {spell_number(size)}"
            ),
        ),
        stack=stack,
    )


def _execution(step: Path) -> tuple[int, ...]:
    assert step.op
    places = (*step.op.place.outwards(), step.caller)
    return tuple(id(place.traceback) for place in places if place)


def _spell_factor(log_gain: float) -> str:
    return spell_number(math.exp(min(log_gain, 700)))
