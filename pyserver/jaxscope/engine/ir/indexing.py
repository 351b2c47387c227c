"""The ops that take indices: which axes these go into, and how far they may go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.program import Atom, Op


class Axis(NamedTuple):
    """One of the operand's, with the length of what each index reads or writes along it."""

    number: int
    size: int
    window: int

    @property
    def last(self) -> int:
        return self.size - self.window


def is_read(op: Op) -> bool:
    return op.name in ("gather", "dynamic_slice")


def takes_indices(op: Op) -> bool:
    is_write = op.name == "dynamic_update_slice" or op.name.startswith("scatter")
    return (is_read(op) or is_write) and all(x.aval.size for x in op.inputs) and bool(axes(op))


def axes(op: Op) -> list[Axis]:
    shape, numbers = op.inputs[0].aval.shape, op.params.get("dimension_numbers")
    if numbers is None:
        windows = op.params["slice_sizes"] if is_read(op) else op.inputs[1].aval.shape
        return list(map(Axis, range(len(shape)), shape, windows))
    if is_read(op):
        return [Axis(d, shape[d], op.params["slice_sizes"][d]) for d in numbers.start_index_map]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = (op.inputs[2].aval.shape[d] for d in numbers.update_window_dims)
    windows = [1 if d in single else next(lengths) for d in range(len(shape))]
    return [Axis(d, shape[d], windows[d]) for d in numbers.scatter_dims_to_operand_dims]


def index_atoms(op: Op) -> list[Atom]:
    return _index_operands(op, op.inputs)


def indices(op: Op, inputs: Sequence[Any]) -> Any:
    """With a last axis that has one for each of `axes`."""
    given = _index_operands(op, inputs)
    stacked = given[0] if "dimension_numbers" in op.params else jnp.stack(given)
    return jnp.asarray(stacked).astype(np.result_type(int) if stacked.itemsize > 4 else np.int32)


def excess(op: Op, inputs: Sequence[Any]) -> Any:
    """How far out of bounds each of its `indices` is."""
    given = indices(op, inputs)
    return jnp.abs(given - clamped(op, given))


def clamped(op: Op, given: Any) -> Any:
    return jnp.clip(given, 0, np.array([axis.last for axis in axes(op)], given.dtype))


def _index_operands(op: Op, inputs: Sequence[Any]) -> list[Any]:
    if "dimension_numbers" in op.params:
        return [inputs[1]]
    return list(inputs[1 if is_read(op) else 2 :])
