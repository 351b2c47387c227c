"""Taking a non-finite result to be like an earlier one from the same place, when time is short."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxscope.engine.watch.records import Call, Slot, Taint

_MAX_COUNTS = 64


@dataclass
class _Place:
    last: Taint
    counts: set[tuple[int, int]] = field(default_factory=set)
    """Of the NaNs and infinities in its results that were examined."""


class Precedents:
    def __init__(self, line_of: Callable[[Call], Any]) -> None:
        self._line_of = line_of
        self._places: dict[Any, _Place] = {}

    def likeness(self, slot: Slot) -> Any:
        assert slot.taint
        call, function = slot.taint.call, slot.function
        where = function.definition if function.is_named else self._line_of(call)
        how = slot.read or slot.failed_test, slot.read_at, bool(function.sinks)
        return function.name, where, slot.index, bool(slot.taint.nans), how

    def note(self, slot: Slot) -> None:
        taint = slot.taint
        assert taint
        place = self._places.setdefault(self.likeness(slot), _Place(taint))
        place.last = taint
        if len(place.counts) < _MAX_COUNTS:
            place.counts.add((taint.nans, taint.infs))

    def of(self, slot: Slot) -> tuple[Taint, bool] | None:
        """Its precedent, and whether that can be relied on.

        A count that is new has none: a computed NaN may have joined those that mark missing data.
        """
        taint = slot.taint
        assert taint
        place, counts = self._places.get(self.likeness(slot)), (taint.nans, taint.infs)
        if place is None or taint.breaks_pace:
            return None
        # A state's count drifts as a buffer fills, and its pace tells more.
        if counts not in place.counts and len(place.counts) < _MAX_COUNTS and not taint.is_state:
            return None
        # A computed NaN may also stand just where a marker would.
        return place.last, place.counts == {counts} and (taint.is_state or not taint.nans)
