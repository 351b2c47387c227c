"""Writing to the Debug Console, and to the proxy."""

import contextlib
import os
import sys

import debugpy
import pydevd  # pyright: ignore[reportMissingImports]
from _pydevd_bundle.pydevd_net_command import NetCommand  # pyright: ignore[reportMissingImports]
from pydevd_file_utils import map_file_to_client  # pyright: ignore[reportMissingImports]

from jaxscope.debugger import links
from jaxscope.debugger.runtime.options import options

Place = tuple[str, int]


def editor_is_connected() -> bool:
    return debugpy.is_client_connected()


def send_event(name: str, body: dict[str, object]) -> None:
    debugger = pydevd.get_global_debugger()
    if debugger and debugger.writer and editor_is_connected():
        event = {"type": "event", "event": name, "body": body}
        debugger.writer.add_command(NetCommand(0, 0, event, is_json=True))


def write(text: str, place: Place, category: str = "stdout") -> None:
    """To the Debug Console alone, with a link to `place`."""
    source = links.source(map_file_to_client(place[0])[0], place[1])
    send_event("output", {"category": category, "output": text, **source})


def print_with_link(text: str, place: Place) -> None:
    """To the program's `stdout`, wherever that leads, and once to the Debug Console."""
    stream = sys.stdout
    if stream is sys.__stdout__ and options.stdout and options.stdout == identify_stdout():
        # In the stream itself, the text keeps its order among the program's other prints.
        stream.write(links.wrap(text, *place))
        return
    stream.write(text)
    if type(stream).__name__ != "IORedirector":  # which copies to the Debug Console already
        write(text, place)


def identify_stdout() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.fstat(1)
        return status.st_dev, status.st_ino
    return None
