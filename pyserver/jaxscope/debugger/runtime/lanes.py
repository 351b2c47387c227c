"""One stop under `vmap` has all its lanes. These pick out one, as the user's code saw it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxscope.debugger.runtime.snapshot import Unavailable
from jaxscope.engine.stops.stop_primitive import Visit, VmapAxes

Lane = tuple[int, ...]
"""An index for each `vmap`, outermost first."""


def sizes_of(lanes: VmapAxes) -> tuple[int, ...]:
    return tuple(size for size, _ in lanes)


def by_lane(array: ArrayLike | None, lanes: VmapAxes, operand: int) -> np.ndarray:
    """A view of an operand, with one leading axis for each `vmap`."""
    array = np.asarray(array)
    for level, (_, axes) in enumerate(lanes):
        axis = axes[operand]
        array = (
            np.expand_dims(array, level)
            if axis is None
            else np.moveaxis(array, level + axis, level)
        )
    return np.broadcast_to(array, sizes_of(lanes) + array.shape[len(lanes) :])


def running(visit: Visit) -> np.ndarray:
    """Which lanes have taken the branches, and are still in the loops, around a stop."""
    sizes = sizes_of(visit.route.lanes)
    live = np.ones(sizes, bool)
    for mask, lanes in visit.masks:
        mask = by_lane(mask, lanes, 0)
        if mask.shape == sizes[: mask.ndim]:
            live &= mask.reshape(mask.shape + (1,) * (len(sizes) - mask.ndim))
        else:  # the stop is in a function that was given nothing mapped
            live &= mask.any()
    # Where nothing here is mapped, as under `jacfwd`, the lanes are all alike and one will do.
    for level, (_, axes) in enumerate(visit.route.lanes):
        if all(axis is None for axis in axes):
            live &= live.cumsum(level) == 1
    return live


def listed(mask: np.ndarray) -> list[Lane]:
    return [tuple(lane) for lane in np.argwhere(mask).tolist()]


def spell(lane: Lane) -> str:
    return ", ".join(map(str, lane))


class LaneArrays(Sequence[jax.Array]):
    """A visit's operands, from `start` on, in one lane. Each is copied when it is first read."""

    def __init__(self, visit: Visit, lane: Lane, start: int) -> None:
        self._visit, self._lane, self._start = visit, lane, start
        self._copies: dict[int, jax.Array] = {}

    def __len__(self) -> int:
        return len(self._visit.arrays) - self._start

    def __getitem__(self, index: Any) -> Any:
        if index not in self._copies:
            operand = self._start + index
            array = self._visit.arrays[operand]
            if array is None:
                return Unavailable("it was computed only after this call")
            if self._lane:
                array = by_lane(array, self._visit.route.lanes, operand)[self._lane]
            # XLA uses a callback's buffers again.
            is_ours = isinstance(array, jax.Array)
            self._copies[index] = array if is_ours else jax.device_put(np.array(array))
        return self._copies[index]
