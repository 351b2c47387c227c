"""Giving the report when the program is told to stop, as a scheduler does with SIGTERM."""

import contextlib
import faulthandler
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxscope.engine import guard

_RETRY_SECONDS = 0.01
_SECONDS_FOR_MAIN_THREAD = 1.0


def on_terminate(
    is_good_moment: Callable[[], bool],
    last_words: Callable[[], object],
    even_in_native_code: bool = False,
) -> None:
    """Python would die at once, with no `finally` and no exit handler. So do we, just later.

    `even_in_native_code` costs a thread, which may call `last_words` a second time.
    """
    if os.name != "posix" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    current_handler = signal.getsignal

    def handle(number: int, frame: FrameType | None) -> None:
        # The program's own handler may pass the signal on to the one that it replaced.
        if current_handler(number) is not handle:
            return
        if not is_good_moment():
            # Python refuses new threads while it shuts down.
            with contextlib.suppress(RuntimeError):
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
    if even_in_native_code:
        _stand_in_for_main_thread(last_words)
    os.register_at_fork(after_in_child=restore_in_child)
    # A program may install its own handler, or die after it, only if it finds no other.
    signal.signal = _hiding(handle, signal.signal)
    signal.getsignal = _hiding(handle, signal.getsignal)


def is_unclaimed() -> bool:
    """Python does not know of a handler from native code, as that of `jax.distributed` is."""
    import ctypes

    if os.name != "posix":
        return False
    # The handler comes first in a `struct sigaction`, and the default is null.
    action = (ctypes.c_void_p * 64)()
    return ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action) == 0 and not action[0]


def _stand_in_for_main_thread(last_words: Callable[[], object]) -> None:
    """Python's handlers wait for the main thread, which may never come back from a hung call."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def wait() -> None:
        if os.read(reading, 1):
            time.sleep(_SECONDS_FOR_MAIN_THREAD)
            try:
                last_words()
            finally:
                die_of(signal.SIGTERM)

    # Its handler writes at once. That of `set_wakeup_fd` would too, but asyncio wants that one.
    faulthandler.register(signal.SIGTERM, writing, all_threads=False, chain=True)
    guard.start_thread("termination", wait)


def _hiding(handler: object, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def hide(*args: Any, **kwargs: Any) -> Any:
        found = function(*args, **kwargs)
        return signal.SIG_DFL if found is handler else found

    return hide


def die_of(number: int) -> None:
    """A shell or a scheduler tells a signal from an exit status."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(number, signal.SIG_DFL)
    else:
        import ctypes

        ctypes.CDLL(None).signal(number, None)
    os.kill(os.getpid(), number)
