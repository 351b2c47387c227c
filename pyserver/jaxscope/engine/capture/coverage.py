"""A module whose functions tell which of their statements ran."""

import ast
import builtins
from typing import TypeVar

from jaxscope.model.findings import Span
from jaxscope.source.functions import FunctionNode, Module, walk_scope

_MARK = "__jaxscope_ran__"
_Node = TypeVar("_Node", bound=ast.AST)


class Coverage:
    def __init__(self) -> None:
        self._ran: set[tuple[str, int, int]] = set()
        setattr(builtins, _MARK, self._ran.add)

    def note(self, file: str, node: ast.stmt) -> None:
        """A statement outside any function ran, with all that it holds."""
        for part in walk_scope([node]):
            if isinstance(part, ast.stmt | ast.ExceptHandler):
                for place in (part, *getattr(part, "decorator_list", ())[:1]):
                    self._ran.add((file, place.lineno, place.col_offset))
            if isinstance(part, ast.ClassDef):
                for member in part.body:
                    self.note(file, member)

    def ran(self) -> tuple[Span, ...]:
        return tuple(Span(*place) for place in sorted(self._ran))


def instrumented(file: str, text: str) -> Module:
    module = Module(text)
    for node in list(ast.walk(module.tree)):
        if isinstance(node, FunctionNode):
            for part in [node, *walk_scope(node.body)]:
                if part is node or not isinstance(part, FunctionNode):
                    _mark_blocks(file, part)
        elif isinstance(node, ast.Lambda):
            either = ast.BoolOp(ast.Or(), [_mark(file, node.body), node.body])
            node.body = ast.copy_location(either, node.body)
    return module


def _mark_blocks(file: str, node: ast.AST) -> None:
    for name in ("body", "orelse", "finalbody"):
        block = getattr(node, name, None)
        if not isinstance(block, list):
            continue
        has_docstring = isinstance(node, FunctionNode | ast.ClassDef) and ast.get_docstring(node)
        steps = block[:1] if has_docstring else []
        for step in block[len(steps) :]:
            for place in (*getattr(step, "decorator_list", ())[:1], step):
                steps.append(_at(ast.Expr(_mark(file, place)), place))
            steps.append(step)
        setattr(node, name, steps)


def _mark(file: str, node: ast.stmt | ast.expr) -> ast.expr:
    place = ast.Constant((file, node.lineno, node.col_offset))  # type: ignore
    return _at(ast.Call(ast.Name(_MARK, ast.Load()), [place], []), node)


def _at(new: _Node, old: ast.stmt | ast.expr) -> _Node:
    """With no width, so that a debugger or a tap takes it for the start of that statement."""
    for part in ast.walk(new):
        vars(part).update(lineno=old.lineno, end_lineno=old.lineno)
        vars(part).update(col_offset=old.col_offset, end_col_offset=old.col_offset)
    return new
