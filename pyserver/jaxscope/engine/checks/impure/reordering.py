"""Running a loop over a set backwards, to see whether the order matters.

A set's order is fixed within one process, so the loop's code is swapped for the length of a trace.
"""

import ast
import contextlib
import gc
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from jaxscope.engine.checks.impure.nondeterminism import has_no_order
from jaxscope.engine.checks.impure.statements import ParsedFile
from jaxscope.engine.code_lines import with_inner
from jaxscope.source.quiet import ignoring_warnings
from jaxscope.source.text import syntax_tree

_HOOK = "_jaxscope_reversed"


@contextlib.contextmanager
def reversing(
    file: ParsedFile, iterated: ast.expr, namespace: dict[str, Any]
) -> Iterator[list[Any]]:
    """Yields a list that stays empty unless the loop did run backwards."""
    reached: list[Any] = []

    def reverse(items: Any) -> list[Any]:
        reached.append(True)
        return (
            list(items)[::-1]
            if type(items) not in (set, frozenset) or has_no_order(items)
            else items
        )

    tree = ast.fix_missing_locations(_Wrapper(iterated).visit(syntax_tree(file.text)))
    functions = [
        (function, function.__code__)
        for function in gc.get_objects()
        if type(function) is FunctionType and function.__globals__ is namespace
    ]
    filename = next((code.co_filename for _, code in functions), file.name)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with ignoring_warnings():
        module = compile(tree, filename, "exec", flags, dont_inherit=True)
    changed = {_key(code): code for code in with_inner(module) if _uses_hook(code)}
    namespace[_HOOK] = reverse
    try:
        for function, code in functions:
            if _key(code) in changed:
                function.__code__ = changed[_key(code)].replace(co_filename=code.co_filename)
        yield reached
    finally:
        namespace.pop(_HOOK, None)
        for function, code in functions:
            function.__code__ = code


class _Wrapper(ast.NodeTransformer):
    def __init__(self, target: ast.expr) -> None:
        self._target = _position(target)

    def visit(self, node: ast.AST) -> Any:
        if _position(node) != self._target:
            return self.generic_visit(node)
        assert isinstance(node, ast.expr)
        return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [node], []), node)


def _position(node: ast.AST) -> tuple[Any, ...]:
    fields = ("lineno", "col_offset", "end_lineno", "end_col_offset")
    return type(node), *(getattr(node, name, None) for name in fields)


def _key(code: CodeType) -> tuple[Any, ...]:
    last_line = max(line or 0 for *_, line in code.co_lines())
    return code.co_name, last_line, code.co_freevars, code.co_varnames


def _uses_hook(code: CodeType) -> bool:
    return any(_HOOK in inner.co_names for inner in with_inner(code))
