"""Rewrites that cure a usual cause of NaN, and leave every healthy value as it was.

A rewrite is offered only where the text alone shows that it is safe.
"""

import ast
from collections.abc import Callable, Iterator, Sequence

from jaxscope.model.findings import Edit, Fix, Span
from jaxscope.source.text import character_column, syntax_tree

_Rewrite = tuple[str, ast.expr, str]
"""A title, the expression to replace, and its replacement."""

_ELEMENTWISE = {
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "exp",
    "expm1",
    "sin",
    "cos",
    "tanh",
    "abs",
    "square",
}
_REPEATABLE = _ELEMENTWISE | {
    "sum",
    "mean",
    "dot",
    "vdot",
    "clip",
    "maximum",
    "minimum",
    "isnan",
    "isfinite",
}


def suggest(causes: Sequence[str], text: str, span: Span) -> Fix | None:
    try:
        return _first_fix(causes, _Source(text), span)
    except (SyntaxError, RecursionError):
        return None


def _first_fix(causes: Sequence[str], source: "_Source", span: Span) -> Fix | None:
    for rule in (rule for cause in causes for rule in _RULES.get(cause, ())):
        rewrites = [rewrite for node in source.at(span) if (rewrite := rule(source, node))]
        # Python 3.10 gives only the line, which may hold two candidates.
        if len(rewrites) == 1 and source.jnp:
            title, node, replacement = rewrites[0]
            return Fix(title, (Edit(source.span(span.file, node), replacement),))
    return None


