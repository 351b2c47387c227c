"""The user's names, each computed only when running code asks for it.

A scope's globals stay empty, so Python falls through to its `__builtins__` for every name. That is
a mapping which finds the statement that binds the name, runs it alone, and keeps the result.
"""

import __future__

import ast
import builtins
import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax.core

from jaxscope.engine.loading.work_guard import DoesWork, WorkGuard
from jaxscope.model.findings import Span
from jaxscope.source.functions import FunctionNode, walk_scope
from jaxscope.source.slicing import is_main_guard, slice_body, without_nonlocal

_STRING_ANNOTATIONS = __future__.annotations.compiler_flag
# `dataclasses` looks for these in a module's own dictionary, to read string annotations.
_READ_BY_DATACLASSES = ("ClassVar", "InitVar", "KW_ONLY", "dataclasses", "typing")

created: list["Scope"] = []
"""By the current request."""


class Unbound(KeyError):
    """The scope has no such name. A `KeyError`, which Python turns into its own `NameError`."""


class NotRun(BaseException):
    """A name is bound only by code that a trace must not run."""

    def __init__(self, name: str, reason: str, place: Span | None) -> None:
        self.name, self.reason, self.place = name, reason, place


class StatementFailed(BaseException):
    """A statement that was needed raised `__cause__`. Python would have stopped there."""

    def __init__(self, place: Span) -> None:
        self.place = place


