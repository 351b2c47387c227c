"""Recording a training step's state as one thing, while only the next step touches it.

A slot for each of its arrays would be most of what watching costs. So the slots are made only
when an array is wanted on its own.
"""

import weakref
from collections.abc import Sequence
from operator import is_

import jax

from jaxscope.engine.watch.records import Call, Feed, Slot, Value


def feed_of(call: Call) -> Feed | None:
    function = call.function
    can_roll_forward = function.is_replayable and not call.executable.spans_processes
    if not (function.is_named and function.is_light and can_roll_forward):
        return None
    positions = {
        source.index: position
        for position, source in enumerate(call.inputs)
        if type(source) is Slot and source.function is function and source.index >= 0
    }
    return Feed(function, len(call.inputs), positions) if len(positions) > 1 else None


class Bundle:
    """It stands in for the slots of the results that a `Feed` names, and holds those results until
    the next call has consumed them all."""

    __slots__ = ("_made", "_refs", "call", "feed", "values")

    def __init__(self, call: Call, feed: Feed, results: Sequence[jax.Array]) -> None:
        self.call, self.feed = call, feed
        self.values: tuple[jax.Array, ...] = feed.among_results(results)
        """Empty once the next call has consumed them."""
        self._refs: tuple[weakref.ref[jax.Array], ...] = ()
        self._made: list[list[Slot]] = []

    def let_go_if_among(self, arguments: list[Value]) -> bool:
        values = self.values
        if not values or not all(map(is_, values, self.feed.among_arguments(arguments))):
            return False
        self._refs, self.values = tuple(map(weakref.ref, values)), ()
        self.call.touched = True
        # By now the program has dropped the state before. Its references would busy the collector.
        if type(earlier := self.call.fed_by) is Bundle and not earlier.is_alive():
            earlier._refs = ()
        return True

    def has(self, array: object) -> bool:
        return id(array) in map(id, self.values or [ref() for ref in self._refs])

    def is_alive(self) -> bool:
        for ref in self._refs:
            if ref() is not None:
                return True
        return bool(self.values)

    def slots(self) -> list[Slot]:
        """Any thread may ask, and all get the same ones."""
        if not self._made:
            call, values, refs = self.call, self.values, self._refs
            slots = [Slot(call, call.function, index, None, None) for index in self.feed.indices]
            for slot, value in zip(slots, values):
                slot.value = value
            for slot, ref in zip(slots, refs):
                slot.ref, slot.used, slot.is_superseded = ref, True, True
            self._made.append(slots)
        return self._made[0]

    def unpack(self) -> list[Slot]:
        """Its slots take over."""
        slots = self.slots()
        self.values = self._refs = ()
        return slots
