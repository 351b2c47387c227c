"""Doing something in a forked copy of the process, cut off from all that it could change."""

import builtins
import contextlib
import ctypes
import gc
import io
import logging
import os
import pickle
import random
import re
import select
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.loading import harmless as refusals
from jaxscope.source.quiet import ignoring_warnings

T = TypeVar("T")

_POLL_SECONDS = 0.25
_IDLE_POLLS = 4
_STUCK = "the second trace waited for another thread"


class NoAnswer(Exception):
    """The message says why, and completes "it was not traced twice: ..."."""


def obstacle() -> str | None:
    """Why this process must not be forked."""
    if os.environ.get("JAXSCOPE_NO_FORK", "0") not in ("", "0"):
        return "JAXSCOPE_NO_FORK is set"
    if sys.platform != "linux" or not hasattr(os, "fork") or not os.path.isdir("/proc/self/fd"):
        return "this system cannot fork a process safely"
    if platform := traces.accelerator():
        return f"a process that uses {platform} cannot be forked safely"
    if "pydevd" in sys.modules:
        return "a debugger would follow the forked process"
    return None


def in_child(work: Callable[[], T], seconds: float) -> T:
    """Raises `NoAnswer`."""
    try:
        return _fork_and_wait(work, seconds)
    except NoAnswer as reason:
        if str(reason) != _STUCK:
            raise
    # Another thread may have happened to hold a lock at the moment of the fork.
    return _fork_and_wait(work, seconds)


def _fork_and_wait(work: Callable[[], T], seconds: float) -> T:
    try:
        reading, writing = os.pipe()
    except OSError as error:
        raise NoAnswer(f"no pipe could be opened ({error.strerror})") from None
    child, random_state = 0, random.getstate()
    try:
        with _quiet_and_deaf(), os.fdopen(writing, "wb", buffering=0):
            child = os.fork()
            if child == 0:
                _live(work, writing, random_state, seconds)
        answer, problem = _receive(child, reading, seconds)
    except OSError as error:
        raise NoAnswer(f"the process could not be forked ({error.strerror})") from None
    finally:
        os.close(reading)
        # The program may reap its children itself.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if child and os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if problem:
        raise NoAnswer(problem)
    return answer


@contextlib.contextmanager
def _quiet_and_deaf() -> Iterator[None]:
    """Python and JAX warn of forking. The child must never run the program's signal handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with ignoring_warnings(r".*\bfork\(\)"):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _receive(child: int, pipe: int, seconds: float) -> tuple[Any, str | None]:
    poller, chunks = select.poll(), []
    poller.register(pipe)
    deadline, idle, activity = time.monotonic() + seconds, 0, None
    while True:
        if poller.poll(_POLL_SECONDS * 1000):
            if not (chunk := os.read(pipe, 2**20)):
                break
            chunks.append(chunk)
            continue
        before, activity = activity, _activity(child)
        idle = idle + 1 if activity == before and activity[0] in ("S", "gone") else 0
        if idle >= _IDLE_POLLS:
            return None, _STUCK
        if time.monotonic() > deadline:
            return None, f"the second trace took more than {seconds:.0f} s"
    try:
        return pickle.loads(b"".join(chunks))
    except (EOFError, pickle.UnpicklingError):
        return None, "the second trace ended early, as it does on a write to shared memory"


def _activity(child: int) -> list[str]:
    """Its state, and the processor time that it has used."""
    with contextlib.suppress(OSError), open(f"/proc/{child}/stat", encoding="latin-1") as file:
        fields = file.read().rpartition(")")[2].split()
        return [fields[0], *fields[11:13]]
    return ["gone"]


def _live(work: Callable[[], Any], pipe: int, random_state: Any, seconds: float) -> NoReturn:
    def leave(answer: Any, problem: str | None) -> NoReturn:
        try:
            data = memoryview(pickle.dumps((answer, problem)))
            while data:
                data = data[os.write(pipe, data) :]
        finally:
            os._exit(0)

    try:
        _cut_off(pipe, seconds)
        random.setstate(random_state)
        traces.forbid_computing(lambda: leave(None, "it computes with XLA while it is traced"))
        leave(work(), None)
    except refusals.Refused as refusal:
        leave(None, f"a second trace would {refusal}")
    except BaseException as error:
        leave(None, f"the second trace raised {guard.describe_error(error)}")
    finally:
        os._exit(1)


def _cut_off(pipe: int, seconds: float) -> None:
    import resource

    guard.thread.ours = sys.dont_write_bytecode = True
    # Finalisers of the program's garbage are the program's to run.
    gc.disable()
    _detach_descriptors(pipe)
    _protect_shared_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # In case the parent is killed meanwhile.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.alarm(int(seconds) + 5)
    # Another thread may have held a stream's lock, or be the one that empties its queue.
    sys.stdout = sys.stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", "replace")
    logging.disable()
    time.sleep = lambda _: None
    builtins.open = io.open = _discarding(io.open)
    refusals.install()


def _detach_descriptors(pipe: int) -> None:
    """A file's offset is shared with the parent, so each is opened anew. All else becomes null."""
    import fcntl

    descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(descriptors) - {pipe, null}:
        replacement = null
        with contextlib.suppress(OSError):
            is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            is_output = descriptor in (1, 2)
            if is_readable and not is_output and stat.S_ISREG(os.fstat(descriptor).st_mode):
                replacement = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(replacement, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        if replacement != descriptor:
            os.dup2(replacement, descriptor)
            if replacement != null:
                os.close(replacement)


def _protect_shared_memory() -> None:
    """A write to a mapped file, or to a `multiprocessing` lock, now ends this process instead."""
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with open("/proc/self/maps", encoding="latin-1") as maps:
        shared = re.findall(r"^(\w+)-(\w+) .w.s ", maps.read(), re.MULTILINE)
    for start, end in shared:
        if protect(int(start, 16), int(end, 16) - int(start, 16), 1):
            raise OSError("shared memory could not be protected")


def _discarding(open_: Any) -> Any:
    def open_or_discard(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_written = not isinstance(file, int) and "r" not in mode
        return open_(os.devnull if is_written else file, mode.replace("x", "w"), *args, **kwargs)

    return open_or_discard
