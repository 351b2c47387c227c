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
from jaxscope.engine.capture.marking import Marks
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import Broken, NotRun, Scope, Unbound
from jaxscope.engine.loading.vetting import Vetter
from jaxscope.model.captures import CaptureError
from jaxscope.source.functions import FunctionNode

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Missing(CaptureError):
    """A value that could not be captured, and why."""


@dataclass
class Account:
    """Shared by the scopes of one replay: how to choose, and what was chosen."""

    stale: frozenset[str]
    vetter: Vetter
    marks: Marks
    is_alike: Callable[[Any, Any], bool] | None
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
        captured: Mapping[str, Callable[[], Any]],
        account: Account,
        outer: Callable[[str], Any] | None = None,
        is_script: bool = True,
    ) -> None:
        """`file` is the path, and the path as the model spells it."""
        super().__init__(owner, file[0], namespace, account.vetter, outer, is_script)
        self._shown, self._captured, self._account = file[1], captured, account
        self._chosen: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}
        """Names that no source has."""

    def lookup(self, name: str) -> Any:
        if name in self.constants:
            return self.constants[name]
        # The captured value is the last one, and an earlier statement may have seen another.
        is_last = all(index < self._position for index in self._touching.get(name, ()))
        if name in self._captured and (is_last or self._is_defined(name)):
            if name not in self._chosen:
                self._chosen[name] = self._choose(name)
            value = self._chosen[name]
        else:
            value = self._compute(name)
        self._account.has_drawn |= isinstance(value, _GENERATORS)
        return value

    def has_stale_setup(self) -> bool:
        """Whether an edit may have changed what `set_up` does."""
        parts = (part for s in self._statements if s.is_setup for part in ast.walk(s.node))
        return any(isinstance(p, ast.Name) and p.id in self._account.stale for p in parts)

    def from_source(self, name: str) -> Any:
        with self._at(len(self._statements)):
            return super().lookup(name)

    def _choose(self, name: str) -> Any:
        account = self._account
        if name not in account.stale or name not in self._touching or self._is_as_captured(name):
            try:
                return self._captured[name]()
            except Missing as reason:
                return self._in_place_of_missing(name, reason)
        try:
            with self._nested():
                value = super().lookup(name)
        except (NotRun, Broken, Refused, Unbound) as error:
            if self._is_defined(name):
                raise
            account.kept.add(name)
            account.setbacks.append(f"`{name}` has its captured value: {explain(error)}")
            return self._captured[name]()
        if account.is_alike and not self._is_defined(name):
            with contextlib.suppress(Missing):
                captured = self._captured[name]()
                if not account.is_alike(value, captured):
                    account.kept.add(name)
                return captured
        account.recomputed.add(name)
        return value

    def _is_as_captured(self, name: str) -> bool:
        """A plain nested function is the new code in any case, and only the capture has the very
        variables that it closed over."""
        nodes = [self._statements[index].node for index in self._touching[name]]
        is_plain = all(isinstance(n, ast.FunctionDef) and not n.decorator_list for n in nodes)
        return self._outer is not None and is_plain

    def _is_defined(self, name: str) -> bool:
        binding = [self._statements[i] for i in self._touching.get(name, ())]
        binding = [statement for statement in binding if name in statement.binds]
        return bool(binding) and all(statement.is_definition for statement in binding)

    def _in_place_of_missing(self, name: str, reason: Missing) -> Any:
        try:
            return self._compute(name)
        except (NotRun, Broken, Refused, Unbound):
            raise CaptureError(
                f"the call reads `{name}`, which was not captured, as {reason}"
            ) from None

    def _compute(self, name: str) -> Any:
        """A name that the capture lacks. Its statement runs alone, which may not be faithful."""
        account = self._account
        binding = [self._statements[index] for index in self._touching.get(name, ())]
        if (name, self._position) in self._values or not binding:
            return super().lookup(name)
        is_judged = not account.depth and not all(statement.is_import for statement in binding)
        notes, state = len(account.vetter.notes), _global_state()
        account.has_drawn &= not is_judged
        with self._nested():
            value = super().lookup(name)
        account.recomputed.add(name)
        if is_judged:
            account.doubts += account.vetter.notes[notes:]
            if account.has_drawn or _global_state() != state:
                account.doubts.append(f"`{name}` was drawn at random anew.")
        return value

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._account.depth += 1
        try:
            yield
        finally:
            self._account.depth -= 1

    def _execute(self, node: ast.stmt) -> None:
        super()._execute(node)
        self._account.marks.note(self._shown, node)


def explain(error: BaseException) -> str:
    """Why a statement did not give its value."""
    if isinstance(error, NotRun):
        subject = f"line {error.place.line}, which sets `{error.name}`," if error.place else None
        return f"{subject or f'`{error.name}`'} {error.reason}"
    if isinstance(error, Broken):
        place = f"line {error.place.line} of {os.path.basename(error.place.file)}"
        return f"{place} raised {guard.describe_error(error.__cause__ or error)}"
    if isinstance(error, Refused):
        return f"the code tried to {error}, which a replay does not allow"
    return "nothing sets it"


def _global_state() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2], random.getstate()
