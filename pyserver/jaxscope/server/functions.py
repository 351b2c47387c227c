"""The hover on a function's name: which function it is, and its jaxpr as Markdown."""

import ast
import re
from pathlib import Path

from jaxscope.server import markdown
from jaxscope.server.documents import Document, Documents, Point
from jaxscope.source.functions import Function, Module
from jaxscope.source.traces import Answer, Failure, spell_origins, spell_signature

_MAX_LINES = 40
_MAX_LINE_CHARACTERS = 500
_DEFINITION = re.compile(r"\s*(?:async\s+)?def\s+(\w+)")
_SETTINGS = {"time": "jaxscope.trace.timeoutSeconds", "memory": "jaxscope.trace.memoryMegabytes"}

UNTRUSTED = "Tracing runs your code, so it is off until you trust this workspace."


def name_defined_at(document: Document, point: Point) -> str | None:
    """By text alone, so that it works beside a syntax error."""
    match = _DEFINITION.match(document.line(point[0]))
    return match[1] if match and match.start(1) <= point[1] <= match.end(1) else None


def function_at(module: Module, document: Document, point: Point) -> Function | None:
    """The function whose name is at `point`, in its `def` or where this file uses it."""
    line, column = point
    if name_defined_at(document, point):
        return module.function_on(line)
    offset = len(document.line(line)[:column].encode(errors="replace"))
    for node in ast.walk(module.tree):
        if (
            isinstance(node, ast.Name)
            and node.lineno == line
            and node.col_offset <= offset <= (node.end_col_offset or 0)
        ):
            return module.resolve(node.id, line)
    return None


def render(name: str, answer: Answer, file: str, documents: Documents) -> str:
    if answer.failure is not None:
        return _render_failure(name, answer, answer.failure, documents)
    lines = (answer.text or "").split("\n")
    shown = "\n".join(line[:_MAX_LINE_CHARACTERS] for line in lines[:_MAX_LINES])
    is_guess = any(argument.origin == "guess" for argument in answer.arguments)
    size = f"{answer.equations:,} equation{'s' * (answer.equations != 1)}."
    short = name.rpartition(".")[2]
    return markdown.markup(
        markdown.lines(
            markdown.code(spell_signature(short, answer)),
            markdown.prose(f"{spell_origins(answer.arguments)} {size}".strip()),
            *map(markdown.prose, answer.notes),
        ),
        markdown.fence(shown, "jaxpr"),
        markdown.lines(
            markdown.prose(
                f"{len(lines) - _MAX_LINES:,} more lines: `jaxscope show {file}:{name}` prints all."
            )
            if len(lines) > _MAX_LINES
            else None,
            _how_to_give_arguments("To replace the guess") if is_guess else None,
        ),
    ).value


def _render_failure(name: str, answer: Answer, failure: Failure, documents: Documents) -> str:
    headline = f"**Cannot trace** {markdown.code(name)}: {markdown.prose(failure.message)}"
    if failure.place and Path(failure.place.file).is_absolute():
        path = Path(failure.place.file)
        headline += f" ({markdown.link(path.name, documents.uri_of(path), failure.place.line)})"
    tried = f"Tried `{spell_signature(name, answer)}`. {spell_origins(answer.arguments)}"
    setting = _SETTINGS.get(failure.kind)
    return markdown.markup(
        f"{headline}.",
        markdown.prose(tried) if answer.arguments else None,
        markdown.lines(
            failure.help and markdown.prose(failure.help),
            setting and markdown.prose(f"If it just needs more, raise `{setting}`."),
            _how_to_give_arguments("To give it arguments") if failure.kind == "arguments" else None,
        ),
    ).value


def _how_to_give_arguments(purpose: str) -> str:
    return markdown.prose(
        f"{purpose}, run the program with `jaxscope run`, or write a comment such as "
        "`# jaxscope: args f32[8,3], 2` above the `def`."
    )
