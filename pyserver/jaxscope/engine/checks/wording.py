"""A warning on the user's line behind an op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxscope.engine.ir.places import locate, loop_names, phase_of, stack_of
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.explanation.moments import spell_moment
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import layer_at
from jaxscope.model.findings import Finding, Moment, Related


def warning_at(
    code: str,
    op: Op,
    call: CallInfo,
    project: Project,
    message: str,
    iterations: tuple[int, ...] = (),
    **fields: Any,
) -> Finding | None:
    """None if no line of the user's led to it. `fields` are those of `Finding`."""
    location = locate(op.place, call.caller, project)
    if location.span is None:
        return None
    if location.library and not (location.library_function or "<").startswith("<"):
        inside = Related(location.library, f"inside `{location.library_function}`")
        fields["related"] = (*fields.get("related", ()), inside)
    pass_ = phase_of(call.stack + op.place.full_stack, op.name).pass_
    layer = layer_at(op.place, call.caller, iterations)
    loops = loop_names(op.place, project)[: len(iterations)]
    return Finding(
        code,
        "warning",
        location.span,
        message,
        pass_=None if pass_ == "forward" else pass_,
        operation=op.name,
        moment=Moment(call.function, call.number, iterations, layer=layer, loops=loops),
        stack=stack_of(op.place, call.caller, project),
        **fields,
    )


def dated(finding: Finding, doubt: str | None = None) -> Finding:
    """With its moment as its first note."""
    when = finding.moment and spell_moment(finding.moment)
    return replace(finding, notes=tuple(filter(None, (when, *finding.notes, doubt))))


def spell_names(names: Sequence[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    if len(quoted) > 2:
        return f"{quoted[0]} and {len(quoted) - 1} more"
    return " and ".join(quoted)
