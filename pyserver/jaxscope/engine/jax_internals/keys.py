"""Hearing of the work on PRNG keys that leaves no primitive in a compiled call."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jax import lax

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs, tapping

FEATURE = "following PRNG keys"


class Listener(Protocol):
    def consumed(self, key: Any) -> None:
        """Eager code split `key`, or drew from it. Each key is given as its integers."""

    def folded(self, key: Any, data: Any, result: Any) -> None: ...

    def differentiating_scan(self, params: Mapping[str, Any]) -> None:
        """JAX is about to move whatever is the same in each iteration out of this loop."""


def install(listener: Listener) -> None:
    def consumed(operands: Sequence[Any], _: Any) -> None:
        listener.consumed(*jaxprs.buffers(operands[0]))

    def folded(operands: Sequence[Any], result: Any) -> None:
        listener.folded(*jaxprs.buffers((*operands, result)))

    # Not from `jax.extend`, whose import makes JAX trace every function again.
    primitives = sys.modules.get("jax._src.random.prng") or importlib.import_module("jax._src.prng")
    _after_eager(primitives.random_bits_p, consumed)
    _after_eager(primitives.random_split_p, consumed)
    _after_eager(primitives.random_fold_in_p, folded)
    bind = lax.scan_p.bind

    def bind_scan(*operands: Any, **params: Any) -> Any:
        if _is_heard() and tapping.is_differentiating():
            with guard.guarded(FEATURE):
                listener.differentiating_scan(params)
        return bind(*operands, **params)

    lax.scan_p.bind = bind_scan  # type: ignore


def _is_heard() -> bool:
    return not guard.thread.ours and FEATURE not in guard.failures


def _after_eager(primitive: Any, tell: Callable[[Sequence[Any], Any], None]) -> None:
    evaluate = primitive.impl

    def evaluate_and_tell(*operands: Any, **params: Any) -> Any:
        result = evaluate(*operands, **params)
        if _is_heard():
            try:
                tell(operands, result)
            except Exception as error:
                guard.fail(FEATURE, error)
        return result

    primitive.def_impl(evaluate_and_tell)
