"""The finding for a finite gradient that blows up or vanishes."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from jaxscope.engine.examine.gains import BLOWUP, VANISH, Path, Suspect
from jaxscope.engine.examine.origins import CallInfo
from jaxscope.engine.examine.places import locate
from jaxscope.engine.examine.program import Op
from jaxscope.engine.explain.moments import spell_moment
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
    suspect: Suspect, steps: Sequence[Path], call: CallInfo, project: Project
) -> Finding | None:
    """None if no line accounts for the gradient's size."""
    direction, threshold = (1, BLOWUP) if suspect.code == "blowup" else (-1, 1 / VANISH)
    spans: dict[Op, Span | None] = {}
    by_op: Counter[Op] = Counter()
    by_line: Counter[tuple[str, int]] = Counter()
    visits: list[tuple[tuple[str, int], tuple[int, ...]]] = []
    for step in steps:
        assert step.op
        if step.op not in spans:
            spans[step.op] = locate(step.op.place, call.caller, project).span
        if span := spans[step.op]:
            by_op[step.op] += direction * step.log_gain  # type: ignore
            by_line[span.file, span.line] += direction * step.log_gain  # type: ignore
            visits.append(((span.file, span.line), step.iterations))
    if not by_line:
        return None
    line, log_gain = by_line.most_common(1)[0]
    if min(log_gain, by_line.total()) < math.log(threshold):
        return None
    passes = [iterations for (at, iterations), _ in itertools.groupby(visits) if at == line]
    in_loop = any(passes)
    repeats = len(set(passes)) if in_loop else len(passes)
    if suspect.code == "vanish" and repeats < _MIN_REPEATS_TO_VANISH:
        return None
    span = next(s for op, _ in by_op.most_common() if (s := spans[op]) and (s.file, s.line) == line)
    total = _spell_factor(direction * log_gain)
    each = f"×{_spell_factor(direction * log_gain / repeats)} at each of {repeats} {'iterations' if in_loop else 'passes'}"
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
        related=(
            Related(
                site.span,
                f"the gradient of `{moment.output}` is at most {spell_number(suspect.size)}",
            ),
        ),
    )


def _spell_factor(log_gain: float) -> str:
    return spell_number(math.exp(min(log_gain, 700)))
