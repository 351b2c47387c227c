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


thread = _ThreadState()
failures: dict[str, str] = {}
"""What stopped working in this process, and why."""


def warn(text: str) -> None:
    # The program may have closed or redirected `sys.stderr`, and may be reading what goes there.
    with contextlib.suppress(OSError, ValueError):
        print(f"jaxscope: {text}", file=sys.__stderr__, flush=True)


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().split("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def fail(feature: str, error: BaseException) -> None:
    """Say, once for each feature, that it failed."""
    if feature in failures:
        return
    failures[feature] = describe_error(error)
    warn(
        f"warning: {feature} failed ({failures[feature]}). Your program is not affected. "
        "Run `jaxscope doctor`, or set JAXSCOPE_DEBUG=1 for a traceback."
    )
    show_traceback(error)


def show_traceback(error: BaseException) -> None:
    if os.environ.get("JAXSCOPE_DEBUG"):
        traceback.print_exception(error, file=sys.__stderr__)


@contextlib.contextmanager
def guarded(feature: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fail(feature, error)
