"""Checking, as a compiled function is called, that what its trace read still holds."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter

from jaxscope.engine.checks.impure import child, reads, state, wording
from jaxscope.engine.checks.impure.evidence import Read
from jaxscope.engine.checks.impure.listing import Difference, Listing, list_jaxpr
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.jax_internals.traces import Traced
from jaxscope.model.findings import Finding, Span

_FREE_CALLS = 100
_SHARE_OF_TIME = 0.02
_FREE_RETRACES = 16


class Staleness:
    def __init__(
        self,
        watched: list[Read],
        function: str,
        baseline: Listing | None = None,
        repeat: Callable[[], Traced] | None = None,
        seconds: float = 0,
    ) -> None:
        """With a `baseline` and a way to `repeat` the trace, a change is put to the test."""
        # What the trace itself has changed is a side effect or a memo, and is judged as one.
        self._reads = [replace(read) for read in watched if self._look(read) == read.seen]
        self._function, self._baseline, self._repeat = function, baseline, repeat
        self._seconds = seconds
        self._calls, self._next_check = 0, 0.0
        self._changes: Counter[Read] = Counter()

    def check(self, caller: Callable[[], Span | None]) -> Finding | None:
        self._calls += 1
        started = perf_counter()
        if not self._reads or (self._calls > _FREE_CALLS and started < self._next_check):
            return None
        changed = {r: now for r in self._reads if (now := self._look(r)) and now != r.seen}
        self._next_check = started + (perf_counter() - started) / _SHARE_OF_TIME
        return self._judge(changed, caller) if changed else None

    def _look(self, read: Read) -> state.Snapshot | None:
        value = read.place.read()
        return None if value is state.MISSING else reads.look(value, read.aspect)

    def _judge(
        self, changed: dict[Read, state.Snapshot], caller: Callable[[], Span | None]
    ) -> Finding | None:
        plain = [
            read
            for read, now in changed.items()
            if read.flows and reads.is_plainly_other(read, read.place.read(), now)
        ]
        for read, now in changed.items():
            read.seen = now
        self._changes.update(changed.keys())
        if not any(_is_due(self._changes[read], read.flows) for read in changed):
            return None
        try:
            difference = self._retrace(changed)
            # A number is a likelier cause than the object that holds it.
            culprits = sorted(changed, key=lambda r: (not r.flows, r not in plain, len(r.seen)))
            culprits = [r for r in culprits if r.flows or r is culprits[0]] if difference else []
        except child.NoAnswer as reason:
            self._baseline, difference = None, None
            culprits = sorted(plain, key=lambda read: len(read.seen))
            # With no reason, no trace was tried, which was explained when it was first traced.
            if not culprits and str(reason):
                return wording.unconfirmed(next(iter(changed)), self._function, str(reason))
        if not culprits:
            return None
        # From now on every trace would differ, and could not say which change is to blame.
        self._baseline = None
        self._reads = [read for read in self._reads if read not in changed]
        value = culprits[0].place.read()
        return wording.stale(culprits, value, self._function, caller(), difference)

    def _retrace(self, changed: Iterable[Read]) -> Difference | None:
        baseline, repeat = self._baseline, self._repeat
        if baseline is None or repeat is None or child.obstacle():
            raise child.NoAnswer

        def compare() -> Difference | None:
            for read in changed:
                for array in state.numpy_arrays_in(read.place.read()):
                    traces.convert_anew(array)
            with traces.past_the_caches(1):
                difference = baseline.difference(list_jaxpr(repeat()))
            return difference and replace(difference, traceback=None)

        return child.in_child(compare, self._seconds)


def _is_due(changes: int, flows: bool) -> bool:
    """A step number that is only logged changes for ever, so it is tried ever more seldom."""
    interval = 1 if changes < _FREE_RETRACES else 2 ** (changes.bit_length() - 3)
    return changes % interval == 0 if flows else changes == 1
