"""What the program's callbacks returned, kept so that a call can be run again without them.

A callback does not say which call fired it, and a call may return before it has run. But calls run
in order, so it belongs to the earliest one that is not over.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxscope.engine.ir.program import CannotExamine, is_inexact, shaped
from jaxscope.engine.ir.stand_ins import tape_type
from jaxscope.engine.jax_internals.aliases import alias
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.jax_internals.core import ShapedArray
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.records import SMALL_BYTES, CallbackTape, Function, Value

_MAX_PENDING, _MAX_PATTERNS = 256, 32


@dataclass(eq=False)
class _Recording:
    """Of one callback in one call."""

    expected: int | None = None
    result: Callable[[], Value] = lambda: None
    """One of the call's, which is ready once it is over."""
    thread: int | None = None
    columns: dict[int, bytearray] = field(default_factory=dict)
    """For each of the callback's results, the bytes of all that it returned."""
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

    def column(self, position: int, aval: ShapedArray) -> np.ndarray:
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
        rows = np.frombuffer(bytes(self.columns.get(position, b"")), tape.dtype)
        tape.reshape(-1)[: rows.size] = rows
        return tape


@dataclass
class _Log:
    dtypes: list[np.dtype]
    pending: deque[_Recording] = field(default_factory=lambda: deque(maxlen=_MAX_PENDING))
    early: _Recording = field(default_factory=_Recording)
    """Of the call that is being dispatched."""


class Callbacks:
    """A `callbacks.Listener`."""

    def __init__(
        self,
        max_bytes: int,
        events: Events,
        is_on: Callable[[], bool],
        on_bytes: Callable[[int], None],
    ) -> None:
        self._max_bytes, self._events = max_bytes, events
        self._is_on, self._on_bytes = is_on, on_bytes
        self._logs: dict[int, _Log] = {}
        self._lock = threading.RLock()
        self._infinities: set[Hashable] = set()
        self.sightings = 0
        """How often a callback was handed a NaN, or infinities unlike any before."""

    def restart(self) -> None:
        self._infinities = set()

    def adopt(self, function: Function) -> None:
        for eqn, _ in function.callbacks:
            callback = eqn.params["callback"]
            if (key := id(callback)) not in self._logs:
                self._logs[key] = _Log([shaped(var).dtype for var in eqn.outvars])
                weakref.finalize(callback, self._logs.pop, key, None).atexit = False

    def tapes(self, function: Function, results: Sequence[jax.Array]) -> list[CallbackTape]:
        """For the call that has just been dispatched. They fill as it runs."""
        tapes, result = [], _least_fleeting(function, results)
        with self._lock:
            for eqn, expected in function.callbacks:
                log = self._logs[id(eqn.params["callback"])]
                recording, log.early = log.early, _Recording()
                recording.expected, recording.result = expected if results else None, result
                recording.thread, recording.is_closed = threading.get_ident(), not results
                log.pending.append(recording)
                tapes += [
                    CallbackTape(recording.column, i, shaped(var))
                    for i, var in enumerate(eqn.outvars)
                ]
        return tapes

    def called_back(
        self, function: object, operands: Sequence[object], results: Sequence[Value]
    ) -> None:
        if not self._is_on():
            return
        if results and (log := self._logs.get(id(function))):
            with self._lock:
                self._record(_running(log), list(map(np.asarray, results, log.dtypes)))
        # An eager print is given the program's own arrays, and reads them.
        floats = [x for x in operands if isinstance(x, np.ndarray) and is_inexact(x)]
        if not all(np.isfinite(x).all() for x in floats):
            has_nan = any(np.isnan(x).any() for x in floats)
            # The same infinities again are a mask, or a best loss that starts at one.
            pattern = tuple((x.shape, int(np.isinf(x).sum())) for x in floats)
            is_new = pattern not in self._infinities and len(self._infinities) < _MAX_PATTERNS
            if has_nan or (is_new and not results):
                self.sightings += 1
                self._infinities.update([pattern] * is_new)
            if has_nan and not results:
                self._events.nan_in_callback.emit(any(x.size == 1 and np.isnan(x) for x in floats))

    def _record(self, recording: _Recording, results: Sequence[np.ndarray]) -> None:
        size = sum(y.nbytes for y in results)
        recording.size += size
        if recording.size > self._max_bytes:
            recording.columns = {}
            recording.problem = "its callback returned more than half of `hold-megabytes`"
        else:
            for position, y in enumerate(results):
                recording.columns.setdefault(position, bytearray()).extend(y.tobytes())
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


def _least_fleeting(function: Function, results: Sequence[jax.Array]) -> Callable[[], Value]:
    arrays = [i for i, result in enumerate(results) if type(result) is ArrayImpl]
    if not arrays:
        return lambda: None
    index = min(arrays, key=lambda i: (i in function.donated_outputs, function.out_bytes[i]))
    if function.out_bytes[index] > SMALL_BYTES:
        return weakref.ref(results[index])
    held = alias(results[index])
    return lambda: held
