"""Noting what the program does with results between calls: reading them, and moving them."""

import math
import sys
from typing import Any

import jax
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import isolation, refs, transfers
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.project import Project
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.source import uses

_MAX_PLACES = 4


class Reads:
    """A `transfers.Listener`."""

    def __init__(self, ledger: Ledger, project: Project, events: Events) -> None:
        self._ledger, self._project = ledger, project
        self._nan_read, self._array_read = events.nan_read, events.array_read
        self._ends_loop: dict[Any, bool] = {}
        self._identities: dict[Any, Executable] = {}

    def host_read(self, array: Any, host: Any) -> None:
        contents = refs.contents_of(array)
        array = array if contents is None else contents
        if slot := self._ledger.find(array):
            with guard.guarded("noticing what the program reads"):
                is_finite = _is_finite_number(host)
                with self._ledger.lock:
                    self._note_read(array, is_finite)
                is_number = array.size == 1 and slot.function.floats[slot.index]
                if is_number and not is_finite and slot.read and np.isnan(host):
                    self._nan_read.emit(slot)
        elif self._ledger.compared and array.dtype == bool and array.size == 1 and not np.any(host):
            with guard.guarded("noticing what the program reads"):
                self._note_failed_comparison()
        if self._array_read:
            self._array_read.emit(array)

    def _note_read(self, array: Any, is_finite: bool) -> None:
        slot = self._ledger.find(array)
        if slot is None or (slot.read and (is_finite or not slot.read_at)):
            return
        if slot.tested or not is_finite:
            if transfers.is_read_by_jax():
                slot.used = True
                return
            if (place := self._reading_place(len(slot.read_at))) in slot.read_at:
                return
            slot.read_at += (place,)
            self._ledger.keep(slot, array)
        slot.read = True
        # A mask is read in order to select with it, and a count to report it: neither guards.
        guarded = slot.tested if array.size == 1 and array.dtype == bool else ()
        for reached in (slot, *guarded):
            reached.failed_test = reached is not slot
            if reached.call is not None:
                reached.call.touched = True
            if reached.taint and reached.window is None:
                self._ledger.hand_over(reached)

    def _note_failed_comparison(self) -> None:
        """No comparison with a NaN holds, so one ends `while error > tolerance`."""
        if place := self._reading_place(0):
            if place not in self._ends_loop:
                span = self._project.span(*place)
                self._ends_loop[place] = uses.keeps_loop_going(self._project.text(span.file), span)
            for array in self._ledger.compared if self._ends_loop[place] else ():
                self.take_as_read(array)

    def _reading_place(self, known: int) -> Any:
        frame = sys._getframe() if known < _MAX_PLACES else None
        while frame and self._project.owner(frame.f_code.co_filename) != "user":
            frame = frame.f_back
        return frame and (frame.f_code, frame.f_lasti)

    def take_as_read(self, array: Any) -> None:
        """Have a result examined as if the program had read it."""
        with self._ledger.lock:
            if (slot := self._ledger.find(array)) and None not in slot.read_at:
                self._ledger.keep(slot, array)
                slot.read, slot.read_at = True, (*slot.read_at, None)
                if slot.taint and slot.window is None:
                    self._ledger.hand_over(slot)

    def moved(self, source: Any, copy: Any) -> None:
        """`device_put` made `copy`. It is recorded as a call, so that a NaN keeps its history."""
        if self._ledger.is_stopped:
            return
        if self._is_fleeting(source, copy):
            self._ledger.hold_copy(self._identity(copy).function, copy, np.array(source))
        elif self._ledger.find(source):
            self._ledger.after_call(self._identity(copy), [source], [copy], None, None)

    def _is_fleeting(self, source: Any, copy: Any) -> bool:
        """A shared buffer may be filled again, and a donated array is gone after its call."""
        if not isinstance(source, np.ndarray) or source.nbytes > self._ledger.max_window_bytes // 4:
            return False
        may_be_donated = (copy.shape, copy.dtype) in self._ledger.donated_types
        return may_be_donated or transfers.shares_memory(source, copy)

    def _identity(self, array: Any) -> Executable:
        if (key := (array.shape, array.dtype)) not in self._identities:
            with isolation.ours():
                jaxpr = jax.make_jaxpr(lambda x: x)(jax.ShapeDtypeStruct(*key))
            self._identities[key] = Executable(self._ledger.new_function(jaxpr, "device_put", ()))
        return self._identities[key]


def _is_finite_number(host: Any) -> bool:
    host = np.asarray(host)
    return not host.ndim and host.dtype.kind == "f" and math.isfinite(host)
