"""Where an equation came from: its source line, its pass, and its `vmap` lanes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from jaxscope.engine.code_lines import line_at
from jaxscope.engine.jax_internals import jax_frames, marks
from jaxscope.engine.jax_internals.core import NameStackEntry, SourceInfo, Traceback
from jaxscope.engine.jax_internals.name_stacks import Stack
from jaxscope.engine.project import Project
from jaxscope.model.findings import Frame, Pass, Span
from jaxscope.source.listings import Line

# Their rules differentiate another way to compute them, which leaves a second mark.
_BY_AUTODIFF = (
    "cumprod",
    "cummax",
    "cummin",
    "cumlogsumexp",
    "reduce",
    "reduce_prod",
    "reduce_window",
)


class Place:
    """An equation's source, which JAX gives relative to the equation around it."""

    def __init__(
        self,
        parent: "Place | None",
        traceback: Traceback | None,
        stack: tuple[NameStackEntry, ...],
        call: str | None = None,
    ) -> None:
        self.parent, self.traceback, self.stack = parent, traceback, stack
        self.call = call
        """The name of the `jit` that this equation calls."""
        self.loop: InLoop | None = None
        """If this equation is a loop."""
        self.enter: Callable[[Stack], Stack] | None = None
        """How its body's name stacks go on from its own."""

    @classmethod
    def of(
        cls, source: SourceInfo, parent: "Place | None" = None, call: str | None = None
    ) -> "Place":
        stack = source.name_stack.stack
        for position in reversed(range(len(stack))):
            if isinstance(entry := stack[position], Copied):
                return cls(entry.place, None, stack[position + 1 :], call)
        return cls(parent, source.traceback, stack, call)

    @cached_property
    def full_stack(self) -> tuple[NameStackEntry, ...]:
        return (self.parent.full_stack if self.parent else ()) + self.stack

    @cached_property
    def stack_with_loops(self) -> tuple[NameStackEntry, ...]:
        """The full stack, with a mark where it enters each loop."""
        if (parent := self.parent) is None:
            return self.stack
        return (*parent.stack_with_loops, *filter(None, [parent.loop]), *self.stack)

    def outwards(self) -> Iterator["Place"]:
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    def all_frames(self) -> Iterator[marks.Frame]:
        """Its own, and then those of the equations around it."""
        for place in self.outwards():
            yield from place.frames()

    def frames(self) -> Iterator[marks.Frame]:
        """Those inside the trace that made it, innermost first."""
        yield from marks.frames(self.traceback)
        for entry in reversed(self.stack):
            if isinstance(entry, marks.CustomRule):
                yield from marks.frames(entry.call_site)


class Copied(marks.Mark):
    """An equation that we traced again from the one at `place`."""

    place: Place


class InLoop(marks.Mark):
    """What follows is in a loop's body."""

    length: int | None
    """None if a test ends it."""
    reverse: bool = False


class Shards(marks.Mark):
    """The `vmap`s over these axes stand for devices."""

    sizes: dict[Hashable, int]


class Element(NamedTuple):
    lanes: tuple[int, ...]
    shard: int | None
    within: tuple[int, ...]
    """The index that the user's code saw."""


def split_lanes(
    stack: Sequence[NameStackEntry], index: Sequence[int], shape: Sequence[int]
) -> Element:
    """Take the axes of `vmap` and of devices out of an index into an equation's result."""
    mesh = next((entry.sizes for entry in stack if isinstance(entry, Shards)), {})
    index, shape, lanes, position = list(index), list(shape), [], {}
    for entry in reversed(stack):
        # A mark with another shape belongs to a step on the way, or to a rule's other result.
        if isinstance(entry, marks.Lanes) and entry.axis is not None and list(entry.shape) == shape:
            del shape[entry.axis]
            lane = index.pop(entry.axis)
            if entry.axis_name in mesh:
                position[entry.axis_name] = lane
            else:
                lanes.append(lane)
    shard = 0
    for axis, size in mesh.items():
        shard = shard * size + position.get(axis, 0)
    return Element(tuple(lanes), shard if position else None, tuple(index))


def lane_axis(stack: Sequence[NameStackEntry], shape: Sequence[int]) -> int | None:
    """That of the outermost `vmap` in an equation's result, unless it stands for devices."""
    mesh = next((entry.sizes for entry in stack if isinstance(entry, Shards)), {})
    last = next((entry for entry in reversed(stack) if isinstance(entry, marks.Lanes)), None)
    is_known = last and tuple(last.shape) == tuple(shape) and last.axis_name not in mesh
    return last.axis if last and is_known else None


@dataclass(frozen=True)
class Phase:
    """An equation's part in differentiation."""

    pass_: Pass
    """`tangent` covers whatever a derivative computes before the backward pass begins."""
    derivative_of: str | None
    custom_rule: str | None
    differentiated: bool

    @property
    def pass_of_birth(self) -> Pass:
        """A rule that computes the result too only passes that on: what it bears is derivative."""
        return "tangent" if self.pass_ == "forward" and self.derivative_of else self.pass_


