"""The record of recent calls, kept on the program's own thread.

Calls are gathered in windows. Within a window, a result that a later call consumes is let go, since
it can be computed again. When the window closes, the results that are still alive are held, and
handed over to be checked. So the cost in memory is one copy of the state, and the other arguments.
A state that is too large for that is `large_states`'s.
"""

import contextlib
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import FrameType

import jax
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import callbacks, marks
from jaxscope.engine.jax_internals.calls import ArrayImpl, Executable
from jaxscope.engine.jax_internals.core import ClosedJaxpr
from jaxscope.engine.project import Project
from jaxscope.engine.watch import arrays, donations, liveness
from jaxscope.engine.watch.bundles import Bundle, feed_of
from jaxscope.engine.watch.callbacks import Callbacks
from jaxscope.engine.watch.candidates import Candidates
from jaxscope.engine.watch.check_queue import CheckQueue
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.finiteness_tests import FinitenessTests
from jaxscope.engine.watch.jaxpr_facts import ArrayType
from jaxscope.engine.watch.large_states import LargeState
from jaxscope.engine.watch.numbering import Numbering
from jaxscope.engine.watch.records import Call, Feed, Function, Slot, Value, Window

_WINDOW_CALLS = ((4096, 384), (1024, 128), (0, 32))
"""From so many calls on, so many in a window. A check costs as much as twenty quick steps."""
_MAX_WINDOW_CALLS = 2048
_MAX_COMPARED_BYTES = 2**20
_INTERRUPT_DELAY_SECONDS = 0.05


