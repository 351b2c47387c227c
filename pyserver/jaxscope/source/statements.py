"""The statement at a place that ran, and the loops around it."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from jaxscope.model.findings import Span
from jaxscope.source.functions import last_name, parse

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAPS = ("map", "tree_map", "map_with_path", "tree_map_with_path")
_TYPES = re.compile(r"type|precision|float|int\d|complex")
_TEST_FILE = re.compile(r"test_.*|.*_tests?|tests?|conftest")


def is_test_file(file: str) -> bool:
    """`file` is as a `Span` has it. The folders above a project say nothing."""
    *folders, name = file.split("/")
    is_among_tests = not os.path.isabs(file) and bool({"test", "tests"} & set(folders))
    return is_among_tests or bool(_TEST_FILE.fullmatch(name.removesuffix(".py")))


@dataclass(frozen=True)
class Loop:
    node: ast.AST
    """A loop, a comprehension, or a call that maps a function over a collection."""

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @property
    def over(self) -> ast.expr | None:
        generators = getattr(self.node, "generators", None)
        return generators[-1].iter if generators else getattr(self.node, "iter", None)

    @property
    def target(self) -> ast.expr | None:
        generators = getattr(self.node, "generators", None)
        return getattr(generators[-1] if generators else self.node, "target", None)

    @property
    def is_over_leaves(self) -> bool:
        return isinstance(self.node, ast.Call) and ast.unparse(self.node.func) != "map"

    @property
    def is_over_types(self) -> bool:
        return any(_TYPES.search(ast.unparse(part)) for part in (self.target, self.over) if part)

    @property
    def is_counted(self) -> bool:
        """Whether it repeats something, as against going through a list of cases."""
        calls = (n for n in ast.walk(self.over or ast.Pass()) if isinstance(n, ast.Call))
        return isinstance(self.node, ast.While) or any(
            last_name(call.func) in ("range", "trange", "count") for call in calls
        )


@dataclass(frozen=True)
class Statement:
    path: tuple[ast.AST, ...]
    """From the module down to the expression that ran, or as near as its span tells."""

    @classmethod
    def at(cls, text: str, span: Span, function: str) -> "Statement":
        """`function` is the name of the code that ran, which tells a lambda from its line."""
        try:
            module = parse(text)
        except SyntaxError:
            return cls((ast.Module([], []),))
        paths = list(_paths(module.tree, span, module.lines))
        if span.column is None:
            # Python 3.10 gives only a line, but runs each comprehension as a function.
            paths = [path for path in paths if _runs_in(path, function)] or paths
        return cls(max(paths, key=_depth_of_call))

    @cached_property
    def _local(self) -> tuple[ast.AST, ...]:
        start = max(n for n, node in enumerate(self.path) if isinstance(node, _SCOPES))
        return self.path[start:]

    @property
    def scope(self) -> ast.AST:
        return self._local[0]

    @property
    def node(self) -> ast.AST:
        """A simple statement, the body of a lambda, or part of a compound statement's header."""
        simple = (n for n in self._local[1:] if not isinstance(getattr(n, "body", None), list))
        return next(simple, ast.Pass())

    @property
    def loops(self) -> list[Loop]:
        """Within its function, innermost first."""
        found = []
        for node, child in zip(self._local, (*self._local[1:], None)):
            is_loop = isinstance(node, (ast.For, ast.AsyncFor, ast.While, *_COMPREHENSIONS))
            is_map = isinstance(node, ast.Call) and last_name(node.func) in _MAPS
            if is_map or (is_loop and child is not getattr(node, "iter", node)):
                found.append(Loop(node))
        return found[::-1]


def _paths(node: ast.AST, span: Span, lines: list[str]) -> Iterator[tuple[ast.AST, ...]]:
    yield (node,)
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _holds(child, span, lines):
            paths = _paths(child, span, lines)
            yield from ((node, *path) for path in paths if hasattr(path[-1], "lineno"))


def _runs_in(path: tuple[ast.AST, ...], function: str) -> bool:
    scope = next(n for n in reversed(path) if isinstance(n, (*_SCOPES, *_COMPREHENSIONS)))
    is_comprehension = function.endswith(("comp>", "expr>"))
    is_lambda = function == "<lambda>"
    return (isinstance(scope, _COMPREHENSIONS), isinstance(scope, ast.Lambda)) == (
        is_comprehension,
        is_lambda,
    )


def _depth_of_call(path: tuple[ast.AST, ...]) -> tuple[bool, int]:
    """With only a line to go by, it is the innermost call that is taken to have run."""
    return isinstance(path[-1], ast.Call), len(path)


def _holds(node: ast.AST, span: Span, lines: list[str]) -> bool:
    first, last = getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)
    if not first <= span.line <= (span.end_line or span.line) <= last:
        return False
    if span.end_line != last or span.end_column is None:
        return True
    # A method call's span may begin at the method's name, so its end is the surer.
    end = len(lines[last - 1][: span.end_column].encode(errors="replace"))
    start = len(lines[span.line - 1][: span.column].encode(errors="replace"))
    begins_before = first < span.line or getattr(node, "col_offset", 0) <= start
    return begins_before and end <= getattr(node, "end_col_offset", 0)
