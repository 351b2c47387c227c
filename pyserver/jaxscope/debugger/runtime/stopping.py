"""Suspends a thread in pydevd, the engine inside debugpy.

With `display`, this is the only code that knows pydevd. `debugpy.breakpoint()` would not do: it
stops on the next line of a running frame, and compiled code has none. pydevd shows Django and
Jinja templates through stand-in frames, and we go the same way.
"""

import threading
from types import FrameType
from typing import Any

import debugpy
import pydevd  # pyright: ignore[reportMissingImports]
from _pydevd_bundle import pydevd_comm_constants as commands  # pyright: ignore[reportMissingImports]

from jaxscope.debugger.runtime import frames
from jaxscope.debugger.runtime.frames import Frame

# Devices and independent callbacks reach breakpoints at once. The editor gets one at a time.
_one_stop = threading.Lock()


def editor_is_connected() -> bool:
    return debugpy.is_client_connected()


def is_evaluating(top: FrameType) -> bool:
    """Whether this stack runs an expression for the editor, which a stop would leave hanging."""
    return any(
        frame.f_globals.get("__name__")
        in ("_pydevd_bundle.pydevd_vars", "_pydevd_bundle.pydevd_xml")
        for frame in frames.stack(top)
    )


def stop(top: Frame | FrameType) -> bool:
    """Show this stack until the user goes on, and return whether they did so by stepping.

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
            if not editor_is_connected():
                return False
            debugger.notify_thread_created(pydevd.get_current_thread_id(thread), thread)
            info.pydev_step_cmd = info.pydev_original_step_cmd = -1
            try:
                debugger.set_suspend(thread, commands.CMD_SET_BREAK)
                debugger.do_wait_suspend(thread, top, "line", None)
            except Exception:
                _cancel_step(info)
                raise
        stepped = info.pydev_step_cmd != -1
        if isinstance(top, Frame):
            _cancel_step(info)
        return stepped
    finally:
        debugpy.trace_this_thread(True)


def stop_after_this_line(top: FrameType) -> None:
    """Step over the line that the user's innermost frame on this thread is running."""
    debugger = pydevd.get_global_debugger()
    just_my_code = debugger.get_use_libraries_filter()
    for frame in frames.stack(top):
        hidden = debugger.apply_files_filter(frame, frame.f_code.co_filename, just_my_code)
        if hidden or not frames.is_shown(frame.f_code, filter_frames=True):
            continue
        pydevd.settrace(stop_at_frame=frame, trace_only_current_thread=True, notify_stdin=False)
        info = pydevd.set_additional_thread_info(threading.current_thread())
        step = commands.CMD_STEP_OVER_MY_CODE if just_my_code else commands.CMD_STEP_OVER
        info.pydev_step_cmd = info.pydev_original_step_cmd = step
        return


def tell_user(text: str) -> None:
    """Write to the Debug Console, and not to the program's own output."""
    debugger = pydevd.get_global_debugger()
    debugger.writer.add_command(debugger.cmd_factory.make_console_message(f"jaxscope: {text}\n"))


def _cancel_step(info: Any) -> None:
    info.pydev_state = pydevd.STATE_RUN
    info.pydev_step_cmd = info.pydev_original_step_cmd = -1
    info.pydev_step_stop = None
    info.update_stepping_info()
