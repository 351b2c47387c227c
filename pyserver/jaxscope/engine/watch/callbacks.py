"""What the program's callbacks returned, kept so that a call can be run again without them.

A callback does not say which call fired it, and a call may return before it has run. But calls run
in order, so it belongs to the earliest one that is not over.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxscope.engine.compat.aliases import alias
from jaxscope.engine.compat.calls import ArrayImpl
from jaxscope.engine.ir.program import CannotExamine, is_float
from jaxscope.engine.ir.stand_ins import tape_type
from jaxscope.engine.watch.records import SMALL_BYTES, Function, Tape

_MAX_PENDING = 256


@dataclass(eq=False)
class _Recording:
    """Of one callback in one call."""

    expected: int | None = None
    result: Callable[[], Any] = lambda: None
    """One of the call's, which is ready once it is over."""
    thread: int | None = None
    rows: list[list[np.ndarray]] = field(default_factory=list)
    count: int = 0
    size: int = 0
    problem: str | None = None
    is_closed: bool = False

    def is_over(self) -> bool | None:
        """None if there is no telling."""
        if self.is_closed or self.count == self.expected:
            return True
        try:
            return None if (result := self.result()) is None else result.is_ready()
        except (RuntimeError, ValueError):
            return None

    def column(self, position: int, aval: Any) -> np.ndarray:
        if self.is_over() is False:
            self.result().block_until_ready()
        # XLA leaves out a pure callback whose results are not used.
        if self.problem or self.count not in (0, self.expected or self.count):
            raise CannotExamine(self.problem or "not all that its callback returned was seen")
        if not self.count and self.is_over() is None:
            raise CannotExamine("what its callback returned was not seen")
        # Few lengths, as each is compiled for.
        length = self.expected or 1 << self.count.bit_length()
        tape = np.zeros((length, *aval.shape), tape_type(aval).dtype)
        for number, row in enumerate(self.rows):
            tape[number] = np.asarray(row[position], aval.dtype).view(tape.dtype)
        return tape


@dataclass
class _Log:
    pending: deque[_Recording] = field(default_factory=lambda: deque(maxlen=_MAX_PENDING))
    early: _Recording = field(default_factory=_Recording)
    """Of the call that is being dispatched."""


class Callbacks:
    """A `callbacks.Listener`."""

    def __init__(self, max_bytes: int, on_bytes: Callable[[int], None]) -> None:
        self._max_bytes, self._on_bytes = max_bytes, on_bytes
        self._logs: dict[int, _Log] = {}
        self._lock = threading.RLock()
        self.is_on: Callable[[], bool] = lambda: True
        self.last_non_finite = 0.0
        """When a callback was last handed a NaN or an infinity."""
        self.on_nan: Callable[[bool], None] = lambda _: None
        """Told of one with no results that was handed a NaN, and whether that was a number."""

    def adopt(self, function: Function) -> None:
        for eqn, _ in function.callbacks:
            callback = eqn.params["callback"]
            if (key := id(callback)) not in self._logs:
                self._logs[key] = _Log()
                weakref.finalize(callback, self._logs.pop, key, None).atexit = False

    def tapes(self, function: Function, results: Sequence[Any]) -> list[Tape]:
        """For the call that has just been dispatched. They fill as it runs."""
        tapes, result = [], _least_fleeting(function, results)
        with self._lock:
            for eqn, expected in function.callbacks:
                log = self._logs[id(eqn.params["callback"])]
                recording, log.early = log.early, _Recording()
                recording.expected, recording.result = expected if results else None, result
                recording.thread, recording.is_closed = threading.get_ident(), not results
                log.pending.append(recording)
                tapes += [Tape(recording.column, i, var.aval) for i, var in enumerate(eqn.outvars)]
        return tapes

    def called_back(self, function: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if not self.is_on():
            return
        if results and (log := self._logs.get(id(function))):
            with self._lock:
                self._record(_running(log), results)
        # An eager print is given the program's own arrays, and reads them.
        floats = [x for x in operands if isinstance(x, np.ndarray) and is_float(x)]
        if not all(np.isfinite(x).all() for x in floats):
            has_nan = any(np.isnan(x).any() for x in floats)
            if has_nan or not results:
                self.last_non_finite = time.monotonic()
            if has_nan and not results:
                self.on_nan(any(x.size == 1 and np.isnan(x) for x in floats))

    def _record(self, recording: _Recording, results: Sequence[Any]) -> None:
        size = sum(np.asarray(y).nbytes for y in results)
        recording.size += size
        if recording.size > self._max_bytes:
            recording.rows = []
            recording.problem = "its callback returned more than half of `hold-megabytes`"
        else:
            recording.rows.append([np.array(y) for y in results])
            self._on_bytes(size)
        recording.count += 1


def _running(log: _Log) -> _Recording:
    pending = log.pending
    while pending:
        first = pending[0]
        # On the thread that dispatches, it is fired by the call that is being dispatched.
        is_over = first.thread == threading.get_ident() or first.is_over()
        if is_over is None and not first.expected and len(pending) > 1:
            first.problem = pending[1].problem = "its callbacks were not told from the next call's"
        elif not is_over:
            return first
        first.is_closed, first.result = True, lambda: None
        pending.popleft()
    return log.early


def _least_fleeting(function: Function, results: Sequence[Any]) -> Callable[[], Any]:
    arrays = [i for i, result in enumerate(results) if type(result) is ArrayImpl]
    if not arrays:
        return lambda: None
    index = min(arrays, key=lambda i: (i in function.donated_outputs, function.out_bytes[i]))
    if function.out_bytes[index] > SMALL_BYTES:
        return weakref.ref(results[index])
    held = alias(results[index])
    return lambda: held
