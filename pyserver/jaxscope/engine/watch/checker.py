"""Checking closed windows, and deciding which non-finite results have reached the user."""

import contextlib
from collections.abc import Callable

from jaxscope.engine.compat.calls import ArrayImpl
from jaxscope.engine.compat.transfers import SEES_NUMPY_READS
from jaxscope.engine.watch import arrays, stand_ins
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.lineage import Lineage
from jaxscope.engine.watch.records import Call, Slot, Taint, Window, fed_back

MAX_AGE = 2
"""An unexplained result holds its whole history, so after this many windows it is examined."""

_SMALL_BYTES = 2**16


class Checker:
    def __init__(
        self, ledger: Ledger, max_bytes: int, examine: Callable[[list[Slot]], None]
    ) -> None:
        self._ledger, self._max_bytes, self._examine = ledger, max_bytes, examine
        self._checks = 0
        self._lineage = Lineage()

    def check(self, window: Window) -> None:
        self._checks += 1
        try:
            calls = [slot.call for slot in window.slots]
            tainted = [slot for slot in self._suspects(window.slots) if self._check(slot)]
            self._lineage.trace(tainted)
            for slot in tainted:
                # A copy on the host lets the program's array die, and be donated.
                slot.value = arrays.to_host(slot.value) if _may_be_needed(slot) else None
            self._keep_siblings(tainted, window.slots, calls)
            self._spill([*window.slots, *window.copies])
            with self._ledger.lock:
                for slot in window.slots:
                    self._ledger.settle(slot)
        finally:
            with self._ledger.lock:
                self._ledger.unsettled -= 1
        # A repeat's copy would wait in the queue, and tell no more than the one before it.
        news = [slot for slot in tainted if slot.call or slot.read or slot.failed_test]
        if any(has_come_out(slot) or (slot.taint and slot.taint.age >= MAX_AGE) for slot in news):
            self._queue(news)

    def reconsider(self, slots: list[Slot], at_exit: bool = False) -> None:
        """The program has read or dropped these checked results, or has ended with them alive."""
        due = [slot for slot in slots if has_come_out(slot, at_exit)]
        if due:
            self._queue(due)

    def _queue(self, slots: list[Slot]) -> None:
        self._examine(slots)
        self._lineage.note_queued(slots)

    def _suspects(self, slots: list[Slot]) -> list[Slot]:
        """Clear the healthy results quickly, and return the others."""
        on_host, on_device = [], []
        for slot in slots:
            if slot.call is None or slot.value is None:
                continue
            if not slot.function.floats[slot.index]:
                slot.call = None
            else:
                (on_host if slot.call.executable.is_on_host else on_device).append(slot)
        # If an array is gone or its call failed, each is looked at in turn.
        with contextlib.suppress(RuntimeError, ValueError):
            verdicts = arrays.are_finite_on_device([slot.value for slot in on_device])
            if on_host:
                on_host[-1].value.block_until_ready()
            with self._ledger.donation_lock:
                verdicts += [arrays.is_finite_on_host(slot.value) for slot in on_host]
            for slot, is_finite in zip(on_device + on_host, verdicts):
                if is_finite:
                    slot.call = None
        return [slot for slot in slots if slot.call is not None]

    def _check(self, slot: Slot) -> bool:
        value, call = slot.value, slot.call
        if value is None or call is None:
            return False
        try:
            # The wait is outside the lock, which the program's thread may want.
            value.block_until_ready()
            with self._ledger.donation_lock:
                value = slot.value
                nans, infs = arrays.count_non_finite(value)
        except (RuntimeError, ValueError) as error:
            # Donated since, or the result of a call that failed on the device.
            slot.value = None
            if not value.is_deleted() and isinstance(error, RuntimeError):
                self._ledger.failed_call = self._ledger.failed_call or call
            return False
        if not nans and not infs:
            slot.call = None
            return False
        state = fed_back(call)
        # Where NumPy's reads go unseen, a step's loss has most likely been read.
        slot.read |= not SEES_NUMPY_READS and bool(state) and slot.nbytes <= 8 and not slot.used
        bare, index = call.with_inputs([]), slot.index
        slot.taint = Taint(nans, infs, bare, index, index in state, bool(state), self._checks)
        return True

    def _keep_siblings(
        self, tainted: list[Slot], slots: list[Slot], calls: list[Call | None]
    ) -> None:
        """Whether a dropped result matters depends on what became of the call's other results."""
        taints = [slot.taint for slot in tainted if slot.taint and not slot.taint.ancestor]
        siblings: dict[int, list[Slot]] = {taint.call.serial: [] for taint in taints}
        for slot, call in zip(slots, calls):
            if call is not None and call.serial in siblings:
                siblings[call.serial].append(slot)
                # With a copy in place of its array, a slot goes on noticing uses and reads.
                if not slot.taint and slot.nbytes <= _SMALL_BYTES:
                    slot.value = arrays.to_host(slot.value)
                elif not slot.taint:
                    slot.used = True
        for taint in taints:
            taint.siblings = siblings[taint.call.serial]

    def _spill(self, slots: list[Slot]) -> None:
        """Past the cap, the held state waits on the host."""
        state = [
            slot
            for slot in slots
            if type(slot.value) is ArrayImpl and stand_ins.is_covered(slot.value)
            if slot.ref is None or slot.value is not slot.ref() or slot.used or _is_state(slot)
        ]
        if sum(slot.value.nbytes for slot in state) > self._max_bytes // 2:
            for slot in state:
                with self._ledger.donation_lock:
                    slot.value = arrays.to_host(slot.value)


def has_come_out(slot: Slot, at_exit: bool = False) -> bool:
    taint = slot.taint
    if taint is None or taint.root.is_reported:
        return False
    dropped = slot.ref is None or slot.ref() is None
    return (
        slot.read
        or slot.failed_test
        or (taint.is_state and bool(taint.nans))
        or (not slot.used and (dropped or at_exit))
    )


def _may_be_needed(slot: Slot) -> bool:
    """Rolling forward from a large NaN that has been reported would find nothing new."""
    is_spent = slot.taint and slot.taint.nans and slot.taint.root.is_reported
    return not is_spent or slot.nbytes <= _SMALL_BYTES


def _is_state(slot: Slot) -> bool:
    return slot.function.is_named and slot.function.counter[0] > 1
