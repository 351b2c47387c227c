"""Waiting for jaxscope's threads, so that no test rests on how long they take.

A watched program gets this module from `programs.WAITING`. In a plain run, nothing waits for them.
"""

import sys
import threading
import time

_PATIENCE_SECONDS, _POLL_SECONDS = 120, 0.02


def until(condition):
    """For what happens in its own time, or in another process."""
    end = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < end, "it did not come about"
        time.sleep(_POLL_SECONDS)


def features():
    if "jaxscope.engine.session.features" not in sys.modules:
        return None
    from jaxscope.engine.session.session import Session

    return Session.current.features


def watcher():
    return features() and features().watcher


def for_checker():
    """Every call so far has been checked."""
    if watcher():
        assert watcher().check_all()


def for_examiner():
    """Every call so far has been checked, and examined if need be."""
    if watcher():
        watcher().catch_up()


def for_idle_work():
    """The examiner has had nothing to examine, and has done what it does then."""
    for_examiner()
    if watcher():
        is_done = threading.Event()
        watcher().events.idle.append(lambda: bool(is_done.set()))
        until(is_done.is_set)
