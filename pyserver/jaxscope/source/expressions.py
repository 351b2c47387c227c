"""A file's expressions, read as calls of JAX's functions, for a quick fix to rewrite."""

import ast
from collections.abc import Iterator

from jaxscope.model.findings import Span
from jaxscope.source.text import character_column, syntax_tree

EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
_PURE_MODULES = ("jax.numpy.", "jax.nn.", "jax.scipy.special.")
_IMPURE = ("save", "savez", "load", "fromiter", "apply_along_axis", "apply_over_axes", "piecewise")
_PURE_METHODS = frozenset(
    "sum mean var std max min dot clip reshape ravel flatten squeeze astype conj".split()  # noqa: SIM905
)


class Expressions:
    def __init__(self, text: str) -> None:
        self._text, self.lines = text, text.split("\n")
        self._nodes = list(ast.walk(syntax_tree(text)))
        self.parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._modules: dict[str, str] = {}
        for node in self._nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.ImportFrom):
                    self._modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    top = alias.name.partition(".")[0]
                    self._modules[alias.asname or top] = alias.name if alias.asname else top
        self.jnp, self.nn = self._spelling("jax.numpy"), self._spelling("jax.nn")
        self.lax = self._spelling("jax.lax")

    def _spelling(self, module: str) -> str | None:
        names = {full: name for name, full in self._modules.items()}
        return names.get(module) or (
            names["jax"] + module.removeprefix("jax") if "jax" in names else None
        )

    def at(self, span: Span) -> Iterator[ast.expr]:
        for node in self._nodes:
            on_line = isinstance(node, ast.Call | ast.BinOp) and node.lineno == span.line
            if on_line and (span.column is None or self.span(span.file, node) == span):  # type: ignore
                yield node  # type: ignore

    def span(self, file: str, node: ast.expr | ast.arg) -> Span:
        last = node.end_lineno or node.lineno
        start = character_column(self.lines[node.lineno - 1], node.col_offset)
        return Span(
            file,
            node.lineno,
            start,
            last,
            character_column(self.lines[last - 1], node.end_col_offset or 0),
        )

    def full_name(self, node: ast.AST) -> str:
        first, dot, rest = ast.unparse(node).partition(".")
        return self._modules.get(first, "?") + dot + rest

    def calls(self, node: ast.AST | None, *names: str) -> ast.Call | None:
        """`node`, if it calls one of these functions of JAX's with a plain first argument."""
        if not isinstance(node, ast.Call) or not node.args or isinstance(node.args[0], ast.Starred):
            return None
        return node if self.full_name(node.func) in (f"jax.{name}" for name in names) else None

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment(self._text, node) or ast.unparse(node)

    def one_line(self, node: ast.AST) -> str:
        """Its text, fit to stand outside the brackets that it is in."""
        return ast.unparse(node) if "\n" in self.text(node) else self.text(node)

    def operand(self, node: ast.expr) -> str:
        """Its text, fit to stand beside any operator."""
        atomic = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        return self.text(node) if atomic else f"({self.text(node)})"

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def is_repeatable(self, node: ast.AST) -> bool:
        """Whether evaluating it twice does no harm."""
        return all(
            self._is_pure(part.func)
            if isinstance(part, ast.Call)
            else not isinstance(part, EFFECTS)
            for part in ast.walk(node)
        )

    def _is_pure(self, function: ast.expr) -> bool:
        name = self.full_name(function)
        if name.startswith(_PURE_MODULES):
            return name.rpartition(".")[2] not in _IMPURE
        return isinstance(function, ast.Attribute) and function.attr in _PURE_METHODS
