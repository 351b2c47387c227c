"""Choosing when to profile: a few steps of each function, once it has settled."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal

import jax

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import profiling
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.project import Project
from jaxscope.source.listings import Line

FEATURE = "profiling"
_WARM_CALLS, _WARM_EAGER_CALLS = 3, 300
_MIN_STEPS, _MAX_STEPS, _MIN_SECONDS, _MAX_SECONDS = 3, 200, 0.5, 5.0
_LOOP_SECONDS, _LONGEST_SECONDS, _LOOK_SECONDS = 0.5, 60.0, 0.002
_MAX_WINDOWS, _MAX_TRIES = 24, 3

Step = Executable | None
"""None stands for code that runs op by op."""


@dataclass(eq=False)
class Window:
    """Times are in seconds since the epoch."""

    step: Step
    kind: Literal["steady", "theirs", "first"]
    """It may be the program's own trace, or a first call, in case no other comes."""
    start: float = 0.0
    end: float = 0.0
    ends_early: bool = False
    """Whether the program went on to other things, some time before `end`."""
    cut_at: float = float("inf")
    """The profiler stops in the midst of a long call, whose trace would fill the memory."""
    data: bytes = b""
    calls: Counter[tuple[Executable, Line | None]] = field(default_factory=Counter)
    waits: list[tuple[float, float, Line]] = field(default_factory=list)
    looks: list[tuple[float, Line]] = field(default_factory=list)
    """Where Python was, every so often."""
    thread: int = field(default_factory=threading.get_ident)
    """The one to look at: that which opened it, until the main one makes a compiled call."""
    steps: int = 0
    plain_seconds: float | None = None
    """Of a step, over as many again with the profiler off."""


