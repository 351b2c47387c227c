"""debugpy's own adapter: a child process of ours, or one that already listens on a port."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from jaxscope.debugger.wire import Channel

_CONNECT_SECONDS = 10


class AdapterError(Exception):
    """debugpy cannot be reached. The message says what to do."""


class Adapter(Protocol):
    channel: Channel

    def close(self, grace_seconds: float) -> None: ...


class ChildAdapter:
    def __init__(self) -> None:
        spec = importlib.util.find_spec("debugpy")
        if spec is None or spec.origin is None:
            raise AdapterError(
                f"debugpy is missing from {sys.executable}. Install it: pip install debugpy"
            )
        # By path, because `-m` would need a PYTHONPATH, which the user's program would inherit.
        self._process = subprocess.Popen(
            [sys.executable, str(Path(spec.origin).parent / "adapter")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout and self._process.stdin
        self.channel = Channel(self._process.stdout, self._process.stdin)

    def close(self, grace_seconds: float) -> None:
        self.channel.close_writer()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_seconds)
        finally:
            self._process.kill()
            self._process.wait()


class ListeningAdapter:
    def __init__(self, host: str, port: int) -> None:
        try:
            self._socket = socket.create_connection((host, port), _CONNECT_SECONDS)
        except (OSError, OverflowError) as error:
            raise AdapterError(
                f"Cannot attach to {host}:{port}: {error}. Start the program first, with "
                f"`python -m debugpy --listen {port} --wait-for-client program.py`."
            ) from error
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel = Channel(self._socket.makefile("rb"), self._socket.makefile("wb"))

    def close(self, grace_seconds: float) -> None:
        self.channel.close_writer()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
