"""The text of each file as the user sees it, and positions in it as the client counts them."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsprotocol import types
from pygls import uris

from jaxscope.model.findings import Span
from jaxscope.source.edits import split_lines
from jaxscope.source.functions import read_text

_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}

Point = tuple[int, int]
"""A line from 1 and a character from 0, as in a `Span`."""


@dataclass(frozen=True)
class Document:
    path: Path
    """With links resolved, as a run spells it."""
    uri: str
    text: str
    encoding: str

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def point(self, position: types.Position) -> Point:
        codec, width = _CODECS[self.encoding]
        before = self.line(position.line + 1).encode(codec, "replace")[: position.character * width]
        return position.line + 1, len(before.decode(codec, "ignore"))

    def position(self, line: int, column: int) -> types.Position:
        codec, width = _CODECS[self.encoding]
        units = len(self.line(line)[: max(column, 0)].encode(codec, "replace")) // width
        return types.Position(line=max(line - 1, 0), character=units)

    def ends(self, span: Span) -> tuple[Point, Point]:
        """A span without columns covers the code on its lines."""
        first, last_line = self.line(span.line), span.end_line or span.line
        start = len(first) - len(first.lstrip()) if span.column is None else span.column
        end = len(self.line(last_line).rstrip()) if span.end_column is None else span.end_column
        return (span.line, start), max((span.line, start), (last_line, end))

    def range(self, span: Span) -> types.Range:
        start, end = self.ends(span)
        return types.Range(start=self.position(*start), end=self.position(*end))

    def edited(self, change: types.TextDocumentContentChangeEvent) -> "Document":
        text = change.text
        if isinstance(change, types.TextDocumentContentChangePartial):
            whole = "\n".join(self.lines)
            start, end = (self._offset(p) for p in (change.range.start, change.range.end))
            text = whole[:start] + text + whole[end:]
        return Document(self.path, self.uri, text, self.encoding)

    def _offset(self, position: types.Position) -> int:
        line, column = self.point(position)
        return sum(len(before) + 1 for before in self.lines[: line - 1]) + column


class Documents:
    def __init__(self) -> None:
        self.encoding = "utf-16"
        self.folders: list[Path] = []
        """The workspace's folders, spelt as the client spells them."""
        self.open: dict[str, Document] = {}
        self._on_disk: dict[Path, tuple[object, str]] = {}

    def did_open(self, uri: str, text: str) -> None:
        if path := path_of(uri):
            self.open[uri] = Document(path.resolve(), uri, text, self.encoding)

    def at(self, path: Path) -> Document | None:
        """The open document, or else the file on disk."""
        for document in self.open.values():
            if document.path == path:
                return document
        if (stamp := stamp_of(path)) is None or not path.is_file():
            return None
        if self._on_disk.get(path, (None,))[0] != stamp:
            try:
                self._on_disk[path] = stamp, read_text(path, {})
            except (OSError, SyntaxError):
                return None
        return Document(path, self.uri_of(path), self._on_disk[path][1], self.encoding)

    def uri_of(self, path: Path) -> str:
        """Through the link by which the client reached the workspace, if there is one."""
        for folder in self.folders:
            with contextlib.suppress(ValueError):
                path = folder / path.relative_to(folder.resolve())
                break
        return uris.from_fs_path(str(path)) or path.as_uri()

    def texts(self) -> dict[str, str]:
        return {str(document.path): document.text for document in self.open.values()}


def path_of(uri: str) -> Path | None:
    path = uris.to_fs_path(uri) if uri.startswith("file:") else None
    return Path(path) if path else None


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    """Differs whenever the file's content does. None if it is missing."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