class Windows:
    """At most one is open. The program waits for the device as each opens and closes."""

    def __init__(self, project: Project, has_long_loop: Callable[[Executable], bool]) -> None:
        self._project, self._has_long_loop = project, has_long_loop
        self.closed: list[Window] = []
        self.calls: Counter[Step] = Counter()
        self._settled_calls = 0
        self._tries: Counter[Step] = Counter()
        self._open: Window | None = None
        self._stop: Callable[[], bytes] | None = None
        self._results: Sequence[Any] = ()
        self._lock, self._stopping = threading.RLock(), threading.Lock()
        self._retimed: tuple[Window, float, int] | None = None
        """A window whose step is being timed again, since when, and until which call."""
        self.on_steady: Callable[[Window], None] = lambda _: None

    @property
    def is_theirs_open(self) -> bool:
        return self._open is not None and self._open.kind == "theirs"

    def note_compilation(self, is_users: bool, has_long_loop: bool) -> None:
        with self._lock:
            self._settled_calls = 0
            self.finish()
            if self._open:
                self._open = Window(None, "theirs", time.time())
            elif is_users and sum(each.kind == "first" for each in self.closed) < _MAX_WINDOWS:
                self._begin(Window(None, "first"), has_long_loop)

    def after_call(self, executable: Executable, is_users: bool, results: Sequence[Any]) -> None:
        step = executable if is_users else None
        self.calls[step] += 1
        self._settled_calls += 1
        if retimed := self._retimed:
            # After as long as the window took, there is no slowdown left to find.
            if time.time() - retimed[1] < retimed[0].end - retimed[0].start:
                return self._retime(step, results)
            self._retimed = None
        if self._open is None and not self._is_due(step):
            return
        with self._lock:
            if (window := self._open) is None:
                _wait_for(results)
                self._tries[step] += 1
                self._begin(Window(step, "steady"), self._has_long_loop(executable))
                return
            window.calls[executable, self._line_of(sys._getframe())] += 1
            if window.kind != "steady" and self.calls[step] > self.calls[window.step] * bool(
                window.step
            ):
                window.step = step or window.step
            if is_users and threading.current_thread() is threading.main_thread():
                window.thread = threading.get_ident()
            window.steps += step is window.step
            self._results = results
            if window.kind == "first" or (window.kind == "steady" and _has_enough(window)):
                self._end(is_kept=window.kind == "steady" or is_users)

    def _retime(self, step: Step, results: Sequence[Any]) -> None:
        if (
            (retimed := self._retimed)
            and step is retimed[0].step
            and self.calls[step] >= retimed[2]
        ):
            self._retimed, (window, start, _) = None, retimed
            _wait_for(results)
            window.plain_seconds = (time.time() - start) / window.steps

    def _is_due(self, step: Step) -> bool:
        is_warm = (
            self.calls[step] >= _WARM_CALLS if step else self._settled_calls >= _WARM_EAGER_CALLS
        )
        return is_warm and self._tries[step] < _MAX_TRIES and len(self.closed) < 3 * _MAX_WINDOWS

    def finish(self) -> None:
        with self._lock:
            self._retimed = None
            if self._open and not self.is_theirs_open:
                self._open.ends_early = True
                self._end(is_kept=self._open.steps > 0)

    def before_theirs(self) -> None:
        with guard.guarded(FEATURE), self._lock:
            self.finish()
            self._open = self._open or Window(None, "theirs", time.time())

    def after_theirs(self, data: bytes) -> None:
        with self._lock:
            window, self._open, self._results = self._open, None, ()
            if window and window.calls and data:
                window.end, window.ends_early, window.data = time.time(), True, data
                self.closed.append(window)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around each wait of the program's for an array."""
        window, start = self._open, time.time()
        yield
        if window and not guard.thread.ours and (line := self._line_of(sys._getframe())):
            window.waits.append((start, time.time(), line))

    def _begin(self, window: Window, has_long_loop: bool) -> None:
        self._stop, self._open = profiling.start(), window
        limit = _LOOP_SECONDS if has_long_loop else _LONGEST_SECONDS
        guard.start_thread("profile", partial(self._look, window, limit))
        window.start = time.time()

    def _look(self, window: Window, limit: float) -> None:
        deadline = time.time() + limit
        while self._open is window and time.time() < deadline:
            time.sleep(_LOOK_SECONDS)
            if line := self._line_of(sys._current_frames().get(window.thread)):
                window.looks.append((time.time(), line))
        with self._stopping:
            if self._open is window and not window.end:
                window.cut_at = time.time()
                self._stop_profiler(window)

    def _stop_profiler(self, window: Window) -> None:
        stop, self._stop = self._stop, None
        window.data = stop() if stop else window.data

    def _end(self, is_kept: bool) -> None:
        window = self._open
        assert window
        _wait_for(self._results)
        window.end = time.time()
        with self._stopping:
            self._stop_profiler(window)
            self._open, self._results = None, ()
        if is_kept:
            self.closed.append(window)
        if window.kind == "steady" and not window.ends_early:
            self._tries[window.step] = _MAX_TRIES
            self.on_steady(window)
            if window.step:
                self._retimed = window, time.time(), self.calls[window.step] + window.steps

    def _line_of(self, frame: FrameType | None) -> Line | None:
        while frame and self._project.owner(frame.f_code.co_filename) != "user":
            frame = frame.f_back
        return frame and (self._project.display(frame.f_code.co_filename), frame.f_lineno)


def _wait_for(results: Sequence[Any]) -> None:
    before, guard.thread.ours = guard.thread.ours, True
    # The program may have donated them since, or their call may have failed.
    with contextlib.suppress(Exception):
        jax.block_until_ready(results)
    guard.thread.ours = before


def _has_enough(window: Window) -> bool:
    now = time.time()
    if window.step is None:
        return now > window.start + _MIN_SECONDS
    is_long = now > window.start + (_MIN_SECONDS if window.steps >= _MIN_STEPS else _MAX_SECONDS)
    return window.steps >= _MAX_STEPS or (window.steps > 0 and (is_long or now > window.cut_at))
