"""Whether an error of tracing is JAX refusing the code, going by where it arose."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp

from jaxscope.bundle import PACKAGE
from jaxscope.engine.checks.mistakes import NEEDS_A_VALUE, Mistake, headline, recognise
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN
from jaxscope.engine.jax_internals import trace_stack
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.loading import frames
from jaxscope.source.owners import owner_of

_REFUSALS = (TypeError, ValueError, IndexError, ZeroDivisionError, NotImplementedError)
_OF_LIBRARIES = ("ScopeParamShapeError", "EinopsError")
_HELPERS_OF_JAX = ("numpy", "opt_einsum")
_ABOUT_DEVICES = re.compile(
    r"mesh|sharding|partition_spec|pxla|xla_bridge|distributed|config|stages"
)
_CALLED_WITH_ARRAYS = re.compile(r"custom_|shard_map")
"""What these trace, they give plain arrays when nothing else is traced."""


def refusal(error: BaseException) -> Mistake | None:
    """`only_if_compiled` if the cause may be a tracer that stands for a plain array or number."""
    every = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    users = (
        n for n, frame in enumerate(every, 1) if frame.f_code.co_filename in frames.sliced_files
    )
    inside = every[max(users, default=len(every)) :]
    if not inside or not (_is_from_jax(error, inside) or type(error).__name__ in _OF_LIBRARIES):
        return None
    values = [part for frame in inside for part in _parts(tuple(frame.f_locals.values()), 4)]
    if any(value is UNKNOWN for value in values):
        return None
    tracers = [value for value in values if issubclass(type(value), Tracer)]
    known = recognise(error)
    if not isinstance(error, NEEDS_A_VALUE):
        # Such as a size or the bound of a slice.
        tracers = [] if known else [tracer for tracer in tracers if _may_be_static(tracer)]
    elif not tracers:
        return None
    mistake = known or Mistake(headline(error))
    return replace(mistake, only_if_compiled=not all(map(_is_traced_anyway, tracers)))


def _is_from_jax(error: BaseException, inside: list[FrameType]) -> bool:
    for frame in reversed(inside) if isinstance(error, _REFUSALS) else ():
        owner, module = owner_of(frame.f_code.co_filename), frame.f_globals.get("__name__", "")
        if owner != "other" and module.partition(".")[0] not in _HELPERS_OF_JAX:
            return owner == "jax" and not _ABOUT_DEVICES.search(module)
    return False


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    kind = type(value)
    if depth and issubclass(kind, tuple | list | dict | slice):
        parts = [value.start, value.stop, value.step] if kind is slice else value
        for part in parts.values() if issubclass(kind, dict) else parts:
            yield from _parts(part, depth - 1)


def _may_be_static(tracer: Tracer) -> bool:
    aval = tracer.aval
    if getattr(aval, "shape", None) != () or jnp.issubdtype(tracer.dtype, jax.dtypes.extended):
        return False
    return getattr(aval, "weak_type", False) or not jnp.issubdtype(tracer.dtype, jnp.inexact)


def _is_traced_anyway(tracer: Tracer) -> bool:
    """As against only by us."""
    purpose, file = trace_stack.origin_of(tracer)
    is_ours = not purpose or file.startswith(str(PACKAGE))
    return not (is_ours or _CALLED_WITH_ARRAYS.search(purpose))
