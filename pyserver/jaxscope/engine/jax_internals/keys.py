"""Hearing of the work on PRNG keys that leaves no primitive in a compiled call."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs, patches, trace_stack
from jaxscope.engine.jax_internals.core import Params

FEATURE = "following PRNG keys"


class KeyListener(Protocol):
    def consumed(self, key: jax.Array) -> None:
        """Eager code split `key`, or drew from it. Each key is given as its integers."""

    def folded(self, key: jax.Array, data: jax.Array, result: jax.Array) -> None: ...

    def differentiating_scan(self, params: Params) -> None:
        """JAX is about to move whatever is the same in each iteration out of this loop."""


def install(listener: KeyListener) -> None:
    def consumed(operands: Sequence[object], _: object) -> None:
        listener.consumed(*jaxprs.buffers(operands[0]))

    def folded(operands: Sequence[object], result: object) -> None:
        listener.folded(*jaxprs.buffers((*operands, result)))

    patches.RANDOM_BITS.apply(functools.partial(_notifying, consumed))
    patches.RANDOM_SPLIT.apply(functools.partial(_notifying, consumed))
    patches.RANDOM_FOLD_IN.apply(functools.partial(_notifying, folded))

    @patches.BIND_SCAN.apply
    def _(bind: Callable[..., object]) -> Callable[..., object]:
        def bind_scan(*operands: object, **params: object) -> object:
            if _is_on() and trace_stack.is_differentiating():
                with guard.guarded(FEATURE):
                    listener.differentiating_scan(params)
            return bind(*operands, **params)

        return bind_scan


def _is_on() -> bool:
    return not guard.thread.ours and FEATURE not in guard.failures


def _notifying(
    notify: Callable[[Sequence[object], object], None], evaluate: Callable[..., object]
) -> Callable[..., object]:
    def evaluate_and_notify(*operands: object, **params: object) -> object:
        result = evaluate(*operands, **params)
        if _is_on():
            try:
                notify(operands, result)
            except Exception as error:
                guard.fail(FEATURE, error)
        return result

    return evaluate_and_notify
