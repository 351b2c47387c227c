"""Refuses the user's code what could do harm. This stops accidents, and is no sandbox."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jaxscope.engine.loading.frames import sliced_files
from jaxscope.source.owners import is_users

_ACTIONS = {
    "delete": "os.remove os.rmdir shutil.rmtree",
    "move": "os.rename shutil.move",
    "create": "os.mkdir tempfile.mkdtemp tempfile.mkstemp",
    "change": "os.chflags os.chmod os.chown os.removexattr os.setxattr os.truncate os.utime",
    "copy": "os.link os.symlink shutil.copyfile shutil.copytree",
    "open the database": "sqlite3.connect",
    "start a process": "os.exec os.fork os.forkpty os.posix_spawn os.spawn os.startfile os.system "
    "subprocess.Popen webbrowser.open _winapi.CreateProcess",
    "signal a process": "os.kill os.killpg",
    "use the network": "socket.__new__ socket.bind socket.connect socket.getaddrinfo "
    "socket.gethostbyaddr socket.gethostbyname socket.sendmsg socket.sendto",
}
_ACTION_OF_EVENT = {
    event: action for action, events in _ACTIONS.items() for event in events.split()
}
_WITHOUT_A_PATH = ("start a process", "signal a process", "use the network")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC

_lifted_for: set[int] = set()


class Refused(BaseException):
    """Not an `Exception`, so that a handler meant for disk errors does not carry on past it."""


def install() -> None:
    """For good, since the user's code may leave threads behind."""
    sys.addaudithook(_audit)
    if sys.platform != "win32":
        import _posixsubprocess

        # `multiprocessing` starts processes through this, which raises no audit event.
        fork_exec = _posixsubprocess.fork_exec

        def guarded_fork_exec(*args: Any) -> int:
            _audit("subprocess.Popen", args)
            return fork_exec(*args)

        _posixsubprocess.fork_exec = guarded_fork_exec


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """For our own writing, on this thread alone."""
    _lifted_for.add(threading.get_ident())
    try:
        yield
    finally:
        _lifted_for.discard(threading.get_ident())


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = args
        is_harmless = not flags & _WRITING or isinstance(path, int) or path == os.devnull
        action = None if is_harmless else "write"
    else:
        action = _ACTION_OF_EVENT.get(event)
    if action is None or threading.get_ident() in _lifted_for:
        return
    if _is_importing_a_library(sys._getframe(1)):
        return
    if action not in _WITHOUT_A_PATH and isinstance(args[0], str | bytes | os.PathLike):
        action += f" `{os.fsdecode(args[0])}`"
    raise Refused(action)


def _is_importing_a_library(frame: FrameType | None) -> bool:
    """Installed libraries write caches and probe the machine as they load, and may."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return True
        if file in sliced_files or is_users(file):
            return False
        frame = frame.f_back
    return False
