"""Setting calls aside for the timeline, from the program's own thread. It never waits.

It holds none of the program's results: the ledger checks whichever are alive when a window closes,
so that would change what is reported.
"""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax

from jaxscope.engine import guard
from jaxscope.engine.history.backlog import Backlog
from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.aliases import alias
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch.arrays import copy_on_device, has_room_for, to_host
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Call, Function, Slot, Value
from jaxscope.engine.watch.resources import Budget

FEATURE = "recording history"

_ALLOWANCE_SECONDS, _SHARE = 0.1, 0.005
_STEPS_PER_STRIDE = 32
"""Every call is sampled at first. The stride then grows by one with each so many calls."""
_STEPS_ON_ALLOWANCE = 400
"""Costly samples are taken further apart, so that the allowance lasts for about this many steps."""
_MAX_STRIDE_SECONDS = 1.0
# A sample's cost is reckoned and not timed, since most of it falls on other threads.
_SECONDS_PER_SAMPLE, _SECONDS_PER_ARRAY, _SECONDS_PER_BYTE = 2e-4, 3e-5, 5e-10


@dataclass
class _Progress:
    size: int
    """The bytes that the last sample had to copy."""
    step: int = 0
    when: float = 0.0
    """Of the call that was last due."""
    ahead: dict[int, tuple[weakref.ref[jax.Array], Value]] = field(default_factory=dict)
    """Copies of results that the next call will donate: by identity, with a weak reference."""
    steady: dict[int, tuple[weakref.ref[jax.Array], Value]] = field(default_factory=dict)
    """By position, an outside argument and its copy on the host. A data set is copied once."""


class Sampler:
    """What it sets aside is an alias or a copy, and never one of the program's own results."""

    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        max_bytes: int,
        on_checker: Callable[[Callable[[], None]], None],
    ) -> None:
        """`max_bytes` is the device memory that samples may hold on their way to the host."""
        self._ledger, self._backlog = ledger, backlog
        self._max_bytes, self._on_checker = max_bytes, on_checker
        self._budget = Budget(_ALLOWANCE_SECONDS, _SHARE)
        self._progress: weakref.WeakKeyDictionary[Function, _Progress] = weakref.WeakKeyDictionary()
        self._bytes_sent = self._bytes_arrived = 0

    def can_take(self, function: Function) -> bool:
        return function.is_light and function.total_in_bytes <= self._max_bytes

    def offer(self, call: Call, arguments: list[Value], results: Sequence[jax.Array]) -> None:
        """The call is due, or the next one is."""
        function = call.function
        if call.number is None or not self.can_take(function) or FEATURE in guard.failures:
            function.calls_until_sample = 2**62
            return
        with guard.guarded(FEATURE):
            progress = self._progress.setdefault(function, _Progress(function.total_in_bytes))
            if function.calls_until_sample <= 0:
                function.calls_until_sample = _stride(
                    progress, call.number, _cost(function, progress)
                )
                if progress.ahead or self._can_afford(progress):
                    self._take(call, arguments, progress)
                progress.ahead = {}
            if function.calls_until_sample == 1 and function.donated and self._can_afford(progress):
                self._copy_ahead(function, results, progress)

    def release(self) -> None:
        """The program is idle, so the calls for which copies were made may never come."""
        with self._ledger.lock:
            for progress in list(self._progress.values()):
                progress.ahead, progress.steady = {}, {}

    def _can_afford(self, progress: _Progress) -> bool:
        on_the_way = self._bytes_sent - self._bytes_arrived
        return on_the_way + progress.size <= self._max_bytes and self._budget.allows()

    def _copy_ahead(
        self, function: Function, results: Sequence[jax.Array], progress: _Progress
    ) -> None:
        """A donated argument is gone by the time that its call is seen."""
        state = [results[index] for index in sorted(function.donated_outputs)]
        if state and (copies := self._copy(state)):
            progress.ahead = {id(x): (weakref.ref(x), copy) for x, copy in zip(state, copies)}

    def _take(self, call: Call, arguments: list[Value], progress: _Progress) -> None:
        held, fleeting, size = list(call.inputs), [], call.function.total_in_bytes
        for position, (source, argument) in enumerate(zip(call.inputs, arguments)):
            if type(source) is not Slot:
                if (steady := progress.steady.get(position)) and steady[0]() is argument:
                    held[position], size = steady[1], size - steady[1].nbytes
                continue
            original, copy = progress.ahead.get(id(argument), (None, None))
            if original and original() is argument:
                held[position] = copy
            elif (value := source.value) is not None and value is not argument:
                held[position] = value
            elif argument.is_deleted():
                return
            elif source.index in source.function.donated_outputs:
                fleeting.append(position)
            else:
                held[position] = alias(argument)
        if fleeting:
            if not (copies := self._copy([arguments[position] for position in fleeting])):
                return
            for position, copy in zip(fleeting, copies):
                held[position] = copy
        progress.size = size
        self._budget.spend(_cost(call.function, progress))
        self._bytes_sent += size
        self._on_checker(partial(self._move_to_host, call.with_inputs(held), size, progress))

    def _copy(self, arrays: list[jax.Array]) -> list[jax.Array] | None:
        try:
            with isolation.ours():
                return copy_on_device(arrays) if has_room_for(arrays) else None
        except (RuntimeError, ValueError):
            return None  # The device is full, or another thread has donated them.

    def _move_to_host(self, call: Call, size: int, progress: _Progress) -> None:
        try:
            for position, value in enumerate(call.inputs):
                if type(value) is ArrayImpl:
                    # The wait is outside the lock, which the program's thread may want.
                    value.block_until_ready()
                    with self._ledger.viewing(value):
                        host = call.inputs[position] = to_host(value)
                    if host is None:
                        return
                    progress.steady[position] = weakref.ref(value), host
            self._backlog.add(call, size)
        except (RuntimeError, ValueError):
            pass  # The program has deleted it, or the call that made it failed.
        finally:
            self._bytes_arrived += size


def _cost(function: Function, progress: _Progress) -> float:
    arrays = len(function.in_avals)
    return _SECONDS_PER_SAMPLE + _SECONDS_PER_ARRAY * arrays + _SECONDS_PER_BYTE * progress.size


def _stride(progress: _Progress, step: int, cost: float) -> int:
    affordable = _ALLOWANCE_SECONDS / cost / math.log(_STEPS_ON_ALLOWANCE)
    steps_per_stride = min(max(affordable, 1), _STEPS_PER_STRIDE)
    now = time.monotonic()
    calls_per_second = abs(step - progress.step) / max(now - progress.when, 1e-9)
    progress.step, progress.when = step, now
    return max(1, int(min(step / steps_per_stride, calls_per_second * _MAX_STRIDE_SECONDS)))
