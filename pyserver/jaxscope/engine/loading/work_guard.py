"""Lets `W = jnp.ones(3)` run, and stops `params = train()` before the training starts."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from jaxscope.source.functions import FunctionNode, Module
from jaxscope.source.work import loads_data, work_in, work_of

if TYPE_CHECKING:
    from _typeshed import TraceFunction

MAX_LINES = 50_000


class DoesWork(BaseException):
    """The statement does the program's work. The message completes "the statement ..."."""


class WorkGuard:
    """Judges a statement by its text, and each of the user's functions as it is entered."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self.notes: list[str] = []
        self._modules = modules
        self._verdicts: dict[tuple[str, int], str | None] = {}
        self._lines_left = MAX_LINES
        self._may_load_data = True

    def note(self, text: str) -> None:
        if self._may_load_data and text not in self.notes:
            self.notes.append(text)

    @contextlib.contextmanager
    def only_for_types(self) -> Iterator[None]:
        """For values that a guess can replace, and that are not worth loading a data set for."""
        before, self._may_load_data = self._may_load_data, False
        try:
            yield
        finally:
            self._may_load_data = before

    @contextlib.contextmanager
    def refusing_work(self, node: ast.AST) -> Iterator[None]:
        if work := work_in([node]):
            raise DoesWork(work)
        if not self._may_load_data and loads_data([node]):
            raise DoesWork("loads data")
        # Watching would slow an import down several times.
        is_trusted = isinstance(node, ast.Import | ast.ImportFrom | FunctionNode)
        tracer, lines_left = sys.gettrace(), self._lines_left
        self._lines_left = MAX_LINES
        sys.settrace(None if is_trusted else self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            self._lines_left = lines_left

    def _on_call(self, frame: FrameType, event: str, argument: object) -> "TraceFunction | None":
        code = frame.f_code
        if (module := self._modules.get(code.co_filename)) is None:
            return None
        key = (code.co_filename, code.co_firstlineno)
        if key not in self._verdicts and not code.co_name.startswith("<"):
            entered = (f for f in module.functions if f.first_line == code.co_firstlineno)
            self._verdicts[key] = next(map(work_of, entered), None)
        if not code.co_name.startswith("<") and (work := self._verdicts[key]):
            raise DoesWork(work)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: object) -> "TraceFunction | None":
        self._lines_left -= 1
        if self._lines_left < 0:
            raise DoesWork(f"runs more than {MAX_LINES:,} lines of Python")
        return self._on_line
