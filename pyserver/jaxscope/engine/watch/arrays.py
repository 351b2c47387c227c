"""Looking into the program's arrays without disturbing them, and with no collective."""

import cmath
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.compat.calls import ArrayImpl
from jaxscope.engine.watch import stand_ins

# A window has a loss from each of its calls, and a launch for each would cost as much as a step.
_SMALL_ELEMENTS, _SMALL_ARRAYS_PER_LAUNCH = 4096, 16

_all_finite = jax.jit(lambda arrays: jnp.stack([jnp.isfinite(x).all() for x in arrays]))
_copy = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])
_counts = jax.jit(lambda x: (jnp.isnan(x).sum(), jnp.isinf(x).sum()))


def copy_on_device(arrays: Sequence[Any]) -> list[Any]:
    """Call this inside `isolation.ours()`."""
    if all(array.is_fully_addressable for array in arrays):
        return _copy(list(arrays))
    # A computation on such an array is one that every process is expected to launch.
    return [
        jax.make_array_from_single_device_arrays(
            array.shape,
            array.sharding,
            [jax.device_put(s.data, s.device, may_alias=False) for s in array.addressable_shards],
        )
        for array in arrays
    ]


def is_finite_on_host(array: Any) -> bool:
    """For an array that lies whole in the CPU's memory. While this runs it cannot be donated."""
    host = np.asarray(array)
    return bool(np.isfinite(host).all()) if host.ndim else cmath.isfinite(host.item())


def are_finite_on_device(arrays: Sequence[Any]) -> list[bool]:
    """Each device checks its own shards. All checks are launched before any is waited for."""
    groups: dict[Any, list[tuple[int, Any]]] = defaultdict(list)
    for position, array in enumerate(arrays):
        for shard in _shards(array):
            groups[(shard.shape, shard.dtype, *shard.devices())].append((position, shard))
    launches = []
    for group in groups.values():
        width = _SMALL_ARRAYS_PER_LAUNCH if group[0][1].size <= _SMALL_ELEMENTS else 1
        for start in range(0, len(group), width):
            positions, shards = zip(*group[start : start + width])
            # Padding keeps the number of compilations at one for each type.
            launches.append(
                (positions, _all_finite([*shards, *shards[:1] * (width - len(shards))]))
            )
    finite = [True] * len(arrays)
    for positions, flags in launches:
        for position, flag in zip(positions, np.asarray(flags)):
            finite[position] &= bool(flag)
    return finite


def count_non_finite(array: Any) -> tuple[int, int]:
    """How many NaNs and infinities this process's part of `array` has."""
    nans = infs = 0
    for shard in _shards(array):
        if _is_on_cpu(shard):
            counts = np.isnan(np.asarray(shard)).sum(), np.isinf(np.asarray(shard)).sum()
        else:
            counts = _counts(shard)
        nans, infs = nans + int(counts[0]), infs + int(counts[1])
    return nans, infs


def _is_on_cpu(array: Any) -> bool:
    return next(iter(array.devices())).platform == "cpu"


def _shards(array: Any) -> list[Any]:
    if len(array.devices()) == 1:
        return [array]
    shards = array.addressable_shards
    return [shard.data for shard in (shards[:1] if array.is_fully_replicated else shards)]


def to_host(value: Any) -> Any:
    """A copy of `value` in NumPy, or None if it is gone. It may have `stand_ins`."""
    if type(value) is not ArrayImpl:
        return value
    try:
        if not value.is_fully_addressable:
            return stand_ins.on_host(value)
        if len(value.devices()) == 1 and _is_on_cpu(value):
            return np.array(value)
        host = np.empty(value.shape, value.dtype)
        # Shard by shard, since an array that is read whole caches the copy for as long as it lives.
        for shard in value.addressable_shards:
            if shard.replica_id == 0:
                host[shard.index] = np.asarray(shard.data)
        return host
    except (RuntimeError, ValueError):
        return None
