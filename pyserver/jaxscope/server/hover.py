"""Decides what a hover shows: findings, a variable's statistics, a function's jaxpr."""

import asyncio
import os
import re
from pathlib import Path

from lsprotocol import types

from jaxscope.model.store import find_root
from jaxscope.server import findings, functions, markdown, values
from jaxscope.server.documents import Document, Point
from jaxscope.server.signatures import recorded_arguments
from jaxscope.server.tracer import Tracer
from jaxscope.server.view import View
from jaxscope.source.functions import parse
from jaxscope.source.reach import reaches_jax
from jaxscope.source.traces import Answer, Limits, Request, syntax_error

_CONSTRUCTORS = ("__init__", "__post_init__", "setup")


async def hover(
    view: View, tracer: Tracer | None, limits: Limits, document: Document, point: Point
) -> types.Hover | None:
    """`tracer` is None in a workspace that is not trusted."""
    sections = [
        findings.explanation(view, marker)
        for marker in view.markers(document)
        if marker.place.contains(point)
    ]
    # An explanation that is at hand must not wait for a trace.
    jaxpr = None if sections else await _function_section(view, tracer, limits, document, point)
    around = [(value, place) for value, place in view.values(document) if place.contains(point)]
    if jaxpr:
        sections.append(jaxpr)
    if around:
        innermost, _ = max(around, key=lambda pair: document.ends(pair[1].span)[0])
        sections.append(values.statistics(innermost))
    return types.Hover(contents=markdown.markup("\n\n---\n\n".join(sections))) if sections else None


async def _function_section(
    view: View, tracer: Tracer | None, limits: Limits, document: Document, point: Point
) -> str | None:
    path, documents = document.path, view.documents
    try:
        module = parse(document.text)
    except SyntaxError as error:
        name = functions.name_defined_at(document, point)
        if name is None or not re.search(r"\b(import|from)\s+jax", document.text):
            return None
        return functions.render(name, Answer(failure=syntax_error(error, str(path))), "", documents)
    function = functions.function_at(module, document, point)
    if function is None or (function.is_method and function.node.name in _CONSTRUCTORS):
        return None
    root, texts = _root_of(view, document), documents.texts()
    runs = ((stored.root, stored.run) for stored in view.runs.newest_first)
    recorded = recorded_arguments(runs, path, document.text, function)
    is_known = recorded or module.chosen_arguments(function) is not None
    if not (is_known or await asyncio.to_thread(reaches_jax, function, module, path, root, texts)):
        return None
    if tracer is None:
        return functions.UNTRUSTED
    request = Request(
        str(path), function.node.lineno, str(root), texts, recorded=recorded, limits=limits
    )
    answer = await tracer.trace(request, function.qualified_name)
    return functions.render(function.qualified_name, answer, os.path.relpath(path, root), documents)


def _root_of(view: View, document: Document) -> Path:
    """The project's root or, where nothing marks one, the workspace folder."""
    root = find_root(document.path.parent)
    is_marked = any((root / marker).exists() for marker in ("pyproject.toml", ".git"))
    folders = (folder.resolve() for folder in view.documents.folders)
    return root if is_marked else next((f for f in folders if f in document.path.parents), root)
