"""Checking, as a compiled function is called, that what its trace read still holds."""

from collections import Counter
from dataclasses import dataclass, replace
from time import perf_counter

from jaxscope.engine.checks.impure import reads, state, wording
from jaxscope.engine.checks.impure.copying import Copy
from jaxscope.engine.checks.impure.evidence import Read
from jaxscope.engine.checks.impure.jaxpr_diff import Difference, JaxprSummary
from jaxscope.engine.checks.impure.worker import Answer
from jaxscope.model.findings import Finding, Span

_FREE_CALLS = 100
_SHARE_OF_TIME = 0.02
_FREE_RETRACES = 16


@dataclass(frozen=True)
class Changed:
    """The reads whose values one call found changed, each with the new value if it is short."""

    spellings: dict[Read, str | None]
    evident: list[Read]
    """Those that are a fault even if no second trace can confirm it."""


class Staleness:
    """`changes` runs on the program's thread, and `judge` later, on another."""

    def __init__(self, watched: list[Read], function: str) -> None:
        # What the trace itself has changed is a side effect or a memo, and is judged as one.
        now = {read: reads.look_again(read) for read in watched}
        self._reads = [replace(read) for read in watched if now[read] == read.seen]
        # A built-in is not found again, and is not watched.
        self.has_changed_itself = any(now[read] not in (None, read.seen) for read in watched)
        self.baseline: JaxprSummary | None = None
        """What tracing gives while nothing changes. With none, a change is not put to the test."""
        self._function = function
        self._blamed: set[Read] = set()
        self._calls, self._next_check = 0, 0.0
        self._changes: Counter[Read] = Counter()

    def changes(self) -> Changed | None:
        """Since the last call, if they are worth judging."""
        self._calls += 1
        started = perf_counter()
        if not self._reads or (self._calls > _FREE_CALLS and started < self._next_check):
            return None
        watched = (read for read in self._reads if read not in self._blamed)
        changed = {r: now for r in watched if (now := reads.look_again(r)) and now != r.seen}
        self._next_check = started + (perf_counter() - started) / _SHARE_OF_TIME
        evident = [r for r, now in changed.items() if r.flows and reads.is_evident(r, now)]
        for read, now in changed.items():
            read.seen = now
        self._changes.update(changed.keys())
        if not any(_is_due(self._changes[read], read.flows) for read in changed):
            return None
        return Changed({read: reads.spell(read.location.read()) for read in changed}, evident)

    def judge(
        self, changed: Changed, answer: Answer, is_exact: bool, call: Span | None
    ) -> Finding | None:
        """`answer` is that of a trace with the new values, of a copy that may not be exact."""
        suspects = [read for read in changed.spellings if read not in self._blamed]
        difference: Difference | None = None
        if isinstance(answer, JaxprSummary) and self.baseline:
            if (difference := self.baseline.difference(answer)) is None:
                return None
            if not is_exact:
                difference, answer = None, wording.NOT_EXACT
        # A number is a likelier cause than the object that holds it.
        suspects.sort(key=lambda r: (not r.flows, r not in changed.evident, len(r.seen)))
        if difference:
            culprits = [read for read in suspects if read.flows or read is suspects[0]]
        else:
            culprits = [read for read in suspects if read in changed.evident]
        if culprits:
            # From now on every trace would differ, and could not say which change is to blame.
            self.baseline = None
            self._blamed.update(suspects)
            now = changed.spellings[culprits[0]]
            return wording.stale(culprits, now, self._function, call, difference)
        # With no reason, no trace was tried, which was explained when it was first traced.
        if suspects and answer and isinstance(answer, str):
            self.baseline = None
            return wording.unconfirmed(suspects[0], self._function, answer)
        return None


def is_in(copy: Copy, changed: Changed) -> bool:
    """Whether a trace of the copy would see the new values."""
    return all(
        read.location.key[0] in copy.copied
        and not state.contains(read.location.read(), copy.abridged, through_objects=True)
        for read in changed.spellings
    )


def _is_due(changes: int, flows: bool) -> bool:
    """A step number that is only logged changes for ever, so it is tried ever more seldom."""
    interval = 1 if changes < _FREE_RETRACES else 2 ** (changes.bit_length() - 3)
    return changes % interval == 0 if flows else changes == 1
