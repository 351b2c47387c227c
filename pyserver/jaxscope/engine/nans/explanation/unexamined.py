"""For a non-finite result whose origin was not found: what is known, and why no more is."""

from dataclasses import replace

from jaxscope.engine.nans.explanation.moments import spell_moment
from jaxscope.model.findings import Finding, Frame, Moment, Span


def origin_unknown(
    span: Span,
    stack: tuple[Frame, ...],
    function: str | None,
    moment: Moment,
    first_seen: Moment | None,
) -> Finding:
    """`moment` is where it came out, and `first_seen` where the examination first saw it."""
    notes = [f"it came out of call {moment.call}" if moment.call else None]
    if moment.output and moment.output != "result":
        notes = [f"{notes[0] or 'it came out'}, in `{moment.output}`"]
    if first_seen and (first_seen.iterations or first_seen.call != moment.call):
        notes.append(f"it was first seen {spell_moment(first_seen) or 'in this call'}")
    return Finding(
        "nan",
        "error",
        span,
        f"a NaN came out of {subject(function)}, and its origin is unknown",
        moment=replace(first_seen, output=moment.output)
        if first_seen and first_seen.function == moment.function
        else moment,
        notes=tuple(note for note in notes if note),
        stack=stack,
    )


def unchecked(
    span: Span,
    stack: tuple[Frame, ...],
    function: str | None,
    moment: Moment,
    is_nan: bool,
    reason: str,
) -> Finding:
    what = "a NaN" if is_nan else "an infinity"
    message = f"{what} came out of {subject(function)}, and could not be examined: {reason}"
    return Finding("unchecked", "warning", span, message, moment=moment, stack=stack)


def subject(function: str | None) -> str:
    return f"`{function}`" if function else "this operation"
