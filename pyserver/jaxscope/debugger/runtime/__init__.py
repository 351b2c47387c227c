"""The part of the debugger that lives in the debugged program.

It may import JAX, NumPy, the standard library and the debugpy that is already there. The functions
of this module are what the proxy asks debugpy to evaluate.
"""

import sys

from jaxscope.debugger.runtime import console, editor_breakpoints
from jaxscope.debugger.runtime.options import options
from jaxscope.debugger.runtime.session import DebugSession

_session: DebugSession | None = None


def install(command: list[str], stop_at_trace_time: bool, nan: bool, owns_stdout: bool) -> None:
    """Called each time that an editor connects."""
    global _session
    options.stop_at_trace_time = stop_at_trace_time
    set_filters(nan, backward=False)
    options.stdout = console.identify_stdout() if owns_stdout else None
    editor_breakpoints.install()
    if _session is None:
        _session = DebugSession(command or sys.argv)
        _session.start()


def set_filters(nan: bool, backward: bool) -> None:
    changed = (nan, backward) != (options.nan, options.backward)
    options.nan, options.backward = nan, backward
    if changed:
        editor_breakpoints.trace_again()


def breakpoints_changed() -> None:
    editor_breakpoints.read_from_debugpy()


def step_in() -> bool:
    if "jaxscope.debugger.runtime.follower" not in sys.modules:  # JAX has not been imported
        return False
    from jaxscope.debugger.runtime import entering

    return entering.step_in()


def let_go() -> None:
    if entering := sys.modules.get("jaxscope.debugger.runtime.entering"):
        entering.let_go()


def go_back() -> None:
    from jaxscope.debugger.runtime import stepping

    stepping.is_back = True


def scope(name: str) -> object:
    from jaxscope.debugger.runtime import view

    return view.scope(name)


def choose_lane(text: str) -> object:
    from jaxscope.debugger.runtime import view

    return view.choose_lane(text)


def picture(value: object, index: list[int]) -> object:
    from jaxscope.debugger.runtime import array_picture

    return array_picture.as_json(value, index)
