"""A last word before `os._exit`, `os.abort` and `os.exec*`, which run no exit handler."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from jaxscope.engine import guard
from jaxscope.engine.session.children.inheritance import replace_function

PATIENCE_SECONDS = 120.0
"""A program may well leave this way because something hangs."""

_FEATURE = "checking the last calls"


def on_exit(
    before_exit: Callable[[int], int],
    before_abort: Callable[[], object],
    before_exec: Callable[[str, Sequence[str]], Sequence[str]],
) -> None:
    """They may change the status, and the command. None is called in a forked child."""
    process = os.getpid()

    def exiting(leave: Callable[[int], None]) -> Callable[[int], None]:
        def finish_and_exit(status: int) -> None:
            if os.getpid() != process or not isinstance(status, int):
                return leave(status)
            try:
                with guard.guarded(_FEATURE):
                    status = before_exit(status)
            finally:
                leave(status)

        return finish_and_exit

    def aborting(abort: Callable[[], None]) -> Callable[[], None]:
        def finish_and_abort() -> None:
            try:
                if os.getpid() == process:
                    with guard.guarded(_FEATURE):
                        before_abort()
            finally:
                abort()

        return finish_and_abort

    def replacing(execute: Callable[..., None]) -> Callable[..., None]:
        def finish_and_exec(path: Any, argv: Any, *args: Any, **kwargs: Any) -> None:
            # `execvp` tries each folder on the path, and the program may outlive a failure.
            if os.getpid() == process and _can_run(path) and argv:
                with guard.guarded(_FEATURE):
                    argv = before_exec(os.fsdecode(path), [os.fsdecode(word) for word in argv])
            execute(path, argv, *args, **kwargs)

        return finish_and_exec

    replace_function(os, "_exit", exiting)
    replace_function(os, "abort", aborting)
    replace_function(os, "execv", replacing)
    replace_function(os, "execve", replacing)


def _can_run(path: object) -> bool:
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    return os.path.isfile(path) and os.access(path, os.X_OK)
