"""Sparing the examiner the non-finite results that an ancestor will explain."""

import weakref
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from jaxscope.engine.watch.records import Call, Function, Slot, StandIn, Taint

MAX_AGE = 2
"""An unexplained result holds its whole history, so after this many windows it is examined."""
MAX_RISES = 4
"""So often, a place's count of NaNs may be examined again for having risen. A NaN that spreads by
itself has more elements at every check, and each result that waits holds its history."""


@dataclass
class _Descent:
    """What a result takes over from its nearest tainted ancestors."""

    age: int = 0
    """How many checks ago its unexplained ancestors go back."""
    pace: float | None = None
    """The fewest NaNs that its place has lost for each call, between two checks."""


class Lineage:
    """A result is given a stand-in only if it descends from a reported or a queued one, and its
    count of NaNs tells nothing new. All of it is the checker's."""

    def __init__(self) -> None:
        self._queued: dict[Taint, None] = {}
        self._descents: weakref.WeakKeyDictionary[Taint, _Descent] = weakref.WeakKeyDictionary()
        self._highs: weakref.WeakKeyDictionary[Function, dict[int, list[int]]]
        self._highs = weakref.WeakKeyDictionary()
        """For each result of a function, the counts of NaNs that were the highest in their day."""

    def note_queued(self, slots: Iterable[Slot]) -> None:
        """These may stand in for their like, until they are examined."""
        self._queued.update((slot.taint, None) for slot in slots if slot.taint)

    def is_overdue(self, taint: Taint) -> bool:
        return taint in self._descents and self._descents[taint].age >= MAX_AGE

    def trace(self, slots: list[Slot]) -> None:
        """Give each of a window's tainted results, in order, its trend and any stand-in."""
        self._queued = {taint: None for taint in self._queued if taint.verdict.explanation is None}
        queued_at: dict[Hashable, list[Taint]] = {}
        for taint in self._queued:
            queued_at.setdefault(_place(taint), []).append(taint)
        window = {slot.taint for slot in slots if slot.taint}
        for slot, taint, ancestors in _with_ancestors(slots):
            self._note_high(taint)
            if _follow_reported(slot, taint, ancestors):
                continue
            descent = self._descents[taint] = _Descent()
            self._note_pace(taint, ancestors, window)
            # What is queued may turn out to be a placeholder, so it stands only for its like.
            alike = queued_at.get(_place(taint))
            is_awaited = alike and any(a.root in self._queued and a.nans for a in ancestors)
            if alike and is_awaited and _is_repeat(taint, alike):
                slot.explain(StandIn(alike[-1]))
                continue
            for earlier in ancestors:
                if not earlier.is_examined and earlier.call.serial < taint.call.serial:
                    age = self._descent(earlier).age + (earlier not in window)
                    descent.age = max(descent.age, age)

    def _descent(self, taint: Taint) -> _Descent:
        return self._descents.get(taint) or _Descent()

    def _note_high(self, taint: Taint) -> None:
        function = taint.call.function
        if taint.nans and (taint.is_state or function.is_named):
            highs = self._highs.setdefault(function, {}).setdefault(taint.index, [])
            limit = MAX_RISES if function.is_light else 1
            if taint.nans > max(highs, default=0) and len(highs) < limit:
                taint.trend = "higher" if highs else "first"
                highs.append(taint.nans)

    def _note_pace(self, taint: Taint, ancestors: Iterable[Taint], window: set[Taint]) -> None:
        """A buffer of placeholders fills at a steady pace, which a NaN written to it breaks."""
        place = _place(taint)
        before = [a for a in ancestors if a.index == taint.index and _place(a) == place]
        last = max(before, key=lambda earlier: earlier.call.serial, default=None)
        if last and (calls := (taint.call.number or 0) - (last.call.number or 0)) > 0:
            pace, slowest = (last.nans - taint.nans) / calls, self._descent(last).pace
            # Only a new low counts, so that a buffer that fills unevenly costs few examinations.
            is_low = pace >= 0 and (slowest is None or pace < slowest)
            self._descents[taint].pace = pace if is_low else slowest
            if (is_low and slowest is not None) or (last in window and last.trend == "slower"):
                taint.trend = "slower"


def follow_reported(slots: list[Slot]) -> None:
    """What descends from a fault that is already known is not examined again."""
    for slot, taint, ancestors in _with_ancestors(slots):
        _follow_reported(slot, taint, ancestors)


def _follow_reported(slot: Slot, taint: Taint, ancestors: Iterable[Taint]) -> bool:
    verdict = taint.verdict
    for earlier in ancestors:
        if not earlier.is_examined:
            verdict.fallback = verdict.fallback or earlier.root.verdict.fallback
        if earlier.is_reported and (earlier.nans or not taint.nans):
            if taint.trend:
                verdict.fallback = earlier.root
                return False
            slot.explain(StandIn(earlier.root))
            return True
    return False


def _is_repeat(taint: Taint, alike: list[Taint]) -> bool:
    has_risen = taint.nans > alike[-1].nans and len(alike) < MAX_RISES
    return not has_risen and taint.trend != "slower"


def _place(taint: Taint) -> Hashable:
    function = taint.call.function
    where = None if function.is_named else hash(taint.call.source.traceback)
    return function, where, taint.index, bool(taint.nans)


def _with_ancestors(slots: list[Slot]) -> list[tuple[Slot, Taint, Collection[Taint]]]:
    """The nearest tainted ones, looking through results that were never checked."""
    wanted = [(slot, slot.taint, call) for slot in slots if (call := slot.call) and slot.taint]
    ancestors: dict[Call, dict[Taint, None]] = {}
    parents: dict[Call, set[Call]] = {}
    pending = [call for _, _, call in wanted]
    while pending:
        if (call := pending.pop()) not in parents:
            sources = call.sources
            ancestors[call] = {source.taint: None for source in sources if source.taint}
            parents[call] = {parent for s in sources if not s.taint and (parent := s.call)}
            pending += parents[call]
    for call in sorted(parents, key=lambda call: call.serial):
        for parent in parents[call]:
            ancestors[call] |= ancestors[parent]
    return [(slot, taint, ancestors[call]) for slot, taint, call in wanted]
