"""The ways to write a root, each taken apart into the root and what is under it."""

import ast
from typing import NamedTuple

from jaxscope.source.expressions import Expressions

_ROOT = "Give the root a zero gradient at 0"
_NORMS = {
    "norm": ("ord", "axis", "keepdims"),
    "vector_norm": ("axis", "keepdims", "ord"),
    "matrix_norm": ("keepdims", "ord"),
}


class Root(NamedTuple):
    title: str
    radicand: ast.expr | str
    name: str
    """A good one for the radicand."""
    before: str
    after: str = ")"
    """With `before`, the text that takes the root of what stands between them."""


def root_of(s: Expressions, node: ast.expr) -> Root | None:
    if call := s.calls(node, "numpy.sqrt", "lax.sqrt", "numpy.cbrt", "lax.cbrt"):
        is_square = s.full_name(call.func).endswith("sqrt")
        title = "Give the square root a zero gradient at 0" if is_square else _ROOT
        return Root(title, call.args[0], _name(call.args[0]), f"{s.text(call.func)}(")
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and _is_fraction(node.right):
        power = (
            s.text(node.right) if isinstance(node.right, ast.Constant) else s.operand(node.right)
        )
        return Root(_ROOT, node.left, _name(node.left), "", f" ** {power}")
    call = s.calls(node, "numpy.power", "numpy.pow", "numpy.float_power", "lax.pow")
    if call and len(call.args) == 2 and _is_fraction(call.args[1]):
        base, power = call.args
        return Root(_ROOT, base, _name(base), f"{s.text(call.func)}(", f", {s.text(power)})")
    return _norm(s, node) or _deviation(s, node)


def _norm(s: Expressions, node: ast.expr) -> Root | None:
    call = s.calls(node, *(f"numpy.linalg.{name}" for name in _NORMS))
    if not call or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    function = s.full_name(call.func).rpartition(".")[2]
    given = dict(zip(_NORMS[function], call.args[1:]))
    given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    order = ast.unparse(given.pop("ord")) if "ord" in given else "None"
    is_of_matrix = function == "matrix_norm" or (
        function == "norm" and isinstance(given.get("axis"), ast.Tuple)
    )
    # The 2-norm of a matrix is its largest singular value. That takes no root, so is not at fault.
    is_euclidean = order in ("None", "'fro'") or (order in ("2", "2.0") and not is_of_matrix)
    if not is_euclidean or not given.keys() <= {"axis", "keepdims"}:
        return None
    options = ", axis=(-2, -1)" * (function == "matrix_norm")
    options += "".join(f", {name}={s.one_line(value)}" for name, value in given.items())
    # The text does not show that the array is real.
    squared = f"{s.jnp}.sum({s.jnp}.abs({s.one_line(call.args[0])}) ** 2{options})"
    title = "Give the norm a zero gradient at the zero vector"
    return Root(title, squared, "squared_norm", f"{s.jnp}.sqrt(")


def _deviation(s: Expressions, node: ast.expr) -> Root | None:
    if not isinstance(node, ast.Call):
        return None
    if s.calls(node, "numpy.std"):
        function = f"{s.jnp}.var"
    elif isinstance(node.func, ast.Attribute) and node.func.attr == "std":
        if not s.full_name(node.func).startswith("?"):
            return None
        function = ast.unparse(ast.Attribute(node.func.value, "var"))
    else:
        return None
    variance = f"{function}({', '.join(map(s.one_line, (*node.args, *node.keywords)))})"
    title = "Give the standard deviation a zero gradient at 0"
    return Root(title, variance, "variance", f"{s.jnp}.sqrt(")


def _is_fraction(node: ast.expr) -> bool:
    """Whether it is a literal between 0 and 1, as `0.5` and `1 / 3` are."""
    match node:
        case ast.Constant(float(number)):
            return 0 < number < 1
        case ast.BinOp(ast.Constant(int(a) | float(a)), ast.Div(), ast.Constant(int(b) | float(b))):
            return 0 < a < b
    return False


def _name(radicand: ast.expr) -> str:
    function = ast.unparse(radicand.func) if isinstance(radicand, ast.Call) else ""
    if function.rpartition(".")[2] in ("var", "nanvar"):
        return "variance"
    if not any(map(_is_square, ast.walk(radicand))):
        return "radicand"
    return "mean_square" if function.endswith("mean") else "squared"


def _is_square(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(_, ast.Pow(), ast.Constant(2)) | ast.Call(ast.Attribute(attr="square")):
            return True
        case ast.BinOp(a, ast.Mult() | ast.MatMult(), b) | ast.Call(args=[a, b]):
            return ast.dump(a) == ast.dump(b)
    return False
