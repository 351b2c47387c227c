"""Naming a value that a quick fix needs more than once."""

import ast
import itertools
from dataclasses import dataclass

from jaxscope.source.expressions import EFFECTS, Expressions

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFERRING = (ast.Lambda, ast.IfExp, ast.BoolOp, *_COMPREHENSIONS)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Temporary:
    name: str
    first_use: str
    """The name, or an expression that binds it."""
    insertion: tuple[int, str] | None = None
    """The number of a line, and a whole line to put before it."""


def temporary(s: Expressions, node: ast.expr, value: ast.expr | str, wish: str) -> Temporary | None:
    """For a value that `node` computes before all else. None if there is no safe way."""
    if not isinstance(value, str) and _is_plain(value):
        return Temporary(s.text(value), s.text(value))
    text = value if isinstance(value, str) else s.one_line(value)
    around = list(s.ancestors(node))
    scope = next((n for n in around if isinstance(n, (*_FUNCTIONS, ast.ClassDef))), None)
    if isinstance(scope, ast.ClassDef):
        return None
    name = _unused(wish, [n for n in around if isinstance(n, _FUNCTIONS)] or around)
    statement = next(n for n in around if isinstance(n, ast.stmt))
    within = around[: around.index(statement)]
    indent = s.lines[statement.lineno - 1].encode()[: statement.col_offset].decode()
    is_continued = statement.lineno > 1 and s.lines[statement.lineno - 2].endswith("\\")
    if not (indent.strip() or is_continued) and _may_come_first(s, node, within, statement):
        return Temporary(name, name, (statement.lineno, f"{indent}{name} = {text}\n"))
    refuses = (ast.comprehension, ast.JoinedStr, ast.arguments)
    if s.is_repeatable(node) and not any(isinstance(n, refuses) for n in within):
        return Temporary(name, f"({name} := {text})")
    return None


def _is_plain(node: ast.expr) -> bool:
    """Whether it is as short to read as a name would be."""
    if isinstance(node, ast.Subscript):
        return _is_plain(node.value) and isinstance(node.slice, ast.Constant | ast.Name)
    return _is_plain(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _unused(wish: str, scopes: list[ast.AST]) -> str:
    """No name that the outermost scope mentions in any way."""
    fields = (field for node in ast.walk(scopes[-1]) for _, field in ast.iter_fields(node))
    words = (word for field in fields for word in (field if isinstance(field, list) else [field]))
    taken = {word for word in words if isinstance(word, str)}
    names = itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _may_come_first(
    s: Expressions, node: ast.expr, within: list[ast.AST], statement: ast.stmt
) -> bool:
    """Whether it runs just once with its statement, and what runs before cannot tell."""
    if not isinstance(statement, _SIMPLE_STATEMENTS) or any(
        isinstance(n, _DEFERRING) or len(getattr(n, "comparators", ())) > 1 for n in within
    ):
        return False
    parts = [part for part in ast.walk(statement) if isinstance(part, ast.expr)]
    if any(isinstance(part, EFFECTS) for part in parts):
        return False
    start = node.lineno, node.col_offset
    earlier = [p for p in parts if (p.end_lineno or 0, p.end_col_offset or 0) <= start]
    if not s.is_repeatable(node):
        return all(s.is_repeatable(p) and not _reads_state(s, p) for p in earlier)
    return all(map(s.is_repeatable, earlier)) or not _reads_state(s, node)


def _reads_state(s: Expressions, node: ast.expr) -> bool:
    """Whether a call could change what it gives, by changing an object."""
    return any(
        isinstance(part, ast.Attribute | ast.Subscript)
        and (isinstance(part.ctx, ast.Load) or isinstance(s.parents[part], ast.AugAssign))
        and getattr(s.parents[part], "func", None) is not part
        and not s.full_name(part).startswith("jax.")
        for part in ast.walk(node)
    )
