"""The hover on a function's name: which function it is, and its jaxpr as Markdown."""

import ast
import asyncio
import itertools
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from jaxscope.model.findings import Span
from jaxscope.model.programs import Profile
from jaxscope.model.spelling import spell_bytes, spell_count, spell_flops
from jaxscope.server.explorer.arguments import SET_ARGUMENTS
from jaxscope.server.explorer.lookup import UNTRUSTED, how_to_allow_more
from jaxscope.server.graphs import SHOW_GRAPH, can_draw
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document, Point
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.state import State
from jaxscope.server.tracing.targets import Target
from jaxscope.source.definitions import definition_of
from jaxscope.source.functions import Module, parse
from jaxscope.source.traces import Answer, Weights, spell_origins, spell_signature, syntax_error

_MAX_SIGNATURE_CHARACTERS = 200
_MAX_FLAGS = 2
_MAX_PARAMETER_ROWS = 40
_VIEWS = {"jaxpr": "showJaxpr", "StableHLO": "showStableHlo", "HLO": "showHlo"}
_DEFINITION = re.compile(r"\s*(?:async\s+)?def\s+([^\s(\[:]+)")


async def section(
    state: State, traces: OpenFileTraces, document: Document, point: Point
) -> str | None:
    try:
        module = parse(document.text)
    except SyntaxError as error:
        name = name_defined_at(document, point)
        if name is None or not re.search(r"\b(import|from)\s+jax", document.text):
            return None
        answer = Answer(failure=syntax_error(error, str(document.path)))
        return _render_failure(state, name, answer)
    found = await asyncio.to_thread(_function_at, state, module, document, point)
    if found is None:
        return None
    target, call = found
    if not await target.can_trace():
        return None
    if state.tracer is None:
        return UNTRUSTED
    answer = await state.tracer.trace(target.request(ir="preview", call=call), target.key)
    traces.follow(target, answer)
    return _render(state, target, answer)


def name_defined_at(document: Document, point: Point) -> str | None:
    """By text alone, so that it works beside a syntax error."""
    match = _DEFINITION.match(document.line(point[0]))
    return match[1] if match and match.start(1) <= point[1] <= match.end(1) else None


def _function_at(
    state: State, module: Module, document: Document, point: Point
) -> tuple[Target, Span | None] | None:
    """The function named at `point` and, where it is called there, the end of the callee."""
    path, (line, column) = document.path, point
    if name_defined_at(document, point):
        function = module.function_on(line)
        return function and (state.target(path, module, function), None)
    start, end = _word_around(document.line(line), column)
    node = next((n for n in ast.walk(module.tree) if _is_named_by(n, line, start, end)), None)
    if isinstance(node, ast.alias):
        node = ast.copy_location(ast.Name(node.asname or node.name), node)
    if not isinstance(node, ast.expr):
        return None
    texts = state.documents.texts()
    if (found := definition_of(node, module, path, state.root_of(path), texts)) is None:
        return None
    is_called = any(isinstance(n, ast.Call) and n.func is node for n in ast.walk(module.tree))
    is_direct = is_called and not found.is_adapted
    call = Span(str(path), line, node.end_col_offset) if is_direct else None
    return state.target(found.path, found.module, found.function), call


def _word_around(text: str, column: int) -> tuple[int, int]:
    """In bytes. A name's own length will not do, since Python reads `ℓ` as `l`."""

    def length(characters: str) -> int:
        return len(list(itertools.takewhile(lambda c: f"_{c}".isidentifier(), characters)))

    start, end = column - length(text[:column][::-1]), column + length(text[column:])
    return len(text[:start].encode(errors="replace")), len(text[:end].encode(errors="replace"))


def _is_named_by(node: ast.AST, line: int, start: int, end: int) -> bool:
    if isinstance(node, ast.Lambda):
        return (node.lineno, node.col_offset) == (line, start)
    if isinstance(node, ast.Name | ast.Attribute | ast.alias):
        return (node.end_lineno, node.end_col_offset) == (line, end)
    return False


