"""What JAX knows of an error when it is raised, and has forgotten when the program dies of it."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import TracebackType

from jax._src import core

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Trace, Traceback, Tracer

_leaks: weakref.WeakKeyDictionary[BaseException, Tracer] = weakref.WeakKeyDictionary()
_filtered: list[tuple[tuple[int, int], list[str]]] = []
"""The latest error whose traceback JAX shortened, by identity, and the files that it had."""


def install() -> None:
    patches.ESCAPED_TRACER.apply(_noting_escape)
    for patch in patches.TRACER_ERRORS:
        patch.apply(_noting_if_dead)
    patches.FILTER_TRACEBACK.apply(_noting_files)


def _noting_escape(escaped: Callable[..., Exception]) -> Callable[..., Exception]:
    @functools.wraps(escaped)
    def escaped_tracer_error(tracer: Tracer, *args: object, **kwargs: object) -> Exception:
        error = escaped(tracer, *args, **kwargs)
        _leaks[error] = tracer
        return error

    return escaped_tracer_error


def _noting_if_dead(init: Callable[..., None]) -> Callable[..., None]:
    """It must be asked now: by the time the program dies, every trace has ended."""

    @functools.wraps(init)
    def init_and_note(error: Exception, tracer: object, *args: object, **kwargs: object) -> None:
        init(error, tracer, *args, **kwargs)
        if isinstance(tracer, Tracer) and not _is_live(tracer._trace):
            _leaks[error] = tracer

    return init_and_note


def _is_live(trace: Trace) -> bool:
    current = core.trace_ctx.trace
    while current is not None and current is not trace:
        current = getattr(current, "parent_trace", None)
    return current is trace


def _noting_files(shorten: Callable[..., object]) -> Callable[..., object]:
    """JAX takes its own frames out, after which its errors look like the user's or NumPy's."""

    @functools.wraps(shorten)
    def filter_traceback(entry: TracebackType) -> object:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(entry)]
        _filtered[:] = [(_identity(sys.exc_info()[1]), files)]
        return shorten(entry)

    return filter_traceback


def files_before_filtering(error: BaseException) -> list[str]:
    return next((files for identity, files in _filtered if identity == _identity(error)), [])


def _identity(error: BaseException | None) -> tuple[int, int]:
    """A built-in error has no weak references, and a strong one would keep its frames alive."""
    return id(error), id(getattr(error, "args", None))


def leaked_by(error: BaseException) -> Tracer | None:
    return _leaks.get(error) if type(error).__module__.startswith("jax.") else None


def birth_of(tracer: Tracer) -> Traceback | None:
    """The traceback of the operation that made it, if JAX kept one."""
    return getattr(getattr(tracer, "_line_info", None), "traceback", None)


def traced_function(tracer: Tracer) -> str:
    """As `name at file:line`, or empty."""
    return getattr(getattr(tracer, "_debug_info", None), "func_src_info", None) or ""
