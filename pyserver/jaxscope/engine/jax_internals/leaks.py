"""What JAX knows of an error when it is raised, and has forgotten when the program dies of it."""

import functools
import sys
import traceback
import weakref
from typing import Any

from jax._src import core, errors, traceback_util

_leaks: weakref.WeakKeyDictionary[BaseException, Any] = weakref.WeakKeyDictionary()
_filtered: list[tuple[Any, list[str]]] = []
"""The latest error whose traceback JAX shortened, by identity, and the files that it had."""


def install() -> None:
    escaped = core.escaped_tracer_error

    @functools.wraps(escaped)
    def escaped_tracer_error(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        error = escaped(tracer, *args, **kwargs)
        _leaks[error] = tracer
        return error

    core.escaped_tracer_error = escaped_tracer_error
    for kind in (
        errors.ConcretizationTypeError,
        errors.TracerArrayConversionError,
        errors.TracerBoolConversionError,
        errors.TracerIntegerConversionError,
    ):
        _note_if_dead(kind)
    _note_filtering()


def _note_if_dead(kind: Any) -> None:
    """It must be asked now: by the time the program dies, every trace has ended."""
    init = kind.__init__

    @functools.wraps(init)
    def init_and_note(error: Any, tracer: Any, *args: Any, **kwargs: Any) -> None:
        init(error, tracer, *args, **kwargs)
        if isinstance(tracer, core.Tracer) and not _is_live(tracer._trace):
            _leaks[error] = tracer

    kind.__init__ = init_and_note


def _is_live(trace: Any) -> bool:
    current = core.trace_ctx.trace
    while current is not None and current is not trace:
        current = getattr(current, "parent_trace", None)
    return current is trace


def _note_filtering() -> None:
    """JAX takes its own frames out, after which its errors look like the user's or NumPy's."""
    shorten = traceback_util.filter_traceback

    @functools.wraps(shorten)
    def filter_traceback(entry: Any) -> Any:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(entry)]
        _filtered[:] = [(_identity(sys.exc_info()[1]), files)]
        return shorten(entry)

    traceback_util.filter_traceback = filter_traceback


def files_before_filtering(error: BaseException) -> list[str]:
    return next((files for identity, files in _filtered if identity == _identity(error)), [])


def _identity(error: Any) -> tuple[int, int]:
    """A built-in error has no weak references, and a strong one would keep its frames alive."""
    return id(error), id(getattr(error, "args", None))


def leaked_by(error: BaseException) -> Any | None:
    return _leaks.get(error) if type(error).__module__.startswith("jax.") else None


def birth_of(tracer: Any) -> Any:
    """The traceback of the operation that made it, if JAX kept one."""
    return getattr(getattr(tracer, "_line_info", None), "traceback", None)


def traced_function(tracer: Any) -> str:
    """As `name at file:line`, or empty."""
    return getattr(getattr(tracer, "_debug_info", None), "func_src_info", None) or ""
