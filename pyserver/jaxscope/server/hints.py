"""Inlay hints: a variable's type and gradient, a line's scope or cost, and its flags."""

import ast
import asyncio
import functools
from collections.abc import Iterator

from lsprotocol import types

from jaxscope.model.spelling import spell_bytes
from jaxscope.server.explorer import line_profiles
from jaxscope.server.explorer.line_profiles import LineProfile
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.profiles import lines as profile_lines
from jaxscope.server.runs import values
from jaxscope.server.runs.values import MAX_HINT_CHARACTERS
from jaxscope.server.state import State
from jaxscope.source.text import character_column
from jaxscope.source.traces import spell_origins


async def hints(state: State, traces: OpenFileTraces, document: Document) -> list[types.InlayHint]:
    # First, so that the rest is as of the reply: VS Code ignores a refresh while it awaits one.
    profiles = await _profiles_by_line(state, traces, document)
    mode, found = state.settings.hint_mode, []
    # In the default mode a profile has the file to itself, until the next run.
    measured = profile_lines.shown(state.overlay.runs, document)
    if mode == "statistics" or (mode == "shapes" and not measured):
        recorded = state.overlay.values(document)
        found += values.hints(state.overlay, recorded, mode == "statistics", state.has_views)
        known = {(shown.place.span.line, shown.value.name) for shown in recorded}
        found += _traced_types(state, traces, document, known)
    for line, profile in sorted(profiles.items()):
        end = document.position(line, len(document.line(line).rstrip()))
        labels = {f"⚠ {flag.label}": markdown.prose(flag.message) for flag in profile.flags}
        if profile.work and (mode == "scopes" or (mode == "cost" and not measured)):
            labels = dict([_scope(profile) if mode == "scopes" else _cost(profile)]) | labels
        found += [
            types.InlayHint(end, label, tooltip=markdown.markup(tooltip), padding_left=True)
            for label, tooltip in labels.items()
        ]
    return [*found, *profile_lines.hints(measured, document)]


async def _profiles_by_line(
    state: State, traces: OpenFileTraces, document: Document
) -> dict[int, LineProfile]:
    """A run speaks for the lines that have not changed since, and a trace for the rest."""
    _, recorded = await asyncio.to_thread(line_profiles.of_the_run, state.overlay, document)
    traced = [
        line_profiles.of_a_trace(trace.answer, functools.partial(trace.locate, document=document))
        for trace in traces
        if not trace.answer.is_guess
    ]
    found: dict[int, LineProfile] = {}
    for tables in (traced, recorded):
        for line in {line for table in tables for line in table}:
            found[line] = line_profiles.heaviest(table[line] for table in tables if line in table)
    return found


def _traced_types(
    state: State, traces: OpenFileTraces, document: Document, known: set[tuple[int, str]]
) -> Iterator[types.InlayHint]:
    if (module := state.module(document.path)) is None:
        return
    targets = {
        (node.lineno, node.id): node.end_col_offset or 0
        for node in ast.walk(module.tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    for trace in traces:
        source = f"From a trace of `{trace.target.key}`. {spell_origins(trace.answer.arguments)}"
        tooltip = markdown.markup(markdown.prose(" ".join([source, *trace.answer.notes])))
        for variable in () if trace.answer.is_guess else trace.answer.variables:
            line = trace.locate(variable.file, variable.line, document) or 0
            if (key := (line, variable.name)) in targets and key not in known:
                known.add(key)
                end = document.position(line, character_column(document.line(line), targets[key]))
                yield types.InlayHint(end, variable.type, tooltip=tooltip, padding_left=True)


def _scope(found: LineProfile) -> tuple[str, str]:
    stack = min(found.work, key=lambda work: (work.backward, len(work.stack))).stack
    is_long = len(stack) > MAX_HINT_CHARACTERS
    return f"…{stack[1 - MAX_HINT_CHARACTERS :]}" if is_long else stack, markdown.code(stack)


def _cost(found: LineProfile) -> tuple[str, str]:
    saved = f", saves {spell_bytes(found.saved_bytes)}" * bool(found.saved)
    tooltip = "Arithmetic and memory traffic in the forward pass, and memory kept for the backward."
    return found.spell_cost(backward=False) + saved, tooltip
