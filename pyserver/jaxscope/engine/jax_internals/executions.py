"""Changing a whole program just before it is lowered, and knowing who runs it."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jax._src import source_info_util, traceback_util

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Device, Jaxpr, NameStackEntry


@dataclasses.dataclass(eq=False)
class Execution:
    """One run of a compiled program. Its Python caller waits until it is over."""

    frame: FrameType
    thread: threading.Thread
    devices: tuple[Device, ...]
    name_stack: tuple[NameStackEntry, ...]
    on_return: Callable[[], None] | None = None
    """It runs on the caller's thread."""


class _InProgress(list[Execution]):
    """Those of one compiled program. Its presence marks a program as changed."""


Change = Callable[[Jaxpr, str, list[Execution]], Jaxpr]
"""It gets the program, its name, and a list that will always hold its runs in progress."""


def install(change: Change, on_failure: Callable[[Exception], None]) -> None:
    """A program that fails to be changed is lowered as it was. One for export is left alone."""
    traceback_util.register_exclusion(__file__)  # the hooks stay out of the program's tracebacks
    patches.REWRITE_MODULE.apply(functools.partial(_changing, change, on_failure))
    patches.EXECUTE.apply(_waiting)


def uninstall() -> None:
    patches.REWRITE_MODULE.remove()
    patches.EXECUTE.remove()


def _changing(
    change: Change, on_failure: Callable[[Exception], None], lower: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(lower)
    def change_and_lower(name: str, jaxpr: Jaxpr, *args: object, **kwargs: object) -> object:
        in_progress, failure = _InProgress(), None
        is_exported = getattr(kwargs.get("lowering_parameters"), "for_export", False)
        try:
            changed = jaxpr if is_exported else change(jaxpr, name, in_progress)
            if changed is not jaxpr:
                lowered = lower(name, changed, *args, **kwargs)
                lowered.keepalive.append(in_progress)
                return lowered
        except Exception as error:
            failure = error
        # If this raises too, the fault is the program's own.
        lowered = lower(name, jaxpr, *args, **kwargs)
        if failure:
            on_failure(failure)
        return lowered

    return change_and_lower


def _waiting(execute: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(execute)
    def execute_and_wait(self: Any, *args: object) -> object:
        kept = getattr(self, "keepalive", None) or ()
        in_progress = next((each for each in kept if isinstance(each, _InProgress)), None)
        if in_progress is None:
            return execute(self, *args)
        names, devices = source_info_util.current_name_stack().stack, tuple(self._local_devices)
        execution = Execution(sys._getframe(1), threading.current_thread(), devices, names)
        in_progress.append(execution)
        try:
            outputs = execute(self, *args)
            # If Python ran ahead, its frames would no longer be those that made this call.
            # An error comes up again where the program uses the result, as it would without us.
            with contextlib.suppress(Exception):
                jax.block_until_ready(outputs)
                jax.effects_barrier()
        finally:
            in_progress.remove(execution)
        if execution.on_return:
            execution.on_return()
        return outputs

    return execute_and_wait
