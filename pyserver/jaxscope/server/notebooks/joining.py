"""An open notebook is one Python document to the rest of the server: its code cells, joined."""

import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlparse

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from jaxscope.server.lsp.documents import Document, Documents, path_of
from jaxscope.source.cells import as_python

SYNC = types.NotebookDocumentSyncOptions(
    [types.NotebookDocumentFilterWithCells(cells=[types.NotebookCellLanguage("python")])]
)


@dataclass(frozen=True, eq=False)
class Notebook:
    """A snapshot, which a change replaces whole."""

    path: Path
    uri: str
    """Of the joined document. An untitled notebook is taken to lie in the workspace's folder."""
    order: tuple[str, ...] = ()
    texts: dict[str, Document] = field(default_factory=dict)

    @cached_property
    def cells(self) -> list[Document]:
        return [self.texts[uri] for uri in self.order if uri in self.texts]

    @cached_property
    def lines(self) -> dict[str, range]:
        """Where each cell lies in the joined document, from 0."""
        found, start = {}, 0
        for cell in self.cells:
            found[cell.uri] = range(start + 1, start := start + 1 + len(cell.lines))
        return found

    @cached_property
    def text(self) -> str:
        return "\n".join(f"{divider(cell.uri)}\n{as_python(cell.text)}" for cell in self.cells)

    def cell_at(self, line: int) -> tuple[str, int]:
        """The nearest cell's URI, and the line within it."""
        last = next(reversed(self.lines), self.uri)
        uri = next((uri for uri, lines in self.lines.items() if line < lines.stop), last)
        lines = self.lines.get(uri, range(1))
        return uri, min(max(line - lines.start, 0), len(lines) - 1)


def divider(cell_uri: str) -> str:
    """Unlike any other line, so that following edits never mistakes a cell for its copy."""
    return f"# %% {zlib.crc32(cell_uri.encode(errors='replace')):08x}"


class Notebooks:
    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self.open: dict[str, Notebook] = {}
        """By the client's URI."""

    def did_open(self, params: types.DidOpenNotebookDocumentParams) -> None:
        uri = params.notebook_document.uri
        folder = next(iter(self._documents.folders), Path.cwd())
        path = path_of(uri) or folder / Path(unquote(urlparse(uri).path)).name
        order = tuple(cell.document for cell in params.notebook_document.cells)
        empty = Notebook(Path(os.path.realpath(path)), path.as_uri())
        texts = self._cells(empty, params.cell_text_documents)
        self._put(uri, Notebook(empty.path, empty.uri, order, texts))

    def did_change(self, params: types.DidChangeNotebookDocumentParams) -> None:
        uri, cells = params.notebook_document.uri, params.change.cells
        if (before := self.open.get(uri)) is None or cells is None:
            return
        order, texts = list(before.order), dict(before.texts)
        if structure := cells.structure:
            array = structure.array
            added = [cell.document for cell in array.cells or ()]
            order[array.start : array.start + array.delete_count] = added
            for closed in structure.did_close or ():
                texts.pop(closed.uri, None)
            texts |= self._cells(before, structure.did_open or ())
        for content in cells.text_content or ():
            for change in content.changes if (cell := content.document.uri) in texts else ():
                texts[cell] = texts[cell].edited(change)
        self._put(uri, Notebook(before.path, before.uri, tuple(order), texts))

    def did_close(self, params: types.DidCloseNotebookDocumentParams) -> None:
        if notebook := self.open.pop(params.notebook_document.uri, None):
            self._documents.open.pop(notebook.uri, None)

    def _cells(
        self, notebook: Notebook, items: Iterable[types.TextDocumentItem]
    ) -> dict[str, Document]:
        encoding = self._documents.encoding
        return {
            item.uri: Document(notebook.path, item.uri, "", encoding).with_text(item.text)
            for item in items
            if item.language_id == "python"
        }

    def _put(self, uri: str, notebook: Notebook) -> None:
        self.open[uri] = notebook
        joined = Document(notebook.path, notebook.uri, notebook.text, self._documents.encoding)
        self._documents.open[notebook.uri] = joined


def register(server: LanguageServer, notebooks: Notebooks, on_change: Callable[[], None]) -> None:
    @server.feature(types.NOTEBOOK_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenNotebookDocumentParams) -> None:
        notebooks.did_open(params)
        on_change()

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidChangeNotebookDocumentParams) -> None:
        notebooks.did_change(params)
        if params.change.cells and (
            params.change.cells.structure or params.change.cells.text_content
        ):
            on_change()

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseNotebookDocumentParams) -> None:
        notebooks.did_close(params)
        on_change()
