"""JAX's profiler, and the places where Python waits for a device."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.lib import _profiler  # pyright: ignore[reportAttributeAccessIssue]

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import marks, patches
from jaxscope.engine.jax_internals.core import JaxprEqn
from jaxscope.engine.jax_internals.transfers import SEES_NUMPY_READS

_Session = _profiler.ProfilerSession


def start() -> Callable[[], bytes]:
    """Returns what stops it, and gives its `XSpace`. Unlike `start_trace`, it writes no files."""
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level, options.python_tracer_level, options.enable_hlo_proto = 2, 0, False
    return _Session(options).stop


def named(eqn: JaxprEqn, scope: str) -> JaxprEqn:
    """With one more scope, which reaches its instructions' `op_name`."""
    source = eqn.source_info
    stack = source_info_util.NameStack((*source.name_stack.stack, marks.Scope(scope)))
    return eqn.replace(source_info=source.replace(name_stack=stack))


def around_waits(timing: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    def timed(wait: Callable[..., Any]) -> Callable[..., Any]:
        # A native method has no qualified name.
        @functools.wraps(wait, assigned=("__module__", "__name__", "__doc__"))
        def wait_and_time(*args: object, **kwargs: object) -> object:
            with timing():
                return wait(*args, **kwargs)

        return wait_and_time

    patches.HOST_VALUE.apply(lambda value: property(timed(value.fget)))
    read = patches.HOST_BUFFER if SEES_NUMPY_READS else patches.HOST_ITEM
    for patch in (read, patches.WAIT_FOR_ARRAY, patches.WAIT_FOR_TREE):
        patch.apply(timed)


def around_programs_trace(before: Callable[[], None], after: Callable[[bytes], None]) -> None:
    """`after` is given its `XSpace`, or nothing if that is not to be had."""

    class ProgramsSession:
        def __init__(self, *args: object, **kwargs: object) -> None:
            before()
            self._session = _Session(*args, **kwargs)

        def stop(self) -> bytes:
            data = b""
            try:
                return (data := self._session.stop())
            finally:
                after(data)

        def stop_and_get_profile_data(self) -> object:
            return jax.profiler.ProfileData.from_serialized_xspace(self.stop())

        def stop_and_export(self, folder: str) -> None:
            self._session.stop_and_export(folder)
            with guard.guarded("reading the program's trace"):
                traces = list(Path(folder).glob("plugins/profile/*/*.xplane.pb"))
                after(max(traces, key=os.path.getmtime).read_bytes() if traces else b"")

        def __getattr__(self, name: str) -> object:
            return getattr(self._session, name)

    patches.PROFILER_SESSION.apply(lambda _: ProgramsSession)
