"""The ways into the gradient graph, for the client that can show it."""

from pathlib import Path

from lsprotocol import types

from jaxscope.model.captures import CAPTURED_CODES
from jaxscope.server import markdown
from jaxscope.server.documents import Document
from jaxscope.server.runs.view import Marker
from jaxscope.server.tracing.checks import Checks
from jaxscope.source.functions import Module

SHOW_GRAPH = "jaxscope.showGraph"


def can_draw(path: Path) -> bool:
    """`jaxscope graph` reads files. A notebook's graphs are drawn by its kernel."""
    return path.suffix != ".ipynb"


def lenses(checks: Checks, document: Document, module: Module) -> list[types.CodeLens]:
    found = []
    for key, check in checks.of(document.path).items() if can_draw(document.path) else ():
        function = module.by_key.get(key)
        if function and not function.is_lambda and check.answer.failure is None:
            start = document.position(function.first_line, 0)
            target = {"uri": document.uri, "function": key}
            command = types.Command("∇ graph", SHOW_GRAPH, arguments=[target])
            found.append(types.CodeLens(types.Range(start, start), command))
    return found


def link_from(marker: Marker, document: Document) -> str | None:
    if marker.finding.code not in CAPTURED_CODES or not can_draw(document.path):
        return None
    target = {"uri": document.uri, "line": marker.place.span.line - 1}
    return markdown.command("Show the gradient graph", SHOW_GRAPH, target)
