"""Where the source sets a variable, and where a function stores a value that outlives its call."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jaxscope.model.findings import Span
from jaxscope.source.functions import Module, last_name, parse, root_name, walk_scope

_MUTATORS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put")


@dataclass(frozen=True)
class Assignment:
    line: int
    end_line: int
    target: str
    """As written: `self.hidden`, `cache`."""
    name: str
    """The attribute or the variable that holds the value afterwards."""
    function_lines: range
    reads: frozenset[str]
    """The variables, and the strings, that it mentions."""


def _parsed(text: str) -> Module:
    try:
        return parse(text)
    except SyntaxError:
        return parse("")


def binding_of(text: str, variable: str, used_on: int) -> int | None:
    """The line that sets `variable`, if only one in the function, or else in the file, does."""
    module = _parsed(text)
    function = module.function_around(used_on)
    for scope in (*((function.node, *reversed(function.parents)) if function else ()), module.tree):
        nodes = ast.walk(scope) if "." in variable else walk_scope(scope.body)
        lines = {
            node.lineno
            for node in nodes
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
            if ast.unparse(node) == variable
        }
        if lines:
            return lines.pop() if len(lines) == 1 else None
    return None


def names_set_on(text: str, line: int) -> set[str]:
    statements = (
        n for n in ast.walk(_parsed(text).tree) if isinstance(n, ast.Assign | ast.AnnAssign)
    )
    return {
        node.id
        for statement in statements
        if statement.lineno <= line <= (statement.end_lineno or 0)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def returns_of_callee(text: str, call: Span) -> list[int]:
    """The `return`s of the last function that the call is given by name, as a loop's body is."""
    module = _parsed(text)
    lines = range(call.line, (call.end_line or call.line) + 1)
    calls = (n for n in ast.walk(module.tree) if isinstance(n, ast.Call) and n.lineno in lines)
    names = [arg.id for node in calls for arg in node.args if isinstance(arg, ast.Name)]
    functions = [f for name in names if (f := module.resolve(name, call.line))]
    nodes = walk_scope(functions[-1].node.body if functions else ())
    return [node.lineno for node in nodes if isinstance(node, ast.Return)]


def lasting_stores(text: str) -> Iterator[Assignment]:
    module = _parsed(text)
    for function in (*module.functions, *module.lambdas):
        nodes = list(walk_scope(function.node.body))
        shared = {
            name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        }
        lines = range(function.first_line, (function.node.end_lineno or function.first_line) + 1)
        for node in nodes:
            for target, name in _targets(node, shared):
                assert isinstance(node, ast.stmt | ast.expr)
                last = node.end_lineno or node.lineno
                yield Assignment(node.lineno, last, target, name, lines, _mentions(node))


def _targets(node: ast.AST, shared: set[str]) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            yield _holder(node.func.value)
        elif last_name(node.func) in ("setattr", "__setattr__") and len(node.args) == 3:
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str):
                yield f"{ast.unparse(node.args[0])}.{name}", name
    elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
        if isinstance(node.value, ast.Constant):
            return
        for target in ast.walk(node):
            is_stored = isinstance(getattr(target, "ctx", None), ast.Store)
            is_part = isinstance(target, ast.Attribute | ast.Subscript)
            if is_stored and (is_part or (isinstance(target, ast.Name) and target.id in shared)):
                yield _holder(target)


def _holder(target: ast.AST) -> tuple[str, str]:
    while isinstance(target, ast.Subscript):
        target = target.value
    return ast.unparse(target), last_name(target) or root_name(target)


def _mentions(node: ast.AST) -> frozenset[str]:
    names = (getattr(n, "id", None) or getattr(n, "value", None) for n in ast.walk(node))
    return frozenset(name for name in names if isinstance(name, str))
