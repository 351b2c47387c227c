"""The numbers to show for each variable, chosen from all that the run observed."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from jaxscope.engine.taps.statistics import Observation, PartialSummary
from jaxscope.engine.taps.tap import Tap, Variable
from jaxscope.model.values import Leaf, Value

Rank = tuple[bool, bool, int]
"""The call that gave birth to a fault wins, then one that was differentiated, then the later."""


@dataclass
class _Entry:
    rank: Rank
    call: int | None
    tallies: dict[Tap, PartialSummary]
    """One for each time that tracing passed the site."""


class ValueTable:
    """Each leaf of a variable has the numbers of one call: the highest in `Rank` that saw it."""

    def __init__(self) -> None:
        self._entries: dict[Variable, dict[tuple[str, bool], _Entry]] = {}
        self._lock = threading.Lock()

    def post(
        self, observations: Iterable[Observation], rank: Rank, call: int | None, pool: bool = True
    ) -> None:
        """Without `pool`, a tap's numbers take the place of those that it already has."""
        with self._lock:
            for tap, is_gradient, tally in observations:
                entries = self._entries.setdefault(tap.binding.variable, {})
                entry = entries.get((tap.path, is_gradient))
                if entry is None or entry.rank < rank:
                    entry = entries[tap.path, is_gradient] = _Entry(rank, call, {})
                if entry.rank == rank:
                    entry.tallies[tap] = (
                        entry.tallies.get(tap, PartialSummary()) + tally if pool else tally
                    )

    def age(self) -> None:
        """Let later numbers take the place of a fault's, which a notebook's user goes on to fix."""
        with self._lock:
            for entries in self._entries.values():
                for entry in entries.values():
                    entry.rank = False, *entry.rank[1:]

    def forget(self, file: str) -> None:
        with self._lock:
            self._entries = {v: e for v, e in self._entries.items() if v.site.span.file != file}

    def magnitude(self, tap: Tap) -> float | None:
        """The largest size that the tapped value was seen to have."""
        with self._lock:
            entry = self._entries.get(tap.binding.variable, {}).get((tap.path, False))
            tally = entry and sum(entry.tallies.values(), PartialSummary())
        return tally.largest if tally and tally.finite else None

    def listed(self) -> list[Value]:
        with self._lock:
            values = [_value(variable, entries) for variable, entries in self._entries.items()]
        return sorted(values, key=lambda v: (v.span.file, v.span.line, v.span.column))


def _value(variable: Variable, entries: dict[tuple[str, bool], _Entry]) -> Value:
    best = max(entries.values(), key=lambda entry: entry.rank)
    binding = next(iter(best.tallies)).binding
    taps: dict[str, list[Tap]] = {}
    for (path, _), entry in entries.items():
        # A function that is called with several kinds of pytree shows only the chosen call's.
        if any(tap.binding.container == binding.container for tap in entry.tallies):
            taps.setdefault(path, []).extend(entry.tallies)
    leaves, whole = [], {False: PartialSummary(), True: PartialSummary()}
    for path in sorted(taps, key=lambda path: taps[path][0].position):
        pooled = {
            kind: sum(entries[path, kind].tallies.values(), PartialSummary())
            if (path, kind) in entries
            else PartialSummary()
            for kind in whole
        }
        whole = {kind: whole[kind] + pooled[kind] for kind in whole}
        summaries = [tally.summary() if tally else None for tally in pooled.values()]
        leaves.append(Leaf(path, _common_type(taps[path]), *summaries))
    site = variable.site
    return Value(
        span=site.span,
        name=site.name,
        role=site.role,
        function=site.function,
        type=binding.container or leaves[0].type,
        value=whole[False].summary() if whole[False] else None,
        grad=whole[True].summary() if whole[True] else None,
        leaves=tuple(leaves) if binding.container else (),
        call=best.call,
        note=variable.note,
    )


def _common_type(taps: list[Tap]) -> str:
    types = {tap.type for tap in taps}
    return types.pop() if len(types) == 1 else taps[0].type.split("[")[0] + "[…]"
