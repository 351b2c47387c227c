"""Sparing the examiner the non-finite results that an earlier one will explain."""

import weakref
from collections.abc import Iterable
from typing import Any

from jaxscope.engine.watch.records import Call, Function, Slot, Taint

_MAX_QUEUED_PER_PLACE = 4
_MAX_NEWS_PER_PLACE = 4
"""A NaN that spreads by itself has more elements at every check."""


class Lineage:
    """Runs on the checker's thread."""

    def __init__(self) -> None:
        self._queued: list[Taint] = []
        self._records: weakref.WeakKeyDictionary[Function, dict[int, list[int]]]
        self._records = weakref.WeakKeyDictionary()
        """For each result of a function, the counts of NaNs that were the highest in their day."""

    def note_queued(self, slots: list[Slot]) -> None:
        self._queued += [slot.taint for slot in slots if slot.taint]

    def trace(self, slots: list[Slot]) -> None:
        """Give each of a window's tainted results an ancestor that stands for it, or its age."""
        self._queued = [taint for taint in self._queued if taint.is_queued and not taint.ancestor]
        queued_at: dict[Any, list[Taint]] = {}
        for taint in self._queued:
            queued_at.setdefault(_place(taint), []).append(taint)
        for slot, taint, ancestors in _with_ancestors(slots):
            if taint.nans and (taint.is_state or slot.function.is_named):
                records = self._records.setdefault(slot.function, {}).setdefault(taint.index, [])
                taint.is_first_in_state = taint.is_state and not records
                limit = _MAX_NEWS_PER_PLACE if slot.function.is_light else 1
                taint.is_news = taint.nans > max(records, default=0) and len(records) < limit
                records += [taint.nans] * taint.is_news
            if _follow_reported(slot, taint, ancestors):
                continue
            _measure_pace(taint, ancestors)
            # What is queued may turn out to be a placeholder, so it stands only for its like.
            alike = queued_at.get(_place(taint))
            is_awaited = alike and any(a.root.is_queued and a.nans for a in ancestors)
            if alike and is_awaited and not taint.breaks_pace and _is_repeat(taint, alike):
                taint.ancestor, slot.call = alike[-1], None
                continue
            for earlier in ancestors:
                if not earlier.root.is_examined and earlier.call.serial < taint.call.serial:
                    taint.age = max(taint.age, earlier.age + (earlier.check != taint.check))


def follow_reported(slots: list[Slot]) -> None:
    """What descends from a fault that is already known is not examined again."""
    for slot, taint, ancestors in _with_ancestors(slots):
        _follow_reported(slot, taint, ancestors)


def _follow_reported(slot: Slot, taint: Taint, ancestors: Iterable[Taint]) -> bool:
    for earlier in ancestors:
        if not earlier.root.is_examined:
            taint.likely_ancestor = taint.likely_ancestor or earlier.root.likely_ancestor
        if earlier.root.is_reported and (earlier.nans or not taint.nans):
            if taint.is_news:
                taint.likely_ancestor = earlier.root
                return False
            taint.ancestor, slot.call = earlier.root, None
            return True
    return False


def _measure_pace(taint: Taint, ancestors: Iterable[Taint]) -> None:
    """A buffer of placeholders fills at a steady pace, which a NaN that is written to it breaks."""
    place = _place(taint)
    before = [a for a in ancestors if a.index == taint.index and _place(a) == place]
    last = max(before, key=lambda earlier: earlier.call.serial, default=None)
    if last and (calls := (taint.call.number or 0) - (last.call.number or 0)) > 0:
        pace, slowest = (last.nans - taint.nans) / calls, last.pace
        # Only a new low counts, so that a buffer that fills unevenly costs few examinations.
        taint.pace = pace if pace >= 0 and (slowest is None or pace < slowest) else slowest
        is_slower = slowest is not None and taint.pace != slowest
        taint.breaks_pace = is_slower or (last.check == taint.check and last.breaks_pace)


def _is_repeat(taint: Taint, alike: list[Taint]) -> bool:
    """Each one that waits holds its history, so a count that keeps growing must not wait."""
    return taint.nans <= alike[-1].nans or len(alike) >= _MAX_QUEUED_PER_PLACE


def _place(taint: Taint) -> Any:
    function = taint.call.function
    where = None if function.is_named else hash(taint.call.source.traceback)
    return function, where, taint.index, bool(taint.nans)


def _with_ancestors(slots: list[Slot]) -> list[tuple[Slot, Taint, Iterable[Taint]]]:
    """The nearest tainted ones, looking through results that were never checked."""
    wanted = [(slot, slot.taint, call) for slot in slots if (call := slot.call) and slot.taint]
    ancestors: dict[Call, dict[Taint, None]] = {}
    parents: dict[Call, set[Call]] = {}
    pending = [call for _, _, call in wanted]
    while pending:
        if (call := pending.pop()) not in parents:
            sources = [source for source in call.inputs if type(source) is Slot]
            ancestors[call] = {source.taint: None for source in sources if source.taint}
            parents[call] = {parent for s in sources if not s.taint and (parent := s.call)}
            pending += parents[call]
    for call in sorted(parents, key=lambda call: call.serial):
        for parent in parents[call]:
            ancestors[call] |= ancestors[parent]
    return [(slot, taint, ancestors[call]) for slot, taint, call in wanted]
