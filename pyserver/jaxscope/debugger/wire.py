"""The Debug Adapter Protocol's framing, over a pair of byte streams."""

import contextlib
import itertools
import json
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

Message = dict[str, Any]


class Channel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer
        self._sequence = itertools.count(1)

    def send(self, message: Message) -> int:
        """Give the message this channel's next number, send it, and return that number."""
        seq = next(self._sequence)
        body = json.dumps({**message, "seq": seq}).encode()
        # The reading side notices when the peer has gone.
        with contextlib.suppress(OSError, ValueError):
            self._writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            self._writer.flush()
        return seq

    def listen(self, receive: Callable[[Message | None], None]) -> None:
        """Call `receive` on another thread with each message, and with None at the end."""

        def read_all() -> None:
            try:
                while (message := self._read()) is not None:
                    receive(message)
            except ValueError as error:
                print(f"jaxscope: error: not a debug adapter message: {error}", file=sys.stderr)
            except OSError:
                pass
            finally:
                receive(None)

        threading.Thread(target=read_all, daemon=True).start()

    def close_writer(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()

    def _read(self) -> Message | None:
        length = None
        while (line := self._reader.readline()).strip():
            name, _, value = line.partition(b":")
            if name.strip().lower() == b"content-length":
                length = int(value)
        if not line:
            return None
        if length is None or length < 0:
            raise ValueError("the Content-Length header is missing")
        body = self._reader.read(length)
        if len(body) < length:
            return None
        message = json.loads(body)
        if not isinstance(message, dict) or not {"seq", "type"} <= message.keys():
            raise ValueError("`seq` and `type` are required")
        return message
