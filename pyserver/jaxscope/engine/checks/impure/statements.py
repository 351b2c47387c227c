"""What each statement of a function reads, calls and changes, as far as its text tells."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

from jaxscope.model.findings import Span
from jaxscope.source.text import character_column, syntax_tree

Step = tuple[Literal["attribute", "item", "item named"], Any]

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_ITERATE = {"list", "tuple", "enumerate", "zip", "iter", "map", "islice", "fromiter"}
_FORGET_ORDER = {"sorted", "set", "frozenset", "dict", "any", "all", "min", "max", "len"}
_PRINT = {"print", "pprint", "pp", "write"}


@dataclass(frozen=True, eq=False)
class AccessPath:
    """A name with the attributes and items that follow it, as in `self.config["rate"]`."""

    root: str
    steps: tuple[Step, ...]
    node: ast.expr


@dataclass(frozen=True, eq=False)
class ParsedCall:
    callee: AccessPath
    node: ast.Call
    is_certain: bool
    """False in a branch of `and`, `or` or a conditional expression."""


@dataclass(frozen=True, eq=False)
class Iteration:
    node: ast.expr
    keeps_order: bool
    """Whether another order of the items seems to give another result."""


@dataclass(eq=False)
class ParsedStatement:
    """A simple statement, or the head of a compound one. Those that share a line are one."""

    file: "ParsedFile"
    node: ast.stmt | ast.expr
    reads: list[AccessPath] = field(default_factory=list)
    writes: list[AccessPath] = field(default_factory=list)
    calls: list[ParsedCall] = field(default_factory=list)
    iterations: list[Iteration] = field(default_factory=list)
    sorts: set[str] = field(default_factory=set)
    """The names that it puts in order."""
    returns: bool = False
    prints: bool = False
    governs_until: int = 0
    """The last line that runs, or does not, as this statement decides."""


class ParsedFile:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self._lines = text.split("\n")
        self._functions: dict[tuple[int, str], list[_Function]] = {}
        self._bodies: dict[_Function, dict[int, ParsedStatement]] = {}
        tree = syntax_tree(text)
        self._assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
        for node in ast.walk(tree):
            if isinstance(node, _Function):
                # The hover's worker may define a function without its decorators.
                for line in {n.lineno for n in (node, *getattr(node, "decorator_list", ()))}:
                    key = line, getattr(node, "name", "<lambda>")
                    self._functions.setdefault(key, []).append(node)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return ParsedFile, (self.name, self.text)

    def body_of(self, code: CodeType) -> dict[int, ParsedStatement] | None:
        """A function's statements, by each of their lines."""
        candidates = self._functions.get((code.co_firstlineno, code.co_name))
        if not candidates:
            return None
        names = {*code.co_names, *code.co_varnames, *code.co_freevars}
        node = min(candidates, key=lambda lambda_: len(names ^ _names_in(lambda_)))
        if node not in self._bodies:
            self._bodies[node] = self._read(node)
        return self._bodies[node]

    def is_cached(self, code: CodeType) -> bool:
        return any(
            word in ast.unparse(decorator)
            for node in self._functions.get((code.co_firstlineno, code.co_name), ())
            for decorator in getattr(node, "decorator_list", ())
            for word in ("cache", "memo")
        )

    def definition_of(self, name: str) -> ParsedStatement | None:
        """The assignment of a global, if there is just one."""
        found = [node for node in self._assignments if _names_in(node.targets[0]) == {name}]
        if len(found) != 1 or f"{name}.sort(" in self.text:
            return None
        statement = ParsedStatement(self, found[0])
        _Reader(statement, found[0]).visit(found[0].value)
        return statement

    def span(self, node: ast.stmt | ast.expr) -> Span:
        last = node.end_lineno or node.lineno
        column = character_column(self._lines[node.lineno - 1], node.col_offset)
        end = character_column(self._lines[last - 1], node.end_col_offset or 0)
        return Span(self.name, node.lineno, column, last, end)

    def _read(self, function: _Function) -> dict[int, ParsedStatement]:
        body: dict[int, ParsedStatement] = {}
        nodes = [function.body] if isinstance(function, ast.Lambda) else _statements(function.body)
        for node in nodes:
            parts = _head(node)
            if not parts:
                continue
            statement = body.get(node.lineno) or ParsedStatement(self, parts[-1])
            for line in range(node.lineno, max(p.end_lineno or 0 for p in parts) + 1):
                body[line] = statement
            for part in parts:
                _Reader(statement, node).visit(part)
            statement.returns |= isinstance(node, ast.Return | ast.expr)
            if isinstance(node, ast.For):
                statement.iterations.append(Iteration(node.iter, _carries_over(node)))
            if isinstance(node, ast.If | ast.For | ast.While | ast.Match):
                leaves_early = any(isinstance(n, ast.Return) for n in _statements([node]))
                statement.governs_until = (function if leaves_early else node).end_lineno or 0
        return body


def path_of(node: ast.expr) -> AccessPath | None:
    steps: list[Step] = []
    current = node
    while not isinstance(current, ast.Name):
        if isinstance(current, ast.Attribute):
            steps.append(("attribute", current.attr))
        elif not isinstance(current, ast.Subscript):
            return None
        elif isinstance(current.slice, ast.Name):
            steps.append(("item named", current.slice.id))
        else:
            key = current.slice.value if isinstance(current.slice, ast.Constant) else ...
            steps.append(("item", key))
        current = current.value
    return AccessPath(current.id, tuple(reversed(steps)), node)


