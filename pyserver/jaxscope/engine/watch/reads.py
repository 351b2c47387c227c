"""Noting what the program does with results between calls: reading them, and moving them."""

import math
import sys
from collections.abc import Sequence

import jax
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import isolation, refs, transfers
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.project import Project
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.jaxpr_facts import ArrayType
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import READ, HostRead, Instruction, Slot, Value
from jaxscope.source import uses

_MAX_PLACES = 4


class Reads:
    """A `transfers.TransferListener`."""

    def __init__(self, ledger: Ledger, project: Project, events: Events) -> None:
        self._ledger, self._project = ledger, project
        self._nan_read, self._array_read = events.nan_read, events.array_read
        self._ends_loop: dict[Instruction, bool] = {}
        self._identities: dict[ArrayType, Executable] = {}

    def host_read(self, array: jax.Array, host: Value) -> None:
        contents = refs.contents_of(array)
        array = array if contents is None else contents
        if slot := self._ledger.find(array):
            with guard.guarded("noticing what the program reads"):
                is_finite = _is_finite_number(host)
                with self._ledger.lock:
                    self._note_read(array, is_finite)
                is_number = array.size == 1 and slot.function.floats[slot.index]
                if is_number and not is_finite and slot.reading.is_read and np.isnan(host):
                    self._nan_read.emit(slot)
        elif tested := self._ledger.tests.tested_by(array):
            # A mask is read in order to select with it, and a count to report it: neither guards.
            if array.size == 1 and array.dtype == bool:
                with guard.guarded("noticing what the program reads"), self._ledger.lock:
                    self._note_test(tested)
        elif self._ledger.compared and array.dtype == bool and array.size == 1 and not np.any(host):
            with guard.guarded("noticing what the program reads"):
                self._note_failed_comparison()
        if self._array_read:
            self._array_read.emit(array)

    def _note_read(self, array: jax.Array, is_finite: bool) -> None:
        slot = self._ledger.find(array)
        if slot is None:
            return
        is_read, _, places = slot.reading
        if is_read and (is_finite or not places):
            return
        if is_finite:
            slot.reading = READ
        elif transfers.is_read_by_jax():
            slot.used = True
            return
        elif (place := self._reading_place(len(places))) in places:
            return
        else:
            self._ledger.keep(slot, array)
            slot.reading = HostRead(is_read=True, places=(*places, place))
        self._note_seen(slot)

    def _note_test(self, tested: Sequence[Slot]) -> None:
        for slot in () if transfers.is_read_by_jax() else tested:
            if not slot.reading.is_tested:
                slot.reading = slot.reading._replace(is_tested=True)
                self._note_seen(slot)

    def _note_seen(self, slot: Slot) -> None:
        if call := slot.call:
            call.touched = True
        if slot.taint:
            self._ledger.reconsider(slot)

    def _note_failed_comparison(self) -> None:
        """No comparison with a NaN holds, so one ends `while error > tolerance`."""
        if place := self._reading_place(0):
            if place not in self._ends_loop:
                span = self._project.span(*place)
                self._ends_loop[place] = uses.keeps_loop_going(self._project.text(span.file), span)
            for array in self._ledger.compared if self._ends_loop[place] else ():
                self.take_as_read(array)

    def _reading_place(self, known: int) -> Instruction | None:
        frame = sys._getframe() if known < _MAX_PLACES else None
        while frame and self._project.owner(frame.f_code.co_filename) != "user":
            frame = frame.f_back
        return frame and (frame.f_code, frame.f_lasti)

    def take_as_read(self, array: jax.Array) -> None:
        """Have a result examined as if the program had read it."""
        with self._ledger.lock:
            if (slot := self._ledger.find(array)) and None not in slot.reading.places:
                self._ledger.keep(slot, array)
                places = *slot.reading.places, None
                slot.reading = slot.reading._replace(is_read=True, places=places)
                self._ledger.reconsider(slot)

    def moved(self, source: object, copy: jax.Array) -> None:
        """`device_put` made `copy`. It is recorded as a call, so that a NaN keeps its history."""
        if self._ledger.is_stopped:
            return
        if self._is_fleeting(source, copy):
            self._ledger.hold_copy(self._identity(copy).function, copy, np.array(source))
        elif self._ledger.find(source) or self._ledger.tests.tested_by(source):
            self._ledger.after_call(self._identity(copy), [source], [copy], None, None)

    def _is_fleeting(self, source: object, copy: jax.Array) -> bool:
        """A shared buffer may be filled again, and a donated array is gone after its call."""
        if not isinstance(source, np.ndarray) or source.nbytes > self._ledger.max_window_bytes // 4:
            return False
        may_be_donated = (copy.shape, copy.dtype) in self._ledger.donated_types
        return may_be_donated or transfers.shares_memory(source, copy)

    def _identity(self, array: jax.Array) -> Executable:
        if (key := (array.shape, array.dtype)) not in self._identities:
            with isolation.ours():
                jaxpr = jax.make_jaxpr(lambda x: x)(jax.ShapeDtypeStruct(*key))
            self._identities[key] = Executable(self._ledger.new_function(jaxpr, "device_put", ()))
        return self._identities[key]


def _is_finite_number(host: Value) -> bool:
    host = np.asarray(host)
    return not host.ndim and host.dtype.kind == "f" and math.isfinite(host)
