"""Suspends a thread in pydevd, the engine inside debugpy.

`debugpy.breakpoint()` would not do: it stops on the next line of a running frame, and compiled code
has none. pydevd shows Django and Jinja templates through stand-in frames, and we go the same way.
"""

import enum
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import debugpy
import pydevd  # pyright: ignore[reportMissingImports]
import pydevd_tracing  # pyright: ignore[reportMissingImports]
from _pydevd_bundle import pydevd_comm_constants as commands  # pyright: ignore[reportMissingImports]
from _pydevd_bundle._debug_adapter import pydevd_base_schema  # pyright: ignore[reportMissingImports]

from jaxscope.debugger.runtime import console, frames, view
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.debugger.runtime.view import View
from jaxscope.engine.taps import frame_events

# Devices and independent callbacks reach breakpoints at once. The editor gets one at a time.
_one_stop = threading.Lock()


class Step(enum.Enum):
    OVER = enum.auto()
    INTO = enum.auto()
    OUT = enum.auto()


_REASONS = {"breakpoint": commands.CMD_SET_BREAK, "step": commands.CMD_STEP_OVER}

# pydevd's command for each step, without and with `justMyCode`.
_STEP_COMMANDS = {
    Step.OVER: (commands.CMD_STEP_OVER, commands.CMD_STEP_OVER_MY_CODE),
    Step.INTO: (commands.CMD_STEP_INTO, commands.CMD_STEP_INTO_MY_CODE),
    Step.OUT: (commands.CMD_STEP_RETURN, commands.CMD_STEP_RETURN_MY_CODE),
}


def is_just_my_code() -> bool:
    return bool(pydevd.get_global_debugger().get_use_libraries_filter())


def set_trace(function: frame_events.TraceFunction | None) -> None:
    (pydevd_tracing.TracingFunctionHolder._original_tracing or sys.settrace)(function)


def on_any_stop(action: Callable[[], None]) -> None:
    debugger = pydevd.get_global_debugger()
    suspend = debugger.set_suspend

    def act_and_suspend(*args: object, **kwargs: object) -> object:
        action()
        return suspend(*args, **kwargs)

    debugger.set_suspend = act_and_suspend


def is_evaluating(top: FrameType) -> bool:
    """Whether this stack runs an expression for the editor, which a stop would leave hanging."""
    return any(
        frame.f_globals.get("__name__")
        in ("_pydevd_bundle.pydevd_vars", "_pydevd_bundle.pydevd_xml")
        for frame in frames.stack(top)
    )


def stop(
    top: Frame | FrameType,
    shown: View | None = None,
    reason: str = "breakpoint",
    breakpoint_ids: list[int] | None = None,
    explanation: str | None = None,
) -> Step | None:
    """Show this stack until the user goes on, and return the step that they asked for, if any.

    debugpy carries out a step from a real frame. From a stand-in, that is up to the caller.
    """
    debugger = pydevd.get_global_debugger()
    thread = threading.current_thread()
    if thread.name.startswith("Dummy-"):
        thread.name = "XLA callback"
    info = pydevd.set_additional_thread_info(thread)
    # An ordinary stop happens inside the trace hook, where nothing else is traced.
    debugpy.trace_this_thread(True)  # turning it off is ignored on a thread that pydevd has not met
    debugpy.trace_this_thread(False)
    try:
        with _one_stop:
            if not console.editor_is_connected():
                return None
            thread_id = pydevd.get_current_thread_id(thread)
            debugger.notify_thread_created(thread_id, thread)
            if shown:
                _announce(thread_id, shown, explanation)
            info.hit_breakpoint_ids = breakpoint_ids or None
            info.pydev_step_cmd = info.pydev_original_step_cmd = -1
            try:
                debugger.set_suspend(thread, _REASONS[reason])
                debugger.do_wait_suspend(thread, top, "line", None)
            except Exception:
                _cancel_step(info)
                raise
        step = next(
            (s for s, codes in _STEP_COMMANDS.items() if info.pydev_step_cmd in codes), None
        )
        if isinstance(top, Frame):
            _cancel_step(info)
        return step
    finally:
        vars(view.current).clear()
        debugpy.trace_this_thread(True)
        frame_events.reclaim_hook()


def continue_step(top: FrameType, step: Step) -> None:
    """Have debugpy carry out a step from the user's innermost running frame on this thread."""
    debugger = pydevd.get_global_debugger()
    just_my_code = debugger.get_use_libraries_filter()
    for frame in frames.stack(top):
        hidden = debugger.apply_files_filter(frame, frame.f_code.co_filename, just_my_code)
        if hidden or not frames.is_shown(frame.f_code, filter_frames=True):
            continue
        pydevd.settrace(stop_at_frame=frame, trace_only_current_thread=True, notify_stdin=False)
        info = pydevd.set_additional_thread_info(threading.current_thread())
        # There is nothing left on the line to step into but JAX's callback machinery.
        command = _STEP_COMMANDS[Step.OVER if step is Step.INTO else step][bool(just_my_code)]
        info.pydev_step_cmd = info.pydev_original_step_cmd = command
        info.update_stepping_info()
        frame_events.reclaim_hook()
        return


def _announce(thread_id: str, shown: View, explanation: str | None) -> None:
    """The proxy adds to the `stopped` event, and to the scopes, that follow."""
    view.current.view = shown
    body = {
        "scopes": shown.scopes(),
        "explanation": explanation,
        "canStepBack": shown.can_step_back,
    }
    number = pydevd_base_schema.BaseSchema._translate_id_to_dap(thread_id)
    console.send_event("jaxscope/stopping", {"threadId": number, **body})


def _cancel_step(info: Any) -> None:
    info.pydev_state = pydevd.STATE_RUN
    info.pydev_step_cmd = info.pydev_original_step_cmd = -1
    info.pydev_step_stop = None
    info.update_stepping_info()
