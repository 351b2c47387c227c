"""Following the user's functions, line by line, while JAX traces them.

Their code is not rewritten, so `inspect`, pickles, Numba and bytecode caches see what they always
saw. Python 3.12 has `sys.monitoring`, which costs library code nothing. Before that it takes
`sys.settrace`, which is on only while a trace lasts.
"""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from jaxscope.engine.jax_internals import trace_stack

TraceFunction = Callable[..., Any]
"""As `sys.settrace` takes."""

# A function that plain Python calls this often is hot, and is left alone until a trace begins.
_UNTRACED_CALLS = 10_000
# Looking again slows all of the program for a moment, and eager code begins a trace at every step.
_SECOND_LOOKS = 8
# 0, 1, 2 and 5 are set aside for debuggers, coverage, profilers and optimisers.
_TOOLS = (4, 3)


class Follower(Protocol):
    def wants(self, filename: str) -> bool: ...

    def enter(self, frame: FrameType) -> bool:
        """Whether to be told of this frame's lines and of its end."""
        ...

    def line(self, frame: FrameType, line: int) -> None: ...

    def leave(self, frame: FrameType, returned: bool, result: object) -> None: ...


class Both:
    """Two followers as one."""

    def __init__(self, first: Follower, second: Follower) -> None:
        self._first, self._second = first, second
        self._followers: dict[FrameType, tuple[Follower, ...]] = {}
        """For the few frames that the second follows."""

    def wants(self, filename: str) -> bool:
        return self._first.wants(filename) or self._second.wants(filename)

    def enter(self, frame: FrameType) -> bool:
        is_first_following = self._first.enter(frame)
        if not self._second.enter(frame):
            return is_first_following
        self._followers[frame] = (*[self._first] * is_first_following, self._second)
        return True

    def line(self, frame: FrameType, line: int) -> None:
        for follower in self._followers.get(frame, (self._first,)):
            follower.line(frame, line)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        for follower in self._followers.pop(frame, (self._first,)):
            follower.leave(frame, returned, result)


class Debugger(Protocol):
    """A debugger in this process, which follows the same frames and may own the trace hook."""

    def around(self, follower: Follower) -> Follower:
        """A follower that passes its events on to this one."""
        ...

    def set_trace(self, function: TraceFunction | None) -> None:
        """`sys.settrace`, without the debugger's objection."""


_debugger: Debugger | None = None
_shared: "_SharedTraceHook | None" = None


def share_with(debugger: Debugger) -> None:
    """Call this before `follow`."""
    global _debugger
    _debugger = debugger


def reclaim_hook() -> None:
    """The debugger has set this thread's trace hook anew, perhaps in the midst of a trace."""
    if _shared:
        _shared.start()


def follow(follower: Follower) -> Callable[[], None]:
    """Start following. Returns what must be called whenever a trace begins."""
    global _shared
    if _debugger:
        follower = _debugger.around(follower)
    if sys.version_info >= (3, 12):
        return _monitor(follower)[1]
    if _debugger:
        _shared = _SharedTraceHook(follower, _debugger.set_trace)
        return _shared.start
    return _TraceHook(follower).start


@contextlib.contextmanager
def following(follower: Follower) -> Iterator[None]:
    """For a while, and beside whoever called `follow`."""
    with contextlib.ExitStack() as stack:
        if sys.version_info >= (3, 12) and None in map(sys.monitoring.get_tool, _TOOLS):
            tool, _ = _monitor(follower)
            stack.callback(sys.monitoring.free_tool_id, tool)
            stack.callback(sys.monitoring.set_events, tool, 0)
        else:
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(_TraceHook(follower).on_call)
        yield


