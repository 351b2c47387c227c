"""Decides what a hover shows: findings, a function's jaxpr, a variable, a line's name stacks."""

import asyncio
import re

from lsprotocol import types

from jaxscope.server import graphs, markdown
from jaxscope.server.documents import Document, Point
from jaxscope.server.explorer import functions, lines
from jaxscope.server.runs import findings, values
from jaxscope.server.tracing.checks import Checks
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.source.functions import parse
from jaxscope.source.traces import Answer, syntax_error


async def hover(
    explorer: Explorer, checks: Checks, document: Document, point: Point
) -> types.Hover | None:
    view = explorer.view
    sections: list[str | None] = [
        markdown.markup(
            findings.explanation(view, marker),
            graphs.link_from(marker, document) if explorer.has_views else None,
        ).value
        for marker in view.markers(document)
        if marker.place.contains(point)
    ]
    # An explanation that is at hand must not wait for a trace.
    may_trace = not sections
    if may_trace:
        sections.append(await _function_section(explorer, checks, document, point))
    around = [(value, place) for value, place in view.values(document) if place.contains(point)]
    if around:
        value, place = max(around, key=lambda pair: document.ends(pair[1].span)[0])
        sections.append(values.statistics(value, values.history(explorer, value, place)))
    if recorded := await lines.from_the_run(explorer, document, point[0]):
        sections.append(recorded)
    elif may_trace and not functions.name_defined_at(document, point):
        sections.append(await lines.from_a_trace(explorer, document, point[0]))
    text = "\n\n---\n\n".join(filter(None, sections))
    return types.Hover(contents=markdown.markup(text)) if text else None


async def _function_section(
    explorer: Explorer, checks: Checks, document: Document, point: Point
) -> str | None:
    try:
        module = parse(document.text)
    except SyntaxError as error:
        name = functions.name_defined_at(document, point)
        if name is None or not re.search(r"\b(import|from)\s+jax", document.text):
            return None
        answer = Answer(failure=syntax_error(error, str(document.path)))
        return functions.render_failure(explorer, name, answer)
    found = await asyncio.to_thread(functions.function_at, explorer, module, document, point)
    if found is None:
        return None
    subject, call = found
    if not await asyncio.to_thread(getattr, subject, "is_traceable"):
        return None
    if explorer.tracer is None:
        return functions.UNTRUSTED
    answer = await explorer.tracer.trace(subject.request(ir="preview", call=call), subject.key)
    checks.note(subject, answer)
    return functions.render(explorer, subject, answer)
