"""The finding for a finite gradient that blows up or vanishes."""

import math
from collections import defaultdict

from jaxscope.engine.examine.gains import BLOWUP, VANISH, Path, Suspect
from jaxscope.engine.explain.moments import spell_moment
from jaxscope.engine.ir.places import Place, locate, stack_of
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Moment, Related, Span
from jaxscope.model.spelling import spell_number

_MIN_REPEATS_TO_VANISH = 8

_HELP = {
    (
        "blowup",
        True,
    ): "shorten the chain with `stop_gradient`, or damp this line's factor; clipping only hides it",
    (
        "blowup",
        False,
    ): "look for a division by, or a root of, something near zero; a larger epsilon bounds it",
    (
        "vanish",
        True,
    ): "keep this line's factor near 1, with orthogonal weights, a gate or a residual path",
}


def explain(
    suspect: Suspect, path: Path | None, call: CallInfo, project: Project
) -> Finding | None:
    """None if no line accounts for the gradient's size."""
    direction, threshold = (1, BLOWUP) if suspect.code == "blowup" else (-1, 1 / VANISH)
    spans: dict[tuple[Op, Place | None], Span | None] = {}
    by_line: dict[tuple[str, int], float] = defaultdict(float)
    by_operation: dict[tuple[Span, str], list[Path]] = defaultdict(list)
    for step in path.steps() if path else ():
        assert step.op
        if (step.op, step.caller) not in spans:
            spans[step.op, step.caller] = locate(step.op.place, step.caller, project).span
        # Past an underflow to zero there is nothing left to multiply.
        if (span := spans[step.op, step.caller]) and step.size:
            by_line[span.file, span.line] += direction * step.log_gain
            by_operation[span, step.op.name].append(step)
    if not by_line:
        return None
    line, log_gain = max(by_line.items(), key=lambda item: item[1])
    if min(log_gain, sum(by_line.values())) < math.log(threshold):
        return None
    (span, _), visits = max(
        (item for item in by_operation.items() if (item[0][0].file, item[0][0].line) == line),
        key=lambda item: direction * sum(step.log_gain for step in item[1]),
    )
    in_loop = any(step.iterations for step in visits)
    # An unrolled pass may be several ops, which all have the traceback of that one call.
    repeats = len({step.iterations if in_loop else _execution(step) for step in visits})
    if suspect.code == "vanish" and repeats < _MIN_REPEATS_TO_VANISH:
        return None
    total = _spell_factor(direction * log_gain)
    unit = "iterations" if in_loop else "passes"
    each = f"×{_spell_factor(direction * log_gain / repeats)} at each of {repeats} {unit}"
    verb = "blows up" if suspect.code == "blowup" else "vanishes"
    site = suspect.tap.binding.variable.site
    moment = Moment(call.function, call.number, output=site.name + suspect.tap.path)
    notes = (
        "the factor is a geometric mean over the path that contributes most"
        if repeats > 1
        else None,
        spell_moment(moment),
    )
    return Finding(
        code=suspect.code,
        severity="warning",
        span=span,
        message=f"the gradient {verb} here: {each if repeats > 1 else '×' + total}",
        pass_="backward",
        label=f"multiplies the gradient by {total}" + (" in all" if repeats > 1 else ""),
        notes=tuple(note for note in notes if note),
        help=_HELP[suspect.code, repeats > 1],
        cause="blowup-and-vanish",
        moment=moment,
        stack=stack_of(visits[0].op.place, visits[0].caller, project),
        related=(
            Related(
                site.span,
                f"the gradient of `{moment.output}` is at most {spell_number(suspect.size)}",
            ),
        ),
    )


def _execution(step: Path) -> tuple[int, ...]:
    assert step.op
    places = (*step.op.place.outwards(), step.caller)
    return tuple(id(place.traceback) for place in places if place)


def _spell_factor(log_gain: float) -> str:
    return spell_number(math.exp(min(log_gain, 700)))
