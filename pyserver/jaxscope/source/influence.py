"""What an edit can reach, going by names alone. It errs on the side of saying that it can."""

from collections.abc import Collection, Iterable

from jaxscope.model.findings import Span
from jaxscope.source.changes import Changes, Owner, Unit
from jaxscope.source.functions import LAMBDA

Place = tuple[str, Owner]
"""A file, and a scope in it."""


def stale_names(edits: Changes) -> set[str]:
    """The variables whose values may differ now. Editing a function's body does not make the
    function stale, since it is taken from the new source anyway, but it does its results."""
    stale: dict[Place, set[str]] = {}
    affected: set[str] = set()
    pending = [change.unit for change in edits.changes]
    waiting = list(edits.units)
    while pending:
        for unit in pending:
            stale.setdefault(_place(unit), set()).update(unit.binds)
            affected.update(unit.owner, () if unit.locals else unit.binds)
        affected.discard(LAMBDA)
        pending = [unit for unit in waiting if _reads_any(unit, affected, stale)]
        waiting = [unit for unit in waiting if unit not in pending]
    # Only a function that has others inside it has variables that a capture can hold.
    enclosing = {(unit.span.file, unit.owner[:-1]) for unit in edits.units if unit.owner}
    kept = (names for place, names in stale.items() if place in enclosing or not place[1])
    return set().union(*kept)


def _reads_any(unit: Unit, affected: set[str], stale: dict[Place, set[str]]) -> bool:
    file, owner = _place(unit)
    scopes = (stale.get((file, owner[:depth]), ()) for depth in range(1, len(owner) + 1))
    return not unit.reads.isdisjoint(affected) or any(not unit.reads.isdisjoint(s) for s in scopes)


def _place(unit: Unit) -> Place:
    return unit.span.file, unit.owner


class Sources:
    """The code that a call's callable and arguments come from."""

    def __init__(self, units: list[Unit], stack: Iterable[Span], ran: Collection[Span]) -> None:
        """`stack` has the lines that lead to the call, and `ran` what a replay of it ran."""
        self._units = units
        self._call = [unit for span in stack for unit in units if _covers(unit, span)]
        self._drivers = {_place(unit) for unit in self._call if unit.owner[-1:] != (LAMBDA,)}
        self._entered = {u.owner[-1] for u in units if u.locals and u.start in ran} - {LAMBDA}

    def makes_the_call(self, unit: Unit) -> bool:
        return any(u.start == unit.start for u in self._call) and unit.owner[-1:] != (LAMBDA,)

    def feeding(self, also: Iterable[str] = ()) -> set[str]:
        """The names that the call's statement and the names in `also` are computed from.

        A function that the replay ran is left out unless it is called on the way, as a model is
        when it is initialised.
        """
        drivers = {name for _, owner in self._drivers for name in owner}
        names = {name for unit in self._call for name in unit.reads} - self._entered
        names = (names - drivers) | set(also)
        waiting = [unit for unit in self._units if unit not in self._call]
        while pending := [unit for unit in waiting if self.feeds(unit, names)]:
            waiting = [unit for unit in waiting if unit not in pending]
            for unit in pending:
                is_inside = bool(unit.locals) and _place(unit) not in self._drivers
                reads = unit.reads - unit.locals if is_inside else unit.reads
                names |= reads - (self._entered - unit.calls) - drivers
        return names

    def feeds(self, unit: Unit, names: set[str]) -> bool:
        if not unit.owner or _place(unit) in self._drivers:
            return not unit.binds.isdisjoint(names)
        if unit.owner[-1] == LAMBDA:
            return False
        # A method is reached through its class, and a nested function only by its own name.
        if unit.owner[-1] in self._entered and len(unit.owner) > 1 and not self._is_method(unit):
            return unit.owner[-1] in names
        return not names.isdisjoint(unit.owner)

    def _is_method(self, unit: Unit) -> bool:
        return any(
            other.defines == unit.owner[-1] and other.owner == unit.owner[:-1] and not other.locals
            for other in self._units
            if other.span.file == unit.span.file
        )


def _covers(unit: Unit, span: Span) -> bool:
    lines = range(unit.span.line, (unit.span.end_line or 0) + 1)
    return unit.span.file == span.file and span.line in lines and not unit.defines