def _render(state: State, target: Target, answer: Answer) -> str:
    if answer.failure is not None:
        return _render_failure(state, target.function.qualified_name, answer, target)
    if answer.parameters is not None:
        return _render_parameters(target, answer)
    signature = spell_signature(target.function.node.name, answer)
    if len(signature) > _MAX_SIGNATURE_CHARACTERS:
        signature = spell_signature(target.function.node.name, replace(answer, result="…"))
    totals = answer.profile or Profile()
    size = spell_count(totals.equations, "equation")
    flops = spell_flops(totals.flops, any(work.is_partial for work in totals.work))
    cost = f"{size}, {flops}, {spell_bytes(totals.bytes)}."
    return markdown.markup(
        markdown.lines(
            markdown.code(signature),
            markdown.prose(f"{cost} {spell_origins(answer.arguments)}".strip()),
            *map(markdown.prose, answer.notes),
            *(
                f"⚠ {_link(state, flag.file, flag.line)}: {markdown.escape(flag.label)}"
                for flag in totals.flags[:_MAX_FLAGS]
            ),
            _links(state, target) if state.has_views else None,
        ),
        markdown.fence(answer.text or "", "jaxpr"),
        markdown.lines(
            markdown.prose(" ".join(totals.caveats)),
            None if state.has_views else _how_to_see_all(target),
            _how_to_give_arguments("To replace the guess")
            if answer.is_guess and not state.has_views
            else None,
        ),
    ).value


def _render_parameters(target: Target, answer: Answer) -> str:
    listed = answer.parameters or ()
    count, size = sum(each.size for each in listed), sum(each.bytes for each in listed)
    totals = f"{spell_count(count, 'parameter')} in {spell_count(len(listed), 'array')}"
    # Layers that are alike share a row.
    alike: dict[tuple[str, str], list[Weights]] = {}
    for each in listed:
        alike.setdefault((re.sub(r"(?<=[\[_])\d+", "*", each.path), each.type), []).append(each)
    rows = [
        [
            markdown.code(pattern if group[1:] else group[0].path),
            f"{len(group)} × " * (len(group) > 1) + markdown.code(kind),
            f"{len(group) * group[0].size:,}",
            spell_bytes(len(group) * group[0].bytes),
        ]
        for (pattern, kind), group in alike.items()
    ]
    name = target.function.parents[-1].name + ".__call__" * (target.function.node.name == "setup")
    hidden = len(rows) - _MAX_PARAMETER_ROWS
    return markdown.markup(
        markdown.lines(
            markdown.code(spell_signature(name, replace(answer, result=""))),
            markdown.prose(
                f"{totals}, {spell_bytes(size)}. {spell_origins(answer.arguments)}".strip()
            ),
            *map(markdown.prose, answer.notes),
        ),
        markdown.table(["", "type", "count", "bytes"], rows[:_MAX_PARAMETER_ROWS])
        if rows
        else None,
        f"{hidden:,} more rows are not shown." if hidden > 0 else None,
    ).value


def _links(state: State, target: Target) -> str:
    address = {"uri": state.documents.uri_of(target.path), "function": target.key}
    links = [markdown.command(title, f"jaxscope.{name}", address) for title, name in _VIEWS.items()]
    links.append(markdown.command("gradient", "jaxscope.showJaxpr", address | {"grad": True}))
    links += [markdown.command("∇ graph", SHOW_GRAPH, address)] * can_draw(target.path)
    return " · ".join([*links, _arguments_link(state, target)])


def _arguments_link(state: State, target: Target) -> str:
    count = len(target.signatures)
    title = f"{count} signatures…" if count > 1 else "set arguments…"
    uri = state.documents.uri_of(target.path)
    return markdown.command(title, SET_ARGUMENTS, uri, target.key)


def _how_to_see_all(target: Target) -> str | None:
    if target.path.suffix == ".ipynb":
        return None
    address = shlex.quote(f"{os.path.relpath(target.path, target.root)}:{target.key}")
    return f"In full: {markdown.code(f'jaxscope show {address}')}"


def _link(state: State, file: str, line: int) -> str:
    return markdown.link(Path(file).name, state.documents.uri_of(Path(file)), line)


def _render_failure(state: State, name: str, answer: Answer, target: Target | None = None) -> str:
    failure = answer.failure
    assert failure
    headline = f"**Cannot trace** {markdown.code(name)}: {markdown.prose(failure.message)}"
    if failure.place and Path(failure.place.file).is_absolute():
        headline += f" ({_link(state, failure.place.file, failure.place.line)})"
    tried = f"Tried `{spell_signature(name, answer)}`. {spell_origins(answer.arguments)}"
    return markdown.markup(
        f"{headline}.",
        markdown.prose(tried) if answer.arguments else None,
        markdown.lines(
            failure.help and markdown.prose(failure.help),
            markdown.prose(how_to_allow_more(failure)),
            _how_to_give_arguments("To give it arguments") if failure.kind == "arguments" else None,
            _arguments_link(state, target) if target and state.has_views else None,
        ),
    ).value


def _how_to_give_arguments(purpose: str) -> str:
    return markdown.prose(
        f"{purpose}, run the program with `jaxscope run`, or write a comment such as "
        "`# jaxscope: args f32[8,3], 2` above the `def`."
    )
