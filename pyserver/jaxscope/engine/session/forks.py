"""A forked child has the session and the hooks, but none of our threads."""

import contextlib
import os
import sys
import threading
from pathlib import Path

from jaxscope.bundle import PACKAGE
from jaxscope.engine import guard
from jaxscope.engine.session.child import Child
from jaxscope.engine.session.children import inheritance
from jaxscope.engine.session.children.inheritance import Link
from jaxscope.engine.session.session import Session

_SECONDS_TO_STAND_STILL = 10.0
_UNWATCHED = (
    "a forked child was not watched: its parent had already used JAX, whose threads a fork loses. "
    "Start it with `spawn`, or fork before the first call"
)


class _Fork(threading.local):
    is_the_programs = can_be_watched = False
    is_over: threading.Event | None = None


_fork = _Fork()


def start_following(session: Session) -> None:
    """Start a session whose forks are watched too."""
    # This handler comes first: the session's own leaves a fork alone that has become a child.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lambda: _prepare(session, sys._getframe().f_back),
            after_in_parent=_go_on,
            after_in_child=lambda: _begin_child(session),
        )
    session.start()


def start_child(link: Link) -> None:
    """For a child that was started afresh, and has imported JAX or begun to `watch()`."""
    if Session.current is None:
        guard.is_silent = True
        session = Session(Path(link.root), (), None, "trace-twice" in link.options)
        start_following(session)
        Child(session, link)


def _prepare(session: Session, caller: object) -> None:
    # Ours is that of `subprocess`, on its way to `exec`.
    file = getattr(getattr(caller, "f_code", None), "co_filename", "")
    _fork.is_the_programs = bool(inheritance.link) and not file.startswith(f"{PACKAGE}{os.sep}")
    _fork.can_be_watched = _fork.is_the_programs and not session.has_hooked_jax
    if _fork.is_the_programs and (watcher := session.watcher):
        with guard.guarded("watching a forked child"):
            from jaxscope.engine.jax_internals.forks import has_started_backend

            if has_started_backend():
                return
            # Whatever lock they held at that moment would stay locked in the child.
            arrived, is_over = threading.Barrier(3), threading.Event()
            _fork.is_over = is_over

            def stand_still() -> None:
                with contextlib.suppress(threading.BrokenBarrierError):
                    arrived.wait()
                    is_over.wait()

            watcher.on_both_threads(stand_still)
            with contextlib.suppress(threading.BrokenBarrierError):
                arrived.wait(_SECONDS_TO_STAND_STILL)
                _fork.can_be_watched = True


def _go_on() -> None:
    if _fork.is_over:
        _fork.is_over.set()
    _fork.is_over = None
    # Python warns of a fork beside threads, which only `multiprocessing` has anyway.
    is_followed = _fork.is_the_programs and "multiprocessing.popen_fork" in sys.modules
    for listener in inheritance.on_child if is_followed else ():
        listener()


def _begin_child(session: Session) -> None:
    _fork.is_over = None
    with guard.guarded("watching a forked child"):
        if _fork.can_be_watched and inheritance.link:
            Child(session, inheritance.link)
            if watcher := session.watcher:
                watcher.findings.clear()
                watcher.start_threads()
        elif session.has_hooked_jax and _fork.is_the_programs:
            from jaxscope.engine.jax_internals.forks import on_next_call

            on_next_call(lambda: inheritance.tell_unwatched(_UNWATCHED))
