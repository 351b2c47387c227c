"""Inlay hints: a variable's type and gradient, a line's scope or cost, and its flags."""

import ast
import asyncio
import functools
from collections.abc import Iterator

from lsprotocol import types

from jaxscope.model.spelling import spell_bytes
from jaxscope.server import markdown
from jaxscope.server.documents import Document
from jaxscope.server.explorer import facts
from jaxscope.server.explorer.facts import Facts
from jaxscope.server.explorer.lines import spell_cost
from jaxscope.server.runs import values
from jaxscope.server.runs.values import MAX_HINT_CHARACTERS
from jaxscope.server.tracing.checks import Checks
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.source.text import character_column
from jaxscope.source.traces import spell_origins


async def hints(explorer: Explorer, checks: Checks, document: Document) -> list[types.InlayHint]:
    mode, found = explorer.settings.hint_mode, []
    if mode in ("shapes", "statistics"):
        recorded = explorer.view.values(document)
        found = [values.hint(explorer, *placed, mode == "statistics") for placed in recorded]
        known = {(place.span.line, value.name) for value, place in recorded}
        found += _traced_types(explorer, checks, document, known)
    for line, line_facts in sorted((await _facts_by_line(explorer, checks, document)).items()):
        end = document.position(line, len(document.line(line).rstrip()))
        labels = {f"⚠ {flag.label}": markdown.prose(flag.message) for flag in line_facts.flags}
        if mode in ("scopes", "cost") and line_facts.work:
            labels = dict([_scope(line_facts) if mode == "scopes" else _cost(line_facts)]) | labels
        found += [
            types.InlayHint(end, label, tooltip=markdown.markup(tooltip), padding_left=True)
            for label, tooltip in labels.items()
        ]
    return found


async def _facts_by_line(
    explorer: Explorer, checks: Checks, document: Document
) -> dict[int, Facts]:
    """A run speaks for the lines that have not changed since, and a trace for the rest."""
    _, recorded = await asyncio.to_thread(facts.of_the_run, explorer.view, document)
    traced = [
        facts.of_a_trace(check.answer, functools.partial(check.locate, document=document))
        for check in checks
        if not check.answer.is_guess
    ]
    found: dict[int, Facts] = {}
    for tables in (traced, recorded):
        for line in {line for table in tables for line in table}:
            found[line] = facts.weightiest(table[line] for table in tables if line in table)
    return found


def _traced_types(
    explorer: Explorer, checks: Checks, document: Document, known: set[tuple[int, str]]
) -> Iterator[types.InlayHint]:
    if (module := explorer.module(document.path)) is None:
        return
    targets = {
        (node.lineno, node.id): node.end_col_offset or 0
        for node in ast.walk(module.tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    for check in checks:
        source = f"From a trace of `{check.subject.key}`. {spell_origins(check.answer.arguments)}"
        tooltip = markdown.markup(markdown.prose(" ".join([source, *check.answer.notes])))
        for variable in () if check.answer.is_guess else check.answer.variables:
            line = check.locate(variable.file, variable.line, document) or 0
            if (key := (line, variable.name)) in targets and key not in known:
                known.add(key)
                end = document.position(line, character_column(document.line(line), targets[key]))
                yield types.InlayHint(end, variable.type, tooltip=tooltip, padding_left=True)


def _scope(found: Facts) -> tuple[str, str]:
    stack = min(found.work, key=lambda work: (work.backward, len(work.stack))).stack
    is_long = len(stack) > MAX_HINT_CHARACTERS
    return f"…{stack[1 - MAX_HINT_CHARACTERS :]}" if is_long else stack, markdown.code(stack)


def _cost(found: Facts) -> tuple[str, str]:
    saved = f", saves {spell_bytes(found.saved_bytes)}" * bool(found.saved)
    tooltip = "Arithmetic and memory traffic in the forward pass, and memory kept for the backward."
    return spell_cost(found, backward=False) + saved, tooltip
