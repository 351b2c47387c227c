"""When a birth happened, and in which part of the data."""

from dataclasses import replace

import numpy as np
from jax.sharding import Sharding

from jaxscope.engine.ir.places import loop_names, phase_of, split_lanes
from jaxscope.engine.jax_internals import jax_frames
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import layer_at
from jaxscope.model.findings import Moment

_MAX_LISTED_LANES = 16


def moment_of(birth: Birth, element: int, output: str | None, project: Project) -> Moment:
    assert birth.op
    index = birth.index or tuple(int(i) for i in np.unravel_index(element, birth.shape))
    call = birth.call
    lanes, shard, inner = split_lanes(call.stack + birth.op.place.full_stack, index, birth.shape)
    process = None
    if birth.sharding is not None and not birth.sharding.is_fully_replicated:
        owner, process, within = _owner(birth.sharding, birth.shape, index)
        if shard is None:
            shard, inner = owner, within if not lanes else inner
    moment = Moment(
        call.function, call.number, birth.iterations, lanes, shard, inner or None, output
    )
    place = birth.op.place
    layer = layer_at(place, call.caller, birth.iterations)
    return replace(moment, process=process, layer=layer, loops=loop_names(place, project))


def _owner(
    sharding: Sharding, shape: tuple[int, ...], index: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    """The shard that has this element, its process, and the element's index in it."""
    size = sharding.shard_shape(shape)
    mine = tuple(i - i % n for i, n in zip(index, size))
    processes: dict[tuple[int, ...], int] = {}
    for device, slices in sharding.devices_indices_map(shape).items():
        processes.setdefault(tuple(part.start or 0 for part in slices), device.process_index)
    return sorted(processes).index(mine), processes[mine], tuple(i % n for i, n in zip(index, size))


def counting_note(birth: Birth) -> str | None:
    """JAX cannot reverse a `while_loop`, so one in a backward pass is some rule's own."""
    assert birth.op
    for place in birth.op.place.outwards():
        is_while = any(code in jax_frames.WHILE_LOOP for code, _ in place.frames())
        is_loop = place is not birth.op.place and is_while
        phase = phase_of(birth.call.stack + place.full_stack, "")
        if birth.iterations and is_loop and phase.custom_rule == "bwd":
            return (
                "the iterations are those of the backward pass's own loop, and not the forward "
                "steps: a checkpointed loop starts from the last step, and repeats some"
            )
    return None


def lanes_note(birth: Birth) -> str | None:
    if not birth.spoilt_lanes:
        return None
    spoilt, count = birth.spoilt_lanes
    listed = ", ".join(
        f"{lane}" if first is None else f"{lane} (from iteration {first})"
        for lane, first in list(spoilt.items())[:_MAX_LISTED_LANES]
    )
    more = ", …" * (len(spoilt) > _MAX_LISTED_LANES)
    return f"the loop gives NaN in {len(spoilt)} of its {count} vmap lanes: {listed}{more}"


def spell_moment(moment: Moment, unnamed: str = "this line") -> str | None:
    parts = []
    if moment.call is not None:
        which = (
            f"call {moment.call} of `{moment.function}`"
            if moment.function
            else f"run {moment.call} of {unnamed}"
        )
        parts.append(f"in {which}")
    if moment.layer:
        parts.append(f"at `{moment.layer}`")
    iterations = moment.iterations
    if any(moment.loops) and len(moment.loops) == len(iterations):
        loops = (f"`{name}`" if name else "another loop" for name in moment.loops)
        each = (f"{number} of {loop}" for number, loop in zip(iterations, loops))
        parts.append(f"loop iteration {', then '.join(each)}")
        iterations = ()
    for noun, numbers in (("loop iteration", iterations), ("vmap lane", moment.lanes)):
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
