"""An array's memory and its shards, without holding the array."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import array

from jaxscope.engine.jax_internals.core import Device

_ArrayImpl: Any = array.ArrayImpl


def alias(x: Any) -> jax.Array:
    """A second array on the same buffers. It is quick, and weak references to `x` still die."""
    return _ArrayImpl(x.aval, x.sharding, x._arrays, x._committed, True)


def read(x: Any) -> np.ndarray:
    """`np.asarray`, which would abort the process if the call that makes `x` then failed."""
    return np.asarray(x.block_until_ready() if type(x) is _ArrayImpl else x)


def local_shards(x: Any) -> dict[tuple[tuple[int, int], ...], jax.Array]:
    """An alias of each distinct shard in this process, by its bounds. What is read of an alias is
    not cached with `x`, as it would be for as long as `x` lives."""
    if len(x.sharding.device_set) == 1:
        return {tuple((0, length) for length in x.shape): alias(x)}
    indices = x.sharding.addressable_devices_indices_map(x.shape)
    return {bounds(indices[shard.device], x.shape): alias(shard) for shard in x._arrays}


def bounds(index: Sequence[slice | int], shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """A `pmap` of old drops the mapped axis from its shards, so an index may be a number."""
    parts = (part if isinstance(part, slice) else slice(part, part + 1) for part in index)
    return tuple(part.indices(length)[:2] for part, length in zip(parts, shape))


def sharding_on(device: Device) -> jax.sharding.Sharding:
    """From JAX 0.12, naming the class warns."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or getattr(jax.sharding, "SingleDeviceSharding"))(device)  # noqa: B009
