"""`shard_map` and `pmap` as a `vmap` over the shards, which XLA splits over the devices again.

A rule then needs to know no collective, and a loop or a branch means the same on every device.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxscope.engine.ir.places import Shards
from jaxscope.engine.ir.program import CannotExamine, Program
from jaxscope.engine.ir.rewrite import retrace
from jaxscope.engine.jax_internals import jaxprs


def shardings(params: Mapping[str, Any], specs: str) -> list[Any] | None:
    """Of a `shard_map`'s operands or results, unless it leaves some mesh axes to XLA."""
    if "mesh" not in params or len(jaxprs.manual_axes(params)) < len(params["mesh"].shape):
        return None
    entries = (getattr(spec, "partitions", spec) for spec in params[specs])
    return [NamedSharding(params["mesh"], PartitionSpec(*entry)) for entry in entries]


def emulate(name: str, params: Mapping[str, Any], body: Program, avals: Sequence[Any]) -> Any:
    """A jaxpr that computes what the mapped `body` does."""
    if name == "xla_pmap":
        sizes = {params["axis_name"]: params["axis_size"]}
        function = _pmap(params, body)
    else:
        sizes = jaxprs.manual_axes(params)
        function = _shard_map(params, body, sizes)
    arguments = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]

    for op in body.walk():
        op.place.stack = (Shards(sizes=sizes), *op.place.stack)
    try:
        return jax.make_jaxpr(function)(*arguments)
    except Exception as error:
        raise CannotExamine(f"its `{name}` cannot be entered ({error})") from error


def _pmap(params: Mapping[str, Any], body: Program) -> Any:
    def per_device(*args: Any) -> Any:
        if not params.get("keeps_axes"):
            return tuple(retrace(body, args))
        kept = [x if a is None else jnp.expand_dims(x, a) for x, a in zip(args, params["in_axes"])]
        results = zip(retrace(body, kept), params["out_axes"])
        return tuple(y if axis is None else jnp.squeeze(y, axis) for y, axis in results)

    return jax.vmap(
        per_device,
        in_axes=tuple(params["in_axes"]),
        out_axes=tuple(params["out_axes"]),
        axis_name=params["axis_name"],
        axis_size=params["axis_size"],
    )


def _shard_map(params: Mapping[str, Any], body: Program, sizes: dict[Any, int]) -> Any:
    in_axes = [_axes_by_dimension(spec, sizes) for spec in params["in_specs"]]
    out_axes = [_axes_by_dimension(spec, sizes) for spec in params["out_specs"]]

    def per_shard(*args: Any) -> Any:
        return tuple(retrace(body, args))

    over_shards: Any = per_shard
    for axis, size in reversed(sizes.items()):
        mapped = tuple(0 if any(axis in names for names in split) else None for split in in_axes)
        over_shards = jax.vmap(over_shards, in_axes=mapped, axis_name=axis, axis_size=size)

    def whole(*args: Any) -> Any:
        results = over_shards(*(_split(x, split, sizes) for x, split in zip(args, in_axes)))
        return [_join(y, split, sizes) for y, split in zip(results, out_axes)]

    return whole


def _axes_by_dimension(spec: Any, sizes: dict[Any, int]) -> list[tuple[Any, ...]]:
    entries = getattr(spec, "partitions", spec)
    return [tuple(a for a in (e if isinstance(e, tuple) else (e,)) if a in sizes) for e in entries]


def _split(x: Any, split: list[tuple[Any, ...]], sizes: dict[Any, int]) -> Any:
    """Give `x` a leading dimension for each mesh axis that splits it, in the mesh's order."""
    shape, positions = [], {}
    for dimension, length in enumerate(x.shape):
        axes = split[dimension] if dimension < len(split) else ()
        for axis in axes:
            positions[axis] = len(shape)
            shape.append(sizes[axis])
        shape.append(length // math.prod(sizes[axis] for axis in axes))
    leading = [positions[axis] for axis in sizes if axis in positions]
    return jnp.moveaxis(x.reshape(shape), leading, range(len(leading)))


def _join(y: Any, split: list[tuple[Any, ...]], sizes: dict[Any, int]) -> Any:
    """Undo `_split`. `y` has a leading dimension for every mesh axis."""
    used = [axis for axis in sizes if any(axis in axes for axes in split)]
    y = y[tuple(slice(None) if axis in used else 0 for axis in sizes)]
    order, shape = [], []
    for dimension, length in enumerate(y.shape[len(used) :]):
        axes = split[dimension] if dimension < len(split) else ()
        order += [*(used.index(axis) for axis in axes), len(used) + dimension]
        shape.append(length * math.prod(sizes[axis] for axis in axes))
    return y.transpose(order).reshape(shape)
