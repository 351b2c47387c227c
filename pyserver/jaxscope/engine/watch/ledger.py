"""The record of recent calls, kept on the program's own thread. It never waits for the device.

Calls are gathered in windows. Within a window, a result that a later call consumes is let go, since
it can be computed again. When the window closes, the results that are still alive are held, and
handed over to be checked. So the cost in memory is one copy of the state, and the other arguments.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.compat import isolation, marks
from jaxscope.engine.compat.calls import ArrayImpl, Executable
from jaxscope.engine.project import Project
from jaxscope.engine.watch.numbering import Numbering
from jaxscope.engine.watch.records import Call, Function, Slot, Window

WINDOW_CALLS = 64

_copy = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])


def _copy_one(array: Any) -> Any:
    with isolation.ours():
        return _copy([array])[0]


class Ledger:
    """A `calls.Listener`."""

    def __init__(
        self,
        project: Project,
        numbering: Numbering,
        max_bytes: int,
        hand_over: Callable[[Window | Slot], None],
    ) -> None:
        """`hand_over` takes closed windows, and checked results that were read or dropped."""
        self._project, self._numbering, self._hand_over = project, numbering, hand_over
        self._max_window_bytes = max_bytes // 2
        # Re-entrant, because a finaliser may call JAX at any allocation.
        self.lock = threading.RLock()
        self.donation_lock = threading.Lock()
        """Held while the checker has a NumPy view of an array, which would block its donation."""
        self._slots: dict[int, Slot] = {}
        self.tainted: dict[int, Slot] = {}
        self.window = Window(time.monotonic())
        self.close_soon = self.is_stopped = False
        self.unsettled = 0
        self.serial = 0
        self.latest: dict[Any, Call] = {}
        """The latest call that observes each set of variables."""
        self.first: dict[Any, Call | None] = {}
        self.failed_call: Call | None = None

    def new_function(self, jaxpr: Any, name: str, donated: Sequence[bool]) -> Function:
        function = Function(jaxpr, name, donated, self._project)
        self._numbering.adopt(function)
        return function

    def before_call(self, function: Function, arguments: list[Any]) -> dict[int, Slot] | None:
        if self.is_stopped or not function.donated or len(arguments) != len(function.in_avals):
            return None
        with self.donation_lock, self.lock:
            copies = {}
            for position in function.donated:
                argument = arguments[position]
                if type(argument) is not ArrayImpl or argument.is_deleted():
                    continue
                slot = self._find(argument)
                if slot is None:
                    copies[position] = Slot.of_copy(function, _copy_one(argument))
                elif slot.value is argument and (slot.window is not self.window or slot.pinned):
                    slot.ref, slot.value = slot.ref or weakref.ref(argument), _copy_one(argument)
            return copies

    def after_call(
        self, executable: Executable, arguments: list[Any], results: Sequence[Any], saved: Any
    ) -> None:
        function: Function = executable.function
        if self.is_stopped:
            return
        with self.lock:
            self.serial += 1
            if not function.is_recorded:
                self._note_predicate(executable, arguments, results)
                return
            call = self._new_call(executable, arguments, saved)
            window, table = self.window, self._slots
            if not window.calls:
                window.opened = time.monotonic()
            slots = [
                Slot(call, i, y, window) for i, y in enumerate(results) if type(y) is ArrayImpl
            ]
            for slot in slots:
                table[id(slot.value)] = slot
            window.slots += slots
            window.calls += 1
            window.held_bytes += function.total_out_bytes
            if not function.is_replayable:
                self._pin(slots)
            if function.sites:
                self.latest[function.sites] = call
                self.first.setdefault(function.sites, call)
            if self._is_full(window, function):
                self.close()

    def _is_full(self, window: Window, function: Function) -> bool:
        # The latest results are the program's own, and cost nothing to hold.
        if window.held_bytes - function.total_out_bytes > self._max_window_bytes:
            return True
        if self.unsettled and function.total_out_bytes > self._max_window_bytes:
            # The last copy of a large state is still on the device.
            return window.calls >= 4 * WINDOW_CALLS
        return window.calls >= WINDOW_CALLS or self.close_soon

    def _new_call(self, executable: Executable, arguments: list[Any], saved: Any) -> Call:
        function: Function = executable.function
        window, table, tainted = self.window, self._slots, self.tainted
        inputs, last = [], function.last_inputs
        for position, argument in enumerate(arguments):
            key = id(argument)
            slot = table.get(key) or (tainted.get(key) if tainted else None)
            if slot is not None and (
                slot.value is argument or (slot.ref and slot.ref() is argument)
            ):
                if not slot.used:
                    slot.used = True
                    if slot.call is not None:
                        slot.call.touched = True
                    if slot.window is window and not slot.pinned:
                        slot.ref, slot.value = weakref.ref(argument), None
                        window.held_bytes -= slot.function.out_bytes[slot.index]
                inputs.append(slot)
            elif type(argument) is ArrayImpl:
                # An array that is passed every time, such as a data set, is the program's own.
                before = last.get(position)
                if before is None or before() is not argument:
                    last[position] = weakref.ref(argument)
                    window.held_bytes += argument.nbytes if before else 0
                inputs.append(argument)
            elif isinstance(argument, np.ndarray):
                # A data loader may fill the same buffer again.
                window.held_bytes += argument.nbytes
                inputs.append(np.array(argument) if argument.flags.writeable else argument)
            else:
                inputs.append(argument)
        if function.donated:
            self._note_donations(function, inputs, saved)
        call = Call(executable, inputs, marks.current_source(), self.serial)
        self._numbering.number(call)
        return call

    def _note_donations(self, function: Function, inputs: list[Any], saved: Any) -> None:
        for position in function.donated if len(inputs) == len(function.in_avals) else ():
            slot = inputs[position]
            if type(slot) is Slot:
                slot.function.donated_outputs.add(slot.index)
        for position, copy in (saved or {}).items():
            inputs[position] = copy
            self.window.copies.append(copy)

    def _note_predicate(
        self, executable: Executable, arguments: list[Any], results: Sequence[Any]
    ) -> None:
        """A call with no float result. It may mask a NaN, or be a step in a test for one."""
        tested: list[Slot] = []
        for argument in arguments:
            slot = self._find(argument)
            if slot is None:
                continue
            if executable.function.is_finiteness_test:
                self._keep(slot, argument)
                tested.append(slot)
            else:
                tested += slot.tested
                slot.used = True
        if tested:
            call = Call(executable, [], None, self.serial)
            for index, result in enumerate(results):
                slot = self._slots[id(result)] = Slot(call, index, None, None)
                slot.ref, slot.tested, slot.pinned = (
                    weakref.ref(result),
                    tuple(tested[-1000:]),
                    True,
                )

    def may_raise(self, function: Function) -> bool:
        return function.has_assertion

    def call_raised(self, function: Function, arguments: list[Any], error: Exception) -> None:
        if isinstance(error, RuntimeError):
            with self.lock:
                self.serial += 1
                self.failed_call = self._new_call(Executable(function), arguments, None)

    def host_read(self, array: Any) -> None:
        key = id(array)
        if key not in self._slots and key not in self.tainted:
            return
        with guard.guarded("noticing what the program reads"), self.lock:
            slot = self._find(array)
            if slot is None or slot.read:
                return
            self._keep(slot, array)
            # A whole mask is read in order to select with it, and that is no guard.
            for reached in (slot, *(slot.tested if array.size == 1 else ())):
                reached.read = True
                if reached.call is not None:
                    reached.call.touched = True
                if reached.taint and reached.window is None:
                    self._hand_over(reached)

    def _find(self, array: Any) -> Slot | None:
        slot = self._slots.get(id(array)) or self.tainted.get(id(array))
        if slot is not None and (slot.value is array or (slot.ref and slot.ref() is array)):
            return slot
        return None

    def _keep(self, slot: Slot, array: Any) -> None:
        if slot.window is self.window:
            slot.pinned = True
            if slot.value is None:
                slot.value = array
                self.window.held_bytes += slot.function.out_bytes[slot.index]

    def _pin(self, slots: list[Slot]) -> None:
        """Hold results that cannot be computed again."""
        for slot in slots:
            slot.pinned, slot.ref = True, weakref.ref(slot.value)
        self._copy_donated(slots)

    def close(self) -> None:
        with self.lock:
            window, self.window = self.window, Window(time.monotonic())
            self.close_soon = False
            alive = []
            for slot in window.slots:
                if slot.value is None:
                    slot.value = slot.ref()
                if slot.value is None:
                    slot.window = None
                else:
                    slot.ref = slot.ref or weakref.ref(slot.value)
                    alive.append(slot)
            window.slots = alive
            self._slots = {
                key: s for key, s in self._slots.items() if s.ref and s.ref() is not None
            }
            self._copy_donated(alive)
            self.unsettled += 1
            self._hand_over(window)

    def _copy_donated(self, slots: list[Slot]) -> None:
        by_call: dict[Call | None, list[Slot]] = {}
        for slot in slots:
            if slot.index in slot.function.donated_outputs and slot.value is slot.ref():
                if slot.value.is_deleted():
                    slot.value = None
                else:
                    by_call.setdefault(slot.call, []).append(slot)
        for group in by_call.values():
            try:
                with isolation.ours():
                    copies = _copy([slot.value for slot in group])
            except (RuntimeError, ValueError):
                # The program has just donated them, or the device is full. Their calls remain.
                copies = [None] * len(group)
            for slot, copy in zip(group, copies):
                slot.value = copy

    def settle(self, slot: Slot) -> None:
        """The slot has been checked. Call this with the lock held."""
        slot.window = None
        array = slot.ref()
        if array is None:
            return
        key = id(array)
        if slot.taint:
            self.tainted[key] = slot
            slot.ref = weakref.ref(array, lambda _: self._dropped(key, slot))
        # A slot that holds a copy stays, to stand in for the array once that is donated.
        if (slot.taint or slot.value is array) and self._slots.get(key) is slot:
            del self._slots[key]

    def _dropped(self, key: int, slot: Slot) -> None:
        if self.tainted.get(key) is slot:
            del self.tainted[key]
        slot.ref = None
        if not slot.used and not slot.read:
            self._hand_over(slot)