class Scope:
    """A module's body, or a function's or a loop's, whose other names come from `outer`."""

    def __init__(
        self,
        owner: ast.Module | FunctionNode | ast.For | ast.While,
        file: str,
        namespace: dict[str, Any],
        work_guard: WorkGuard,
        outer: Callable[[str], object] | None = None,
        is_script: bool = True,
    ) -> None:
        self.file = file
        self.namespace = namespace
        self._statements = slice_body(owner)
        self._work_guard, self._outer, self._is_script = work_guard, outer, is_script
        self._position = len(self._statements)
        self._running: set[int] = set()
        self._results: dict[int, dict[str, object]] = {}
        self._values: dict[tuple[str, int], object] = {}
        self._outcomes: dict[ast.expr, bool] = {}
        self._loops: dict[int, Scope] = {}
        self._writers: dict[str, list[int]] = {}
        for index, statement in enumerate(self._statements):
            for name in statement.binds | statement.amends:
                self._writers.setdefault(name, []).append(index)
        postponed = any(
            isinstance(s.node, ast.ImportFrom) and s.node.module == "__future__"
            for s in self._statements
        )
        self._flags = _STRING_ANNOTATIONS if postponed or outer else 0
        namespace["__builtins__"] = _Fallback(self)
        self._own_names = set(namespace)
        created.append(self)

    def lookup(self, name: str) -> Any:
        """The value that `name` has at the statement now running, or else at the scope's end."""
        key = (name, self._position)
        if key not in self._values:
            self._values[key] = self._find(name, self._position)
        return self._values[key]

    def computed(self, name: str, default: object) -> object:
        """As `lookup`, but runs nothing."""
        return self._values.get((name, self._position), default)

    def evaluate(self, node: ast.expr) -> Any:
        """The value of an expression of this scope, where it stands."""
        starts = [i for i, s in enumerate(self._statements) if s.node.lineno <= node.lineno]
        index = starts[-1] if starts else 0
        if starts and (self._statements[index].node.end_lineno or 0) < node.lineno:
            index += 1
        elif starts and (body := self._loop_around(node, index)):
            return body.evaluate(node)
        try:
            with self._at(index), self._work_guard.refusing_work(node):
                return eval(compile(ast.Expression(node), self.file, "eval"), self.namespace)
        except DoesWork as work:
            raise NotRun(ast.unparse(node), str(work), Span(self.file, node.lineno)) from None

    def define(self, node: FunctionNode) -> Any:
        """Run a `def` that need not be one of this scope's, and bind nothing."""
        with self._at(len(self._statements)):
            self._execute(node)
            return self.namespace[node.name]

    def value_defined_by(self, node: FunctionNode | ast.ClassDef) -> Any:
        """What a definition binds, with its decorators and any later `defvjp`."""
        for index, statement in enumerate(self._statements):
            if statement.node is node:
                value = self._run(index, node.name)[node.name]
                self._amend(node.name, index, len(self._statements))
                return value
        return self.lookup(node.name)

    def new_namespace(self) -> dict[str, Any]:
        """For the scope of a function in this module."""
        return {name: self.namespace[name] for name in ("__name__", "__package__", "__file__")}

    def set_up(self) -> None:
        """Run the few statements that change `sys.path`, or how JAX traces."""
        for index, statement in enumerate(self._statements):
            with contextlib.suppress(NotRun, StatementFailed):
                if statement.is_setup and self._is_reached(index):
                    self._run(index, "")

    def retire(self) -> None:
        """Keep the names that were asked for, and let go of the syntax tree."""
        self._statements, self._outer = (), None
        for table in (self._writers, self._results, self._outcomes, self._loops):
            table.clear()

    def _find(self, name: str, before: int) -> object:
        skipped: NotRun | None = None
        candidates = {*self._writers.get(name, ()), *self._writers.get("*", ())}
        for index in sorted(candidates, reverse=True):
            statement = self._statements[index]
            if index >= before or index in self._running or not statement.binds & {name, "*"}:
                continue
            try:
                bound = self._bindings(index, name) if self._is_reached(index) else {}
            except NotRun as reason:
                # Training seldom changes a type, so the value from before it will do.
                skipped = skipped or reason
                continue
            if name in bound:
                if skipped:
                    self._note_skipped(name, skipped)
                end = len(self._statements) if statement.is_definition else before
                self._amend(name, index, end)
                return bound[name]
        if skipped:
            raise skipped
        if self._outer is None:
            raise Unbound(name)
        return self._outer(name)

    def _bindings(self, index: int, name: str) -> dict[str, object]:
        node = self._statements[index].node
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            with self._failing_at(node):
                source = "." * node.level + (node.module or "")
                module = importlib.import_module(source, self.namespace.get("__package__"))
                public = getattr(module, "__all__", () if name.startswith("_") else [name])
                found = name in public and hasattr(module, name)
                return {name: getattr(module, name)} if found else {}
        if isinstance(node, ast.Import):
            # `import a.b` and `import a.c` both bind `a`, and each adds to it.
            for other in self._writers[name]:
                is_earlier = other < index and isinstance(self._statements[other].node, ast.Import)
                if is_earlier and not node.names[0].asname and self._is_reached(other):
                    self._run(other, name)
        return self._run(index, name)

    def _amend(self, name: str, binding: int, end: int) -> None:
        for index in self._writers.get(name, ()):
            statement = self._statements[index]
            if not binding < index < end or index in self._running:
                continue
            if name in statement.binds or self._statements[binding].is_import:
                return
            try:
                if self._is_reached(index):
                    self._run(index, name)
            except NotRun as reason:
                self._note_skipped(name, reason)

    def _is_reached(self, index: int) -> bool:
        for test, outcome in self._statements[index].conditions:
            if test not in self._outcomes:
                with self._failing_at(test):
                    is_main = is_main_guard(test)
                    self._outcomes[test] = self._is_script if is_main else bool(self.evaluate(test))
            if self._outcomes[test] != outcome:
                return False
        return True

    def _run(self, index: int, wanted: str) -> dict[str, object]:
        if index in self._results:
            return self._results[index]
        statement = self._statements[index]
        place = Span(self.file, statement.node.lineno)
        if not statement.runnable:
            is_loop = any(isinstance(n, ast.For | ast.While) for n in walk_scope([statement.node]))
            raise NotRun(wanted, "is a loop" if is_loop else "is part of the program", place)
        self._running.add(index)
        try:
            with self._failing_at(statement.node), self._at(index):
                if isinstance(statement.node, ast.ClassDef):
                    self._expose(_READ_BY_DATACLASSES)
                with self._work_guard.refusing_work(statement.node):
                    self._execute(statement.node)
                self._results[index] = dict(self.namespace)
        except DoesWork as work:
            raise NotRun(wanted, str(work), place) from None
        finally:
            self._running.discard(index)
        return self._results[index]

    def _execute(self, node: ast.stmt) -> None:
        # An annotation is no reason to import anything.
        is_lazy = isinstance(node, FunctionNode | ast.AnnAssign)
        flags = _STRING_ANNOTATIONS if is_lazy else self._flags
        node = node if self._outer is None else without_nonlocal(node)
        exec(compile(ast.Module([node], []), self.file, "exec", flags, True), self.namespace)

    def _expose(self, names: tuple[str, ...]) -> None:
        for name in names:
            with contextlib.suppress(Unbound):
                self.namespace[name] = self.lookup(name)

    @contextlib.contextmanager
    def _at(self, position: int) -> Iterator[None]:
        """Run code as if at that statement, and outside the trace that asked for it."""
        interrupted, self._position = self._position, position
        set_aside = self._take_bound_names()
        try:
            with jax.core.eval_context():
                yield
        finally:
            self._take_bound_names()
            self.namespace.update(set_aside)
            self._position = interrupted

    def _take_bound_names(self) -> dict[str, object]:
        return {n: self.namespace.pop(n) for n in list(self.namespace) if n not in self._own_names}

    @contextlib.contextmanager
    def _failing_at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise StatementFailed(Span(self.file, node.lineno)) from error

    def _loop_around(self, node: ast.expr, index: int) -> "Scope | None":
        """The names of a loop's body as in its first round, such as the batch that a call gets."""
        loop = self._statements[index].node
        if not isinstance(loop, ast.For | ast.While) or node.lineno < loop.body[0].lineno:
            return None

        def before_the_loop(name: str) -> object:
            with self._at(index):
                return self.lookup(name)

        if index not in self._loops:
            namespace = {name: self.namespace[name] for name in self._own_names}
            self._loops[index] = Scope(
                loop, self.file, namespace, self._work_guard, before_the_loop
            )
        return self._loops[index]

    def _note_skipped(self, name: str, reason: NotRun) -> None:
        where = f"line {reason.place.line}" if reason.place else "the code"
        self._work_guard.note(f"`{name}` is as it was before {where}, which was not run.")


class _Fallback(dict[str, object]):
    """Stands in for the builtins. Python asks it for each name that the globals lack."""

    def __init__(self, scope: Scope) -> None:
        # The interpreter reads these without going through `__missing__`.
        super().__init__({k: v for k, v in vars(builtins).items() if k.startswith("__")})
        self._scope = scope

    def computed(self, name: str, default: object) -> object:
        return self._scope.computed(name, default)

    def __missing__(self, name: str) -> object:
        try:
            return self._scope.lookup(name)
        except Unbound:
            return vars(builtins)[name]