class _Source:
    def __init__(self, text: str) -> None:
        self._text, self._lines = text, text.split("\n")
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

    def span(self, file: str, node: ast.expr) -> Span:
        last = node.end_lineno or node.lineno
        start = character_column(self._lines[node.lineno - 1], node.col_offset)
        return Span(
            file,
            node.lineno,
            start,
            last,
            character_column(self._lines[last - 1], node.end_col_offset or 0),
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

    def operand(self, node: ast.expr) -> str:
        """Its text, fit to stand beside any operator."""
        atomic = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        return self.text(node) if atomic else f"({self.text(node)})"

    def is_repeatable(self, node: ast.AST) -> bool:
        """Whether evaluating it twice does no harm."""
        names = [f"numpy.{name}" for name in _REPEATABLE]
        return all(
            self.calls(part, *names)
            if isinstance(part, ast.Call)
            else not isinstance(part, _EFFECTS)
            for part in ast.walk(node)
        )


_EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1


def _safe_sqrt(s: _Source, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.sqrt", "lax.sqrt")
    if not call or not s.is_repeatable(call.args[0]):
        return None
    x, zero = s.text(call.args[0]), f"{s.operand(call.args[0])} == 0"
    text = f"{s.jnp}.where({zero}, 0.0, {s.text(call.func)}({s.jnp}.where({zero}, 1.0, {x})))"
    return "Give the square root a zero gradient at 0", call, text


def _safe_norm(s: _Source, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.linalg.norm")
    if not call or len(call.args) > 1 or not s.is_repeatable(call.args[0]):
        return None
    options = {keyword.arg: s.text(keyword) for keyword in call.keywords}
    if not options.keys() <= {"axis", "keepdims"}:
        return None
    x, given = call.args[0], "".join(f", {option}" for option in options.values())
    axis = f", {options['axis']}, keepdims=True" if "axis" in options else ""
    safe = f"{s.jnp}.where({s.jnp}.any({s.operand(x)} != 0{axis}), {s.text(x)}, 1.0)"
    nonzero = f"{s.jnp}.any({s.operand(x)} != 0{given})"
    text = f"{s.jnp}.where({nonzero}, {s.text(call.func)}({safe}{given}), 0.0)"
    return "Give the norm a zero gradient at the zero vector", call, text


def _second_where(s: _Source, node: ast.expr) -> _Rewrite | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.Pow):
        unsafe = node.right if isinstance(node.op, ast.Div) else node.left
    elif call := s.calls(
        node,
        "numpy.log",
        "numpy.log2",
        "numpy.log10",
        "numpy.log1p",
        "numpy.sqrt",
        "numpy.exp",
        "lax.rsqrt",
    ):
        unsafe = call.args[0]
    else:
        return None
    branch, parent = node, s.parents.get(node)
    elementwise = [f"numpy.{name}" for name in _ELEMENTWISE]
    while s.calls(parent, *elementwise) or isinstance(parent, ast.UnaryOp | ast.BinOp):
        if isinstance(getattr(parent, "op", None), ast.MatMult):
            return None
        branch, parent = parent, s.parents.get(parent)  # type: ignore
    where = s.calls(parent, "numpy.where")
    if (
        not where
        or len(where.args) != 3
        or branch is where.args[0]
        or not s.is_repeatable(where.args[0])
    ):
        return None
    choices = f"{s.text(unsafe)}, 1.0" if branch is where.args[1] else f"1.0, {s.text(unsafe)}"
    return "Add the second `where`", unsafe, f"{s.jnp}.where({s.text(where.args[0])}, {choices})"


def _entropy_term(s: _Source, node: ast.expr) -> _Rewrite | None:
    call, product = s.calls(node, "numpy.log", "numpy.log2"), s.parents.get(node)
    if not call or not isinstance(product, ast.BinOp) or not isinstance(product.op, ast.Mult):
        return None
    p, factor = call.args[0], product.left if product.right is call else product.right
    factor = factor.operand if isinstance(factor, ast.UnaryOp) else factor
    if ast.dump(factor) != ast.dump(p) or not s.is_repeatable(p):
        return None
    return "Count 0 × log 0 as 0", p, f"{s.jnp}.where({s.operand(p)} == 0, 1.0, {s.text(p)})"


def _log_of_activation(s: _Source, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.log")
    inner = call and s.calls(call.args[0], "nn.softmax", "nn.sigmoid")
    if not inner or not s.nn or any(keyword.arg != "axis" for keyword in inner.keywords):
        return None
    name = "log_" + s.full_name(inner.func).rpartition(".")[2]
    arguments = ", ".join(map(s.text, (*inner.args, *inner.keywords)))
    return f"Use `{name}`", node, f"{s.nn}.{name}({arguments})"


def _stable_exp(s: _Source, node: ast.expr) -> _Rewrite | None:
    call, parent = s.calls(node, "numpy.exp"), s.parents.get(node)
    if not call or parent is None:
        return None
    x, outer = call.args[0], s.parents.get(parent)
    plus_one = (
        isinstance(parent, ast.BinOp)
        and isinstance(parent.op, ast.Add)
        and (_is_one(parent.left) or _is_one(parent.right))
    )
    if softplus := s.calls(parent, "numpy.log1p") or (plus_one and s.calls(outer, "numpy.log")):
        return "Use `logaddexp`", softplus, f"{s.jnp}.logaddexp({s.text(x)}, 0.0)"
    if not s.nn:
        return None
    if (
        plus_one
        and isinstance(outer, ast.BinOp)
        and isinstance(outer.op, ast.Div)
        and _is_one(outer.left)
    ):
        negated = isinstance(x, ast.UnaryOp) and isinstance(x.op, ast.USub)
        argument = s.text(x.operand) if negated else f"-{s.operand(x)}"  # type: ignore
        return "Use `sigmoid`", outer, f"{s.nn}.sigmoid({argument})"
    total, log = s.calls(parent, "numpy.sum"), s.calls(outer, "numpy.log")
    if (
        total
        and log
        and len(total.args) <= 2
        and all(k.arg in ("axis", "keepdims") for k in total.keywords)
    ):
        arguments = ", ".join(map(s.text, (x, *total.args[1:], *total.keywords)))
        return "Use `logsumexp`", log, f"{s.nn}.logsumexp({arguments})"
    return None


def _safe_arc(s: _Source, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.arccos", "numpy.arcsin", "numpy.acos", "numpy.asin")
    if not call or not s.is_repeatable(call.args[0]):
        return None
    x, f = s.text(call.args[0]), s.text(call.func)
    inside = f"{s.jnp}.abs({x}) < 1"
    text = (
        f"{s.jnp}.where({inside}, {f}({s.jnp}.where({inside}, {x}, 0.0)), {f}({s.jnp}.sign({x})))"
    )
    return "Give it a zero gradient at ±1", call, text


def _finite_mask(s: _Source, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.where")
    if not call or len(call.args) != 3:
        return None
    for mask, scores in (call.args[1:], call.args[:0:-1]):
        spelt = ast.unparse(mask)
        minus_inf = spelt in ("float('-inf')", "-float('inf')") or (
            spelt[0] == "-" and spelt.endswith(".inf")
        )
        if minus_inf and isinstance(scores, ast.Name):
            return (
                "Mask with the most negative finite number",
                mask,
                f"{s.jnp}.finfo({scores.id}.dtype).min",
            )
    return None


_RULES: dict[str, tuple[Callable[[_Source, ast.expr], _Rewrite | None], ...]] = {
    "double-where": (_second_where,),
    "norm-at-zero": (_safe_sqrt, _safe_norm),
    "log-of-zero": (_log_of_activation, _entropy_term),
    "exp-overflow": (_stable_exp,),
    "arccos-at-one": (_safe_arc,),
    "masked-softmax": (_finite_mask,),
}
