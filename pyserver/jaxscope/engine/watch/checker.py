"""Checking closed windows, and deciding which non-finite results have reached the user."""

import contextlib
import time
from collections.abc import Callable

import jax

from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.jax_internals.transfers import SEES_NUMPY_READS
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.lineage import Lineage
from jaxscope.engine.watch.records import SMALL_BYTES, Call, Slot, Taint, Value, Window
from jaxscope.engine.watch.resources import is_exhaustion

_VIEWED_BYTES = 2**22
"""Up to this size, an array on the CPU is checked by NumPy, while the program cannot donate it."""


class Checker:
    """A finite result loses its history. Any other keeps it, and gets a `Taint`."""

    def __init__(
        self,
        ledger: Ledger,
        max_bytes: int,
        events: Events,
        examine: Callable[[list[Slot]], list[Slot]],
    ) -> None:
        """`examine` queues results, and returns those that may stand in for later ones."""
        self._ledger, self._max_bytes = ledger, max_bytes
        self._events, self._examine = events, examine
        self._lineage = Lineage()

    def check(self, window: Window) -> list[Slot]:
        """Returns the results that are not finite."""
        try:
            calls = [slot.call for slot in window.slots]
            _time_calls(window)
            counted = [slot for slot in window.counts if self._check(slot, window.counts[slot])]
            tainted = [slot for slot in self._suspects(window) if self._check(slot)] + counted
            tainted.sort(key=lambda slot: slot.call.serial if slot.call else 0)
            for slot in tainted:
                self._set_aside(slot)
            self._lineage.trace(tainted)
            for slot in filter(_is_spent, tainted):
                slot.value = slot.recipe = None
            self._keep_siblings(tainted, window.slots, calls)
            self._events.non_finite_found.emit(tainted)
            with self._ledger.lock:
                for slot in window.slots:
                    self._ledger.settle(slot)
            if window.counts and self._ledger.large.due is not window:
                self._ledger.large.move_batches([s.recipe for s in window.counts if s.recipe])
            return tainted
        finally:
            window.copies = []  # They lead to the last snapshot, which may now be replaced.

    def queue_if_due(self, tainted: list[Slot]) -> None:
        """The results of one window are examined together."""
        # A repeat's copy would wait in the queue, and tell no more than the one before it.
        news = [slot for slot in tainted if slot.call or slot.reading.is_seen]
        if any(has_come_out(s) or (s.taint and self._lineage.is_overdue(s.taint)) for s in news):
            self._queue(news)

    def reconsider(self, slots: list[Slot], at_exit: bool = False) -> None:
        """The program has read or dropped these checked results, or has ended with them alive."""
        due = [slot for slot in slots if has_come_out(slot, at_exit)]
        if due:
            self._queue(due)

    def _queue(self, slots: list[Slot]) -> None:
        self._lineage.note_queued(self._examine(slots))

    def _set_aside(self, slot: Slot) -> None:
        """A copy on the host lets the program's array die, and be donated."""
        if slot.nbytes > self._max_bytes // 4 and type(slot.value) is ArrayImpl:
            slot.let_go()
        with self._ledger.viewing(slot.value):
            slot.value = arrays.to_host(slot.value)

    def _suspects(self, window: Window) -> list[Slot]:
        """Clear the healthy results quickly, and return the others."""
        slots = [slot for slot in window.slots if slot not in window.counts]
        on_host, on_device = [], []
        for slot in slots:
            if slot.call is None or slot.value is None:
                continue
            if not slot.function.floats[slot.index]:
                slot.call = None
            elif slot.call.executable.is_on_host and slot.nbytes <= _VIEWED_BYTES:
                on_host.append(slot)
            else:
                on_device.append(slot)
        # If an array is gone or its call failed, each is looked at in turn.
        with contextlib.suppress(RuntimeError, ValueError):
            verdicts = arrays.are_finite_on_device([slot.value for slot in on_device])
            if on_host:
                jax.block_until_ready(on_host[-1].value)
            with self._ledger.donation_lock:
                verdicts += [arrays.is_finite_on_host(slot.value) for slot in on_host]
            for slot, is_finite in zip(on_device + on_host, verdicts):
                if is_finite:
                    slot.call = None
        return [slot for slot in slots if slot.call is not None]

    def _check(self, slot: Slot, begun: list[Value] | None = None) -> bool:
        value, call = slot.value, slot.call
        if (value is None and begun is None) or call is None:
            return False
        try:
            if begun is None and slot.nbytes <= _VIEWED_BYTES:
                # The wait is outside the lock, which the program's thread may want.
                jax.block_until_ready(value)
                with self._ledger.donation_lock:
                    value = slot.value
                    nans, infs = arrays.count_non_finite(value)
            else:
                nans, infs = arrays.finish_count(
                    arrays.start_count(value) if begun is None else begun
                )
        except (RuntimeError, ValueError) as error:
            # Donated since, or the result of a call that failed on the device.
            slot.value = None
            if not (value is not None and value.is_deleted()) and isinstance(error, RuntimeError):
                self._ledger.failed_call = self._ledger.failed_call or call
                call.function.is_too_large |= is_exhaustion(error)
            return False
        if not nans and not infs:
            slot.call = None
            return False
        state = call.fed_back()
        # Where NumPy's reads go unseen, a step's loss has most likely been read.
        if not SEES_NUMPY_READS and state and slot.nbytes <= 8 and not slot.used:
            with self._ledger.lock:
                slot.reading = slot.reading._replace(is_read=True)
        slot.taint = Taint(call.bare(), slot.index, nans, infs, state)
        return True

    def _keep_siblings(
        self, tainted: list[Slot], slots: list[Slot], calls: list[Call | None]
    ) -> None:
        """Whether a dropped result matters depends on what became of the call's other results."""
        taints = [slot.taint for slot in tainted if slot.taint and slot.call]
        siblings: dict[int, list[Slot]] = {taint.call.serial: [] for taint in taints}
        for slot, call in zip(slots, calls):
            if call is not None and call.serial in siblings:
                siblings[call.serial].append(slot)
                # With a copy in place of its array, a slot goes on noticing uses and reads.
                if not slot.taint and slot.nbytes <= SMALL_BYTES:
                    slot.value = arrays.to_host(slot.value)
                elif not slot.taint:
                    slot.used = True
        for taint in taints:
            taint.siblings = siblings[taint.call.serial]


