"""The text of each file as the user sees it, and positions in it as the client counts them."""

import contextlib
import os
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from lsprotocol import types
from pygls import uris

from jaxscope.model.findings import Span
from jaxscope.server.file_versions import FileVersion, file_version
from jaxscope.source.edits import follow, split_lines
from jaxscope.source.text import read_source

_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
_LAST_LINE = 2**31 - 1
"""That the protocol can name. A damaged run may name a later one."""
_BOM = "\ufeff"

Point = tuple[int, int]
"""A line from 1 and a character from 0, as in a `Span`."""


@dataclass(frozen=True)
class Document:
    path: Path
    """With links resolved, as a run spells it."""
    uri: str
    text: str
    """As Python reads it: with `\\n` line ends, and no byte order mark."""
    encoding: str
    has_bom: bool = False
    """Whether the client's own text starts with that mark, which its positions then count."""

    def with_text(self, text: str) -> "Document":
        """Takes the text as the client has it."""
        plain = "\n".join(split_lines(text.removeprefix(_BOM)))
        return replace(self, text=plain, has_bom=text.startswith(_BOM))

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def point(self, position: types.Position) -> Point:
        line = position.line + 1
        return line, max(self._clients_column(position) - len(self._mark_on(line)), 0)

    def position(self, line: int, column: int) -> types.Position:
        codec, width = _CODECS[self.encoding]
        before = self._mark_on(line) + self.line(line)[: max(column, 0)]
        units = len(before.encode(codec, "replace")) // width
        return types.Position(line=min(max(line - 1, 0), _LAST_LINE), character=units)

    def ends(self, span: Span) -> tuple[Point, Point]:
        """A span without columns covers the code on its lines."""
        first, last_line = self.line(span.line), span.end_line or span.line
        start = len(first) - len(first.lstrip()) if span.column is None else span.column
        end = len(self.line(last_line).rstrip()) if span.end_column is None else span.end_column
        return (span.line, start), max((span.line, start), (last_line, end))

    def range(self, span: Span) -> types.Range:
        start, end = self.ends(span)
        return types.Range(start=self.position(*start), end=self.position(*end))

    def lens(self, line: int, command: types.Command) -> types.CodeLens:
        start = self.position(line, 0)
        return types.CodeLens(types.Range(start, start), command)

    def related(self, span: Span, message: str) -> types.DiagnosticRelatedInformation:
        location = types.Location(self.uri, self.range(span))
        return types.DiagnosticRelatedInformation(location, message)

    def follow(self, span: Span, earlier_text: str) -> Span | None:
        """Where a span of an earlier text is now, unless its lines have been edited."""
        followed = follow(span, earlier_text, self.text)
        return None if followed.stale else followed.span

    def edited(self, change: types.TextDocumentContentChangeEvent) -> "Document":
        text = change.text
        if isinstance(change, types.TextDocumentContentChangePartial):
            whole = self._mark_on(1) + self.text
            start, end = (self._offset(p) for p in (change.range.start, change.range.end))
            text = whole[:start] + "\n".join(split_lines(text)) + whole[end:]
        return self.with_text(text)

    def _offset(self, position: types.Position) -> int:
        above = sum(len(line) + 1 for line in self.lines[: position.line])
        return above + (self.has_bom and position.line > 0) + self._clients_column(position)

    def _clients_column(self, position: types.Position) -> int:
        codec, width = _CODECS[self.encoding]
        line = self._mark_on(position.line + 1) + self.line(position.line + 1)
        before = line.encode(codec, "replace")[: position.character * width]
        return len(before.decode(codec, "ignore"))

    def _mark_on(self, line: int) -> str:
        return _BOM if self.has_bom and line == 1 else ""


class Documents:
    def __init__(self) -> None:
        self.encoding = "utf-16"
        self.folders: list[Path] = []
        """The workspace's folders, spelt as the client spells them."""
        self.open: dict[str, Document] = {}

    def did_open(self, uri: str, text: str) -> None:
        if path := path_of(uri):
            # `Path.resolve` would raise on a loop of links.
            real = Path(os.path.realpath(path))
            self.open[uri] = Document(real, uri, "", self.encoding).with_text(text)

    def at(self, path: Path) -> Document | None:
        """The open document, or else the file on disk."""
        if document := self._open_at(path):
            return document
        if (version := file_version(path)) is None or not path.is_file():
            return None
        text = _text_on_disk(path, version)
        return None if text is None else Document(path, self.uri_of(path), text, self.encoding)

    def uri_of(self, path: Path) -> str:
        """Through the link by which the client reached the file or the workspace, if any."""
        if document := self._open_at(path):
            return document.uri
        for folder in self.folders:
            with contextlib.suppress(ValueError):
                path = folder / path.relative_to(folder.resolve())
                break
        return path.absolute().as_uri()

    def paths(self) -> list[Path]:
        return [document.path for document in self.open.values()]

    def texts(self) -> dict[str, str]:
        return {str(document.path): document.text for document in self.open.values()}

    def _open_at(self, path: Path) -> Document | None:
        return next((document for document in self.open.values() if document.path == path), None)


@lru_cache(maxsize=64)
def _text_on_disk(path: Path, version: FileVersion) -> str | None:
    return read_source(path)


def path_of(uri: str) -> Path | None:
    path = uris.to_fs_path(uri) if uri.startswith("file:") else None
    return Path(path) if path and "\0" not in path else None
