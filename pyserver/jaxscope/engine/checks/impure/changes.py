"""Which of a trace's changes to outside state are still there when it ends."""

from typing import Any

from jaxscope.engine.checks.impure import state
from jaxscope.engine.checks.impure.evidence import Read, Suspect
from jaxscope.engine.checks.impure.locations import Location
from jaxscope.engine.objects import is_a


class Change:
    """Made before a statement that may change a location."""

    def __init__(self, suspect: Suspect, location: Location, is_store: bool) -> None:
        """`is_store` if the location is given a new value, and not changed in place."""
        self.suspect, self.location, self.is_store = suspect, location, is_store
        self.is_of_generator = not is_store and is_a(location.read(), state.GENERATORS)
        self._before = self._snapshot()
        self.tracers_before = state.tracers_in(location.read())

    def has_happened(self) -> bool:
        return self._snapshot() != self._before or bool(self.new_tracers())

    def includes(self, changed: list[int]) -> bool:
        """Whether a change to one of the objects at these addresses would show as this one."""
        return not self.is_store and state.contains(self.location.read(), set(changed))

    def new_tracers(self) -> set[state.Identity]:
        return state.tracers_in(self.location.read()) - self.tracers_before

    def _snapshot(self) -> state.Snapshot:
        return state.snapshot(self.location.read(), through_objects=self.is_store)


class Changes:
    def __init__(self) -> None:
        self.log: list[int] = []
        """The address of each object that has changed, in order."""
        self._open: dict[Any, list[Change]] = {}
        self._lasting: list[tuple[Suspect, Any]] = []

    def add(self, change: Change) -> Suspect:
        """Returns the suspect that stands for all changes to that location."""
        self.log.append(id(change.location.read()))
        changes = self._open.setdefault(change.location.key, [])
        if all(other.suspect.span != change.suspect.span for other in changes):
            changes.append(change)
        return changes[0].suspect

    def settle(self, depth: int) -> None:
        """A trace or a loop has ended. What it has put back as it was is no side effect."""
        for key, changes in list(self._open.items()):
            if changes[0].location.depth >= depth:
                del self._open[key]
                if changes[0].has_happened():
                    self._lasting += [(suspect, key) for suspect in _blamed(changes, depth)]

    def lasting(self, reads: dict[tuple[Any, ...], Read]) -> list[Suspect]:
        flowing = {read.location.key for read in reads.values() if read.flows}
        for suspect, key in self._lasting:
            suspect.flows |= key in flowing
        return [suspect for suspect, _ in self._lasting]


def _blamed(changes: list[Change], depth: int) -> list[Suspect]:
    suspect = changes[0].suspect
    if stored := changes[0].new_tracers():
        culprit = [change for change in changes if not stored <= change.tracers_before][-1].suspect
        return [
            Suspect(
                "tracer",
                culprit.span,
                culprit.subject,
                in_loop=culprit.in_loop,
                stack=culprit.stack,
            )
        ]
    # After `seed(0)` or `total = 0`, what follows is the same in every trace.
    suspect.is_evident &= suspect.kind != "store"
    suspect.others = [change.suspect.span for change in changes[1:]]
    # A loop's body may well hand a shape or a structure to the function around it.
    is_static = suspect.kind == "store" or (suspect.kind == "container" and not suspect.flows)
    return [] if depth and is_static else [suspect]
