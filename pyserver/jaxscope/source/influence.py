"""What an edit can reach, going by names alone. It errs on the side of saying that it can."""

from collections.abc import Collection, Iterable

from jaxscope.model.findings import Span
from jaxscope.source.changes import ScopePath, SourceChanges, Unit
from jaxscope.source.functions import LAMBDA

_Scope = tuple[str, ScopePath]
"""A file, and a scope in it."""


def stale_names(edits: SourceChanges) -> set[str]:
    """The variables whose values may differ now.

    Editing a function's body makes its results stale. The function itself is not, since it is
    taken from the new source in any case.
    """
    stale: dict[_Scope, set[str]] = {}
    affected: set[str] = set()
    pending, waiting = {change.unit for change in edits.changes}, set(edits.units)
    while pending:
        for unit in pending:
            stale.setdefault((unit.span.file, unit.owner), set()).update(unit.binds)
            is_local = unit.locals and not unit.is_in_lambda
            affected.update(unit.owner, () if is_local else unit.binds)
        pending = {unit for unit in waiting if _reads_any(unit, affected, stale)}
        waiting -= pending
    # Only a function that has others inside it has variables that a capture can hold.
    enclosing = {(unit.span.file, unit.owner[:-1]) for unit in edits.units}
    return set().union(*(names for place, names in stale.items() if place in enclosing))


def _reads_any(unit: Unit, affected: set[str], stale: dict[_Scope, set[str]]) -> bool:
    depths = range(1, len(unit.owner) + 1)
    scopes = (stale.get((unit.span.file, unit.owner[:depth]), ()) for depth in depths)
    return not all(map(unit.reads.isdisjoint, (affected, *scopes)))


class Sources:
    """The code that a call's callable and arguments come from."""

    def __init__(
        self, units: list[Unit], stack: Iterable[Span], ran: Collection[Span], kept: Iterable[str]
    ) -> None:
        """`stack` has the lines that lead to the call, `ran` what a replay of it ran, and `kept`
        the stale names that it took from the capture all the same."""
        self._ran = ran
        call = {unit for span in stack for unit in units if _covers(unit, span)}
        self._call = {unit.start for unit in call}
        self._drivers = {_place(unit) for unit in call}
        self._entered = {u.owner[-1] for u in units if u.locals and u.start in ran}
        self._methods = {(*u.owner, u.defines) for u in units if u.defines and not u.locals}
        drivers = {name for _, owner in self._drivers for name in owner}
        self._names = {name for unit in call for name in unit.reads} - self._entered - drivers
        self._names.update(kept)
        waiting = {unit for unit in units if unit not in call and not unit.is_in_lambda}
        while pending := set(filter(self.feeds, waiting)):
            waiting -= pending
            for unit in pending:
                reads = unit.reads if self._is_outside(unit) else unit.reads - unit.locals
                # A function that the replay ran counts only if it is also called on the way, as
                # a model is when it is initialised.
                self._names |= reads - (self._entered - unit.calls) - drivers

    def feeds(self, unit: Unit) -> bool:
        if unit.start in self._call and not unit.is_in_lambda:
            return True
        if self._is_outside(unit):
            is_the_call = unit.is_in_lambda and unit.start in self._ran
            return not is_the_call and not unit.binds.isdisjoint(self._names)
        owner = _place(unit)[1]
        # A method is reached through its class, and a nested function only by its own name.
        if owner[-1] in self._entered and owner not in self._methods:
            return owner[-1] in self._names
        return not self._names.isdisjoint(owner)

    def _is_outside(self, unit: Unit) -> bool:
        """Whether it is at the top level, or in one of the functions that led to the call."""
        place = _place(unit)
        return not place[1] or place in self._drivers


def _place(unit: Unit) -> _Scope:
    return unit.span.file, tuple(name for name in unit.owner if name != LAMBDA)


def _covers(unit: Unit, span: Span) -> bool:
    is_there = unit.span.file == span.file and unit.span.line <= span.line
    return is_there and span.line <= (unit.span.end_line or 0) and not unit.defines
