"""Copying the arrays that the program's calls donate, before they are gone."""

import weakref
from collections.abc import Callable

import jax

from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch.arrays import copy_on_device, has_room_for, to_host
from jaxscope.engine.watch.records import SMALL_BYTES, Call, Function, Slot, Value, Window


class AtRisk:
    """The arguments of a call on the slow path that must be copied before it is made."""

    def __init__(self, function: Function, max_bytes: int) -> None:
        """With more than `max_bytes`, its state is too large to copy on the device."""
        self._function = function
        self._is_large = not function.is_light or function.donated_bytes > max_bytes
        # Held by reference, a first state would stay on the device beside the next two.
        self.is_first_state = self._is_large and function.is_named and not function.counter[0]
        first = function.inputs_like_outputs if self.is_first_state else ()
        self.positions = sorted({*function.donated, *first})

    def save(
        self, arguments: list[Value], find: Callable[[jax.Array], Slot | None], window: Window
    ) -> tuple[dict[int, Slot], list[tuple[Slot, jax.Array]]]:
        """Returns new slots for those that no watched call made, and what a snapshot must take."""
        copies, state = {}, []
        for position in self.positions:
            argument = arguments[position]
            if type(argument) is not ArrayImpl or argument.is_deleted():
                continue
            slot, is_state = find(argument), self._is_large and argument.nbytes > SMALL_BYTES
            if not is_state and position not in self._function.donated:
                continue
            if slot is None:
                slot = copies[position] = Slot.of_copy(self._function, None)
            elif slot.value is not argument or _will_be_held(slot, window):
                continue
            slot.ref = slot.ref or weakref.ref(argument)
            if is_state:
                slot.value = None
                state.append((slot, argument))
            else:
                slot.value = _copy_one(argument)
        return copies, state


def _copy_one(array: jax.Array) -> Value:
    with isolation.ours():
        return copy_on_device([array])[0] if has_room_for([array]) else to_host(array)


def _will_be_held(slot: Slot, window: Window) -> bool:
    """A window may close while a call compiles. It holds only what it knows will be donated."""
    is_open = slot.window is window and not slot.pinned and slot.function.is_replayable
    return is_open and slot.index in slot.function.donated_outputs


def learn(function: Function, inputs: list[Value]) -> None:
    """Note which results of earlier calls this one was given to donate."""
    for position in function.donated if len(inputs) == len(function.in_avals) else ():
        slot = inputs[position]
        if type(slot) is Slot:
            slot.function.donated_outputs.add(slot.index)


def pin(slots: list[Slot]) -> None:
    """Hold results that cannot be computed again."""
    for slot in slots:
        slot.pinned, slot.ref = True, weakref.ref(slot.value)
    copy_those_at_risk(slots)


def copy_those_at_risk(slots: list[Slot]) -> None:
    by_call: dict[Call | None, list[Slot]] = {}
    for slot in slots:
        if slot.index in slot.function.donated_outputs and slot.value is slot.ref() is not None:
            if slot.ref().is_deleted():
                slot.value = None
            else:
                by_call.setdefault(slot.call, []).append(slot)
    for group in by_call.values():
        try:
            with isolation.ours():
                state = [slot.value for slot in group]
                copies = copy_on_device(state) if has_room_for(state) else [None] * len(group)
        except (RuntimeError, ValueError):
            # The program has just donated them, or the device is full. Their calls remain.
            copies = [None] * len(group)
        for slot, copy in zip(group, copies):
            slot.value = copy
