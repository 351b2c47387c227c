"""Running one op, in NumPy if that gives what XLA would but for rounding.

Most ops run only a few times, and compiling one takes a thousand times as long as running it.
NumPy gets the small ones that only move numbers or do plain arithmetic. An overflow, an underflow
or a new NaN is where the two differ, so an op that meets one is left to XLA. So are such as `tanh`,
where the last digit decides whether a gradient is zero.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Atom, Const, Op, Program

_MAX_ELEMENTS = 2**20
_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))

_Rule = Callable[..., Any]
"""Takes an op's parameters and then its operands. Gives None for a case that it does not cover."""


def run_op(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """`op` has no bodies."""
    if suits_numpy(op):
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
            result = _RULES[op.name](op.params, *map(np.asarray, inputs))
            outputs = result if isinstance(result, list) else [result]
            if result is not None and outputs[0].dtype == op.outputs[0].aval.dtype:
                return list(map(np.asarray, outputs))
    return rewrite.apply(op, inputs)


def run_ops(program: Program, arguments: Sequence[Any]) -> list[Any]:
    values: dict[Atom, Any] = dict(zip(program.inputs, arguments))

    def read(atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else values[atom]

    for op in program.ops:
        values.update(zip(op.outputs, run_op(op, [read(atom) for atom in op.inputs])))
    return [read(atom) for atom in program.outputs]


def suits_numpy(op: Op) -> bool:
    return op.name in _RULES and all(
        atom.aval.dtype in _DTYPES and 0 < math.prod(atom.aval.shape) <= _MAX_ELEMENTS
        for atom in (*op.inputs, *op.outputs)
    )


def _plain(function: Callable[..., Any]) -> _Rule:
    return lambda _, *operands: function(*operands)


def _reduction(function: np.ufunc) -> _Rule:
    return lambda params, x: function.reduce(x, tuple(params["axes"]), x.dtype)


def _broadcast(params: Mapping[str, Any], x: Any) -> Any:
    axes = list(params["broadcast_dimensions"])
    if axes != sorted(axes):
        return None
    sizes = dict(zip(axes, x.shape))
    shape = [sizes.get(axis, 1) for axis in range(len(params["shape"]))]
    return np.broadcast_to(x.reshape(shape), params["shape"])


def _convert(params: Mapping[str, Any], x: Any) -> Any:
    return x.astype(params["new_dtype"]) if np.dtype(params["new_dtype"]).kind == "f" else None


def _dot(params: Mapping[str, Any], x: Any, y: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = params["dimension_numbers"]
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]

    def as_matrices(array: Any, *groups: Sequence[int]) -> Any:
        shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(shape)

    product = as_matrices(x, x_batch, x_free, x_summed) @ as_matrices(y, y_batch, y_summed, y_free)
    # The threads of a BLAS do not report what they meet.
    if not np.isfinite(product).all():
        return None
    return product.reshape([x.shape[a] for a in (*x_batch, *x_free)] + [y.shape[a] for a in y_free])


def _power(params: Mapping[str, Any], x: Any) -> Any:
    return functools.reduce(np.multiply, [x] * params["y"]) if 1 <= params["y"] <= 3 else None


def _reshape(params: Mapping[str, Any], x: Any) -> Any:
    return x.reshape(params["new_sizes"]) if params["dimensions"] is None else None


def _select(_: Mapping[str, Any], which: Any, *cases: Any) -> Any:
    return np.where(which, *cases[::-1]) if which.dtype == bool and len(cases) == 2 else None


def _slice(params: Mapping[str, Any], x: Any) -> Any:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_RULES: dict[str, _Rule] = {
    "add": _plain(np.add),
    "add_any": _plain(np.add),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    # Of integers it gives floats, and so is left to XLA.
    "div": _plain(np.divide),
    "neg": _plain(np.negative),
    "square": _plain(np.square),
    "sqrt": _plain(np.sqrt),
    "rsqrt": _plain(lambda x: np.reciprocal(np.sqrt(x))),
    "exp": _plain(np.exp),
    "log": _plain(np.log),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "eq": _plain(np.equal),
    "ne": _plain(np.not_equal),
    "lt": _plain(np.less),
    "le": _plain(np.less_equal),
    "gt": _plain(np.greater),
    "ge": _plain(np.greater_equal),
    "stop_gradient": _plain(np.asarray),
    "reduce_sum": _reduction(np.add),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *xs: np.concatenate(xs, params["dimension"]),
    "convert_element_type": _convert,
    "dot_general": _dot,
    "integer_pow": _power,
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "split": lambda params, x: np.split(x, np.cumsum(params["sizes"][:-1]), params["axis"]),
    "squeeze": lambda params, x: x.squeeze(tuple(params["dimensions"])),
    "transpose": lambda params, x: x.transpose(params["permutation"]),
}
