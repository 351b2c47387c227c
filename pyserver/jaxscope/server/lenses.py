"""Code lenses: how often a run compiled a function, its gradient graph, and its signature."""

from dataclasses import replace

from lsprotocol import types

from jaxscope.model.spelling import spell_count, spell_number
from jaxscope.server import graphs
from jaxscope.server.explorer.arguments import SET_ARGUMENTS
from jaxscope.server.lsp.documents import Document
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.state import State
from jaxscope.server.tracing.targets import Target
from jaxscope.source.traces import Answer, spell_signature

_MAX_TITLE_CHARACTERS = 80
_ORIGINS = {
    "explicit": "your arguments",
    "recorded": "recorded",
    "annotation": "annotated",
    "call": "from a call",
    "default": "defaults",
    "guess": "guessed",
}


async def lenses(state: State, traces: OpenFileTraces, document: Document) -> list[types.CodeLens]:
    found = _compilations(state.overlay, document)
    if (module := state.module(document.path)) is None:
        return found
    # A row of lenses pushes the lines below it down. So one that a trace will fill is there from
    # the start, or a run's lenses would move from under the pointer when the trace ends.
    pending = await traces.pending(document.path, module)
    rows: dict[str, tuple[Target, Answer | None]] = {t.key: (t, None) for t in pending}
    rows |= {key: (trace.target, trace.answer) for key, trace in traces.of(document.path).items()}
    has_graphs = state.has_views and graphs.can_draw(document.path)
    for key, (target, answer) in rows.items():
        function = module.by_key.get(key)
        if function is None or function.is_lambda:
            continue
        has_failed = answer is not None and answer.failure is not None
        if has_graphs and not has_failed:
            # First, as a signature may fill the line.
            found.append(document.lens(function.first_line, graphs.command_for(document, key)))
        if not has_failed or (answer and answer.arguments) or target.choice is not None:
            title = "tracing…" if answer is None else _signature(target, answer)
            command = types.Command(title, SET_ARGUMENTS, arguments=[document.uri, key])
            found.append(document.lens(function.first_line, command))
    return found


def _compilations(overlay: Overlay, document: Document) -> list[types.CodeLens]:
    """From the latest run, for the functions whose first line is as it ran."""
    if (stored := overlay.runs.current.get(document.path)) is None:
        return []
    found = []
    for function in stored.run.compiled:
        is_here = stored.paths.get(function.span.file) == document.path
        place = overlay.locate(stored, function.span) if is_here else None
        if place and not place.stale:
            title = (
                f"{spell_count(function.calls, 'call')} · "
                f"{spell_count(function.compilations, 'compilation')} · "
                f"{spell_number(function.seconds)} s compiling"
            )
            found.append(document.lens(place.span.line, types.Command(title, "")))
    return found


def _signature(target: Target, answer: Answer) -> str:
    signature = spell_signature("", answer)
    if len(signature) > _MAX_TITLE_CHARACTERS:
        signature = spell_signature("", replace(answer, result=""))
    if len(signature) > _MAX_TITLE_CHARACTERS:
        signature = signature[: _MAX_TITLE_CHARACTERS - 2] + "…)"
    origins = list(dict.fromkeys(_ORIGINS[argument.origin] for argument in answer.arguments))
    if "recorded" in origins and len(target.signatures) > 1:
        origins.append(f"one of {len(target.signatures)} signatures")
    if answer.failure:
        origins.append("does not trace")
    # VS Code would take `$(name)` in a string argument for an icon.
    return " · ".join(filter(None, [signature, ", ".join(origins)])).replace("$(", "$\u200b(")
