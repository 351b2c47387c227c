"""The record of the calls that span the processes of a job.

Every process makes those calls in the same order, so each has the same record, with its own shards.
The ledger's is of no use for that: when it lets go of a call depends on the clock, and on what this
process reads. So each result has a twin here, which changes only when all processes meet.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.liveness import Input, move_to_host
from jaxscope.engine.watch.records import Call, Slot, Taint, Value


class Report(NamedTuple):
    """What one process tells the others of a result that is not finite."""

    number: int | None
    result: int
    nans: int
    infs: int
    is_state: bool
    is_first_in_state: bool
    is_wanted: bool
    """Otherwise an earlier result is taken to explain it."""


class JointCalls:
    """It changes only with a call or a meeting, so it is the same in every process."""

    def __init__(self) -> None:
        self.sampled: dict[Sites, Call] = {}
        """Each function's first call after the snapshot."""
        self._recent: dict[int, tuple[Call, dict[int, Slot]]] = {}
        """By number, the calls since the last meeting, with their results."""
        self._numbers: dict[int, int] = {}
        self._results: dict[int, Slot] = {}
        self._batches: list[Input] = []

    def __len__(self) -> int:
        return len(self._recent)

    def add(
        self, number: int, call: Call, arguments: list[Value], results: Sequence[jax.Array]
    ) -> None:
        twin = call.with_inputs([self._source(*pair) for pair in zip(call.inputs, arguments)])
        self._batches += [
            (twin.inputs, i) for i, x in enumerate(twin.inputs) if type(x) is ArrayImpl
        ]
        slots = {i: Slot(twin, call.function, i, None, None) for i in call.function.array_outputs}
        for index, slot in slots.items():
            slot.ref, self._results[id(results[index])] = weakref.ref(results[index]), slot
        self._recent[number], self._numbers[call.serial] = (twin, slots), number
        if call.function.sites:
            self.sampled.setdefault(call.function.sites, twin)

    def _source(self, source: Value, argument: Value) -> Value:
        twin = self._results.get(id(argument))
        if twin and twin.ref() is argument:
            twin.is_superseded = True
            return twin
        if type(source) is not Slot:
            return source
        return argument if source.value is None else source.value

    def report(self, slot: Slot) -> Report:
        taint = slot.taint
        assert taint
        counts, roles = (taint.nans, taint.infs), (taint.is_state, taint.is_first_in_state)
        return Report(
            self._numbers.get(taint.call.serial), slot.index, *counts, *roles, bool(slot.call)
        )

    def twin_of(self, report: Report) -> Slot | None:
        known = self._recent.get(report.number or 0)
        return known[1][report.result] if known else None

    def mark(self, report: Report) -> None:
        """Add one process's counts to the twin's."""
        if (twin := self.twin_of(report)) and twin.call:
            state = [twin.index] * report.is_state
            taint = twin.taint = twin.taint or Taint(twin.call.bare(), twin.index, 0, 0, state)
            taint.nans, taint.infs = taint.nans + report.nans, taint.infs + report.infs
            if report.is_first_in_state:
                taint.trend = "first"

    def state(self) -> list[tuple[Slot, jax.Array]]:
        """The results that are alive, and that no snapshot has."""
        alive = ((slot, slot.ref()) for slot in self._results.values() if slot.value is None)
        return [(slot, x) for slot, x in alive if x is not None and not x.is_deleted()]

    def batch_bytes(self) -> int:
        """Since the last meeting. What is passed every time, such as a data set, is left out."""
        batches = [inputs[i] for inputs, i in self._batches]
        uses = Counter(map(id, batches))
        return sum(arrays.local_bytes(x) for x in batches if uses[id(x)] == 1)

    def note_meeting(self, is_before_snapshot: bool) -> None:
        """All results so far have been checked, and examined if need be."""
        for call, slots in self._recent.values():
            for slot in slots.values():
                slot.recipe, slot.call = call, None
        self._results = {key: slot for key, slot in self._results.items() if slot.ref() is not None}
        self._recent, self._numbers = {}, {}
        if is_before_snapshot:
            self.sampled = {}
        else:
            move_to_host(self._batches)
        self._batches = []
