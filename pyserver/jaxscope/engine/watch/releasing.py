"""Making room once the program has ended, by deleting the arrays that it left on its devices."""

from collections.abc import Sequence

import jax

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.watch.records import SMALL_BYTES, Call, Slot


def release_all_but(slots: Sequence[Slot]) -> None:
    """It keeps what these results are computed from."""
    needed: list[object] = []
    pending: list[object] = list(slots)
    seen: set[Call] = set()
    while pending:
        if type(source := pending.pop()) is not Slot:
            needed.append(source)
            continue
        needed.append(source.value)
        if (call := source.call or source.recipe) and call not in seen:
            seen.add(call)
            pending += call.inputs
    needed += [
        x for jaxpr in {call.function for call in seen} for x in jaxprs.constants(jaxpr.jaxpr)
    ]
    arrays = [x for x in jaxprs.buffers(needed) if isinstance(x, jax.Array) and not x.is_deleted()]
    # An array's shards are arrays too, on the same memory.
    kept = {address for array in arrays for address in _addresses(array)}
    for array in (x for x in jax.live_arrays() if x.nbytes > SMALL_BYTES):
        if not array.is_deleted() and kept.isdisjoint(_addresses(array)):
            array.delete()


def _addresses(array: jax.Array) -> list[int]:
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
