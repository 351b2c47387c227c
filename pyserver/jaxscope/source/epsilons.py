"""The small constants that an expression adds, subtracts or clamps with."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jaxscope.model.findings import Span
from jaxscope.source.text import character_column, syntax_tree

_CLAMPS = {"maximum", "minimum", "fmax", "fmin", "clip", "clamp"}
_KEYWORDS = ("eps", "epsilon")


@dataclass(frozen=True)
class Epsilon:
    text: str
    value: float
    """Of the whole text, as in `1 - 1e-7`."""
    base: float
    """What that would be without the small constant."""


def epsilons_in(text: str, span: Span) -> Iterator[Epsilon]:
    """A name counts if the file binds it only once, to a number."""
    try:
        tree = syntax_tree(text)
    except SyntaxError:
        return
    names, lines = _numbers_by_name(tree), text.split("\n")

    def number(node: ast.expr) -> float | None:
        match node:
            case ast.Constant(int() | float() as value):
                return value
            case ast.UnaryOp(ast.USub(), operand) if (value := number(operand)) is not None:
                return -value
            case ast.Name(name):
                return names.get(name)
        return None

    def spelt(node: ast.expr) -> str:
        return " ".join((ast.get_source_segment(text, node) or "").split())

    for node in ast.walk(tree):
        if not isinstance(node, ast.BinOp | ast.Call | ast.AugAssign):
            continue
        if not _is_within(node, span, lines):
            continue
        guards = _guards(node)
        values = [number(guard) for guard in guards]
        if isinstance(node, ast.BinOp) and values and None not in values:
            left, right = (value or 0 for value in values)
            right = right if isinstance(node.op, ast.Add) else -right
            yield Epsilon(spelt(node), left + right, max(left, right, key=abs))
        else:
            yield from (Epsilon(spelt(g), value, 0) for g, value in zip(guards, values) if value)


def _guards(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return [left, right]
        case ast.AugAssign(_, ast.Add() | ast.Sub(), value):
            return [value]
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name), args, keywords) if name in _CLAMPS:
            return [*args, *(keyword.value for keyword in keywords)]
        case ast.Call(keywords=keywords):
            return [keyword.value for keyword in keywords if keyword.arg in _KEYWORDS]
    return []


def _is_within(node: ast.expr | ast.stmt, span: Span, lines: list[str]) -> bool:
    last = node.end_lineno or node.lineno
    if span.column is None or span.end_line is None or span.end_column is None:
        return node.lineno <= span.line <= last
    start = node.lineno, character_column(lines[node.lineno - 1], node.col_offset)
    end = last, character_column(lines[last - 1], node.end_col_offset or 0)
    return (span.line, span.column) <= start and end <= (span.end_line, span.end_column)


def _numbers_by_name(tree: ast.Module) -> dict[str, float]:
    numbers, bound = {}, []
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(float() as value)) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(float() as value)
            ):
                numbers[name] = value
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bound.append(name)
    return {name: value for name, value in numbers.items() if bound.count(name) == 1}
