"""Tracing Python that branches on values, as `grad` without `jit` allows.

The function runs once for real, and the trace is then given the answers that that run got.
"""

import contextlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import array, core

NEEDS_A_VALUE = jax.errors.TracerBoolConversionError

Decisions = dict[tuple[Any, int], deque[bool]]
"""By the instruction that asked."""


def record(run: Callable[[], object]) -> Decisions:
    decisions: Decisions = defaultdict(deque)

    def ask(original: Any, value: Any, place: tuple[Any, int]) -> bool:
        decisions[place].append(answer := original(value))
        return answer

    with _asking(ask):
        run()
    return decisions


def given(decisions: Decisions) -> contextlib.AbstractContextManager[None]:
    left = {place: deque(answers) for place, answers in decisions.items()}

    def ask(original: Any, value: Any, place: tuple[Any, int]) -> bool:
        return left[place].popleft() if left.get(place) else original(value)

    return _asking(ask)


@contextlib.contextmanager
def _asking(ask: Callable[[Any, Any, tuple[Any, int]], bool]) -> Iterator[None]:
    def replacement(original: Any) -> Callable[[Any], bool]:
        def __bool__(value: Any) -> bool:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").startswith(("jax.", "jaxscope.")):
                return original(value)
            return ask(original, value, (caller.f_code, caller.f_lasti))

        return __bool__

    kinds: tuple[Any, ...] = (core.Tracer, array.ArrayImpl)
    originals = [kind.__bool__ for kind in kinds]
    for kind, original in zip(kinds, originals):
        kind.__bool__ = replacement(original)
    try:
        yield
    finally:
        for kind, original in zip(kinds, originals):
            kind.__bool__ = original