def phase_of(stack: tuple[NameStackEntry, ...], primitive: str) -> Phase:
    transposes, derivative_of, custom_rule, differentiated = 0, None, None, False
    only_derivative = False
    for entry in stack:
        if isinstance(entry, marks.Derivative):
            only_derivative |= not entry.with_primal
            if not (entry.with_primal and entry.primitive == primitive) or transposes:
                # Marks come in the order of differentiation, and the first is the user's operation.
                derivative_of = derivative_of or entry.primitive
        elif isinstance(entry, marks.CustomRule):
            custom_rule = entry.rule if entry.rule in ("jvp", "bwd") else None
        elif isinstance(entry, marks.Transform):
            transposes += entry.name == "transpose"
            differentiated |= entry.name == "jvp"
        elif entry.name == "rematted_computation":
            # The forward pass, done again in the midst of the backward pass.
            transposes = max(transposes - 1, 0)
    pass_ = "backward" if transposes else "tangent" if only_derivative else "forward"
    return Phase(pass_, derivative_of, custom_rule, differentiated)


@dataclass(frozen=True)
class Location:
    """A place, in the user's terms."""

    span: Span | None
    """The innermost of the user's lines."""
    function: str | None
    library: Span | None
    """The line in a library, if the user's line called one."""
    library_function: str | None
    called: str | None
    """The function of JAX's that was called, such as `norm` for the `sqrt` inside it."""
    jax_files: tuple[str, ...]
    inside_call: bool
    """False when the user's line is only where the compiled function was called."""


def locate(place: Place, caller: Place | None, project: Project) -> Location:
    """`caller` is where the program called the compiled function that holds `place`."""
    library = library_function = called = None
    jax_files = []
    for current in (*place.outwards(), *([caller] if caller else [])):
        if current.call and library is None:
            called = current.call
        for code, offset in current.frames():
            owner = project.owner(code.co_filename)
            if owner == "user":
                return Location(
                    project.span(code, offset),
                    code.co_name,
                    library,
                    library_function,
                    called,
                    tuple(jax_files),
                    current is not caller,
                )
            if owner == "library" and library is None:
                library, library_function = project.span(code, offset), code.co_name
            elif owner == "jax" and library is None:
                jax_files.append(code.co_filename.replace("\\", "/"))
                if jax_frames.is_array_function(code):
                    called = code.co_name
    return Location(None, None, library, library_function, called, tuple(jax_files), False)


def loop_names(place: Place, project: Project) -> tuple[str | None, ...]:
    """The body's function of each loop around `place`, outermost first, if it is the user's."""
    names, outermost = [], None
    for current in place.outwards():
        if current.loop and current is not place:
            is_users = outermost and project.owner(outermost.co_filename) == "user"
            names.append(outermost.co_name if outermost and is_users else None)
            outermost = None
        for code, _ in current.frames():
            if project.owner(code.co_filename) in ("user", "library"):
                outermost = code
    return tuple(None if name == "<lambda>" else name for name in reversed(names))


def user_span(place: Place, project: Project) -> Span | None:
    """The `span` that `locate` gives, which is quicker to find alone."""
    mine = (frame for frame in place.all_frames() if project.owner(frame[0].co_filename) == "user")
    return next((project.span(*frame) for frame in mine), None)


def stack_of(place: Place, caller: Place | None, project: Project) -> tuple[Frame, ...]:
    """The user's calls that led to `place`, outermost first. The last is what `locate` gives.

    Each trace supplies only the frames inside it, since JAX uses it again for other callers.
    """
    places = (*place.outwards(), *([caller] if caller else []))
    parts = [project.stack(current.frames()) for current in places]
    stack: tuple[Frame, ...] = ()
    for current, part, around in zip(places, parts, [*parts[1:], ()]):
        if caller and current is not caller and marks.is_outside_traces(current.traceback):
            # A rule of JAX's lent it the source of whichever call was the first to need it.
            part = () if stack else part[-1:]
        if part != around[len(around) - len(part) :]:
            stack = (*part, *stack)
    return stack


class UserLines:
    """The user's lines behind each of many places. It reads no file, where `stack_of` does."""

    def __init__(self, users_file: Callable[[str], str | None]) -> None:
        """`users_file` spells a code object's file, or gives None if it is not the user's."""
        self._users_file = cache(users_file)
        self._lines: dict[tuple[int, int], Line] = {}

    def of(self, place: Place) -> tuple[Line, ...]:
        """Those inside the trace that made it, innermost first."""
        lines = []
        for code, offset in place.frames():
            if file := self._users_file(code.co_filename):
                if (key := (id(code), offset)) not in self._lines:
                    self._lines[key] = file, line_at(code, offset)
                lines.append(self._lines[key])
        return tuple(lines)


def order_of_derivative(stack: tuple[NameStackEntry, ...], primitive: str) -> int:
    """2 for the work of a second derivative. Each differentiation leaves one mark."""
    found = [entry for entry in stack if isinstance(entry, marks.Derivative)]
    under = [*(mark.primitive for mark in found[1:]), primitive]
    order = 0
    for mark, work in zip(found, under):
        is_primal = mark.with_primal and mark.primitive == work
        order += not is_primal and not (mark.primitive in _BY_AUTODIFF and mark is not found[-1])
    return max(order, 1)
