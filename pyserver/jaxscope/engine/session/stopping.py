"""Ending the program at a finding, by an exception that is raised between two of its lines.

Raised anywhere, it could fall between a call that donates the state and the assignment of the new
one, or cut a `finally` block short.
"""

import ast
import contextlib
import ctypes
import functools
import linecache
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxscope.bundle import PACKAGE
from jaxscope.engine import guard
from jaxscope.engine.project import Project
from jaxscope.source.functions import last_name
from jaxscope.source.text import syntax_tree

_RETRY_SECONDS = 0.25
_SIGNAL = getattr(signal, "SIGURG", None)
"""It wakes the main thread from a wait, and next to no program uses it."""


class Stopped(BaseException):
    """jaxscope ended the program at a finding. Like `KeyboardInterrupt`, it is no `Exception`."""

    __module__ = "jaxscope"


class Stopper:
    """For the thread that makes it."""

    def __init__(self, project: Project) -> None:
        self._project, self._thread = project, threading.get_ident()
        self._is_over, self._has_tried, self._is_raised = threading.Event(), False, False
        self.reason: str | None = None
        self._waiting_at: tuple[int, int] | None = None
        self._trace = sys.gettrace()
        self._signal = _SIGNAL if threading.current_thread() is threading.main_thread() else None
        self._handler = self._signal and signal.signal(self._signal, self._handle)

    def stop(self, reason: str) -> None:
        """From any thread."""
        if self.reason is None:
            self.reason = reason
            self._poke()
            # Python refuses new threads while it shuts down.
            with contextlib.suppress(RuntimeError):
                guard.start_thread("stop", self._insist)

    def close(self) -> None:
        """Nothing is raised from here on."""
        self._is_over.set()
        if threading.get_ident() != self._thread:
            return
        if self._has_tried:
            sys.settrace(self._trace)
        if self._signal and signal.getsignal(self._signal) == self._handle:
            signal.signal(self._signal, self._handler)

    def _insist(self) -> None:
        while not self._is_over.wait(_RETRY_SECONDS):
            self._poke()

    def _poke(self) -> None:
        if self._is_over.is_set() or self._is_raised:
            return
        if self._signal:
            signal.pthread_kill(self._thread, self._signal)
        elif (frame := sys._current_frames().get(self._thread)) and self._target(frame)[1]:
            self._is_over.set()
            raising = ctypes.c_ulong(self._thread), ctypes.py_object(Stopped)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(*raising)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if self.reason is None or self._is_over.is_set() or self._is_raised:
            return
        target, is_free = self._target(frame)
        # Its next line has not come since the last signal, so it is waiting for something.
        if target and is_free and self._waiting_at == (id(target), target.f_lasti):
            self._waiting_at = None
            raise self._exception()
        if target:
            self._waiting_at = id(target), target.f_lasti
            self._has_tried, target.f_trace = True, self._at_next_line
            sys.settrace(sys.gettrace() or (lambda *_: None))

    def _at_next_line(self, frame: FrameType, event: str, _: object) -> Callable[..., Any]:
        self._waiting_at = None
        is_safe = not any(
            frame.f_lineno in lines for lines in _delicate_lines(frame.f_code.co_filename)
        )
        if event == "line" and is_safe and not (self._is_over.is_set() or self._is_raised):
            raise self._exception()
        return self._at_next_line

    def _exception(self) -> Stopped:
        """If the program catches and drops it, another is raised."""
        self._is_raised, stopped = True, Stopped(self.reason)
        weakref.finalize(stopped, setattr, self, "_is_raised", False)
        return stopped

    def _target(self, frame: FrameType | None) -> tuple[FrameType | None, bool]:
        """The program's innermost frame outside JAX, and whether it is not waiting for JAX."""
        target, is_free, is_in_jax = None, True, False
        while frame:
            file = frame.f_code.co_filename
            owner = self._project.owner(file)
            if owner == "jax" or file.startswith(str(PACKAGE)):
                is_in_jax = True
            elif owner != "other":
                if frame.f_lineno in _delicate_lines(file)[0]:
                    return None, False
                if is_in_jax or target is None:
                    target, is_free, is_in_jax = frame, is_free and not is_in_jax, False
            frame = frame.f_back
        return target, is_free and target is not None


@functools.lru_cache(64)
def _delicate_lines(file: str) -> tuple[set[int], set[int]]:
    """Those of `finally` blocks, and others at which it would be lost or do harm."""
    cleaning, others = set(), set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(syntax_tree("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Try):
                cleaning.update(_lines(node.finalbody))
                catches = (
                    h.type is None or last_name(h.type) == "BaseException" for h in node.handlers
                )
                others.update(_lines(node.body) if any(catches) and not _has_loop(node) else ())
            elif isinstance(node, ast.With):
                # Python comes back to this line to leave the block, which may be writing a file.
                others.update(range(node.lineno, node.body[0].lineno))
                others.update(() if _has_loop(node) else _lines(node.body))
    return cleaning, others


def _lines(block: list[ast.stmt]) -> range:
    return range(block[0].lineno, (block[-1].end_lineno or 0) + 1) if block else range(0)


def _has_loop(node: ast.AST) -> bool:
    return any(isinstance(part, ast.For | ast.While) for part in ast.walk(node))
