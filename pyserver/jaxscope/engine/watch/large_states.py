"""Holding a state that is too large to copy on the device.

The device counts its NaNs, and it is let go: each array keeps the call that made it as its recipe.
Recipes lead back to one snapshot on the host, which is taken again as a budget of time allows.
"""

import contextlib
import time
from collections.abc import Callable, Sequence

import jax

from jaxscope.engine.ir.memory import host_has
from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch import arrays
from jaxscope.engine.watch.liveness import Input, move_to_host
from jaxscope.engine.watch.records import SMALL_BYTES, Call, Function, Slot, Window

CHECK_SHARE = SNAPSHOT_SHARE = 0.01
"""Of the program's time."""
_PRESSED_SHARE = 0.1
"""For snapshots, when the batches since the last one have passed the cap."""
# A check runs on the device, so its cost is reckoned. A snapshot's is, until one has been timed.
_SECONDS_PER_SHARD, _CPU_BYTES_PER_SECOND, _ACCELERATOR_BYTES_PER_SECOND = 5e-5, 1e10, 4e11
_COPIED_BYTES_PER_SECOND = 2e9
_CHECKER_PATIENCE_SECONDS = 60.0


class LargeState:
    """There is at most one snapshot, and every recipe leads back to it."""

    def __init__(
        self,
        max_bytes: int,
        before_snapshot: Callable[[], None],
        is_examiner_busy: Callable[[], bool],
    ) -> None:
        """`before_snapshot` lets go of whatever else holds the last one."""
        self._max_bytes, self._before_snapshot = max_bytes, before_snapshot
        self.snapshots = 0
        self._is_examiner_busy = is_examiner_busy
        self.due: Window | None = None
        """A window that has just closed, and whose state is to be the next snapshot."""
        self.next_check = 0.0
        self.check_seconds = 0.0
        self._has_hurried = False
        self._taken, self._seconds_per_byte = time.monotonic(), 1 / _COPIED_BYTES_PER_SECOND
        self._batch_bytes = self._size = 0
        self._functions: set[Function] = set()
        self._non_finite: set[tuple[Function, int, bool]] = set()
        self._walked = 0
        self._kept: list[Input] = []

    def hurry(self) -> None:
        """The program has read a NaN."""
        if not self._has_hurried:
            self._has_hurried, self.next_check = True, 0.0

    def let_go(self, window: Window, is_between_calls: bool) -> None:
        """As it closes, with the ledger's lock held: the next call may donate these arrays."""
        slots = [slot for slot in window.slots if _is_fleeting(slot)]
        size = sum(slot.nbytes for slot in slots)
        at_risk = [slot.value for slot in slots if slot.index in slot.function.donated_outputs]
        if size <= self._max_bytes // 4 and (not at_risk or arrays.has_room_for(at_risk)):
            return
        self.check_seconds = sum(_seconds_to_check(slot.value) for slot in slots)
        with isolation.ours():
            for slot in slots:
                # If it has just been donated, what is made of it is checked with the next window.
                with contextlib.suppress(RuntimeError, ValueError):
                    is_float = slot.function.floats[slot.index]
                    window.counts[slot] = arrays.start_count(slot.value) if is_float else []
                slot.let_go()
        self.next_check = time.monotonic() + self.check_seconds / CHECK_SHARE
        self._batch_bytes += window.input_bytes
        size = self._size = sum(slot.nbytes for slot in slots if slot.recipe)
        self._functions = {slot.function for slot in slots}
        is_possible = size and is_between_calls and not self._is_examiner_busy()
        if is_possible and self.is_due(size, self._batch_bytes):
            self.due = window

    def patience(self) -> float:
        """How long to leave a window for the program's thread to close, which alone can then take
        a snapshot."""
        is_due = self._size and self.is_due(self._size, self._batch_bytes)
        return 2.0 + 2 * sum(function.seconds for function in self._functions) if is_due else 0.0

    def is_due(self, size: int, batch_bytes: int) -> bool:
        share = _PRESSED_SHARE if batch_bytes > self._max_bytes // 2 else SNAPSHOT_SHARE
        return size * self._seconds_per_byte <= share * (time.monotonic() - self._taken)

    def refresh(self, alive: Callable[[], list[tuple[Slot, jax.Array]]]) -> None:
        """On the program's thread, between two calls and with no lock held."""
        window, self.due = self.due, None
        if window is None or not window.checked.wait(_CHECKER_PATIENCE_SECONDS):
            return
        # Something new that is not finite will be traced from the snapshot that there is.
        before, self._non_finite = self._non_finite, _non_finite(window)
        if not self._non_finite <= before:
            return
        self._has_hurried &= bool(self._non_finite)
        window.slots, window.counts = [], {}  # The first snapshot may be among them.
        self.take(alive(), is_whole=True)

    def take(self, state: Sequence[tuple[Slot, jax.Array]], is_whole: bool) -> None:
        """Copy these arrays to the host. A `whole` state replaces the last, which goes first."""
        size = sum(arrays.local_bytes(array) for _, array in state)
        if not state:
            return
        if is_whole:
            self._before_snapshot()
            self._kept, self._batch_bytes = [], 0
            self.snapshots += 1
        for slot, _ in state:
            slot.recipe = None
        state[-1][1].block_until_ready()
        start = time.monotonic()
        with isolation.ours():
            for slot, array in state if host_has(size) else ():
                slot.value = arrays.to_host(array)
        if is_whole:
            self._taken = time.monotonic()
            self._seconds_per_byte = (self._taken - start) / (size or 1)

    def move_batches(self, calls: Sequence[Call]) -> None:
        """On the checker's thread. What only these recipes hold leaves the device."""
        found, self._kept = self._kept, []
        earlier, pending, seen = len(found), list(calls), set()
        while pending:
            if (call := pending.pop()).serial > self._walked and call not in seen:
                seen.add(call)
                for position, source in enumerate(call.inputs):
                    if type(source) is Slot and (parent := source.call or source.recipe):
                        pending.append(parent)
                    elif type(source) is ArrayImpl:
                        found.append((call.inputs, position))
        self._walked = max((call.serial for call in seen), default=self._walked)
        source = None
        # The program may still hold its latest batch, which therefore has a second chance.
        new = set(map(id, found[earlier:]))
        self._kept = [place for place in move_to_host(found) if id(place) in new]


def _is_fleeting(slot: Slot) -> bool:
    """A data set that is made once is the program's to hold. A state is soon replaced."""
    if slot.nbytes <= SMALL_BYTES or type(slot.value) is not ArrayImpl or slot.call is None:
        return False
    function = slot.function
    if not function.is_replayable and function.is_light:
        return False
    is_like_argument = function.is_named and slot.index in function.outputs_like_inputs
    return slot.index in function.donated_outputs or is_like_argument or (slot.call.number or 0) > 1


def _seconds_to_check(array: jax.Array) -> float:
    devices = len(array.sharding.addressable_devices)
    speed = _CPU_BYTES_PER_SECOND if arrays.is_on_cpu(array) else _ACCELERATOR_BYTES_PER_SECOND
    speed = _COPIED_BYTES_PER_SECOND / 2 if arrays.is_offloaded(array) else speed
    return devices * _SECONDS_PER_SHARD + array.nbytes / speed


def _non_finite(window: Window) -> set[tuple[Function, int, bool]]:
    return {(s.function, s.index, bool(s.taint.nans)) for s in window.slots if s.taint}
