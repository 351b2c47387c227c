"""Hearing of each function that JAX traces to a jaxpr.

This is below `jit`, `pmap`, `shard_map` and the loops, which all come here with the function and
its abstract arguments. Tracing again from here (`retracing.py`) runs
the user's Python and nothing else.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import jax
from jax._src import config, xla_bridge

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs, patches
from jaxscope.engine.jax_internals.core import Jaxpr, Traceback, Tracer

FEATURE = "looking for side effects"

_FIRST_UNUSED_VERSION = 1_000_000


@dataclass(frozen=True)
class Traced:
    jaxpr: Jaxpr
    """Without its constants."""
    constants: Sequence[Any]


@dataclass
class TraceRequest:
    """One call of JAX's tracer."""

    kind: str
    """What it is traced for, as in `jit` or `scan`."""
    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    entry_point: Callable[..., Any]


class TraceListener(Protocol):
    def begin(self, request: TraceRequest) -> bool:
        """Whether to be told of its end."""
        ...

    def end(self, traced: Traced | None) -> None:
        """None if tracing raised."""


def install(listener: TraceListener) -> None:
    for patch in (patches.TRACE, patches.TRACE_DYNAMIC):
        if patch.exists():
            patch.apply(lambda original: _Announcing(original, listener))


class _Announcing:
    """Stands for a function, or for a cache whose methods JAX calls."""

    def __init__(self, original: Any, listener: TraceListener) -> None:
        self.__wrapped__, self._listener = original, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *given: Any, **kwargs: Any) -> Any:
        args, is_heard = list(given), False
        if args and FEATURE not in guard.failures:
            with guard.guarded(FEATURE):
                info = args[2] if len(args) > 2 else kwargs.get("debug_info")
                kind = getattr(info or getattr(args[0], "debug_info", None), "traced_for", "")
                request = TraceRequest(kind, args[0], given[1:], kwargs, self.__wrapped__)
                is_heard = self._listener.begin(request)
        if not is_heard:
            return self.__wrapped__(*args, **kwargs)
        result = None
        try:
            result = self.__wrapped__(*args, **kwargs)
            return result
        finally:
            with guard.guarded(FEATURE):
                self._listener.end(result and result_of(result))


def result_of(result: Sequence[Any]) -> Traced:
    jaxpr, constants = jaxprs.opened(result[0])
    return Traced(jaxpr, result[2] if len(result) > 2 else constants)


@contextlib.contextmanager
def past_the_caches(attempt: int) -> Iterator[None]:
    """Inner functions are traced anew too, and nothing is evicted."""
    with contextlib.ExitStack() as stack:
        if patches.CHECKIFY_CODES.exists():
            stack.enter_context(
                patches.CHECKIFY_CODES.applied(lambda _: itertools.count(1).__next__)
            )
        # This setting is in the key of every cache of traces, and means nothing to tracing.
        stack.enter_context(config.jax_xla_profile_version(_FIRST_UNUSED_VERSION + attempt))
        yield


def accelerator() -> str | None:
    """A platform other than the CPU that this process has opened."""
    return next((name for name in xla_bridge._backends if name != "cpu"), None)


def fingerprints(jaxpr: Jaxpr) -> list[Traceback]:
    """Objects that are unique to one trace, and that its transformed jaxprs still hold."""
    return [eqn.source_info.traceback for eqn in jaxpr.eqns if eqn.source_info.traceback]


def on_tracer_spelt(listener: Callable[[FrameType], None]) -> None:
    """Call `listener` with the frame that turns a tracer into text."""

    def announcing(spell: Callable[[Any], str]) -> Callable[[Any], str]:
        @functools.wraps(spell)
        def announce_and_spell(tracer: Any) -> str:
            with guard.guarded(FEATURE):
                listener(sys._getframe(1))
            return spell(tracer)

        return announce_and_spell

    for kind in (Tracer, *Tracer.__subclasses__()):
        for name, patch in (("__repr__", patches.TRACER_REPR), ("__str__", patches.TRACER_STR)):
            if name in vars(kind):
                patch.apply(announcing, subclass=kind)


def is_array(value: object) -> bool:
    """Unlike `isinstance`, this asks nothing of an object that may be the user's."""
    return issubclass(type(value), jax.Array) and not issubclass(type(value), Tracer)
