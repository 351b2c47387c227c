"""Keeping jaxscope's own work, and its failures, away from the user's program."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator


class _ThreadState(threading.local):
    ours = False
    """True while this thread calls JAX for jaxscope, and not for the user."""
    is_in_callback = False
    """True while a compiled program waits for this thread."""


thread = _ThreadState()
failures: dict[str, str] = {}
"""What stopped working in this process, and why."""
is_silent = False
"""True in the program's children, whose output it may be reading."""
_warned: set[str] = set()


def warn(text: str) -> None:
    if is_silent:
        return
    # The program may have closed or redirected `sys.stderr`, and may be reading what goes there.
    with contextlib.suppress(OSError, ValueError):
        print(f"jaxscope: {text}", file=sys.__stderr__, flush=True)


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().split("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def warn_once(consequence: str, error: BaseException, advice: str = "") -> None:
    if consequence not in _warned:
        _warned.add(consequence)
        warn(f"warning: {consequence} ({describe_error(error)}). {advice}".rstrip(" "))
        show_traceback(error)


def fail(feature: str, error: BaseException) -> None:
    """Say, once for each feature, that it failed. The run's report says so too."""
    failures.setdefault(feature, describe_error(error))
    advice = "Run `jaxscope doctor`, or set JAXSCOPE_DEBUG=1 for a traceback."
    warn_once(f"{feature} failed", error, f"Your program is not affected. {advice}")


def show_traceback(error: BaseException) -> None:
    if os.environ.get("JAXSCOPE_DEBUG") and not is_silent:
        traceback.print_exception(error, file=sys.__stderr__)


@contextlib.contextmanager
def guarded(feature: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fail(feature, error)


@contextlib.contextmanager
def warning_on_failure(consequence: str) -> Iterator[None]:
    """For what leaves the run's findings whole, as a skipped breakpoint does."""
    try:
        yield
    except Exception as error:
        warn_once(consequence, error)
