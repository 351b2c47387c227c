"""Carries the source line of a `jax.debug.print` through the program's standard output."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

_OPENING = "\x1b]jaxscope;"
_MARK = re.compile(re.escape(_OPENING) + r"(?:(\d+);([^\x07]*))?\x07")
_LONGEST_MARK = 20_000


def wrap(text: str, path: str, line: int) -> str:
    # The last newline comes after the marks, so that a line-buffered stream sends them.
    body = text.removesuffix("\n")
    return f"{_OPENING}{line};{quote(os.fsencode(path))}\x07{body}{_OPENING}\x07{text[len(body) :]}"


def source(path: str, line: int) -> dict[str, Any]:
    """The fields of an `output` event that link it to a line."""
    return {"source": {"name": os.path.basename(path), "path": path}, "line": line}


class Unwrapper:
    """Takes the marks out of output, which arrives in pieces that may end anywhere."""

    def __init__(self) -> None:
        self._held = ""
        self._link: dict[str, Any] = {}

    def feed(self, piece: str) -> Iterator[dict[str, Any]]:
        text, self._held = self._held + piece, ""
        while mark := _MARK.search(text):
            before, text = text[: mark.start()], text[mark.end() :]
            if self._link and (newline := re.match(r"\r?\n", text)):
                before, text = before + newline[0], text[newline.end() :]
            if before:
                yield {"output": before, **self._link}
            self._link = source(unquote(mark[2]), int(mark[1])) if mark[1] else {}
        start = text.rfind("\x1b")
        tail = text[start:]
        if start >= 0 and _OPENING.startswith(tail[: len(_OPENING)]) and len(tail) < _LONGEST_MARK:
            text, self._held = text[:start], tail
        if text:
            yield {"output": text, **self._link}
