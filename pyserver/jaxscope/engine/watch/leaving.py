"""Ending the process while XLA still compiles or runs something that was given up."""

import ctypes
import sys
import threading

_PATIENCE_SECONDS = 120.0


def exit_safely_beside(thread: threading.Thread) -> None:
    """XLA's static destructors would crash that thread, and so change the exit status.

    With glibc they are skipped, after Python has shut down as usual. Elsewhere it is waited for.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc and hasattr(libc, "on_exit"):
        libc.fflush(None)
        # A handler is given the status first, which is all that `_exit` takes.
        libc.on_exit(libc._exit, None)
    else:
        thread.join(_PATIENCE_SECONDS)
