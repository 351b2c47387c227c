"""The hover on a function's name: which function it is, and its jaxpr as Markdown."""

import ast
import itertools
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from jaxscope.model.findings import Span
from jaxscope.model.programs import Profile
from jaxscope.model.spelling import spell_bytes, spell_count, spell_flops
from jaxscope.server import markdown
from jaxscope.server.documents import Document, Point
from jaxscope.server.graphs import SHOW_GRAPH, can_draw
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.server.tracing.subjects import Subject
from jaxscope.source.definitions import definition_of
from jaxscope.source.functions import Module
from jaxscope.source.traces import Answer, Failure, spell_origins, spell_signature

_MAX_SIGNATURE_CHARACTERS = 200
_MAX_FLAGS = 2
_VIEWS = {"jaxpr": "showJaxpr", "StableHLO": "showStableHlo", "HLO": "showHlo"}
_DEFINITION = re.compile(r"\s*(?:async\s+)?def\s+([^\s(\[:]+)")
_SETTINGS = {"time": "jaxscope.trace.timeoutSeconds", "memory": "jaxscope.trace.memoryMegabytes"}

UNTRUSTED = "Tracing runs your code, so it is off until you trust this workspace."


def name_defined_at(document: Document, point: Point) -> str | None:
    """By text alone, so that it works beside a syntax error."""
    match = _DEFINITION.match(document.line(point[0]))
    return match[1] if match and match.start(1) <= point[1] <= match.end(1) else None


def function_at(
    explorer: Explorer, module: Module, document: Document, point: Point
) -> tuple[Subject, Span | None] | None:
    """The function named at `point` and, where it is called there, the end of the callee."""
    path, (line, column) = document.path, point
    if name_defined_at(document, point):
        function = module.function_on(line)
        return function and (explorer.subject(path, module, function), None)
    start, end = _word_around(document.line(line), column)
    node = next((n for n in ast.walk(module.tree) if _is_named_by(n, line, start, end)), None)
    if isinstance(node, ast.alias):
        node = ast.copy_location(ast.Name(node.asname or node.name), node)
    if not isinstance(node, ast.expr):
        return None
    texts = explorer.view.documents.texts()
    if (found := definition_of(node, module, path, explorer.root_of(path), texts)) is None:
        return None
    is_called = any(isinstance(n, ast.Call) and n.func is node for n in ast.walk(module.tree))
    is_direct = is_called and not found.is_adapted
    call = Span(str(path), line, node.end_col_offset) if is_direct else None
    return explorer.subject(found.path, found.module, found.function), call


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


def render(explorer: Explorer, subject: Subject, answer: Answer) -> str:
    if answer.failure is not None:
        return render_failure(explorer, subject.function.qualified_name, answer, subject)
    signature = spell_signature(subject.function.node.name, answer)
    if len(signature) > _MAX_SIGNATURE_CHARACTERS:
        signature = spell_signature(subject.function.node.name, replace(answer, result="…"))
    totals = answer.profile or Profile()
    size = spell_count(totals.equations, "equation")
    cost = f"{size}, {spell_flops(totals.flops)}, {spell_bytes(totals.bytes)}."
    return markdown.markup(
        markdown.lines(
            markdown.code(signature),
            markdown.prose(f"{cost} {spell_origins(answer.arguments)}".strip()),
            *map(markdown.prose, answer.notes),
            *(
                f"⚠ {_link(explorer, flag.file, flag.line)}: {markdown.escape(flag.label)}"
                for flag in totals.flags[:_MAX_FLAGS]
            ),
            _links(explorer, subject) if explorer.has_views else None,
        ),
        markdown.fence(answer.text or "", "jaxpr"),
        markdown.lines(
            markdown.prose(" ".join(totals.caveats)),
            None if explorer.has_views else _how_to_see_all(subject),
            _how_to_give_arguments("To replace the guess")
            if answer.is_guess and not explorer.has_views
            else None,
        ),
    ).value


def _links(explorer: Explorer, subject: Subject) -> str:
    target = {"uri": explorer.view.documents.uri_of(subject.path), "function": subject.key}
    links = [markdown.command(title, f"jaxscope.{name}", target) for title, name in _VIEWS.items()]
    links.append(markdown.command("gradient", "jaxscope.showJaxpr", target | {"grad": True}))
    links += [markdown.command("∇ graph", SHOW_GRAPH, target)] * can_draw(subject.path)
    return " · ".join([*links, _arguments_link(explorer, subject)])


def _arguments_link(explorer: Explorer, subject: Subject) -> str:
    count = len(subject.signatures)
    title = f"{count} signatures…" if count > 1 else "set arguments…"
    uri = explorer.view.documents.uri_of(subject.path)
    return markdown.command(title, "jaxscope.setArguments", uri, subject.key)


def _how_to_see_all(subject: Subject) -> str | None:
    if subject.path.suffix == ".ipynb":
        return None
    target = shlex.quote(f"{os.path.relpath(subject.path, subject.root)}:{subject.key}")
    return f"In full: {markdown.code(f'jaxscope show {target}')}"


def _link(explorer: Explorer, file: str, line: int) -> str:
    return markdown.link(Path(file).name, explorer.view.documents.uri_of(Path(file)), line)


def render_failure(
    explorer: Explorer, name: str, answer: Answer, subject: Subject | None = None
) -> str:
    failure = answer.failure
    assert failure
    headline = f"**Cannot trace** {markdown.code(name)}: {markdown.prose(failure.message)}"
    if failure.place and Path(failure.place.file).is_absolute():
        headline += f" ({_link(explorer, failure.place.file, failure.place.line)})"
    tried = f"Tried `{spell_signature(name, answer)}`. {spell_origins(answer.arguments)}"
    return markdown.markup(
        f"{headline}.",
        markdown.prose(tried) if answer.arguments else None,
        markdown.lines(
            failure.help and markdown.prose(failure.help),
            markdown.prose(how_to_allow_more(failure)),
            _how_to_give_arguments("To give it arguments") if failure.kind == "arguments" else None,
            _arguments_link(explorer, subject) if subject and explorer.has_views else None,
        ),
    ).value


def how_to_allow_more(failure: Failure) -> str:
    setting = _SETTINGS.get(failure.kind)
    return f"If it just needs more, raise `{setting}`." if setting else ""


def _how_to_give_arguments(purpose: str) -> str:
    return markdown.prose(
        f"{purpose}, run the program with `jaxscope run`, or write a comment such as "
        "`# jaxscope: args f32[8,3], 2` above the `def`."
    )
