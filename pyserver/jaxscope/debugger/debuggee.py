"""The launched program's processes, which must not outlive the debugger."""

import contextlib
import os
import signal
import sys
import threading

# How long debugpy gets to end the program. It cannot when the program is stuck in native code.
GRACE_SECONDS = 3.0


class Debuggee:
    def __init__(self) -> None:
        self.started = False
        # Set only for a process that we launched, and that is ours to end.
        self.pid: int | None = None

    def exited(self) -> None:
        # Elsewhere the id still names its group, where a subprocess may be waiting for an editor.
        if sys.platform == "win32":
            self.pid = None

    def kill_after_grace(self) -> None:
        timer = threading.Timer(GRACE_SECONDS, self.kill)
        timer.daemon = True
        timer.start()

    def kill(self) -> None:
        pid, self.pid = self.pid, None
        if pid is None:
            return
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                os.kill(pid, signal.SIGTERM)
            else:
                os.killpg(pid, signal.SIGKILL)  # debugpy gives the program a group of its own
