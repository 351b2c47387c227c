"""Where a file's functions bind their variables and return their results."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import NamedTuple

from jaxscope.model.findings import Span
from jaxscope.model.values import Role
from jaxscope.source.compiled import parameters_of
from jaxscope.source.functions import walk_scope
from jaxscope.source.text import character_column, syntax_tree

_Function = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_STATEMENTS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Site:
    span: Span
    name: str
    role: Role
    function: str
    used_at_once: bool = False
    """Read again before its line ends, so a gradient from the next line on would be partial."""


class AccessPath(NamedTuple):
    """As in `self.blocks[i]`."""

    name: str
    steps: tuple[ast.Attribute | ast.Subscript, ...]


@dataclass(eq=False)
class StatementSites:
    """What runs between two stops of a line tracer: a statement, a header, or a line of several."""

    binds: list[Site] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    returns: Site | None = None
    returned_names: tuple[str, ...] = ()
    """The variables that it returns as they are, in the order of the result's leaves."""
    paths: list[AccessPath] = field(default_factory=list)
    """What it reads, from left to right."""
    loops: tuple[int, ...] = ()
    """The lines of the Python loops that it is in or begins, outermost first."""
    begins_loop: bool = False


@dataclass(eq=False)
class FunctionSites:
    name: str
    """Qualified, without `<locals>`."""
    line: int
    parameters: list[Site]
    statements: dict[int, StatementSites] = field(default_factory=dict)
    """By each of the lines that they cover."""


class FileSites:
    def __init__(self, file: str, text: str) -> None:
        self._file = file
        self._lines = text.split("\n")
        self._functions: dict[tuple[int, str], list[FunctionSites]] = {}
        self._collect(syntax_tree(text), "")

    def of(self, code: CodeType) -> FunctionSites | None:
        parameters = parameters_of(code)
        return self.find(code.co_firstlineno, code.co_name, set(parameters))

    def find(self, first_line: int, name: str, parameters: set[str]) -> FunctionSites | None:
        """The function of a code object, unless two on its line cannot be told apart."""
        found = [
            function
            for function in self._functions.get((first_line, name), ())
            if {site.name for site in function.parameters} == parameters
        ]
        return found[0] if len(found) == 1 else None

    def _collect(self, node: ast.AST, prefix: str) -> None:
        for child in walk_scope(ast.iter_child_nodes(node)):
            if not isinstance(child, _SCOPES):
                continue
            name = getattr(child, "name", "<lambda>")
            if isinstance(child, _Function):
                first_line = min(n.lineno for n in (child, *getattr(child, "decorator_list", ())))
                function = self._describe(child, prefix + name)
                # A saved call's function is defined again without its decorators.
                for line in {first_line, child.lineno}:
                    self._functions.setdefault((line, name), []).append(function)
            self._collect(child, f"{prefix}{name}.")

    def _describe(self, node: _Function, name: str) -> FunctionSites:
        listed = node.args
        arguments = [*listed.posonlyargs, *listed.args, listed.vararg, *listed.kwonlyargs]
        parameters = [
            Site(self._span(argument), argument.arg, "parameter", name)
            for argument in (*arguments, listed.kwarg)
            if argument
        ]
        function = FunctionSites(name, node.lineno, parameters)
        if isinstance(node, ast.Lambda):
            self._add(function, [node.body], node.lineno, returned=node.body)
        else:
            parts = list(walk_scope(node.body))
            for statement in parts:
                if isinstance(statement, _STATEMENTS) and not isinstance(statement, _SCOPES):
                    self._add_statement(function, statement)
            loops = (part for part in parts if isinstance(part, ast.For | ast.While))
            for loop in sorted(loops, key=lambda loop: loop.lineno):
                _note_loop(function, loop)
        return function

    def _add_statement(self, function: FunctionSites, node: ast.AST) -> None:
        own = [child for child in ast.iter_child_nodes(node) if not isinstance(child, _STATEMENTS)]
        if isinstance(node, ast.AnnAssign) and node.value is None:
            own = []
        line = (
            node.pattern.lineno if isinstance(node, ast.match_case) else getattr(node, "lineno", 0)
        )
        statement = self._add(
            function, own, line, node.value if isinstance(node, ast.Return) else None
        )
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            statement.reads.add(node.target.id)

    def _add(
        self, function: FunctionSites, parts: list[ast.AST], line: int, returned: ast.expr | None
    ) -> StatementSites:
        statement = function.statements.get(line) or StatementSites()
        nodes = [node for part in parts for node in ast.walk(part)]
        reads = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        statement.binds = [
            replace(site, used_at_once=True) if site.name in reads else site
            for site in statement.binds
        ]
        statement.reads |= reads
        statement.paths += _access_paths(nodes)
        inline = {id(node.target) for node in nodes if isinstance(node, ast.NamedExpr)}
        statement.binds += [
            Site(self._span(target), target.id, "variable", function.name, id(target) in inline)
            for part in parts
            for target in _targets(part)
            if target.id != "_"
        ]
        if returned is not None:
            statement.returns = Site(self._span(returned), "return", "return", function.name)
            statement.returned_names = tuple(_listed_names(returned))
        last = max((getattr(node, "end_lineno", None) or line for node in nodes), default=line)
        function.statements.update(dict.fromkeys(range(line, last + 1), statement))
        return statement

    def _span(self, node: ast.expr | ast.arg) -> Span:
        end_line = node.end_lineno or node.lineno
        return Span(
            self._file,
            node.lineno,
            character_column(self._lines[node.lineno - 1], node.col_offset),
            end_line,
            character_column(self._lines[end_line - 1], node.end_col_offset or 0),
        )


def _note_loop(function: FunctionSites, loop: ast.For | ast.While) -> None:
    function.statements[loop.lineno].begins_loop = True
    lines = range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1)
    for statement in {function.statements.get(line) for line in lines}:
        if statement:
            statement.loops += (loop.lineno,)


def _access_paths(nodes: list[ast.AST]) -> list[AccessPath]:
    outer = {id(n.value): n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript)}
    names = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
    paths = []
    for name in sorted(names, key=lambda name: (name.lineno, name.col_offset)):
        steps, node = [], name
        while node := outer.get(id(node)):
            steps.append(node)
        paths.append(AccessPath(name.id, tuple(steps)))
    return paths


def _listed_names(node: ast.expr) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    for part in node.elts if isinstance(node, ast.Tuple | ast.List) else ():
        yield from _listed_names(part)


def _targets(node: ast.AST) -> Iterator[ast.Name]:
    """The names that `node` binds in the function's own scope."""
    # Not by recursion: a generated sum of a thousand terms is nested a thousand deep.
    pending = [node]
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            yield part
        elif not isinstance(part, _SCOPES + _COMPREHENSIONS):
            pending += reversed(list(ast.iter_child_nodes(part)))
