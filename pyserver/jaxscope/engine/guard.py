"""Keeping jaxscope's own work, and its failures, away from the user's program."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator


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


# An object that is freed on its own thread, as that ends, haunts pydevd's list as "Dummy-8".
_started: list[threading.Thread] = []


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A debugger leaves it out of the call stack, and lets it work while the program is stopped."""
    started = threading.Thread(target=target, name=f"jaxscope {name}", daemon=True)
    vars(started).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    _started[:] = [*filter(threading.Thread.is_alive, _started), started]
    started.start()
    return started


def warn(text: str) -> None:
    _write(f"jaxscope: {text}\n", "")


def interject(text: str) -> None:
    """While the program runs, and may be in the middle of a line of its own."""
    _write(f"{text}\n", "\n")


def _write(text: str, lead: str) -> None:
    # The program may have redirected `sys.stderr`, and may be reading what goes there.
    stream, bars = sys.__stderr__, getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    if type(sys.stderr).__module__ == "rich.file_proxy":
        stream, lead = sys.stderr, ""  # It prints above its live display.
    if is_silent or stream is None:
        return
    # Whatever a closed stream or a progress bar raises, the program must not see it.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        if bars and any(
            getattr(bar, "fp", None) in (stream, sys.stdout) for bar in list(bars._instances)
        ):
            # Their lock may be held by a thread that is waiting for us.
            stack.enter_context(bars.external_write_mode(stream, nolock=True))
            lead = ""
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write((lead + text).encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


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