def called_name(node: ast.AST | None) -> str | None:
    callee = node.func if isinstance(node, ast.Call) else None
    return getattr(callee, "id", None) or getattr(callee, "attr", None)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield node
        if not isinstance(node, _Function | ast.ClassDef):
            clauses = (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            for owner in (node, *clauses):
                for block in ("body", "orelse", "finalbody"):
                    yield from _statements(getattr(owner, block, []))


def _head(node: ast.stmt | ast.expr) -> list[Any]:
    """What runs when Python reaches the statement's first line."""
    if isinstance(node, ast.If | ast.While):
        return [node.test]
    if isinstance(node, ast.For):
        return [node.target, node.iter]
    if isinstance(node, ast.Match):
        return [node.subject]
    if isinstance(node, ast.With):
        return [part for i in node.items for part in (i.optional_vars, i.context_expr) if part]
    if isinstance(node, ast.FunctionDef):
        return _defaults(node)
    return [] if isinstance(node, ast.stmt) and hasattr(node, "body") else [node]


def _defaults(function: ast.FunctionDef | ast.Lambda) -> list[ast.expr]:
    return [*function.args.defaults, *filter(None, function.args.kw_defaults)]


def _names_in(node: ast.AST) -> set[str]:
    fields = (getattr(n, name, None) for n in ast.walk(node) for name in ("id", "attr", "arg"))
    return {name for name in fields if name}


def _carries_over(loop: ast.For) -> bool:
    """Whether one round of the loop builds on the one before."""
    for node in _statements(loop.body):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return True
        if isinstance(node, ast.Expr) and called_name(node.value) in ("append", "extend", "insert"):
            return True
        if isinstance(node, ast.Assign):
            bound = {n.id for t in node.targets for n in ast.walk(t) if _is_bound_name(n)}  # type: ignore
            if bound & _names_in(node.value):
                return True
    return False


def _is_bound_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


class _Reader(ast.NodeVisitor):
    def __init__(self, statement: ParsedStatement, owner: ast.AST) -> None:
        self._statement = statement
        self._parents: list[ast.AST] = [owner]
        self._hidden: set[str] = set()
        """A comprehension's variables, which the frame does not have."""

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Lambda):
            for default in _defaults(node):
                self.visit(default)
            return
        if isinstance(node, _COMPREHENSIONS):
            self._comprehension(node)
        elif isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
            self._iterates(node.value, self._parents[-1])
        elif isinstance(node, ast.expr) and (path := path_of(node)):
            self._path(path)
            return
        self._parents.append(node)
        self.generic_visit(node)
        self._parents.pop()

    def _path(self, path: AccessPath) -> None:
        parent, node = self._parents[-1], path.node
        if called_name(parent) == "get" and isinstance(parent, ast.Call) and parent.func is node:
            # `config.get("rate")` reads one item, and not the whole of `config`.
            key = parent.args[0] if parent.args else None
            if isinstance(key, ast.Constant):
                path = AccessPath(path.root, (*path.steps[:-1], ("item", key.value)), parent)
        if called_name(parent) == "len" and getattr(parent, "func", None) is not node:
            path = AccessPath(path.root, (*path.steps, ("attribute", "__len__")), node)
        if path.root not in self._hidden:
            is_read = isinstance(getattr(node, "ctx", None), ast.Load)
            if is_read or isinstance(parent, ast.AugAssign):
                self._statement.reads.append(path)
            if not is_read:
                self._statement.writes.append(path)
            if any(called_name(outer) == "sorted" for outer in self._parents):
                self._statement.sorts.add(path.root)
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Subscript):
                self._parents.append(node)
                self.visit(node.slice)
                self._parents.pop()
            node = node.value

    def _call(self, node: ast.Call) -> None:
        name, callee = called_name(node), path_of(node.func)
        if callee and callee.root not in self._hidden:
            is_certain = not any(
                (isinstance(outer, ast.IfExp) and inner is not outer.test)
                or (isinstance(outer, ast.BoolOp) and inner is not outer.values[0])
                for outer, inner in zip(self._parents, [*self._parents[1:], node])
            )
            self._statement.calls.append(ParsedCall(callee, node, is_certain))
            if name == "sort":
                self._statement.sorts.add(callee.root)
            self._statement.prints |= name in _PRINT and ("attribute", "debug") not in callee.steps
        if name in _ITERATE:
            for argument in node.args:
                self._iterates(argument, self._parents[-1])

    def _comprehension(self, node: Any) -> None:
        is_sequence = isinstance(node, ast.ListComp | ast.GeneratorExp)
        for generator in node.generators:
            self._hidden |= _names_in(generator.target)
            self._iterates(generator.iter, self._parents[-1] if is_sequence else None)

    def _iterates(self, node: ast.expr, consumer: ast.AST | None) -> None:
        keeps_order = consumer is not None and called_name(consumer) not in _FORGET_ORDER
        if not isinstance(node, ast.Starred):
            self._statement.iterations.append(Iteration(node, keeps_order))
