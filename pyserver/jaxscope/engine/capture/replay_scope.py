"""The user's names in a replay: from the capture, unless an edit may have changed them."""

import ast
import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.capture.coverage import Coverage
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import NotRun, Scope, StatementFailed, Unbound
from jaxscope.engine.loading.work_guard import WorkGuard
from jaxscope.model.captures import CaptureError
from jaxscope.source.functions import FunctionNode

_NO_VALUE = (NotRun, StatementFailed, Refused, Unbound)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class NotCaptured(CaptureError):
    """A value that could not be captured, and why."""


@dataclass
class Choices:
    """Shared by the scopes of one replay: how to choose, and what was chosen."""

    stale: frozenset[str]
    work_guard: WorkGuard
    marks: Coverage
    are_equal: Callable[[object, object], bool] | None
    """In a control, a stale name is computed only to be compared with what was captured."""
    recomputed: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    setbacks: list[str] = field(default_factory=list)
    depth: int = 0
    has_drawn: bool = False


class ReplayScope(Scope):
    def __init__(
        self,
        owner: ast.Module | FunctionNode,
        file: tuple[str, str],
        namespace: dict[str, Any],
        captured: Mapping[str, Callable[[], object]],
        choices: Choices,
        outer: Callable[[str], object] | None = None,
        is_script: bool = True,
    ) -> None:
        """`file` is the path, and the path as the model spells it."""
        super().__init__(owner, file[0], namespace, choices.work_guard, outer, is_script)
        self._shown, self._captured, self._choices = file[1], captured, choices
        self._chosen: dict[str, object] = {}
        self.constants: dict[str, object] = {}
        """Names that no source has."""

    def lookup(self, name: str) -> Any:
        if name in self.constants:
            return self.constants[name]
        # The captured value is the last one, and an earlier statement may have seen another.
        is_last = all(index < self._position for index in self._writers.get(name, ()))
        if name in self._captured and (is_last or self._is_defined(name)):
            if name not in self._chosen:
                self._chosen[name] = self._choose(name)
            value = self._chosen[name]
        else:
            value = self._compute(name)
        self._choices.has_drawn |= isinstance(value, _GENERATORS)
        return value

    def has_stale_setup(self) -> bool:
        """Whether an edit may have changed what `set_up` does."""
        parts = (part for s in self._statements if s.is_setup for part in ast.walk(s.node))
        return any(isinstance(p, ast.Name) and p.id in self._choices.stale for p in parts)

    def from_source(self, name: str) -> Any:
        with self._at(len(self._statements)):
            return super().lookup(name)

    def _choose(self, name: str) -> object:
        choices = self._choices
        if name not in choices.stale or name not in self._writers or self._is_as_captured(name):
            try:
                return self._captured[name]()
            except NotCaptured as reason:
                return self._in_place_of_missing(name, reason)
        try:
            with self._nested():
                value = super().lookup(name)
        except _NO_VALUE as error:
            if self._is_defined(name):
                raise
            choices.kept.add(name)
            choices.setbacks.append(f"`{name}` has its captured value: {explain(error)}")
            return self._captured[name]()
        if choices.are_equal and not self._is_defined(name):
            with contextlib.suppress(NotCaptured):
                captured = self._captured[name]()
                if not choices.are_equal(value, captured):
                    choices.kept.add(name)
                return captured
        choices.recomputed.add(name)
        return value

    def _is_as_captured(self, name: str) -> bool:
        """A plain nested function is the new code in any case, and only the capture has the very
        variables that it closed over."""
        nodes = [self._statements[index].node for index in self._writers[name]]
        is_plain = all(isinstance(n, ast.FunctionDef) and not n.decorator_list for n in nodes)
        return self._outer is not None and is_plain

    def _is_defined(self, name: str) -> bool:
        binding = [self._statements[i] for i in self._writers.get(name, ())]
        binding = [statement for statement in binding if name in statement.binds]
        return bool(binding) and all(statement.is_definition for statement in binding)

    def _in_place_of_missing(self, name: str, reason: NotCaptured) -> object:
        try:
            return self._compute(name)
        except _NO_VALUE:
            raise CaptureError(
                f"the call reads `{name}`, which was not captured, as {reason}"
            ) from None

    def _compute(self, name: str) -> object:
        """A name that the capture lacks. Its statement runs alone, which may not be faithful."""
        choices = self._choices
        binding = [self._statements[index] for index in self._writers.get(name, ())]
        if (name, self._position) in self._values or not binding:
            return super().lookup(name)
        is_judged = not choices.depth and not all(statement.is_import for statement in binding)
        notes, state = len(choices.work_guard.notes), _global_state()
        choices.has_drawn &= not is_judged
        with self._nested():
            value = super().lookup(name)
        choices.recomputed.add(name)
        if is_judged:
            choices.doubts += choices.work_guard.notes[notes:]
            if choices.has_drawn or _global_state() != state:
                choices.doubts.append(f"`{name}` was drawn at random anew.")
        return value

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._choices.depth += 1
        try:
            yield
        finally:
            self._choices.depth -= 1

    def _execute(self, node: ast.stmt) -> None:
        super()._execute(node)
        self._choices.marks.note(self._shown, node)


def explain(error: BaseException) -> str:
    """Why a statement did not give its value."""
    if isinstance(error, NotRun):
        subject = f"line {error.place.line}, which sets `{error.name}`," if error.place else None
        return f"{subject or f'`{error.name}`'} {error.reason}"
    if isinstance(error, StatementFailed):
        place = f"line {error.place.line} of {os.path.basename(error.place.file)}"
        return f"{place} raised {guard.describe_error(error.__cause__ or error)}"
    if isinstance(error, Refused):
        return f"the code tried to {error}, which a replay does not allow"
    return "nothing sets it"


def _global_state() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2], random.getstate()