def _monitor(follower: Follower) -> tuple[int, Callable[[], None]]:
    """Returns the tool's number, and a function that looks at hot functions again."""
    monitoring: Any = getattr(sys, "monitoring")  # noqa: B009
    events = monitoring.events
    tool = next(tool for tool in _TOOLS if monitoring.get_tool(tool) is None)
    monitoring.use_tool_id(tool, "jaxscope")
    followed: dict[FrameType, CodeType] = {}
    depths: Counter[CodeType] = Counter()
    untraced: Counter[int] = Counter()
    hot: set[int] = set()
    looks_left = _SECOND_LOOKS
    lock = threading.Lock()

    def look_again() -> None:
        nonlocal looks_left
        if hot and looks_left > 0:
            looks_left -= 1
            hot.clear()
            untraced.clear()
            monitoring.restart_events()

    def start(code: CodeType, _: int) -> object:
        if not follower.wants(code.co_filename):
            return monitoring.DISABLE
        frame = sys._getframe(1)
        if not follower.enter(frame):
            untraced[id(code)] += 1
            if untraced[id(code)] <= _UNTRACED_CALLS:
                return None
            hot.add(id(code))
            return monitoring.DISABLE
        with lock:
            followed[frame] = code
            depths[code] += 1
            monitoring.set_local_events(tool, code, events.LINE | events.PY_RETURN)
        return None

    def line(_: CodeType, number: int) -> None:
        frame = sys._getframe(1)
        if frame in followed:
            follower.line(frame, number)

    def end(frame: FrameType, returned: bool, result: object) -> None:
        if frame not in followed:
            return
        with lock:
            code = followed.pop(frame)
            depths[code] -= 1
            if not depths[code]:
                del depths[code]
                monitoring.set_local_events(tool, code, 0)
        follower.leave(frame, returned, result)

    def unwind(*_: object) -> None:
        if followed:
            end(sys._getframe(1), False, None)

    monitoring.register_callback(tool, events.PY_START, start)
    monitoring.register_callback(tool, events.LINE, line)
    monitoring.register_callback(
        tool, events.PY_RETURN, lambda _, __, result: end(sys._getframe(1), True, result)
    )
    monitoring.register_callback(tool, events.PY_UNWIND, unwind)
    monitoring.set_events(tool, events.PY_START | events.PY_UNWIND)
    return tool, look_again


class _TraceHook:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        wants, enter, on_event = follower.wants, follower.enter, self._on_event
        ignored_files: set[str] = set()

        def on_call(frame: FrameType, _: str, __: object) -> TraceFunction | None:
            code = frame.f_code
            if code.co_filename in ignored_files:
                return None
            if not wants(code.co_filename):
                ignored_files.add(code.co_filename)
                return None
            return on_event if enter(frame) else None

        self.on_call = on_call

    def start(self) -> None:
        # A debugger or a coverage tool may own the hook, and comes first.
        if sys.gettrace() is not None:
            return
        anchor = trace_stack.outside_constructors(sys._getframe(2))
        anchor.f_trace, anchor.f_trace_lines = self._stop_on_return, False
        sys.settrace(self.on_call)

    def _stop_on_return(self, _: FrameType, event: str, __: object) -> TraceFunction | None:
        if event == "return" and sys.gettrace() is self.on_call:
            sys.settrace(None)
        return self._stop_on_return

    def _on_event(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        if event == "line":
            self._follower.line(frame, frame.f_lineno)
        elif event == "return":
            # An exception looks like `return None` here, and None has no arrays to tap.
            self._follower.leave(frame, True, argument)
        return self._on_event


class _SharedTraceHook(threading.local):
    """Stands in front of a debugger's trace functions, which get every event as before."""

    def __init__(
        self, follower: Follower, set_trace: Callable[[TraceFunction | None], None]
    ) -> None:
        self._follower, self._set_trace = follower, set_trace
        self._hook: TraceFunction | None = None
        self._followed: dict[FrameType, TraceFunction | None] = {}
        """Outermost first, each with the debugger's own function for that frame."""

    def start(self) -> None:
        if self._hook is None or sys.gettrace() is not self._hook:
            self._hook = self._in_front_of(sys.gettrace())
            self._set_trace(self._hook)
        self._reclaim_frames()

    def _in_front_of(self, theirs: TraceFunction | None) -> TraceFunction:
        wants, enter, followed = self._follower.wants, self._follower.enter, self._followed
        ignored_files: set[str] = set()

        def on_call(frame: FrameType, event: str, argument: object) -> TraceFunction | None:
            local = theirs and theirs(frame, event, argument)
            if sys.gettrace() is not on_call:  # theirs has made way for another of its own
                self.start()
            filename = frame.f_code.co_filename
            if filename in ignored_files:
                return local
            if not wants(filename):
                ignored_files.add(filename)
                return local
            self._reclaim_frames()
            if not enter(frame):
                return local
            followed[frame] = local or frame.f_trace
            return self._on_event

        return on_call

    def _on_event(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        followed = self._followed
        if frame not in followed:
            return None
        # The end of a frame is missed if the debugger took it over from another thread.
        while (innermost := next(reversed(followed))) is not frame:
            del followed[innermost]
            self._follower.leave(innermost, False, None)
        if event == "line":
            self._follower.line(frame, frame.f_lineno)
        if theirs := followed[frame]:
            frame.f_trace = theirs
            followed[frame] = theirs(frame, event, argument) or frame.f_trace
            frame.f_trace = self._on_event
        if event == "return":
            del followed[frame]
            self._follower.leave(frame, True, argument)
        self.start()
        return self._on_event

    def _reclaim_frames(self) -> None:
        """To step, or for a new breakpoint, the debugger puts its function on running frames."""
        for frame in self._followed:
            if frame.f_trace != self._on_event:
                self._followed[frame], frame.f_trace = frame.f_trace, self._on_event
