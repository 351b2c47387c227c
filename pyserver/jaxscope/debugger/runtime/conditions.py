"""Compiles a breakpoint's condition into the program, so that a miss never reaches the host."""

import ast
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.debugger.runtime import expressions
from jaxscope.debugger.runtime.editor_breakpoints import Breakpoint
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.engine.jax_internals.core import Tracer


def trace(breakpoint_: Breakpoint, frame: Frame) -> ArrayLike | None:
    """The condition as a traced boolean, or None if the host has to evaluate it."""
    if not breakpoint_.condition or _reads_changing_global(breakpoint_.condition, frame):
        return None
    try:
        tree = _Logic().visit(ast.parse(breakpoint_.condition.strip(), mode="eval"))
        code = compile(ast.fix_missing_locations(tree), "<condition>", "eval")
        helpers = {"_jaxscope_join": _join, "_jaxscope_not": _not}
        verdict = eval(code, {**expressions.namespace_of(frame), **helpers})
        if not isinstance(verdict, Tracer) or verdict.size == 1:
            return _truth(verdict)
        mistake = ValueError(f"it gives {verdict.size} values; add `.any()` or `.all()`")
    except (SyntaxError, NameError) as error:
        mistake = error
    except Exception:  # such as `float(x)` or NumPy, which need values
        return None
    breakpoint_.report_error("condition", mistake)
    return np.False_


def _reads_changing_global(condition: str, frame: Frame) -> bool:
    """A global such as a step counter would keep the value that it had when JAX traced."""
    names = expressions.names_in(condition) - frame.f_locals.keys() - set(frame.f_code.co_names)
    values = [
        frame.f_globals[name] for name in names & frame.f_globals.keys() if not name.isupper()
    ]
    return not all(isinstance(value, types.ModuleType) or callable(value) for value in values)


def _truth(value: object) -> jax.Array | np.bool_:
    if isinstance(value, Tracer):
        return jnp.reshape(value, ()).astype(bool)
    return np.bool_(bool(value))


def _join(is_and: bool, *operands: Callable[[], object]) -> ArrayLike:
    traced = None
    for operand in operands:
        value = operand()
        if isinstance(value, Tracer):
            combine = jnp.logical_and if is_and else jnp.logical_or
            traced = _truth(value) if traced is None else combine(traced, _truth(value))
        elif bool(value) != is_and:
            return not is_and
    return is_and if traced is None else traced


def _not(value: object) -> ArrayLike:
    return ~_truth(value) if isinstance(value, Tracer) else not value


class _Logic(ast.NodeTransformer):
    """Rewrites the `and`, `or`, `not` and `a < b < c` whose truth alone matters."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expression(body):
                return ast.Expression(self.visit(body))
            case ast.BoolOp(operator, values):
                return _joined(isinstance(operator, ast.And), [*map(self.visit, values)])
            case ast.UnaryOp(ast.Not(), operand):
                return _call("_jaxscope_not", self.visit(operand))
            case ast.Compare(left, operators, rights) if len(operators) > 1:
                links = zip([left, *rights], operators, rights)
                return _joined(True, [ast.Compare(a, [op], [b]) for a, op, b in links])
        return node


def _joined(is_and: bool, operands: list[ast.expr]) -> ast.expr:
    nothing = ast.arguments([], [], None, [], [], None, [])
    return _call(
        "_jaxscope_join", ast.Constant(is_and), *(ast.Lambda(nothing, x) for x in operands)
    )


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
