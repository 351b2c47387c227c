"""Rewrites that cure a usual cause of NaN, and leave every healthy value as it was.

A rewrite is offered only where the text alone shows that it is safe.
"""

import ast
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxscope.model.findings import Edit, Fix, Span
from jaxscope.source.expressions import Expressions
from jaxscope.source.square_roots import root_of
from jaxscope.source.temporaries import temporary


class _Rewrite(NamedTuple):
    title: str
    node: ast.expr
    replacement: str
    insertion: tuple[int, str] | None = None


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


def suggest(causes: Sequence[str], text: str, span: Span) -> Fix | None:
    try:
        return _first_fix(causes, Expressions(text), span)
    except (SyntaxError, RecursionError):
        return None


def _first_fix(causes: Sequence[str], source: Expressions, span: Span) -> Fix | None:
    for rule in (rule for cause in causes for rule in _RULES.get(cause, ())):
        rewrites = {rewrite for node in source.at(span) if (rewrite := rule(source, node))}
        # Python 3.10 gives only the line, which may hold two candidates.
        if len(rewrites) == 1 and source.jnp:
            title, node, replacement, insertion = rewrites.pop()
            edits = [Edit(source.span(span.file, node), replacement)]
            if insertion:
                line, text = insertion
                edits.insert(0, Edit(Span(span.file, line, 0, line, 0), text))
            return Fix(title, tuple(edits))
    return None


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1


def _safe_root(s: Expressions, node: ast.expr) -> _Rewrite | None:
    root = root_of(s, node)
    named = root and temporary(s, node, root.radicand, root.name)
    if not (root and named):
        return None
    safe = f"{s.jnp}.where({named.name} == 0, 1.0, {named.name})"
    text = f"{s.jnp}.where({named.first_use} == 0, 0.0, {root.before}{safe}{root.after})"
    return _Rewrite(root.title, node, text, named.insertion)


def _second_where(s: Expressions, node: ast.expr) -> _Rewrite | None:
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
    return _Rewrite(
        "Add the second `where`", unsafe, f"{s.jnp}.where({s.text(where.args[0])}, {choices})"
    )


def _entropy_term(s: Expressions, node: ast.expr) -> _Rewrite | None:
    call, product = s.calls(node, "numpy.log", "numpy.log2"), s.parents.get(node)
    if not call or not isinstance(product, ast.BinOp) or not isinstance(product.op, ast.Mult):
        return None
    p, factor = call.args[0], product.left if product.right is call else product.right
    factor = factor.operand if isinstance(factor, ast.UnaryOp) else factor
    if ast.dump(factor) != ast.dump(p) or not s.is_repeatable(p):
        return None
    return _Rewrite(
        "Count 0 × log 0 as 0", p, f"{s.jnp}.where({s.operand(p)} == 0, 1.0, {s.text(p)})"
    )


def _log_of_activation(s: Expressions, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.log")
    inner = call and s.calls(call.args[0], "nn.softmax", "nn.sigmoid")
    if not inner or not s.nn or any(keyword.arg != "axis" for keyword in inner.keywords):
        return None
    name = "log_" + s.full_name(inner.func).rpartition(".")[2]
    arguments = ", ".join(map(s.text, (*inner.args, *inner.keywords)))
    return _Rewrite(f"Use `{name}`", node, f"{s.nn}.{name}({arguments})")


def _stable_exp(s: Expressions, node: ast.expr) -> _Rewrite | None:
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
        return _Rewrite("Use `logaddexp`", softplus, f"{s.jnp}.logaddexp({s.text(x)}, 0.0)")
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
        return _Rewrite("Use `sigmoid`", outer, f"{s.nn}.sigmoid({argument})")
    for total in itertools.islice(s.ancestors(node), 2):
        summed = _sum_of_exp(s, total)
        if summed and summed[0] is call and (log := s.calls(s.parents.get(total), "numpy.log")):
            arguments = [s.text(x), *(f"{name}={text}" for name, text in summed[1].items())]
            return _Rewrite("Use `logsumexp`", log, f"{s.nn}.logsumexp({', '.join(arguments)})")
    return None


def _softmax(s: Expressions, node: ast.expr) -> _Rewrite | None:
    for quotient in itertools.islice(s.ancestors(node), 3) if s.nn else ():
        if not (isinstance(quotient, ast.BinOp) and isinstance(quotient.op, ast.Div)):
            continue
        summed = _sum_of_exp(s, quotient.right)
        if not summed or node not in (quotient.left, summed[0]):
            continue
        call, axis = summed[0], summed[1].get("axis", "None")
        is_aligned = axis in ("None", "0") or summed[1].get("keepdims") == "True"
        if is_aligned and ast.dump(call) == ast.dump(quotient.left) and s.is_repeatable(call):
            text = f"{s.nn}.softmax({s.text(call.args[0])}, axis={axis})"
            return _Rewrite("Use `softmax`", quotient, text)
    return None


def _sum_of_exp(s: Expressions, node: ast.AST) -> tuple[ast.Call, dict[str, str]] | None:
    """The `exp` that it sums, by function or by method, and the sum's options."""
    if not isinstance(node, ast.Call):
        return None
    if s.calls(node, "numpy.sum"):
        term, *rest = node.args
    elif isinstance(node.func, ast.Attribute) and node.func.attr == "sum":
        term, rest = node.func.value, node.args
    else:
        return None
    options = {"axis": s.text(rest[0])} if rest else {}
    options |= {keyword.arg or "**": s.text(keyword.value) for keyword in node.keywords}
    call = s.calls(term, "numpy.exp")
    is_plain = len(rest) < 2 and not any(isinstance(axis, ast.Starred) for axis in rest)
    return (call, options) if call and is_plain and options.keys() <= {"axis", "keepdims"} else None


def _safe_arc(s: Expressions, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.arccos", "numpy.arcsin", "numpy.acos", "numpy.asin")
    wish = "cosine" if call and s.full_name(call.func).endswith("cos") else "sine"
    named = call and temporary(s, call, call.args[0], wish)
    if not (call and named):
        return None
    x, f = named.name, s.text(call.func)
    safe = f"{s.jnp}.where({s.jnp}.abs({x}) < 1, {x}, 0.0)"
    text = f"{s.jnp}.where({s.jnp}.abs({named.first_use}) < 1, {f}({safe}), {f}({s.jnp}.sign({x})))"
    return _Rewrite("Give it a zero gradient at ±1", call, text, named.insertion)


def _finite_mask(s: Expressions, node: ast.expr) -> _Rewrite | None:
    call = s.calls(node, "numpy.where")
    if not call or len(call.args) != 3:
        return None
    for mask, scores in (call.args[1:], call.args[:0:-1]):
        spelt = ast.unparse(mask)
        minus_inf = spelt in ("float('-inf')", "-float('inf')") or (
            spelt[0] == "-" and spelt.endswith(".inf")
        )
        if minus_inf and isinstance(scores, ast.Name):
            return _Rewrite(
                "Mask with the most negative finite number",
                mask,
                f"{s.jnp}.finfo({scores.id}.dtype).min",
            )
    return None


_RULES: dict[str, tuple[Callable[[Expressions, ast.expr], _Rewrite | None], ...]] = {
    "double-where": (_second_where,),
    "norm-at-zero": (_safe_root,),
    "log-of-zero": (_log_of_activation, _entropy_term),
    "exp-overflow": (_stable_exp, _softmax),
    "arccos-at-one": (_safe_arc,),
    "masked-softmax": (_finite_mask,),
}
