"""While "NaN" is ticked, marks each traced operation with the statement that made it.

The mark rides in the name stack, so a NaN's birth can be traced to its call stack, and to the taps
that hold those frames' variables, even in the backward pass.
"""

import dataclasses
import threading
from types import CodeType, FrameType

from jaxscope.debugger.runtime import gradients, snapshot
from jaxscope.debugger.runtime.gradients import Layout
from jaxscope.debugger.runtime.snapshot import Snapshot
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.taps.tap import Tap


@dataclasses.dataclass(frozen=True)
class Variables:
    """Each is rebuilt from a mapping from taps to values."""

    values: dict[str, Snapshot] = dataclasses.field(default_factory=dict)
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    taps: frozenset[Tap] = frozenset()


class StatementRun(marks.Mark):
    owner: object
    code: CodeType
    line: int
    globals: dict[str, object]
    before: Variables
    after: Variables
    is_entry: bool
    """It is the function's `def`, which binds the arguments."""


class _Stack(threading.local):
    def __init__(self) -> None:
        self.markers: list[StatementMarker] = []


_stack = _Stack()


def note_tap(tracer: Tracer, tap: Tap) -> None:
    if _stack.markers:
        _stack.markers[-1].taps[tap.binding.variable.site.name, id(tracer)] = tracer, tap


class StatementMarker:
    """The marks of one execution of a function's body."""

    def __init__(self, frame: FrameType) -> None:
        self.taps: dict[tuple[str, int], tuple[Tracer, Tap]] = {}
        self._owner = object()
        self._read: dict[str, tuple[object, Variables]] = {}
        self._mark = self._new_mark(frame, Variables(), is_entry=True)
        marks.swap(None, self._mark)
        _stack.markers.append(self)

    def begin_statement(self, frame: FrameType) -> None:
        old, self._mark = self._mark, self._new_mark(frame, self._mark.after)
        marks.swap(old, self._mark)

    def end_statement(self, frame: FrameType) -> None:
        each = {name: self._variable(name, value) for name, value in dict(frame.f_locals).items()}
        self._mark.after = Variables(
            {name: one.values[name] for name, one in each.items()},
            {name: one.layouts[name] for name, one in each.items() if one.layouts},
            frozenset().union(*(one.taps for one in each.values())),
        )

    def end(self) -> None:
        _stack.markers.remove(self)
        marks.swap(self._mark, None)

    def _new_mark(
        self, frame: FrameType, before: Variables, is_entry: bool = False
    ) -> StatementRun:
        place = {"code": frame.f_code, "line": frame.f_lineno, "globals": frame.f_globals}
        return StatementRun(
            owner=self._owner, before=before, after=before, is_entry=is_entry, **place
        )

    def _variable(self, name: str, value: object) -> Variables:
        known = self._read.get(name)
        if known and known[0] is value and type(value) not in (list, dict):
            return known[1]
        taps: set[Tap] = set()

        def tap_of(tracer: Tracer) -> Tap | None:
            # A closure's variable was tapped by the function that it comes from.
            found = (marker.taps.get((name, id(tracer))) for marker in reversed(_stack.markers))
            return next((tap for _, tap in filter(None, found)), None)

        def on_tracer(tracer: Tracer) -> Snapshot:
            if tap := tap_of(tracer):
                taps.add(tap)
            concrete = getattr(tracer, "to_concrete_value", lambda: None)()
            if concrete is not None:
                return Snapshot(lambda _: concrete)
            return Snapshot(lambda values: values[tap])  # pyright: ignore[reportCallIssue, reportArgumentType]

        taken, layout = snapshot.take(value, on_tracer), gradients.layout_of(value, tap_of)
        variables = Variables({name: taken}, {name: layout} if layout else {}, frozenset(taps))
        self._read[name] = value, variables
        return variables
