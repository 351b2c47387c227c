"""When a birth happened, and in which part of the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxscope.engine.compat import marks
from jaxscope.engine.ir.shards import Shards
from jaxscope.engine.nans.origins import Birth
from jaxscope.model.findings import Moment


def moment_of(birth: Birth, element: int, output: str | None) -> Moment:
    assert birth.op
    index = [int(i) for i in np.unravel_index(element, birth.shape)] if birth.shape else []
    stack = birth.call.stack + birth.op.place.full_stack
    lanes, shard = _split_lanes(stack, index, list(birth.shape))
    call = birth.call
    if not shard and call.shard is not None:
        shard = call.shard
    return Moment(
        call.function, call.number, birth.iterations, lanes, shard, tuple(index) or None, output
    )


def _split_lanes(
    stack: Sequence[Any], index: list[int], shape: list[int]
) -> tuple[tuple[int, ...], int | None]:
    """Take `vmap`'s axes out of `index`, leaving the index that the user's code saw."""
    mesh = next((entry.sizes for entry in stack if isinstance(entry, Shards)), {})
    lanes, position = [], {}
    for entry in reversed(stack):
        # A mark with another shape belongs to a step on the way, or to a rule's other result.
        if isinstance(entry, marks.Lanes) and entry.axis is not None and list(entry.shape) == shape:
            del shape[entry.axis]
            lane = index.pop(entry.axis)
            if entry.axis_name in mesh:
                position[entry.axis_name] = lane
            else:
                lanes.append(lane)
    if not position:
        return tuple(lanes), None
    return tuple(lanes), int(
        np.ravel_multi_index([position.get(a, 0) for a in mesh], list(mesh.values()))
    )


def spell_moment(moment: Moment) -> str | None:
    parts = []
    if moment.call is not None:
        which = (
            f"call {moment.call} of `{moment.function}`"
            if moment.function
            else f"run {moment.call} of this line"
        )
        parts.append(f"in {which}")
    for noun, numbers in (("loop iteration", moment.iterations), ("vmap lane", moment.lanes)):
        if numbers:
            parts.append(
                f"{noun} {', '.join(map(str, numbers))}"
                if len(numbers) == 1
                else f"{noun}s {list(numbers)}"
            )
    if moment.shard is not None:
        parts.append(f"shard {moment.shard}")
    if moment.index:
        parts.append(f"element {list(moment.index)}")
    return ", ".join(parts) or None
