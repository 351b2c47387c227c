"""Where a name in a running function leads, and how to look there again later."""

import builtins
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from jaxscope.engine import objects
from jaxscope.engine.checks.impure import state
from jaxscope.engine.checks.impure.state import OlderObjects
from jaxscope.engine.checks.impure.statements import AccessPath, Step
from jaxscope.engine.objects import MISSING, is_a


@dataclass(frozen=True)
class Location:
    """A variable or an object that outlives a trace, and the steps from it to a value."""

    start: Callable[[], Any]
    steps: tuple[Step, ...]
    key: tuple[Any, ...]
    """Equal for two ways to spell one location."""
    depth: int
    """Of the outermost trace that it outlives. 0 is the whole trace, and the rest are loops."""

    def read(self) -> Any:
        value = self.start()
        for step in self.steps:
            value = value if value is MISSING else state.follow(value, step)
        return value


@dataclass(frozen=True)
class Resolved:
    """As far as a path can be followed without running code."""

    value: Any
    rest: tuple[Step, ...]
    """The steps that were left, such as a method's name."""
    location: Location | None
    """None for what the trace itself made."""
    text: str

    @property
    def method(self) -> str | None:
        return self.rest[0][1] if self.rest and self.rest[0][0] == "attribute" else None


class Variables:
    """A frame's variables at one moment."""

    def __init__(self, frame: FrameType, outsides: Sequence[OlderObjects]) -> None:
        self._code, self._outsides = frame.f_code, outsides
        self._locals, self.globals = frame.f_locals, frame.f_globals

    def value(self, name: str) -> Any:
        if self.is_global(name):
            value = state.read_global(self.globals, name)
            return vars(builtins).get(name, MISSING) if value is MISSING else value
        return self._locals.get(name, MISSING)

    def resolve(self, path: AccessPath, to_write: bool = False) -> Resolved:
        """`to_write` counts an attribute that is not there yet, and an item as its container."""
        value, text = self.value(path.root), path.root
        steps = [self._concrete(step) for step in path.steps]
        location = self._variable(path.root, value)
        while steps and value is not MISSING:
            location = location or self.location_of(value)
            is_last = to_write and len(steps) == 1
            if is_last and steps[0][0] != "attribute":
                break
            child = state.follow(value, steps[0])
            if child is MISSING and not is_last:
                break
            step = steps.pop(0)
            if is_a(value, ModuleType | type):
                self._outsides[0].add(child)
            # Something of this trace's that was hung on an older object is still this trace's.
            depth = self._depth(value)
            if location and depth is not None:
                location = Location(
                    location.start, (*location.steps, step), (id(value), step[1]), depth
                )
            else:
                location = None
            text += f".{step[1]}" if step[0] == "attribute" else f"[{step[1]!r}]"
            value = child
        if not (to_write and not steps):
            location = location or self.location_of(value)
        return Resolved(value, tuple(steps), location, text)

    def _concrete(self, step: Step) -> Step:
        kind, key = step
        if kind == "item named":
            key = self.value(key)
            return "item", key if type(key) in (str, int) else ...
        if kind == "attribute" and key.startswith("__") and not key.endswith("__"):
            return kind, f"_{type(self.value('self')).__name__.lstrip('_')}{key}"
        return step

    def is_global(self, name: str) -> bool:
        code = self._code
        return not any(
            name in own for own in (code.co_varnames, code.co_cellvars, code.co_freevars)
        )

    def _variable(self, name: str, value: Any) -> Location | None:
        if self.is_global(name):
            namespace = self.globals
            self._outsides[0].add(value)
            return Location(
                lambda: state.read_global(namespace, name), (), (id(namespace), name), 0
            )
        for depth, outside in enumerate(self._outsides if name in self._code.co_freevars else ()):
            if function := outside.closure_with(name, self._code, value):
                cell = function.__closure__[function.__code__.co_freevars.index(name)]  # type: ignore
                return Location(_cell_reader(function, name), (), (id(cell),), depth)
        return None

    def _depth(self, value: Any) -> int | None:
        if is_a(value, ModuleType | type):
            return 0
        return next((n for n, outside in enumerate(self._outsides) if value in outside), None)

    def location_of(self, value: Any) -> Location | None:
        """The object itself, under whatever name, if it outlives a trace."""
        depth = None if value is MISSING else self._depth(value)
        return None if depth is None else Location(_weak_reader(value), (), (id(value),), depth)


def _weak_reader(value: Any) -> Callable[[], Any]:
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: MISSING if (alive := reference()) is None else alive


def _cell_reader(function: Any, name: str) -> Callable[[], Any]:
    read = _weak_reader(function)
    return lambda: (
        MISSING if (alive := read()) is MISSING else objects.closure(alive).get(name, MISSING)
    )
