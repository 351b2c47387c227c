"""Whether the program still holds an array that we hold too.

Ours is swapped for an alias, which keeps the buffers, and a weak reference then tells.
"""

import weakref
from collections.abc import Sequence

from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.aliases import alias
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.records import Slot, Value

Input = tuple[list[Value], int]
"""A call's inputs, and a position among them."""


def is_only_ours(slot: Slot) -> bool:
    """For a result in the open window. Call this with the ledger's lock held."""
    if slot.value.is_deleted():
        return False
    ref = weakref.ref(slot.value)
    slot.value = alias(slot.value)
    if (array := ref()) is not None:
        slot.value = array
    return array is None


def move_to_host(places: Sequence[Input]) -> list[Input]:
    """Move the arrays at these places, and return the places of those that are held elsewhere."""
    by_array: dict[int, list[Input]] = {}
    for place in places:
        by_array.setdefault(id(place[0][place[1]]), []).append(place)
    return [place for same in by_array.values() if not _move(same) for place in same]


def _move(places: list[Input]) -> bool:
    inputs, position = places[0]
    array = inputs[position]
    if type(array) is not ArrayImpl or array.is_deleted():
        return True
    ref, array = weakref.ref(array), alias(array)
    _fill(places, array)
    if (programs := ref()) is not None:
        _fill(places, programs)
        return False
    with isolation.ours():
        _fill(places, arrays.to_host(array))
    return True


def _fill(places: list[Input], value: Value) -> None:
    for inputs, position in places:
        inputs[position] = value
