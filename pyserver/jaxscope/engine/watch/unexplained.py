"""What can be said of a non-finite result without knowing where it was born."""

from jaxscope.engine.ir.places import Place, locate, stack_of
from jaxscope.engine.nans.explanation import unexamined
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Call, Taint
from jaxscope.model.findings import Finding, Moment, Span


def span_of(call: Call, project: Project) -> Span | None:
    location = locate(Place.of(call.source), None, project)
    return location.span or location.library


def origin_unknown(
    taint: Taint, project: Project, first_seen: Moment | None = None
) -> Finding | None:
    call, function = taint.call, taint.call.function
    output = function.output_path(taint.index) if function.is_named and taint.index >= 0 else None
    span, moment = span_of(call, project), Moment(call.name, call.number, output=output)
    stack = stack_of(Place.of(call.source), None, project)
    return span and unexamined.origin_unknown(span, stack, function.own_name, moment, first_seen)


def unchecked(taint: Taint, project: Project, reason: str) -> Finding | None:
    call = taint.call
    span, moment = span_of(call, project), Moment(call.name, call.number)
    stack, name = stack_of(Place.of(call.source), None, project), call.function.own_name
    return span and unexamined.unchecked(span, stack, name, moment, bool(taint.nans), reason)


def describe(taint: Taint) -> str:
    call, function = taint.call, taint.call.function
    if not function.is_named:
        return f"a NaN came out of an eager `{function.name}`"
    path = function.output_path(taint.index)
    where = f", in `{path}`" if path and path != "result" else ""
    return f"a NaN came out of `{function.name}` in call {call.number}{where}"
