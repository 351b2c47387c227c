"""Recording a training step's state as one thing, while only the next step touches it.

A slot for each of its arrays would be most of what watching costs. So the slots are made only
when an array is wanted on its own.
"""

import weakref
from collections.abc import Sequence
from operator import is_, itemgetter
from typing import Any

from jaxscope.engine.watch.records import Call, Slot


class Feed:
    """Which of a function's results its next call is given, and where."""

    def __init__(self, call: Call, positions: dict[int, int]) -> None:
        """`positions` has an argument's position for each of those results."""
        self.indices, self.positions = tuple(positions), tuple(positions.values())
        self.arity = len(call.inputs)
        self.other_positions = sorted(set(range(self.arity)) - set(self.positions))
        self.other_outputs = [i for i in call.function.array_outputs if i not in positions]
        self.among_results = itemgetter(*self.indices)
        self.among_arguments = itemgetter(*self.positions)

    @classmethod
    def of(cls, call: Call) -> "Feed | None":
        function = call.function
        can_roll_forward = function.is_replayable and not call.executable.spans_processes
        if not (function.is_named and function.is_light and can_roll_forward):
            return None
        positions = {
            source.index: position
            for position, source in enumerate(call.inputs)
            if type(source) is Slot and source.function is function and source.index >= 0
        }
        return cls(call, positions) if len(positions) > 1 else None


class Bundle:
    """Stands in for the slots of the results that a `Feed` names."""

    __slots__ = ("_made", "_refs", "call", "feed", "values")

    def __init__(self, call: Call, feed: Feed, results: Sequence[Any]) -> None:
        self.call, self.feed = call, feed
        self.values: tuple[Any, ...] = feed.among_results(results)
        """Empty once the next call has consumed them."""
        self._refs: tuple[Any, ...] = ()
        self._made: list[list[Slot]] = []

    def let_go_if_among(self, arguments: list[Any]) -> bool:
        values = self.values
        if not values or not all(map(is_, values, self.feed.among_arguments(arguments))):
            return False
        self._refs, self.values = tuple(map(weakref.ref, values)), ()
        self.call.touched = True
        # By now the program has dropped the state before. Its references would busy the collector.
        if (earlier := self.call.fed_by) and not earlier.is_alive():
            earlier._refs = ()
        return True

    def has(self, array: Any) -> bool:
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
