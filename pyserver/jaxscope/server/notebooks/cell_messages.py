"""Translating messages between a client's cells and the server's joined notebooks.

This works on JSON, at the edge of the protocol, so that no feature needs to know of cells.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lsprotocol import types
from pygls.protocol import LanguageServerProtocol

from jaxscope.server.notebooks.joining import Notebook, Notebooks

Json = Any

_LINK = re.compile(r"\[(?:\\.|[^\]\\])*\]\((file:[^()#\s]*)#L(\d+)\)")


class CellProtocol(LanguageServerProtocol):
    cells: "CellMessages"

    def structure_message(self, data: Json) -> object:
        return super().structure_message(self.cells.incoming(data) if "jsonrpc" in data else data)

    def _send_data(self, data: object) -> None:
        if self.cells.is_needed():
            plain = json.loads(json.dumps(data, default=self._serialize_message))
            for message in self.cells.outgoing(plain):
                super()._send_data(message)
        else:
            super()._send_data(data)


class CellMessages:
    def __init__(self, notebooks: Notebooks) -> None:
        self._notebooks = notebooks
        self._asked: dict[object, str] = {}
        """The cell that each unanswered request is about."""
        self._published: dict[str, set[str]] = {}
        """For each notebook, the cells that have diagnostics."""

    def is_needed(self) -> bool:
        return bool(self._notebooks.open or self._asked or self._published)

    def incoming(self, message: Json) -> Json:
        params = message.get("params")
        if "id" not in message or not isinstance(params, dict):
            return message
        about = params.get("textDocument", params)
        cell = about.get("uri") if isinstance(about, dict) else None
        if not isinstance(cell, str) or (notebook := self._holding(cell)) is None:
            return message
        self._asked[message["id"]], about["uri"] = cell, notebook.uri
        lines = notebook.lines[cell]
        for place in [params] if type(params.get("line")) is int else _places(params):
            # A range may end on the line after the last.
            if place["line"] >= len(lines):
                place.update(line=len(lines) - 1, character=2**30)
            place["line"] += lines.start
        return message

    def outgoing(self, message: Json) -> Iterator[Json]:
        if message.get("method") == types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS:
            for params in self._split_diagnostics(message["params"]):
                yield {**message, "params": self._to_cells(params)}
            return
        cell = None if "method" in message else self._asked.pop(message.get("id"), None)
        if cell and (notebook := self._holding(cell)) and message.get("result"):
            result = message["result"]
            if isinstance(result, list):
                lines = notebook.lines[cell]
                result = [x for x in result if all(p["line"] in lines for p in _places(x))]
            message["result"] = _within_cells(result, notebook)
        yield self._to_cells(message)

    def _split_diagnostics(self, params: Json) -> Iterator[Json]:
        uri, notebook = params["uri"], self._named(params["uri"])
        if notebook is None and uri not in self._published:
            yield params
            return
        by_cell = _by_cell(params["diagnostics"], notebook) if notebook else {}
        for cell in self._published.pop(uri, set()) | by_cell.keys():
            yield {"uri": cell, "diagnostics": by_cell.get(cell, [])}
        if by_cell:
            self._published[uri] = set(by_cell)

    def _to_cells(self, data: Json) -> Json:
        """Translate each place that comes with a notebook's URI."""
        match data:
            case str():
                return _LINK.sub(self._link, data)
            case [str(uri), int(line)] if notebook := self._named(uri):
                return list(notebook.cell_at(line))
            case list():
                return list(map(self._to_cells, data))
            case {"uri": str(uri), "range": where} if notebook := self._named(uri):
                cell, _ = notebook.cell_at(where["start"]["line"])
                return {**data, "uri": cell, "range": _within_cells(where, notebook)}
            case {"uri": str(uri), "line": int(line)} if notebook := self._named(uri):
                return self._to_cells(data | dict(zip(("uri", "line"), notebook.cell_at(line))))
            case {"changes": dict(changes)}:
                split = {}
                for uri, edits in changes.items():
                    notebook = self._named(uri)
                    split |= _by_cell(edits, notebook) if notebook else {uri: edits}
                return {**data, "changes": split}
            case dict():
                return {key: self._to_cells(value) for key, value in data.items()}
        return data

    def _link(self, link: re.Match[str]) -> str:
        if (notebook := self._named(link[1])) is None:
            return link[0]
        cell, line = notebook.cell_at(int(link[2]) - 1)
        return f"code cell {list(notebook.lines).index(cell) + 1}, line {line + 1}"

    def _holding(self, cell: str) -> Notebook | None:
        return next((n for n in self._notebooks.open.values() if cell in n.lines), None)

    def _named(self, uri: str) -> Notebook | None:
        notebooks = self._notebooks.open.values()
        return next((n for n in notebooks if n.cells and unquote(n.uri) == unquote(uri)), None)


def _places(data: Json) -> Iterator[Json]:
    """The positions in it, leaving out those that name a document of their own."""
    if isinstance(data, list):
        for item in data:
            yield from _places(item)
    elif isinstance(data, dict) and "uri" not in data:
        if type(data.get("line")) is int and "character" in data:
            yield data
        for key, value in data.items():
            if key not in ("changes", "arguments", "data"):
                yield from _places(value)


def _within_cells(data: Json, notebook: Notebook) -> Json:
    for place in _places(data):
        place["line"] = notebook.cell_at(place["line"])[1]
    return data


def _by_cell(items: list[Json], notebook: Notebook) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for item in items:
        cell, _ = notebook.cell_at(item["range"]["start"]["line"])
        found.setdefault(cell, []).append(_within_cells(item, notebook))
    return found
