"""Giving the report when the program is told to stop, as a scheduler does with SIGTERM."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.01


def on_terminate(is_good_moment: Callable[[], bool], last_words: Callable[[], object]) -> None:
    """Python would die at once, with no `finally` and no exit handler. So do we, just later."""
    if os.name != "posix" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    current_handler = signal.getsignal

    def handle(number: int, frame: FrameType | None) -> None:
        # The program's own handler may pass the signal on to the one that it replaced.
        if current_handler(number) is not handle:
            return
        if not is_good_moment():
            threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number)).start()
            return
        # A second signal ends it at once.
        signal.signal(number, signal.SIG_DFL)
        try:
            last_words()
        finally:
            die_of(number)

    def restore_in_child() -> None:
        if current_handler(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(after_in_child=restore_in_child)
    # A program may install its own handler, or die after it, only if it finds no other.
    signal.signal = _hiding(handle, signal.signal)
    signal.getsignal = _hiding(handle, signal.getsignal)


def _hiding(handler: object, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def hide(*args: Any, **kwargs: Any) -> Any:
        found = function(*args, **kwargs)
        return signal.SIG_DFL if found is handler else found

    return hide


def die_of(number: int) -> None:
    """A shell or a scheduler tells a signal from an exit status."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
