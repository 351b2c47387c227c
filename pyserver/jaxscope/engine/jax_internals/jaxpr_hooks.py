"""Replacing a jaxpr as it leaves tracing: when it is made, read, or about to be lowered."""

import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxscope.engine.jax_internals import jax_frames, patches
from jaxscope.engine.jax_internals.core import Jaxpr

_FRAMES_TO_TRACER = 10
_GO_BETWEENS = ("jax.", "equinox._make_jaxpr", "equinox._module", __name__)


def when_made(change: Callable[[Jaxpr, str], Jaxpr]) -> None:
    """`change` is also told what the function was traced for, as in `jit` or `scan`."""

    @patches.FINISH_JAXPR.apply
    def _(to_jaxpr: Callable[..., Any]) -> Callable[..., Any]:
        def finish_tracing(frame: Any, *args: object, **kwargs: object) -> tuple[object, ...]:
            jaxpr, *rest = to_jaxpr(frame, *args, **kwargs)
            return change(jaxpr, getattr(frame.debug_info, "traced_for", None) or ""), *rest

        return finish_tracing


def is_known_half() -> bool:
    """Whether the jaxpr that has just been made is one half of another, which JAX is splitting."""
    nearest = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_TRACER)
    return any(frame.f_code in jax_frames.SPLITTING for frame, _ in nearest)


def before_lowering(change: Callable[[Jaxpr], Jaxpr]) -> None:
    """For the jaxpr of each `jit`. JAX's caches are keyed on what `change` returns."""

    @patches.STRIP_FOR_LOWERING.apply
    def _(resolve_and_lower: Callable[..., object]) -> Callable[..., object]:
        def lower(args: object, jaxpr: Jaxpr, *rest: object, **params: object) -> object:
            return resolve_and_lower(args, change(jaxpr), *rest, **params)

        return lower


def when_read(change: Callable[[Jaxpr, str], Jaxpr]) -> None:
    """For `jit(f).trace(x).jaxpr`, which is also how `make_jaxpr` and `export` come by one.

    `change` is also told the name of the module that asks.
    """

    @patches.TRACED_JAXPR.apply
    def _(original: property) -> property:
        def get(traced: object) -> Jaxpr:
            return change(original.__get__(traced), _reader(sys._getframe(1)))

        return property(get, original.__set__)


def _reader(frame: FrameType | None) -> str:
    while frame and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""
