"""Looking into the program's arrays without disturbing them, and with no collective."""

import cmath
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.memory import FreeMemory
from jaxscope.engine.ir.runner import count, shard_bytes
from jaxscope.engine.jax_internals.aliases import bounds, local_shards, read
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch.records import Value

# A window has a loss from each of its calls, and a launch for each would cost as much as a step.
_SMALL_ELEMENTS, _SMALL_ARRAYS_PER_LAUNCH = 4096, 16
_ALIGNMENT = 64
"""On the CPU, XLA takes an array that is aligned to this without copying it."""

Count = jax.Array | tuple[int, int]
"""Of the NaNs and the infinities in one shard."""

_all_finite = jax.jit(lambda arrays: jnp.stack([jnp.isfinite(x).all() for x in arrays]))
_copy = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])
_count = jax.jit(count)


@dataclass(frozen=True)
class HostShards:
    """This process's part of an array that lies partly in others."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding
    shards: dict[tuple[tuple[int, int], ...], np.ndarray]

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards.values())

    def on_device(self) -> jax.Array:
        shard_at = lambda index: self.shards[bounds(index, self.shape)].copy()  # noqa: E731
        return jax.make_array_from_callback(self.shape, self.sharding, shard_at)


def local_bytes(array: jax.Array) -> int:
    shards = shard_bytes(array, array.sharding) * len(array.sharding.addressable_devices)
    return min(array.nbytes, shards)


def has_room_for(arrays: Sequence[jax.Array]) -> bool:
    """For a copy of each on its devices, beside the program at its peak."""
    devices = {device for x in arrays for device in x.sharding.addressable_devices}
    return FreeMemory(devices, True).has(sum(shard_bytes(x, x.sharding) for x in arrays))


def copy_on_device(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Call this inside `isolation.ours()`. An array that was offloaded stays in its memory."""
    if all(x.is_fully_addressable and not is_offloaded(x) for x in arrays):
        return _copy(list(arrays))
    # A computation on an array of several processes is one that all are expected to launch.
    return [
        jax.make_array_from_single_device_arrays(
            x.shape,
            x.sharding,
            [
                jax.device_put(s.data, s.data.sharding, may_alias=False)
                for s in x.addressable_shards
            ],
        )
        for x in arrays
    ]


def is_finite_on_host(array: jax.Array) -> bool:
    """For an array that lies whole in the CPU's memory. While this runs it cannot be donated."""
    host = read(array)
    return bool(np.isfinite(host).all()) if host.ndim else cmath.isfinite(host.item())


def are_finite_on_device(arrays: Sequence[Value]) -> list[bool]:
    """Each device checks its own shards. All checks are launched before any is waited for."""
    groups: dict[Hashable, list[tuple[int, jax.Array]]] = defaultdict(list)
    large = {}
    for position, x in enumerate(arrays):
        if type(x) is not ArrayImpl or x.size > _SMALL_ELEMENTS or is_offloaded(x):
            large[position] = start_count(x)
            continue
        for shard in local_shards(x).values():
            groups[(shard.shape, shard.dtype, *shard.devices())].append((position, shard))
    launches, width = [], _SMALL_ARRAYS_PER_LAUNCH
    for group in groups.values():
        for start in range(0, len(group), width):
            positions, shards = zip(*group[start : start + width])
            # Padding keeps the number of compilations at one for each type.
            launches.append(
                (positions, _all_finite([*shards, *shards[:1] * (width - len(shards))]))
            )
    finite = [not any(finish_count(large.get(position, []))) for position in range(len(arrays))]
    for positions, flags in launches:
        for position, flag in zip(positions, read(flags)):
            finite[position] &= bool(flag)
    return finite


def start_count(array: Value) -> list[Count]:
    """Have the devices count this process's NaNs and infinities. It may be donated meanwhile."""
    if type(array) is not ArrayImpl:
        shards = array.shards.values() if type(array) is HostShards else [array]
        return [_count_on_host(shard) for shard in shards]
    counting = _count_on_host if is_offloaded(array) else _count
    return [counting(shard) for shard in local_shards(array).values()]


def finish_count(started: list[Count]) -> tuple[int, int]:
    return sum(int(nans) for nans, _ in started), sum(int(infs) for _, infs in started)


def count_non_finite(array: Value) -> tuple[int, int]:
    """How many NaNs and infinities this process's part of `array` has."""
    if type(array) is ArrayImpl and is_on_cpu(array):
        return finish_count([_count_on_host(shard) for shard in local_shards(array).values()])
    return finish_count(start_count(array))


def _count_on_host(array: jax.Array | np.ndarray) -> tuple[int, int]:
    host = read(array)
    return int(np.isnan(host).sum()), int(np.isinf(host).sum())


def is_on_cpu(array: jax.Array) -> bool:
    return next(iter(array.sharding.device_set)).platform == "cpu"


@functools.lru_cache(64)
def _is_alone_on_cpu(sharding: jax.sharding.Sharding) -> bool:
    return [device.platform for device in sharding.device_set] == ["cpu"]


def is_offloaded(array: jax.Array) -> bool:
    device = next(iter(array.sharding.addressable_devices))
    return array.sharding.memory_kind not in (None, device.default_memory().kind)


def to_host(value: Value) -> Value:
    """A copy of `value` in NumPy, or as `HostShards`. None if it is gone."""
    if type(value) is not ArrayImpl:
        return value
    try:
        if value.is_deleted():
            return None
        if value.size <= _SMALL_ELEMENTS and _is_alone_on_cpu(value.sharding):
            return read(value).copy()
        shards = local_shards(value)
        if sum(shard.size for shard in shards.values()) < value.size:
            parts = {where: read(shard).copy() for where, shard in shards.items()}
            return HostShards(value.shape, value.dtype, value.sharding, parts)
        host = _aligned(value.shape, value.dtype)
        for shard in shards.values() if not is_on_cpu(value) else ():
            shard.copy_to_host_async()
        for where, shard in shards.items():
            host[tuple(slice(*ends) for ends in where)] = read(shard)
        return host
    except (RuntimeError, ValueError):
        return None


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if math.prod(shape) <= _SMALL_ELEMENTS:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
