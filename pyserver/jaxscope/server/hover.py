"""Decides what a hover shows: findings, a function's jaxpr, a variable, a line's name stacks."""

from lsprotocol import types

from jaxscope.server import graphs
from jaxscope.server.explorer import function_hover, line_hover
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document, Point
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.profiles import lines as profile_lines
from jaxscope.server.runs import findings, values
from jaxscope.server.state import State


async def hover(
    state: State, traces: OpenFileTraces, document: Document, point: Point
) -> types.Hover | None:
    overlay = state.overlay
    sections: list[str | None] = [
        markdown.markup(
            findings.explanation(overlay, marker),
            graphs.link_from(marker, document) if state.has_views else None,
        ).value
        for marker in overlay.markers(document)
        if marker.place.contains(point)
    ]
    # An explanation that is at hand must not wait for a trace.
    may_trace = not sections
    if may_trace:
        sections.append(await function_hover.section(state, traces, document, point))
    if around := [shown for shown in overlay.values(document) if shown.place.contains(point)]:
        innermost = max(around, key=lambda shown: document.ends(shown.place.span)[0])
        sections.append(values.statistics(overlay, innermost, state.has_views))
    sections.append(profile_lines.section(overlay.runs, document, point[0], state.has_views))
    if recorded := await line_hover.from_the_run(state, document, point[0]):
        sections.append(recorded)
    elif may_trace and not function_hover.name_defined_at(document, point):
        sections.append(await line_hover.from_a_trace(state, document, point[0]))
    text = "\n\n---\n\n".join(filter(None, sections))
    return types.Hover(contents=markdown.markup(text)) if text else None
