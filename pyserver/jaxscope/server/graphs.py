"""The ways into the gradient graph, for the client that can show it."""

from pathlib import Path

from lsprotocol import types

from jaxscope.model.captures import CAPTURED_CODES
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document
from jaxscope.server.runs.overlay import Marker

SHOW_GRAPH = "jaxscope.showGraph"


def can_draw(path: Path) -> bool:
    """`jaxscope graph` reads files. A notebook's graphs are drawn by its kernel."""
    return path.suffix != ".ipynb"


def command_for(document: Document, function: str) -> types.Command:
    address = {"uri": document.uri, "function": function}
    return types.Command("∇ graph", SHOW_GRAPH, arguments=[address])


def link_from(marker: Marker, document: Document) -> str | None:
    if marker.finding.code not in CAPTURED_CODES or not can_draw(document.path):
        return None
    address = {"uri": document.uri, "line": marker.place.span.line - 1}
    return markdown.command("Show the gradient graph", SHOW_GRAPH, address)
