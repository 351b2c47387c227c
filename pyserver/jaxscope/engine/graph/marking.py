"""Marking each equation with the call and the statement that made it, and naming its arrays.

A run's taps stop after a hundred passes of a line, and cannot tell where one call of a function
ends and the next begins. A graph is traced on request, so it can afford to mark everything.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

import jax

from jaxscope.engine import objects
from jaxscope.engine.jax_internals import marks, pullbacks, trace_stack
from jaxscope.engine.project import Project
from jaxscope.engine.taps import frame_events, tapping
from jaxscope.model.findings import Span
from jaxscope.source.sites import FileSites, FunctionSites, StatementSites

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Focus:
    """The function that the user asked about."""

    name: str
    file: str
    line: int
    """Of its `def`."""


class FunctionCall(marks.Mark):
    """One execution of a function of the user's."""

    function: str
    span: Span
    is_focus: bool
    owner: object


class StatementRun(marks.Mark):
    """One execution of a statement."""

    binds: str | None
    span: Span
    owner: object


@dataclass(eq=False)
class ArrayName:
    """What an observation says of its array."""

    text: str
    span: Span
    is_result: bool = False
    """Whether the function in focus returns it."""
    is_essential: bool = False


@contextlib.contextmanager
def marking(project: Project, focus: Focus | None) -> Iterator[None]:
    with frame_events.following(_Marker(project, focus)), pullbacks.past_the_caches():
        yield


class _Marker:
    """A `frame_events.Follower`."""

    def __init__(self, project: Project, focus: Focus | None) -> None:
        self._project, self.focus = project, focus
        self._thread = threading.get_ident()
        self._frames: dict[FrameType, _Frame] = {}
        self._files: dict[str, FileSites | None] = {}
        self._named: dict[tuple[int, int], tuple[object, object]] = {}
        """Each is held, so that its id stays its own."""

    def wants(self, filename: str) -> bool:
        return self._project.owner(filename) == "user"

    def enter(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_ours = threading.get_ident() == self._thread and trace_stack.is_tracing()
        if code.co_flags & _SUSPENDS or not is_ours:
            return False
        file = self._project.display(code.co_filename)
        if function := self._function_of(code, file):
            self._frames[frame] = _Frame(self, function, file, frame)
        return function is not None

    def line(self, frame: FrameType, line: int) -> None:
        self._frames[frame].come_to(frame, line)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        self._frames.pop(frame).leave(frame, result)

    def name(self, value: object, text: str, span: Span, is_result: bool = False) -> None:
        """An array keeps the first name that it has in each jaxpr."""
        staging = trace_stack.current_staging()
        if not (staging and tapping.keeps_taps(staging)):
            return
        if trace_stack.traced_for(staging).startswith("custom_"):
            return
        for path, leaf in objects.pytree_leaves(value):
            is_array = type(leaf) is tapping.CONCRETE_TYPES[0] or tapping.is_tappable(leaf)
            if is_array and (is_result or (id(staging), id(leaf)) not in self._named):
                self._named[id(staging), id(leaf)] = staging, leaf
                pullbacks.label(leaf, ArrayName(text + jax.tree_util.keystr(path), span, is_result))

    def _function_of(self, code: CodeType, file: str) -> FunctionSites | None:
        if file not in self._files:
            try:
                self._files[file] = FileSites(file, self._project.text(file))
            except (SyntaxError, ValueError, RecursionError):
                self._files[file] = None
        sites = self._files[file]
        return sites and sites.find(code.co_firstlineno, code.co_name, _parameters(code, sites))


def _parameters(code: CodeType, sites: FileSites) -> set[str]:
    starred = [inspect.CO_VARARGS, inspect.CO_VARKEYWORDS]
    count = code.co_argcount + sum(bool(code.co_flags & flag) for flag in starred)
    written = set(code.co_varnames[: count + code.co_kwonlyargcount])
    if sites.find(code.co_firstlineno, code.co_name, written):
        return written
    # What a nested function captures may have been lifted into keyword parameters.
    return set(code.co_varnames[: code.co_argcount])


class _Frame:
    def __init__(
        self, marker: _Marker, function: FunctionSites, file: str, frame: FrameType
    ) -> None:
        self._marker, self._function, self._file = marker, function, file
        self._statement: StatementSites | None = None
        self._execution: StatementRun | None = None
        span, focus = Span(file, function.line), marker.focus
        is_focus = bool(focus and (focus.file, focus.line) == (file, function.line))
        is_focus &= bool(focus and function.name.endswith(focus.name))
        self._call = FunctionCall(
            function=function.name, span=span, is_focus=is_focus, owner=object()
        )
        marks.swap(None, self._call)
        spans = {site.name: site.span for site in function.parameters}
        for name, value in list(frame.f_locals.items()):
            marker.name(value, name, spans.get(name, span))

    def come_to(self, frame: FrameType, line: int) -> None:
        statement = self._function.statements.get(line)
        if statement is not self._statement:
            self._end_statement(frame)
            self._begin_statement(statement, frame)

    def leave(self, frame: FrameType, result: object) -> None:
        if self._call.is_focus:
            self._marker.name(result, "return", self._call.span, is_result=True)
        self._end_statement(frame)
        marks.swap(self._call, None)

    def _begin_statement(self, statement: StatementSites | None, frame: FrameType) -> None:
        self._statement = statement
        if statement is None:
            return
        sites = statement.binds or ([statement.returns] if statement.returns else [])
        span = Span(self._file, sites[0].span.line if sites else frame.f_lineno)
        binds = ", ".join(dict.fromkeys(site.name for site in sites)) or None
        self._execution = StatementRun(binds=binds, span=span, owner=self)
        marks.swap(None, self._execution)
        for name in statement.reads.intersection(frame.f_code.co_names):
            if isinstance(value := frame.f_globals.get(name), jax.Array):
                self._marker.name(value, name, span)

    def _end_statement(self, frame: FrameType) -> None:
        if self._statement is None:
            return
        values = frame.f_locals if self._statement.binds else {}
        for site in self._statement.binds:
            self._marker.name(values.get(site.name), site.name, site.span)
        marks.swap(self._execution, None)
