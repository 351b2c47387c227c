"""Tracing a program again with ops that stand in for the host: for what its callbacks returned, and
for what it hands to them or decides by."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir import decisions, rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, STAND_IN, WITNESS, Op, Program, is_float
from jaxscope.engine.jax_internals import marks

_CALLBACKS = (CALLBACK, "pure_callback", "io_callback")


class ReadsTape(marks.Mark):
    """The op is ours, though it has the callback's line."""


def tape_type(aval: Any) -> Any:
    """A row for each time that a callback returned. Floats are kept as their bits, so that a NaN
    among them is born at the callback."""
    is_float = jnp.issubdtype(aval.dtype, np.floating)
    dtype = np.dtype(f"u{aval.dtype.itemsize}") if is_float else aval.dtype
    return jax.ShapeDtypeStruct((2, *aval.shape), dtype)


def with_recorded_results(program: Program, callbacks: Sequence[Any]) -> Program:
    """`callbacks` are equations. It takes a tape for each of their results, last."""
    avals = [tape_type(var.aval) for eqn in callbacks for var in eqn.outvars]

    def replaying(*arguments: Any) -> list[Any]:
        own, rest = arguments[: len(program.inputs)], iter(arguments[len(program.inputs) :])
        tapes = {id(eqn.params["callback"]): [next(rest) for _ in eqn.outvars] for eqn in callbacks}
        return rewrite.rewrite(program, own, _Replaying(tapes))[0]

    return _traced(replaying, program, avals, keeps_prints=True)


class Sink(NamedTuple):
    """An op at which a NaN has an effect that no result need show."""

    op: Op
    operand: int | None = None
    """Which of a callback's. None for a decision."""


def sinks_of(program: Program, deciding: Sequence[Op]) -> list[Sink]:
    calling = (op for op in program.walk() if op.name in _CALLBACKS)
    handed = (Sink(op, i) for op in calling for i, x in enumerate(op.inputs) if is_float(x.aval))
    return [*map(Sink, deciding), *handed]


def with_witnesses(program: Program, sinks: Sequence[Sink]) -> Program:
    """Its results are a number for each sink, which is not finite if that sink was given one."""

    def witnessing(*arguments: Any) -> list[Any]:
        readings = rewrite.rewrite(program, arguments, _Witnessing(sinks))[1]
        return [jnp.asarray(readings.get(key, np.float32(0))) for key in range(len(sinks))]

    return _traced(witnessing, program, [], keeps_prints=False)


def _traced(
    function: Callable[..., Any], program: Program, more: list[Any], keeps_prints: bool
) -> Program:
    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in program.inputs]
    traced = flatten(jax.make_jaxpr(function)(*shapes, *more), keeps_prints=keeps_prints)
    for var, original in zip(traced.inputs, program.inputs):
        var.name = original.name
    return traced


def _as_one_op(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    def whole(*given: Any) -> Any:
        return function(*given)

    whole.__name__ = whole.__qualname__ = STAND_IN + name
    return jax.jit(whole)(*operands)


class _Replaying(rewrite.Copying):
    """Its readings count how often each callback has fired."""

    def __init__(self, tapes: dict[int, list[Any]]) -> None:
        self._tapes = tapes

    def _key(self, op: Op) -> int | None:
        key = id(op.params.get("callback"))
        return key if op.name == CALLBACK and key in self._tapes else None

    def keys(self, program: Program) -> list[int]:
        return [key for op in program.walk() if (key := self._key(op))]

    def call_back(self, op: Op, inputs: list[Any], so_far: rewrite.Readings) -> list[Any]:
        if (key := self._key(op)) is None:
            return super().call_back(op, inputs, so_far)

        def returned(rows: list[Any], _: list[Any]) -> list[Any]:
            return [
                lax.bitcast_convert_type(y, var.aval.dtype) if is_float(var.aval) else y
                for y, var in zip(rows, op.outputs)
            ]

        # No op depends on a tape's length, which differs from call to call.
        position = so_far.get(key, self.blank(key))
        with marks.marked(ReadsTape()):
            rows = [lax.dynamic_index_in_dim(t, position, keepdims=False) for t in self._tapes[key]]
        return _as_one_op(op.primitive.name, returned, rows, inputs)

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        return {key: np.uint32(1)} if (key := self._key(op)) else {}

    def blank(self, key: int) -> Any:
        return np.uint32(0)

    def merge(self, first: Any, second: Any) -> Any:
        return first + second


class _Witnessing(rewrite.Copying):
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._keys: dict[Op, dict[int, int | None]] = {}
        for key, (op, operand) in enumerate(sinks):
            self._keys.setdefault(op, {})[key] = operand

    def keys(self, program: Program) -> list[int]:
        return [key for op in program.walk() for key in self._keys.get(op, ())]

    def call_back(self, op: Op, inputs: list[Any], so_far: rewrite.Readings) -> list[Any]:
        return super().call_back(op, inputs, so_far) if op.outputs else []

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        operands = self._keys.get(op, {}).items()
        return {key: _witness(op, operand, inputs, outputs) for key, operand in operands}

    def blank(self, key: int) -> Any:
        return np.float32(0)

    def merge(self, first: Any, second: Any) -> Any:
        return _as_one_op(WITNESS, _worst_among, [first, second])


def _witness(op: Op, operand: int | None, inputs: list[Any], outputs: list[Any]) -> Any:
    if operand is None:
        name = decisions.blamed_name(op) or WITNESS
        return _as_one_op(name, _nan_among, decisions.operands(op, inputs, outputs))
    handed = [jnp.asarray(inputs[operand])]
    if not op.outputs:
        return _as_one_op(WITNESS, _worst_among, handed)
    # A NaN that comes back from a pure callback is followed like any other.
    returned = [y for y in outputs if is_float(y)] if op.name == "pure_callback" else []
    lost = lambda xs, is_back: jnp.where(is_back, 0, _nan_among(xs))  # noqa: E731
    return _as_one_op(WITNESS, lost, handed, jnp.isnan(_nan_among(returned)))


def _nan_among(arrays: Sequence[Any]) -> Any:
    has_nan = jnp.array([False, *(jnp.isnan(x).any() for x in arrays)]).any()
    return jnp.where(has_nan, np.float32(np.nan), np.float32(0))


def _worst_among(arrays: Sequence[Any]) -> Any:
    has_inf = jnp.array([jnp.isinf(x).any() for x in arrays]).any()
    return _nan_among(arrays) + jnp.where(has_inf, np.float32(np.inf), np.float32(0))