class Ledger:
    """A `calls.Listener`. Each live result of the open window is held, or can be computed again
    from what is."""

    def __init__(
        self,
        project: Project,
        numbering: Numbering,
        max_bytes: int,
        events: Events,
        examiner: Examiner,
        to_check: CheckQueue,
        invocation_of: Callable[[Function], object],
    ) -> None:
        self._project, self._numbering, self._to_check = project, numbering, to_check
        self._events, self._invocation_of = events, invocation_of
        self._recorded, self._returned = events.call_recorded, events.call_returned
        self.max_window_bytes = max_bytes // 2
        # Re-entrant, because a finaliser may call JAX at any allocation.
        self.lock = threading.RLock()
        self.donation_lock = threading.Lock()
        """Held while the checker has a NumPy view of an array, which would block its donation."""
        self._slots: dict[int, Slot | Bundle] = {}
        self._bundles: list[Bundle] = []
        self.tests = FinitenessTests()
        self.tainted: dict[int, Slot] = {}
        self.window = Window(time.monotonic())
        self._window_calls = _WINDOW_CALLS[-1][1]
        self.close_soon = self.is_stopped = False
        self.has_left_out_calls = False
        self.serial = 0
        self.candidates = Candidates(self.lock, max_bytes // 4)
        self.large = LargeState(max_bytes, self.candidates.withdraw_large, lambda: examiner.is_busy)
        self._device_lock = examiner.device_lock
        self.callbacks = Callbacks(
            self.max_window_bytes, events, lambda: not self.is_stopped, self._note_bytes
        )
        self._sightings = 0
        self.calling_back: Call | None = None
        """The latest call that hands floats to a callback, without its inputs."""
        self.under_way: tuple[Function, list[Value]] | None = None
        """That call's function and arguments, until it returns."""
        self._is_wait_due = False
        self.failed_call: Call | None = None
        self.compared: Sequence[jax.Array] = ()
        """The small arrays of the latest comparison, until something else is computed."""
        self.donated_types: set[ArrayType] = set()

    def ask_to_wait(self) -> None:
        """Have `between_calls` emitted after the program's next call."""
        self._is_wait_due = True

    def is_locked_by_this_thread(self) -> bool:
        try:
            # The one public way to ask: a condition refuses a thread that lacks its lock.
            threading.Condition(self.lock).notify()
        except RuntimeError:
            return False
        return True

    def may_wait(self) -> bool:
        """Whether this thread may wait for the checker, which could else be waiting for it."""
        return not guard.thread.is_in_callback and not self.is_locked_by_this_thread()

    def new_function(self, jaxpr: ClosedJaxpr, name: str, donated: Sequence[bool]) -> Function:
        function = Function(jaxpr, name, donated, self._project)
        self.donated_types |= function.donated_types
        function.is_light = function.total_out_bytes <= self.max_window_bytes // 2
        self._numbering.adopt(function)
        self.callbacks.adopt(function)
        self._events.new_function.emit(function)
        return function

    def viewing(self, array: Value) -> contextlib.AbstractContextManager[object]:
        """For reading an array of the program's from another thread."""
        is_viewed = type(array) is ArrayImpl and arrays.is_on_cpu(array)
        return self.donation_lock if is_viewed else contextlib.nullcontext()

    def first_call(self, function: Function, seconds: float) -> None:
        function.compile_seconds = max(function.compile_seconds, seconds)

    def _note_bytes(self, size: int) -> None:
        self.window.input_bytes += size
        self.window.bytes_added += size

    def renamed(self, array: jax.Array, twin: jax.Array) -> None:
        with self.lock:
            if slot := self.find(array):
                self._slots.pop(id(array), None)
                self.tainted.pop(id(array), None)
                slot.value = twin if slot.value is array else slot.value
                slot.ref, self._slots[id(twin)] = weakref.ref(twin), slot

    def before_call(self, function: Function, arguments: list[Value]) -> dict[int, Slot] | None:
        if function.calls_back:
            # It may run for days before it returns.
            call = self.calling_back = Call(Executable(function), [], marks.current_source(), 0)
            call.name, call.number = function.own_name, function.counter[0] + 1
            self.under_way = None if self.is_stopped else (function, arguments)
        if self.is_stopped or len(arguments) != function.arity:
            return None
        at_risk = donations.AtRisk(function, self.max_window_bytes // 2)
        if not at_risk.positions:
            return None
        with self.donation_lock if function.donated else contextlib.nullcontext(), self.lock:
            copies, state = at_risk.save(arguments, self.find, self.window)
            self.large.take(state, is_whole=at_risk.is_first_state)
            return copies

    def after_call(
        self,
        executable: Executable,
        arguments: list[Value],
        results: Sequence[jax.Array],
        saved: dict[int, Slot] | None,
        caller: FrameType | None,
    ) -> None:
        function: Function = executable.function
        if self.is_stopped:
            return
        function.calls[0] += 1
        if function.callbacks:
            arguments = [*arguments, *self.callbacks.tapes(function, results)]
        for listener in function.on_call:
            listener(arguments, results)
        if not function.is_recorded:
            self._invocation_of(function)  # Before `key, _ = split(key)` rebinds an argument.
            with self.lock:
                self.serial += 1
                self._note_predicate(function, arguments, results)
            if self._returned:
                self._returned.emit(function, arguments, results)
            return
        with self.lock:
            self.serial += 1
            call = self._new_call(executable, arguments, saved, caller)
            self.compared = ()
            window = self.window
            if function.has_sinks:
                self._note_sinks(call, arguments)
            first_slot = len(window.slots)
            self._note_results(call, results)
            if self._recorded:
                self._recorded.emit(call, arguments, results)
            if not function.is_replayable and function.is_light:
                donations.pin(window.slots[first_slot:])
            if function.sites and not executable.spans_processes:
                self.candidates.offer(call, window)
                function.calls_until_sample -= 1
                if function.calls_until_sample <= 1:
                    self._events.sample_due.emit(call, arguments, results)
            window.calls += 1
            window.bytes_added += function.total_out_bytes
            is_due = window.calls >= self._window_calls or self.close_soon
            if is_due or window.bytes_added > self.max_window_bytes:
                self._close_if_possible(window, is_due)
        if (
            executable.spans_processes
            or self._device_lock.is_wanted
            or self.large.due
            or self._is_wait_due
        ):
            # The call leads to the snapshot before, so only a job's record is given it.
            joint, call = call if executable.spans_processes else None, None
            self._wait_between_calls(executable, joint, arguments, results)
        if self._returned:
            self._returned.emit(function, arguments, results)

    def _note_sinks(self, call: Call, arguments: list[Value]) -> None:
        function, window = call.function, self.window
        if function.calls_back:
            window.token, self.under_way = callbacks.latest_token(), None
            # Its own callbacks may have fired already.
            window.sightings = min(window.sightings, self._sightings)
            self._sightings = self.callbacks.sightings
        # A function that has variables is sampled, and a NaN in its state comes out anyway.
        is_fed = function.may_decide and not (function.sites and any(function.floats))
        for source, argument in zip(call.inputs, arguments) if is_fed else ():
            if type(source) is Slot and source.index >= 0 and source.function.floats[source.index]:
                self.keep(source, argument)
        if function.calls_back or is_fed:
            window.with_sinks.append(call)

    def _wait_between_calls(
        self,
        executable: Executable,
        joint: Call | None,
        arguments: list[Value],
        results: Sequence[jax.Array],
    ) -> None:
        try:
            if joint:
                self._events.joint_call.emit(joint, arguments, results)
            # Another thread may be a callback's, for which the devices are waiting.
            elif executable.is_spread or threading.current_thread() is threading.main_thread():
                self._device_lock.stand_still()
            self.large.refresh(self._state_to_copy)
            if self._is_wait_due:
                self._is_wait_due = False
                if self.may_wait():
                    self._to_check.wait_if_behind()
                self._events.between_calls.emit()
        except KeyboardInterrupt:
            # The call has donated the old state, so the program must first be given the new.
            threading.Timer(_INTERRUPT_DELAY_SECONDS, signal.raise_signal, [signal.SIGINT]).start()

    def _state_to_copy(self) -> list[tuple[Slot, jax.Array]]:
        """The live arrays that have recipes. What else leads to the last snapshot is forgotten."""
        with self.lock:
            slots = {key: slot for key, slot in self._slots.items() if type(slot) is Slot}
            for key, slot in slots.items():
                is_donated = slot.ref and getattr(slot.ref(), "is_deleted", bool)()
                if not slot.window and (is_donated or (slot.is_superseded and slot.value is None)):
                    del self._slots[key]
            slots = (*self._slots.values(), *self.tainted.values())
            pairs = [(s, s.ref()) for s in slots if type(s) is Slot and s.recipe and s.ref]
        return [(slot, x) for slot, x in pairs if x is not None and not x.is_deleted()]

    def _note_results(self, call: Call, results: Sequence[jax.Array]) -> None:
        function, window, table = call.function, self.window, self._slots
        if feed := function.feed:
            self._bundles.append(bundle := Bundle(call, feed, results))
            table.update(dict.fromkeys(map(id, bundle.values), bundle))
        for index in feed.other_outputs if feed else function.array_outputs:
            result = results[index]
            table[id(result)] = slot = Slot(call, function, index, result, window)
            window.slots.append(slot)

    def may_close(self) -> bool:
        return not self._to_check.has_windows and time.monotonic() >= self.large.next_check

    def _close_if_possible(self, window: Window, is_due: bool) -> None:
        if is_due and self.may_close():
            self.close(is_between_calls=True)
            return
        self._unpack_all()
        window.forget_dead_slots()
        held = [slot for slot in window.slots if type(slot.value) is ArrayImpl]
        size, limit = sum(slot.nbytes for slot in held), self.max_window_bytes
        if window.calls >= _MAX_WINDOW_CALLS or (is_due and size <= limit // 2):
            self.close(is_between_calls=True)
            return
        ours = sum(slot.nbytes for slot in held if liveness.is_only_ours(slot))
        # While its check lags, a window is not closed on a large state that the program holds.
        if (is_due and size - ours <= limit // 2) or ours + window.input_bytes > limit:
            self.close(is_between_calls=True)
        else:
            window.bytes_added = ours + window.input_bytes

    def _new_call(
        self,
        executable: Executable,
        arguments: list[Value],
        saved: dict[int, Slot] | None,
        caller: FrameType | None,
    ) -> Call:
        function: Function = executable.function
        window, last, new_bytes = self.window, function.last_inputs, 0
        inputs: list[Value] = [None] * len(arguments)
        bundle = self._take_bundle(function.feed, arguments) if function.feed else None
        for position in bundle.feed.other_positions if bundle else range(len(arguments)):
            inputs[position] = argument = arguments[position]
            slot = self._slots.get(id(argument))
            if type(slot) is Slot and slot.value is argument and slot.window is window:
                # The commonest: a result, straight from a call before.
                if not slot.pinned:
                    slot.ref, slot.value = weakref.ref(argument), None
            elif (slot is None and not self.tainted) or (slot := self.find(argument)) is None:
                if type(argument) is ArrayImpl:
                    # An array that is passed every time, such as a data set, is the program's.
                    before = last.get(position)
                    if before is None or before() is not argument:
                        last[position] = weakref.ref(argument)
                        new_bytes += argument.nbytes if before else 0
                elif isinstance(argument, np.ndarray):
                    # A data loader may fill the same buffer again.
                    inputs[position] = np.array(argument)
                    new_bytes += argument.nbytes
                continue
            inputs[position], slot.used = slot, True
            if slot.function is function:
                slot.is_superseded = True
            if slot.call is not None:
                slot.call.touched = True
        if new_bytes:
            window.input_bytes += new_bytes
            window.bytes_added += new_bytes
        if function.donated and not bundle:
            donations.learn(function, inputs)
        if saved:
            for position, copy in saved.items():
                inputs[position] = copy
                window.copies.append(copy)
        if function.first_call is None:
            function.first_call = time.monotonic(), function.counter[0]
        call = Call(executable, inputs, self._numbering.source(function, caller), self.serial)
        call.fed_by, call.invocation = bundle, self._invocation_of(function)
        self._numbering.number(call)
        return call

    def _take_bundle(self, feed: Feed, arguments: list[Value]) -> Bundle | None:
        found = len(arguments) == feed.arity and self._slots.get(id(arguments[feed.positions[0]]))
        is_whole = type(found) is Bundle and found.feed is feed and found.let_go_if_among(arguments)
        return found if is_whole else None  # type: ignore

    def _unpack(self, bundle: Bundle) -> None:
        for slot in bundle.unpack():
            slot.window = self.window
            self.window.slots.append(slot)
            key = id(slot.ref() if slot.value is None else slot.value)
            if self._slots.get(key) is bundle:
                self._slots[key] = slot

    def _unpack_all(self) -> None:
        bundles, self._bundles = self._bundles, []
        for bundle in filter(Bundle.is_alive, bundles):
            self._unpack(bundle)

    def _note_predicate(
        self, function: Function, arguments: list[Value], results: Sequence[jax.Array]
    ) -> None:
        """A call with no float result. It may mask a NaN, or be a step in a test for one."""
        tested: list[Slot] = []
        compared = []
        for argument in arguments:
            if (slot := self.find(argument)) is None:
                tested += self.tests.tested_by(argument)
            elif function.is_finiteness_test:
                self.keep(slot, argument)
                tested.append(slot)
            else:
                slot.used = True
                compared += [argument] if slot.nbytes <= _MAX_COMPARED_BYTES else []
        self.compared = compared or self.compared
        if tested:
            self.tests.note(results, tested)

    def may_raise(self, function: Function) -> bool:
        return function.has_assertion

    def call_raised(self, function: Function, arguments: list[Value], error: Exception) -> None:
        self.under_way = None
        if isinstance(error, RuntimeError):
            arguments = [*arguments, *self.callbacks.tapes(function, ())]
            with self.lock:
                self.serial += 1
                self.failed_call = self._new_call(Executable(function), arguments, None, None)

    def hold_copy(self, function: Function, array: Value, host: np.ndarray) -> None:
        """Let a copy on the host stand in for an array that no watched call made."""
        slot = Slot.of_copy(function, host)
        with self.lock:
            slot.ref, self._slots[id(array)] = weakref.ref(array), slot
            self._note_bytes(host.nbytes)

    def find(self, array: Value) -> Slot | None:
        slot = self._slots.get(id(array))
        if type(slot) is Bundle:
            with self.lock:
                if slot.has(array):
                    # Where something else takes the state at every step, bundles are only a cost.
                    slot.call.function.feed = None
                    self._unpack(slot)
                slot = self._slots.get(id(array))
        if type(slot) is not Slot:
            slot = self.tainted.get(id(array))
        if slot is not None and (slot.value is array or (slot.ref and slot.ref() is array)):
            return slot
        return None

    def producer_of(self, array: Value) -> Call | None:
        """The call that returned `array`, until that is checked."""
        slot = self.find(array)
        return slot.call if slot else None

    def keep(self, slot: Slot, array: Value) -> None:
        """Hold a result until its window closes, whatever consumes it. Call with the lock held."""
        if slot.window is self.window:
            slot.pinned = True
            if slot.value is None:
                slot.value = array

    def close(self, is_between_calls: bool = False) -> None:
        with self.lock:
            self._unpack_all()
            window, self.window = self.window, Window(time.monotonic())
            self.close_soon = False
            self._window_calls = next(n for since, n in _WINDOW_CALLS if self.serial >= since)
            window.hold_survivors()
            for function, call in {slot.function: slot.call for slot in window.slots}.items():
                function.feed = function.feed or (call and feed_of(call))
            self._slots = {
                key: slot
                for key, slot in self._slots.items()
                if type(slot) is Slot and slot.ref and slot.ref() is not None
            }
            if is_between_calls and self._to_check.is_stuck:
                self._leave_out(window)
                return
            self.large.let_go(window, is_between_calls)
            donations.copy_those_at_risk(window.slots)
            self._to_check.put_window(window)
            if self._to_check.seconds_to_wait() > 0:
                self.ask_to_wait()

    def _leave_out(self, window: Window) -> None:
        self.has_left_out_calls = True
        for slot in window.slots:
            slot.call = None
            self.settle(slot)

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

    def reconsider(self, slot: Slot) -> None:
        """The program has read or dropped it, which matters if it was checked and is not finite."""
        if slot.taint and slot.window is None:
            self._to_check.put(slot)

    def _dropped(self, key: int, slot: Slot) -> None:
        if self.tainted.get(key) is slot:
            del self.tainted[key]
        slot.ref = None
        if not slot.used and not slot.reading.is_read:
            self.reconsider(slot)
