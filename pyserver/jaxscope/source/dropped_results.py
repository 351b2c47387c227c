"""Whether a loop makes a call, and does nothing with one of its results."""

import ast
import itertools
from collections.abc import Iterator

from jaxscope.model.findings import Span
from jaxscope.source.expressions import Expressions

_TIMING = ("block_until_ready", "timeit")


def is_dropped(text: str, span: Span, position: int | None) -> bool:
    """`position` is that of the result in the tuple that the call at `span` returns."""
    source = Expressions(text)
    for call in source.at(span):
        statement, *around = _ancestors(source, call)
        local = list(itertools.takewhile(lambda n: not isinstance(n, ast.FunctionDef), around))
        loops = [node for node in local if isinstance(node, ast.For | ast.While)]
        scope = around[len(local) :][:1] or around[-1:]
        if not loops or any(word in ast.unparse(scope[0]) for word in _TIMING):
            continue
        if isinstance(statement, ast.Expr):
            return True
        if isinstance(statement, ast.Assign) and (name := _name(statement.targets[0], position)):
            reads = (n for n in ast.walk(loops[-1]) if isinstance(n, ast.Name) and n.id == name)
            return not any(isinstance(node.ctx, ast.Load) for node in reads)
    return False


def _ancestors(source: Expressions, node: ast.AST) -> Iterator[ast.AST]:
    while node in source.parents:
        yield (node := source.parents[node])


def _name(target: ast.expr, position: int | None) -> str | None:
    if isinstance(target, ast.Tuple) and position is not None and position < len(target.elts):
        is_plain = not any(isinstance(each, ast.Starred) for each in target.elts)
        target = target.elts[position] if is_plain else target
    return target.id if isinstance(target, ast.Name) else None
