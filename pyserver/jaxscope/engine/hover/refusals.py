"""Whether an error of tracing is JAX refusing the code, going by where it arose."""

import linecache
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
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Misfit
from jaxscope.engine.jax_internals import trace_stack
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.loading import frames
from jaxscope.source.owners import owner_of

_REFUSALS = (TypeError, ValueError, IndexError, ZeroDivisionError, NotImplementedError)
_OF_LIBRARIES = ("ScopeParamShapeError", "EinopsError")
_MAX_RANK = 6
_HELPERS_OF_JAX = ("numpy", "opt_einsum")
_ABOUT_DEVICES = re.compile(
    r"mesh|sharding|partition_spec|pxla|xla_bridge|distributed|config|stages"
)
_CALLED_WITH_ARRAYS = re.compile(r"custom_|shard_map")
"""What these trace, they give plain arrays when nothing else is traced."""


def refusal(error: BaseException) -> Mistake | None:
    """`only_if_compiled` if the cause may be a tracer that stands for a plain array or number."""
    if isinstance(error, Misfit):
        return Mistake(str(error))
    every = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    users = (
        n for n, frame in enumerate(every, 1) if frame.f_code.co_filename in frames.sliced_files
    )
    inside = every[max(users, default=len(every)) :]
    if not inside or not (_is_from_jax(error, inside) or _is_a_check_of_shapes(error)):
        return None
    values = [part for frame in inside for part in _parts(tuple(frame.f_locals.values()), 4)]
    if any(value is UNKNOWN for value in values):
        return None
    tracers = [value for value in values if issubclass(type(value), Tracer)]
    known = recognise(error)
    if not isinstance(error, NEEDS_A_VALUE):
        # Such as a size, a shape or the bound of a slice.
        given = set(map(id, _parts(tuple(inside[0].f_locals.values()), 4)))
        suspects = (t for t in tracers if _may_be_static(t) and (not t.ndim or id(t) in given))
        tracers = [] if known else list(suspects)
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


def _is_a_check_of_shapes(error: BaseException) -> bool:
    """In a library: a class of error for that, or a `raise` under a test of a shape."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    if type(error).__name__ in _OF_LIBRARIES:
        return True
    if owner_of(file) != "library" or not isinstance(error, ValueError | AssertionError):
        return False
    before = (linecache.getline(file, n).strip() for n in range(line, max(line - 3, 0), -1))
    test = next((text for text in before if text.startswith(("if ", "elif ", "assert "))), "")
    return re.search(r"\.(shape|ndim)\b", test) is not None


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    kind = type(value)
    if depth and issubclass(kind, tuple | list | dict | slice):
        parts: Any = [value.start, value.stop, value.step] if kind is slice else value
        for part in parts.values() if issubclass(kind, dict) else parts:
            yield from _parts(part, depth - 1)


def _may_be_static(tracer: Tracer) -> bool:
    aval = tracer.aval
    if not hasattr(aval, "dtype") or jnp.issubdtype(tracer.dtype, jax.dtypes.extended):
        return False
    if jnp.issubdtype(tracer.dtype, jnp.inexact):
        return tracer.ndim == 0 and getattr(aval, "weak_type", False)
    return tracer.ndim <= 1 and tracer.size <= _MAX_RANK


def _is_traced_anyway(tracer: Tracer) -> bool:
    """As against only by us."""
    purpose, file = trace_stack.origin_of(tracer)
    is_ours = not purpose or file.startswith(str(PACKAGE))
    return not (is_ours or _CALLED_WITH_ARRAYS.search(purpose))
