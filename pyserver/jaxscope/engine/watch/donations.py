"""Copying the arrays that the program's calls donate, before they are gone."""

from typing import Any

from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.watch.arrays import copy_on_device, has_room_for, to_host
from jaxscope.engine.watch.records import Call, Function, Slot, Window


def copy_one(array: Any) -> Any:
    with isolation.ours():
        return copy_on_device([array])[0] if has_room_for([array]) else to_host(array)


def will_be_held(slot: Slot, window: Window) -> bool:
    """A window may close while a call compiles. It holds only what it knows will be donated."""
    is_open = slot.window is window and not slot.pinned and slot.function.is_replayable
    return is_open and slot.index in slot.function.donated_outputs


def learn(function: Function, inputs: list[Any]) -> None:
    """Note which results of earlier calls this one was given to donate."""
    for position in function.donated if len(inputs) == len(function.in_avals) else ():
        slot = inputs[position]
        if type(slot) is Slot:
            slot.function.donated_outputs.add(slot.index)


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
