"""The user's line behind a birth in a library, when their own code only started its driver."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxscope.engine.ir.places import Place, phase_of, stack_of
from jaxscope.engine.ir.program import is_inexact
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.jax_internals import distributions, marks
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.model.findings import Frame


@dataclass(frozen=True)
class LibraryInput:
    stack: tuple[Frame, ...]
    """It ends at the line that gave the library something to compute with."""
    note: str


def library_input_of(birth: Birth, project: Project) -> LibraryInput | None:
    """For a birth in a library. None if the line that called the library is the one to mark."""
    return _built(birth, project) or _computed(birth, project)


def _built(birth: Birth, project: Project) -> LibraryInput | None:
    assert birth.op
    caller = birth.call.caller
    places = (*birth.op.place.outwards(), *([caller] if caller else []))
    if not _is_driven(places, project):
        return None
    for place in places:
        for mark in reversed(place.stack):
            if isinstance(mark, distributions.Built) and (
                stack := project.stack(marks.frames(mark.traceback))
            ):
                if not marks.is_outside_traces(mark.traceback):
                    built_at = Place(place.parent, mark.traceback, ())
                    stack = stack_of(built_at, caller, project)
                note = f"the library computed this later, for the `{mark.kind}` that is built here"
                return LibraryInput(stack, note)
    return None


def _is_driven(places: tuple[Place, ...], project: Project) -> bool:
    """Whether it was a library that asked the object for this work, and not the user's line."""
    is_marked = is_driven = False
    for frame in (frame for place in places for frame in place.frames()):
        owner = project.owner(frame[0].co_filename)
        if owner == "user":
            break
        if distributions.is_marking(frame):
            is_marked, is_driven = True, False
        is_driven |= is_marked and owner == "library"
    return is_driven


def _computed(birth: Birth, project: Project) -> LibraryInput | None:
    """The nearest operand that comes from a function of the user's which the library called."""
    assert birth.op
    driver = _lines(stack_of(birth.op.place, birth.call.caller, project))
    for place in _sources(birth):
        stack = stack_of(place, birth.call.caller, project)
        if len(stack) > len(driver) and _lines(stack[: len(driver)]) == driver:
            return LibraryInput(stack, "the library computed this later, from this line's result")
    return None


def _sources(birth: Birth) -> Iterator[Place]:
    assert birth.op
    for var in upstream(
        birth.op.inputs, birth.iterations, lambda op: is_inexact(op.outputs[0].aval)
    ):
        if var.op and is_inexact(var.aval):
            phase = phase_of(birth.call.stack + var.op.place.full_stack, var.op.name)
            if phase.pass_of_birth == "forward":
                yield var.op.place


def _lines(stack: tuple[Frame, ...]) -> list[tuple[str, int]]:
    return [(frame.span.file, frame.span.line) for frame in stack]
