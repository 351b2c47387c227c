"""Examining the calls that span the processes of a `jax.distributed` job.

At calls that they have agreed on, the processes meet and say which results are not finite. All then
run the same examination, while their programs stand still.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxscope.engine import guard
from jaxscope.engine.ir.memory import OutOfMemory
from jaxscope.engine.ir.runner import OutOfTime
from jaxscope.engine.jax_internals.distributed import Peers
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.joint_calls import JointCalls, Report
from jaxscope.engine.watch.large_states import CHECK_SHARE
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Slot, StandIn, Taint, Value
from jaxscope.engine.watch.resources import progress

MEETING_SECONDS, _VOTE_SECONDS = 30.0, 120.0
"""How long a process waits for the others. Before a vote, each has a program to compile."""
_FIRST_STRIDE, _MAX_GROWTH, _MAX_MISSED = 4, 4, 3
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _INTERVAL_SHARE = 2.0, 30.0, 0.05
_NOT_MET = "the job's other processes did not come to examine it, or made other calls"


_News = dict[str, Any]
"""What one process tells the others, as JSON."""


class Meetings:
    """Every process comes to a meeting after the same call, or all learn that it failed."""

    def __init__(
        self,
        peers: Peers,
        ledger: Ledger,
        examiner: Examiner,
        faults: Faults,
        events: Events,
        check_all: Callable[[], bool],
    ) -> None:
        """`check_all` has every call so far checked, and says whether that was done in time."""
        self._peers, self._ledger, self._examiner = peers, ledger, examiner
        self._faults, self._events, self._check_all = faults, events, check_all
        self._calls = JointCalls()
        self._count = self._missed = self._batch_bytes = 0
        self._stride = self._next_meeting = _FIRST_STRIDE
        self._started = self._met = time.monotonic()
        self._tainted: list[Slot] = []
        """The ledger's slots, since the last meeting."""
        self._wanted: list[Slot] = []
        """The twins to examine. They are left over from a meeting that had no room for that."""
        self._pairs: list[tuple[Slot, Slot | None]] = []
        self._cause: Taint | None = None
        self.is_over = False

    def note_call(self, call: Call, arguments: list[Value], results: Sequence[jax.Array]) -> None:
        self._count += 1
        if not self.is_over and not self._wanted:
            self._calls.add(self._count, call, arguments, results)
            if self._count >= self._next_meeting:
                try:
                    with guard.guarded("examining with the job's other processes"):
                        self.meet(is_last=False)
                except KeyboardInterrupt:
                    self.is_over = True
                    self._faults.give_up(self.unexamined(), "Ctrl+C was pressed")
                    raise

    def note_tainted(self, slots: list[Slot]) -> None:
        """On the checker's thread."""
        if not self.is_over and not (self._wanted and self._faults.has_announced):
            self._tainted += filter(is_joint, slots)

    def unexamined(self) -> list[Slot]:
        return [*(slot for slot, _ in self._pairs), *self._tainted]

    def is_awaited(self, slot: Slot) -> bool:
        """Whether the next meeting will see to it."""
        return not self.is_over and is_joint(slot) and not (slot.taint and slot.taint.is_examined)

    def meet(self, is_last: bool, patience: float | None = None) -> None:
        """On the program's thread, between two calls."""
        if self.is_over or not (self._calls or (is_last and self._count)):
            return
        with self._examiner.device_lock.waiting():
            is_checked = self._check_all()
            own = list(self._tainted)
            self._faults.presume_if_late(own)
            told = self._peers.exchange(
                self._news(own, is_last, is_checked), patience or MEETING_SECONDS
            )
            if told is None or any(news["at"] != [self._count, is_last, True] for news in told):
                self._miss(is_final=is_last or told is not None)
                return
            reports = [Report(*report) for news in told for report in news["tainted"]]
            followers = self._mark(own, reports)
            samples = is_last or all(news["samples"] for news in told)
            if self._wanted or self._pairs or (samples and self._calls.sampled):
                self.is_over = not self._examiner.wait_for(partial(self._examine, samples, is_last))
            if self.is_over:
                self._faults.give_up(self.unexamined(), str(OutOfTime()))
            if cause := self._cause:
                for taint in followers:
                    taint.verdict.explanation = StandIn(cause)
            self.is_over |= is_last
            if not self.is_over and not self._wanted:
                self._go_on(told)

    def _news(self, own: list[Slot], is_last: bool, is_checked: bool) -> _News:
        large, now, fresh = self._ledger.large, time.monotonic(), self._calls.batch_bytes()
        interval = min(_INTERVAL_SHARE * (now - self._started), _MAX_INTERVAL_SECONDS)
        interval = max(interval, _MIN_INTERVAL_SECONDS, large.check_seconds / CHECK_SHARE)
        room = self._ledger.max_window_bytes / (fresh or 1)
        growth = min(_MAX_GROWTH, interval / (now - self._met), room)
        self._batch_bytes += fresh
        state = sum(arrays.local_bytes(array) for _, array in self._calls.state())
        sampled = list(self._calls.sampled.values())
        return {
            "at": [self._count, is_last, is_checked],
            "stride": max(1, int(self._stride * growth)),
            "snapshot": large.is_due(state, self._batch_bytes),
            "samples": all(can_afford(sampled) for can_afford in self._events.can_afford_samples),
            "tainted": list(map(self._calls.report, own)),
        }

    def _mark(self, own: list[Slot], reports: list[Report]) -> list[Taint]:
        """Returns the twins' taints that follow from others."""
        del self._tainted[: len(own)]
        for report in reports:
            self._calls.mark(report)
        twins = {twin: None for report in reports if (twin := self._calls.twin_of(report))}
        wanted = {self._calls.twin_of(report) for report in reports if report.is_wanted}
        self._wanted += [twin for twin in twins if twin in wanted]
        self._pairs += [(slot, self._calls.twin_of(self._calls.report(slot))) for slot in own]
        return [twin.taint for twin in twins if twin.taint and twin not in wanted]

    def _examine(self, samples: bool, is_last: bool) -> None:
        """On the examiner's thread. Until the last vote, all processes do just the same."""
        faults, own = self._faults, [slot for slot, _ in self._pairs]
        if is_last and faults.has_announced:
            faults.make_room(self._wanted)
        with (
            _Votes(self._peers) as votes,
            progress("looking for the origin of a non-finite result"),
        ):
            history = faults.history(replace(self._examiner.limits(), agree=votes.agree))
            try:
                # An infinity may be a mask, for which the job's record must not stop.
                has_nan = any(twin.taint and twin.taint.nans for twin in self._wanted)
                faults.explain(history, self._wanted, may_defer=has_nan and not is_last)
            except OutOfMemory:
                faults.announce(own)
                return
        explained = [twin.taint for twin in self._wanted if twin.taint and twin.taint.tags]
        self._cause = next(reversed(explained), self._cause)
        faults.take_over([(slot, twin) for slot, twin in self._pairs if slot.call and twin])
        faults.fail(own, _NOT_MET)
        self._wanted, self._pairs = [], []
        faults.conclude(history, own, is_last)
        faulty = next(iter(history.birth_calls.values()), None)
        if faulty or samples:
            calls, self._calls.sampled = list(self._calls.sampled.values()), {}
            with _Votes(self._peers) as votes:
                self._events.joint_samples_due.emit(calls, faulty, votes.agree, is_last)

    def _go_on(self, told: list[_News]) -> None:
        takes_snapshot = any(news["snapshot"] for news in told)
        self._calls.note_meeting(takes_snapshot)
        if takes_snapshot:
            self._ledger.large.take(self._calls.state(), is_whole=True)
            self._batch_bytes = 0
        self._stride, self._missed = min(news["stride"] for news in told), 0
        self._next_meeting, self._met = self._count + self._stride, time.monotonic()

    def _miss(self, is_final: bool) -> None:
        """Every process learns that the meeting failed, even one that comes late."""
        self._missed += 1
        self._next_meeting = self._count + self._stride
        if not is_final and self._missed < _MAX_MISSED:
            return
        own, self._tainted = self.unexamined(), []
        self.is_over, self._calls, self._wanted, self._pairs = True, JointCalls(), [], []
        self._faults.fail(own, _NOT_MET)
        self._examiner.wait_for(partial(self._faults.examine, own, False))


class _Votes:
    """One comes before each launch, so that no process launches a collective alone."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._failed: list[str] | None = None
        """The votes that were not all alike, after which there are none."""

    def agree(self, vote: str) -> list[str]:
        told = self._failed or self._peers.exchange(vote, _VOTE_SECONDS) or ["no answer"]
        self._failed = None if set(told) == {vote} and vote.startswith("go") else told
        return told

    def __enter__(self) -> "_Votes":
        return self

    def __exit__(self, *_: object) -> None:
        """A process that ends early thereby fails the vote that the others are waiting in."""
        self.agree("done")


def is_joint(slot: Slot) -> bool:
    return slot.taint is not None and slot.taint.call.executable.spans_processes
