"""Values and gradients that are arrays already, as in eager code, and need no examination."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxscope.engine.ir.rewrite import lanes_first
from jaxscope.engine.jax_internals.aliases import read
from jaxscope.engine.taps.measurements import Measurement, Observation
from jaxscope.engine.taps.summaries import PartialSummary
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.taps.value_table import ValueTable

_MAX_PENDING_BYTES = 256 * 2**20
_MAX_SUSPECTS = 16


Concrete = jax.Array | np.ndarray | complex
Lanes = tuple[int | None, ...]
"""The axis of each `vmap` in an array, innermost first."""


class _Held(NamedTuple):
    array: Concrete
    serial: int
    taps: tuple[Tap, ...]
    transposition: object
    lanes: Lanes


class EagerValues:
    def __init__(
        self, values: ValueTable, on_observation: Callable[[Observation, int], None]
    ) -> None:
        """`on_observation` is told of each value and gradient, with its call's serial."""
        self._values, self._on_observation = values, on_observation
        self._pending: deque[_Held] = deque()
        self._pending_bytes = 0
        self._sums: dict[Tap, tuple[object, np.ndarray]] = {}
        self._trace_number = 0
        self._serials: dict[int, int] = {}
        self._incomplete: set[int] = set()
        self._latest: dict[tuple[Tap, bool], Observation] = {}
        self._span = 0, 0
        """These two are of the latest call: its numbers, and its first and last serials."""
        self._suspects: list[tuple[tuple[int, int], list[Observation]]] = []
        """Calls whose numbers were not all finite, in case one turns out to be the faulty one."""
        self.frozen = False
        """Once a fault is found, later steps would show nothing but its spread."""

    def hold(
        self,
        array: Concrete,
        serial: int,
        taps: tuple[Tap, ...],
        transposition: object,
        lanes: Lanes,
    ) -> None:
        """Keep an array, to be read off the program's thread."""
        if self.frozen:
            return
        if self._pending_bytes > _MAX_PENDING_BYTES:
            # A gradient that lacks a term would be wrong, so none of this trace's is shown.
            self._incomplete.add(taps[0].binding.trace_number)
            return
        self._pending_bytes += getattr(array, "nbytes", 0)
        self._pending.append(
            _Held(
                array.copy() if type(array) is np.ndarray else array,
                serial,
                taps,
                transposition,
                lanes,
            )
        )

    def restart(self) -> None:
        self.frozen = False
        self._latest, self._suspects = {}, []
        self._sums.clear()
        self._serials.clear()
        self._incomplete.clear()

    def read_pending(self) -> bool:
        """Read what is held. Returns whether there was anything."""
        had_any = bool(self._pending)
        while self._pending:
            held = self._pending.popleft()
            self._pending_bytes -= getattr(held.array, "nbytes", 0)
            is_gone = getattr(held.array, "is_deleted", bool)()
            if not is_gone and getattr(held.array, "is_fully_addressable", True):
                # Its call may have failed.
                with contextlib.suppress(RuntimeError):
                    self._observe(held, np.array(read(held.array)))
        return had_any

    def show_call_around(self, serial: int) -> None:
        """Have the hints come from the call in which that operation was made."""
        self._end_call()
        for (first, last), observations in self._suspects:
            if first <= serial <= last + 1:
                binding = observations[0][0].binding
                rank = True, binding.differentiated, first
                self._values.post(list(map(Measurement.of_eager, observations)), rank, binding.call)
                self._suspects = []
                return

    def _end_call(self) -> None:
        observations, self._latest = list(self._latest.values()), {}
        if any(tally.nan or tally.inf for _, _, tally in observations):
            # The first stay: a mask makes every call a suspect, but a fault spoils all after it.
            self._suspects[_MAX_SUSPECTS - 1 :] = [(self._span, observations)]

    def _observe(self, held: _Held, array: np.ndarray) -> None:
        for tap in held.taps:
            binding = tap.binding
            if binding.trace_number > self._trace_number:
                self._end_call()
                self._trace_number, self._span = binding.trace_number, (held.serial, held.serial)
                self._sums.clear()
            total = self._add_term(tap, held, array) if held.transposition else array
            if not held.transposition:
                self._sums.pop(tap, None)
            is_partial = held.transposition and binding.trace_number in self._incomplete
            observation = (
                tap,
                bool(held.transposition),
                PartialSummary() if is_partial else PartialSummary.of(total),
            )
            rank = (
                False,
                binding.differentiated,
                self._serials.setdefault(binding.trace_number, held.serial),
            )
            self._values.post([Measurement.of_eager(observation)], rank, binding.call)
            self._on_observation(observation, rank[2])
            self._latest[observation[:2]] = observation
            self._span = self._span[0], held.serial

    def _add_term(self, tap: Tap, held: _Held, term: np.ndarray) -> np.ndarray:
        transposition, total = self._sums.get(tap, (None, 0))
        wide = term.astype(np.complex128 if np.iscomplexobj(term) else np.float64)
        with np.errstate(all="ignore"):
            total = lanes_first(wide, held.lanes, np) + (
                total if transposition is held.transposition else 0
            )
        self._sums[tap] = held.transposition, total
        return total
