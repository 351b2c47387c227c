"""Tracing Python that branches on values, as `grad` without `jit` allows.

The function runs once for real, and the trace is then given the answers that that run got.
"""

import contextlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from types import CodeType

import jax

from jaxscope.engine.jax_internals import patches

NEEDS_A_VALUE = jax.errors.TracerBoolConversionError

_Instruction = tuple[CodeType, int]
_Truth = Callable[[jax.Array], bool]

Decisions = dict[_Instruction, deque[bool]]
"""By the instruction that asked."""


def record(run: Callable[[], object]) -> Decisions:
    decisions: Decisions = defaultdict(deque)

    def ask(original: _Truth, value: jax.Array, place: _Instruction) -> bool:
        decisions[place].append(answer := original(value))
        return answer

    with _asking(ask):
        run()
    return decisions


def given(decisions: Decisions) -> contextlib.AbstractContextManager[None]:
    left = {place: deque(answers) for place, answers in decisions.items()}

    def ask(original: _Truth, value: jax.Array, place: _Instruction) -> bool:
        return left[place].popleft() if left.get(place) else original(value)

    return _asking(ask)


@contextlib.contextmanager
def _asking(ask: Callable[[_Truth, jax.Array, _Instruction], bool]) -> Iterator[None]:
    def replacement(original: _Truth) -> _Truth:
        def __bool__(value: jax.Array) -> bool:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").startswith(("jax.", "jaxscope.")):
                return original(value)
            return ask(original, value, (caller.f_code, caller.f_lasti))

        return __bool__

    with patches.TRACER_BOOL.applied(replacement), patches.ARRAY_BOOL.applied(replacement):
        yield
