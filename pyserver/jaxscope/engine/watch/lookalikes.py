"""Taking a non-finite result to be like an earlier one from the same place, when time is short."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxscope.engine.project import Project
from jaxscope.engine.watch import intent
from jaxscope.engine.watch.records import Function, Slot, StandIn, Taint
from jaxscope.engine.watch.unexplained import span_of

_MAX_COUNTS = 64


@dataclass
class _Place:
    last: Taint
    counts: set[tuple[int, int]] = field(default_factory=set)
    """Of the NaNs and infinities in its results that were examined."""


class Lookalikes:
    """Only a result that was itself examined, or that waits for room to be, stands in for later
    ones from its place."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._deferred: dict[Hashable, Slot] = {}
        self.restart()

    def restart(self) -> None:
        self._places: dict[Hashable, _Place] = {}
        self._seen: set[tuple[Function, int]] = set()

    def note_examined(self, slot: Slot) -> None:
        taint = slot.taint
        assert taint
        place = self._places.setdefault(self._place_of(slot), _Place(taint))
        place.last = taint
        if len(place.counts) < _MAX_COUNTS:
            place.counts.add((taint.nans, taint.infs))
        self._seen.add((slot.function, slot.index))

    def has_seen(self, slot: Slot) -> bool:
        """Whether an earlier NaN in this result of its function was examined."""
        return (slot.function, slot.index) in self._seen

    def presume(self, slot: Slot) -> bool:
        """Give it a stand-in if it has a lookalike. Returns True if that may hide a fault.

        A count that is new has none: a computed NaN may have joined those that mark missing data.
        """
        taint = slot.taint
        assert taint
        place, counts = self._places.get(self._place_of(slot)), (taint.nans, taint.infs)
        if place is None or taint.trend in ("higher", "slower"):
            return False
        # A state's count drifts as a buffer fills, and its trend tells more.
        if counts not in place.counts and len(place.counts) < _MAX_COUNTS and not taint.is_state:
            return False
        slot.explain(StandIn(place.last, is_presumed=True))
        # A computed NaN may also stand just where a marker would.
        is_sure = place.counts == {counts} and (taint.is_state or not taint.nans)
        is_out = slot.reading.is_read or taint.is_state
        return is_out and not is_sure and not intent.passed_over(slot, self._project)

    def defer(self, slot: Slot) -> None:
        """Each holds its history, so the first from a place stands for the later ones."""
        first = self._deferred.setdefault(self._place_of(slot), slot)
        if first is not slot and first.taint and slot.call:
            slot.explain(StandIn(first.taint))
            if slot.reading.is_read:
                first.reading = first.reading._replace(is_read=True)

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def take_deferred(self) -> list[Slot]:
        slots, self._deferred = list(self._deferred.values()), {}
        return slots

    def _place_of(self, slot: Slot) -> Hashable:
        assert slot.taint
        call, function = slot.taint.call, slot.function
        where = function.definition if function.is_named else span_of(call, self._project)
        how = slot.reading.is_seen, slot.reading.places, bool(function.sinks)
        return function.name, where, slot.index, bool(slot.taint.nans), how
