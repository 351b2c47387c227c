"""Examining the calls that span the processes of a `jax.distributed` job.

Every process makes those calls in the same order, so each keeps the same record of them, with its
own shards. At calls that they have agreed on they meet, and say which results are not finite. All
then run the same examination, while their programs stand still.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxscope.engine import guard
from jaxscope.engine.compat.calls import ArrayImpl
from jaxscope.engine.compat.distributed import Peers
from jaxscope.engine.ir.memory import NoRoom
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.large_states import CHECK_SHARE, move_to_host
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Slot, Taint
from jaxscope.engine.watch.resources import progress
from jaxscope.engine.watch.samples import Samples

MEETING_SECONDS, VOTE_SECONDS = 30.0, 120.0
"""How long a process waits for the others. Before a vote, each has a program to compile."""
_FIRST_STRIDE, _MAX_GROWTH, _MAX_MISSED = 4, 4, 3
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _INTERVAL_SHARE = 2.0, 30.0, 0.05
_NOT_MET = "the job's other processes did not come to examine it, or made other calls"


class Job:
    def __init__(
        self,
        peers: Peers,
        ledger: Ledger,
        examiner: Examiner,
        faults: Faults,
        samples: Samples,
        check_all: Callable[[], bool],
    ) -> None:
        """`check_all` has every call so far checked, and says whether that was done in time."""
        self._peers, self._ledger, self._examiner = peers, ledger, examiner
        self._faults, self._samples, self._check_all = faults, samples, check_all
        self._count, self._stride, self._missed = 0, _FIRST_STRIDE, 0
        self._next_meeting = _FIRST_STRIDE
        self._started = self._met = time.monotonic()
        self._recent: dict[int, tuple[Call, dict[int, Slot]]] = {}
        """By number, the calls since the last meeting, with their results."""
        self._numbers: dict[int, int] = {}
        self._results: dict[int, Slot] = {}
        self._sampled: dict[Any, Call] = {}
        """Each function's first call after the snapshot."""
        self._batches: list[tuple[list[Any], int]] = []
        self._batch_bytes = 0
        self._tainted: list[Slot] = []
        """The ledger's own slots. The others here are twins, which no other thread changes."""
        self._deferred: list[tuple[Slot, Slot | None]] = []
        self.is_over = False

    def note_call(self, call: Call, arguments: list[Any], results: Sequence[Any]) -> None:
        self._count += 1
        if self.is_over or self._deferred:
            return
        twin = call.with_inputs([self._source(*pair) for pair in zip(call.inputs, arguments)])
        self._batches += [
            (twin.inputs, i) for i, x in enumerate(twin.inputs) if type(x) is ArrayImpl
        ]
        slots = {}
        for index in call.function.array_outputs:
            slot = self._results[id(results[index])] = slots[index] = Slot(
                twin, call.function, index, None, None
            )
            slot.ref = weakref.ref(results[index])
        self._recent[self._count], self._numbers[call.serial] = (twin, slots), self._count
        if call.function.sites:
            self._sampled.setdefault(call.function.sites, twin)
        if self._count >= self._next_meeting:
            del twin, slots
            with guard.guarded("examining with the job's other processes"):
                self.meet(is_last=False)

    def _source(self, source: Any, argument: Any) -> Any:
        twin = self._results.get(id(argument))
        if twin and twin.ref() is argument:
            twin.is_superseded = True
            return twin
        if type(source) is not Slot:
            return source
        return argument if source.value is None else source.value

    def note_tainted(self, slots: list[Slot]) -> None:
        """On the checker's thread."""
        self._tainted += [slot for slot in slots if is_joint(slot)]

    def meet(self, is_last: bool, patience: float = MEETING_SECONDS) -> None:
        """On the program's thread, between two calls."""
        if self.is_over or not self._count:
            return
        with self._ledger.turns.waiting():
            is_checked = self._check_all()
            own, self._tainted = [slot for slot in self._tainted if slot.call], []
            own = [slot for slot in own if not self._faults.can_presume([slot])]
            told = self._peers.exchange(self._news(own, is_last, is_checked), patience)
            if told is None or any(
                news["at"] != told[0]["at"] or not news["is_checked"] for news in told
            ):
                self._miss(own, is_final=is_last or told is not None)
                return
            pairs = self._deferred + self._twins(own, told)
            samples = is_last or all(news["samples"] for news in told)
            if pairs or (samples and self._sampled):
                self.is_over |= not self._examiner.wait_for(
                    partial(self._examine, pairs, samples, is_last)
                )
            self.is_over |= is_last
            if not self.is_over and not self._deferred:
                self._go_on(told)

    def _news(self, own: list[Slot], is_last: bool, is_checked: bool) -> dict[str, Any]:
        large, now = self._ledger.large, time.monotonic()
        state = sum(arrays.local_bytes(array) for _, array in self._state())
        batches = {
            id(x): arrays.local_bytes(x)
            for inputs, i in self._batches
            if type(x := inputs[i]) is ArrayImpl
        }
        interval = min(_INTERVAL_SHARE * (now - self._started), _MAX_INTERVAL_SECONDS)
        interval = max(interval, _MIN_INTERVAL_SECONDS, large.check_seconds / CHECK_SHARE)
        # What is passed every time, such as a data set, is the program's.
        fresh = sum(batches.values()) - max(batches.values(), default=0)
        self._batch_bytes += fresh
        growth = min(
            _MAX_GROWTH, interval / (now - self._met), self._ledger.max_window_bytes / (fresh or 1)
        )
        taints = [(slot, taint) for slot in own if (taint := slot.taint)]
        return {
            "at": [self._count, is_last],
            "is_checked": is_checked,
            "stride": max(1, int(self._stride * growth)),
            "snapshot": large.is_due(state, self._batch_bytes),
            "samples": self._samples.can_afford(list(self._sampled.values())),
            "tainted": [
                [
                    self._numbers.get(t.call.serial),
                    slot.index,
                    t.nans,
                    t.infs,
                    t.is_state,
                    t.is_first_in_state,
                ]
                for slot, t in taints
            ],
        }

    def _twins(self, own: list[Slot], told: list[Any]) -> list[tuple[Slot, Slot | None]]:
        """Each result that some process found not finite, with this one's slot if it did too."""
        mine = {(self._numbers.get(s.taint.call.serial), s.index): s for s in own if s.taint}
        pairs: dict[Slot, Slot | None] = {}
        for number, index, nans, infs, is_state, is_first in (
            e for news in told for e in news["tainted"]
        ):
            if number in self._recent:
                call, slots = self._recent[number]
                twin = slots[index]
                taint = twin.taint = twin.taint or Taint(
                    0, 0, call.with_inputs([]), index, is_state, is_state, 0
                )
                taint.nans, taint.infs = taint.nans + nans, taint.infs + infs
                taint.is_first_in_state |= is_first
                pairs[twin] = mine.pop((number, index), None)
        self._give_up_on(list(mine.values()))
        return list(pairs.items())

    def _examine(self, pairs: list[tuple[Slot, Slot | None]], samples: bool, is_last: bool) -> None:
        """On the examiner's thread. Until the last vote, all processes do just the same."""
        if is_last and self._deferred:
            self._faults.make_room([twin for twin, _ in pairs])
        votes = _Votes(self._peers)
        terms = replace(self._examiner.terms(), agree=votes.agree)
        history, own = self._faults.history(terms), [slot for _, slot in pairs if slot]
        twins, self._deferred = [twin for twin, _ in pairs], []
        try:
            with progress("looking for the origin of a non-finite result"):
                self._faults.explain(history, twins, may_defer=not is_last)
        except NoRoom:
            self._deferred = pairs
            self._faults.announce(own)
            return
        finally:
            votes.close()
        self._faults.take_over([(slot, twin) for twin, slot in pairs if slot])
        self._faults.conclude(history, own, is_last)
        faulty = next(iter(history.birth_calls.values()), None)
        calls = [] if faulty or not samples else list(self._sampled.values())
        self._sampled = {} if faulty or samples else self._sampled
        votes = _Votes(self._peers)
        try:
            self._samples.examine_jointly(calls, faulty, votes.agree, is_last)
        finally:
            votes.close()

    def _state(self) -> list[tuple[Slot, Any]]:
        alive = ((slot, slot.ref()) for slot in self._results.values() if slot.value is None)
        return [
            (slot, array) for slot, array in alive if array is not None and not array.is_deleted()
        ]

    def _go_on(self, told: list[Any]) -> None:
        self._note_checked()
        self._results = {key: slot for key, slot in self._results.items() if slot.ref() is not None}
        self._recent, self._numbers, self._missed = {}, {}, 0
        if any(news["snapshot"] for news in told):
            self._sampled, self._batches, self._batch_bytes = {}, [], 0
            self._ledger.large.take(self._state(), is_whole=True)
        move_to_host(self._batches)
        self._batches = []
        self._stride = min(news["stride"] for news in told)
        self._next_meeting, self._met = self._count + self._stride, time.monotonic()

    def _note_checked(self) -> None:
        for call, slots in self._recent.values():
            for slot in slots.values():
                slot.recipe, slot.call = call, None

    def _miss(self, own: list[Slot], is_final: bool) -> None:
        """Every process learns that the meeting failed, even one that comes late."""
        self._missed += 1
        self._next_meeting = self._count + self._stride
        if not is_final and self._missed < _MAX_MISSED:
            self._tainted += own
            return
        self.is_over = True
        self._give_up_on([*own, *(slot for _, slot in self._deferred if slot)])
        self._recent, self._results, self._sampled, self._batches, self._deferred = (
            {},
            {},
            {},
            [],
            [],
        )

    def _give_up_on(self, slots: list[Slot]) -> None:
        self._faults.fail(slots, _NOT_MET)
        if slots:
            self._examiner.wait_for(partial(self._faults.examine, slots, False))


class _Votes:
    """One comes before each launch, so that no process launches a collective alone."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._count = peers, 0
        self._verdict: str | None = None
        """Of the vote that failed, after which there is none."""

    def agree(self, vote: str) -> str:
        if self._verdict is None:
            told = self._peers.exchange(vote, VOTE_SECONDS) or ["no answer"]
            self._verdict = next((other for other in told if other != "go"), None)
        return self._verdict or vote

    def close(self) -> None:
        """A process that ends early thereby fails the vote that the others are waiting in."""
        self.agree("done")


def is_joint(slot: Slot) -> bool:
    return slot.call is not None and slot.call.executable.spans_processes
