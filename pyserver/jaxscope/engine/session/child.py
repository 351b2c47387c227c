"""A child's session: it prints nothing, and is stored from its first call until however it ends."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from types import ModuleType

from jaxscope.engine import guard
from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.session import sudden_ends, termination
from jaxscope.engine.session.children.inheritance import Link
from jaxscope.engine.session.session import Session

# `Pool` ends its healthy workers with SIGTERM, all at once, and waits for them.
_GRACE_SECONDS = 60


class Child:
    def __init__(self, session: Session, link: Link) -> None:
        guard.is_silent = True
        self._session, self._process = session, os.getpid()
        self._ending = threading.RLock()
        self._has_called = self._is_ending = self._has_ended = False
        session.become_child(link)
        session.at_exit = self._at_exit
        # The session has a handler of its own only once it watches.
        atexit.register(self._at_exit)
        sudden_ends.on_exit(self._on_exit, self._end, self._on_exec)
        when_imported("jax", self._attach)

    def _attach(self, _: ModuleType) -> None:
        if os.getpid() == self._process and (watcher := self._session.watcher):
            watcher.events.new_function.append(self._on_function)

    def _on_function(self, _: object) -> None:
        """Until now it had nothing to lose, as a data loader's worker never has."""
        if self._has_called or guard.thread.ours or os.getpid() != self._process:
            return
        self._has_called = True
        self._session.announce()
        if threading.current_thread() is threading.main_thread() and termination.is_unclaimed():
            termination.on_terminate(self._is_good_moment, self._end, even_in_native_code=True)

    def _is_good_moment(self) -> bool:
        return self._has_ended or (not self._is_ending and self._session.can_finish_now())

    def _at_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), Exception) and not self._is_ending:
            self._session.note_crash(error)
        self._end(seconds=None)

    def _on_exit(self, status: int) -> int:
        self._end(sudden_ends.PATIENCE_SECONDS)
        return status

    def _on_exec(self, _: str, command: Sequence[str]) -> Sequence[str]:
        self._end(sudden_ends.PATIENCE_SECONDS)
        return command

    def _end(self, seconds: float | None = _GRACE_SECONDS) -> None:
        if os.getpid() != self._process or "jax" not in sys.modules:
            return
        with self._ending, guard.guarded("saving a child's findings"):
            if self._is_ending:
                return
            self._is_ending = True
            try:
                if not self._has_called and not self._session.is_in_a_job:
                    self._session.save_finished()
                elif seconds is None:
                    self._session.finish()
                else:
                    self._session.finish_within(seconds)
            finally:
                self._has_ended = True
