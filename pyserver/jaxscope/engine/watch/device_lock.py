"""Keeping the program off its devices while the examiner uses them.

Collectives that two threads launch can reach the devices in different orders, and then wait for
each other for good. So the examiner launches them only while the program's thread stands still.
"""

import contextlib
import threading
from collections.abc import Iterator

from jaxscope.engine.ir.runner import Deadline

_POLL_SECONDS = 0.1


class DeviceLock:
    """The examiner holds it only while the program's thread is inside `waiting`."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._changed = threading.Condition()
        self._waiting = 0
        self._deadline = Deadline()

    @property
    def is_program_waiting(self) -> bool:
        return self._waiting > 0

    def acquire(self, deadline: Deadline) -> None:
        """On the examiner's thread. It waits for the program's next step, or for its end."""
        with self._changed:
            self.is_wanted, self._deadline = True, deadline
            self._changed.wait_for(lambda: self._waiting)

    def release(self) -> None:
        with self._changed:
            self.is_wanted = False
            self._changed.notify_all()

    def stand_still(self) -> None:
        """On the program's thread, between two calls. Past its deadline, nothing is launched."""
        with self.waiting():
            pass

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For as long as the program's thread waits for the examiner anyway."""
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()
        try:
            yield
            with self._changed:
                while self.is_wanted and not self._deadline.is_overdue:
                    self._changed.wait(_POLL_SECONDS)
        finally:
            with self._changed:
                self._waiting -= 1
                if self.is_wanted and not self._waiting:
                    self._deadline.expire()
                    self.is_wanted = False
