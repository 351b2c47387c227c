"""Noticing that the program's state has leapt, as it does after a spike in the gradient."""

import math
import weakref

import numpy as np

from jaxscope.engine.watch.arrays import to_host
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Function, Slot, Window

_FACTOR = 100
# A spike shows in the biases and their moments too, and those are quick to read.
_MAX_ARRAYS, _MAX_ARRAY_BYTES = 12, 2**16


class Jumps:
    """Runs on the checker's thread, after each window's check."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._peaks: weakref.WeakKeyDictionary[Function, dict[int, float]]
        self._peaks = weakref.WeakKeyDictionary()

    def has_leapt(self, window: Window) -> bool:
        """Whether a result is far larger than it was at the end of any earlier window."""
        has_leapt = False
        for slot in _small_results(window):
            with self._ledger.viewing(slot.value):
                host = to_host(slot.value)
            with np.errstate(all="ignore"):
                peak = float(np.abs(host).max()) if type(host) is np.ndarray else math.nan
            if math.isfinite(peak):
                peaks = self._peaks.setdefault(slot.function, {})
                before = peaks.get(slot.index, 0.0)
                has_leapt |= peak > _FACTOR * before > 0
                peaks[slot.index] = max(peak, before)
        return has_leapt


def _small_results(window: Window) -> list[Slot]:
    latest = {
        (slot.function, slot.index): slot
        for slot in window.slots
        if slot.function.floats[slot.index] and 0 < slot.nbytes <= _MAX_ARRAY_BYTES
    }
    slots = list(latest.values())
    # Spread over the whole state, so that the optimiser's part is among them.
    return slots[:: len(slots) // _MAX_ARRAYS + 1]