def has_come_out(slot: Slot, at_exit: bool = False) -> bool:
    taint = slot.taint
    if taint is None or taint.is_reported:
        return False
    dropped = slot.ref is None or slot.ref() is None
    return (
        slot.reading.is_seen
        or (taint.is_state and bool(taint.nans))
        or (not slot.used and (dropped or at_exit))
    )


def _is_spent(slot: Slot) -> bool:
    """A large state that is known to be NaN is not worth the memory to roll forward from."""
    is_large = slot.nbytes > SMALL_BYTES and not slot.function.is_light
    return is_large and bool(slot.taint and slot.taint.nans and slot.taint.is_reported)


def _time_calls(window: Window) -> None:
    """A function that keeps the device busy until its check is slow enough to be timed."""
    last = next((slot for slot in reversed(window.slots) if slot.function.is_named), None)
    if last is None or last.call is None:
        return
    function, number = last.function, last.call.number or 0
    pending = jax.tree.leaves([last.value, window.counts.get(last)])
    with contextlib.suppress(RuntimeError, ValueError):
        is_busy = not all(x.is_ready() for x in pending if type(x) is ArrayImpl)
        if function.first_call and (is_busy or not function.is_light):
            jax.block_until_ready(pending)
            since, before = function.first_call
            seconds = (time.monotonic() - since) / max(number - before, 1)
            function.seconds = min(function.seconds or seconds, seconds)
