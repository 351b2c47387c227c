"""Where a name in a running function leads, and how to look there again later."""

import builtins
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from jaxscope.engine.checks.impure import state
from jaxscope.engine.checks.impure.state import MISSING, Outside
from jaxscope.engine.checks.impure.statements import Path, Step


@dataclass(frozen=True)
class Place:
    """A variable or an object that outlives a trace, and the steps from it to a value."""

    start: Callable[[], Any]
    steps: tuple[Step, ...]
    key: tuple[Any, ...]
    """Equal for two ways to spell one place."""
    depth: int
    """Of the outermost trace that it outlives. 0 is the whole trace, and the rest are loops."""

    def read(self) -> Any:
        value = self.start()
        for step in self.steps:
            value = value if value is MISSING else state.follow(value, step)
        return value


@dataclass(frozen=True)
class Reached:
    """As far as a path can be followed without running code."""

    value: Any
    rest: tuple[Step, ...]
    """The steps that were left, such as a method's name."""
    place: Place | None
    """None for what the trace itself made."""
    text: str

    @property
    def method(self) -> str | None:
        return self.rest[0][1] if self.rest and self.rest[0][0] == "attribute" else None


class Names:
    """A frame's variables at one moment."""

    def __init__(self, frame: FrameType, outsides: Sequence[Outside]) -> None:
        self._code, self._outsides = frame.f_code, outsides
        self._locals, self.globals = frame.f_locals, frame.f_globals

    def value(self, name: str) -> Any:
        if self.is_global(name):
            value = state.read_global(self.globals, name)
            return vars(builtins).get(name, MISSING) if value is MISSING else value
        return self._locals.get(name, MISSING)

    def reach(self, path: Path, to_write: bool = False) -> Reached:
        """`to_write` counts an attribute that is not there yet, and an item as its container."""
        value, text = self.value(path.root), path.root
        steps = [self._concrete(step) for step in path.steps]
        place = self._variable(path.root, value)
        while steps and value is not MISSING:
            place = place or self.place_of(value)
            is_last = to_write and len(steps) == 1
            if is_last and steps[0][0] != "attribute":
                break
            child = state.follow(value, steps[0])
            if child is MISSING and not is_last:
                break
            step = steps.pop(0)
            if state.is_a(value, ModuleType | type):
                self._outsides[0].add(child)
            # Something of this trace's that was hung on an older object is still this trace's.
            depth = self._depth(value)
            if place and depth is not None:
                place = Place(place.start, (*place.steps, step), (id(value), step[1]), depth)
            else:
                place = None
            text += f".{step[1]}" if step[0] == "attribute" else f"[{step[1]!r}]"
            value = child
        if not (to_write and not steps):
            place = place or self.place_of(value)
        return Reached(value, tuple(steps), place, text)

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

    def _variable(self, name: str, value: Any) -> Place | None:
        if self.is_global(name):
            namespace = self.globals
            self._outsides[0].add(value)
            return Place(lambda: state.read_global(namespace, name), (), (id(namespace), name), 0)
        for depth, outside in enumerate(self._outsides if name in self._code.co_freevars else ()):
            if function := outside.closure_with(name, self._code, value):
                cell = function.__closure__[function.__code__.co_freevars.index(name)]  # type: ignore
                return Place(_cell_reader(function, name), (), (id(cell),), depth)
        return None

    def _depth(self, value: Any) -> int | None:
        if state.is_a(value, ModuleType | type):
            return 0
        return next((n for n, outside in enumerate(self._outsides) if value in outside), None)

    def place_of(self, value: Any) -> Place | None:
        """The object itself, under whatever name, if it outlives a trace."""
        depth = None if value is MISSING else self._depth(value)
        return None if depth is None else Place(_weak_reader(value), (), (id(value),), depth)


def _weak_reader(value: Any) -> Callable[[], Any]:
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: MISSING if (alive := reference()) is None else alive


def _cell_reader(function: Any, name: str) -> Callable[[], Any]:
    read = _weak_reader(function)
    return lambda: MISSING if (alive := read()) is MISSING else state.read_cell(alive, name)
