"""Markdown in which the user's text stays text."""

import json
import re
import urllib.parse

from lsprotocol import types

_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&#$!]|^[-+=]|(?<=\w):(?=//)|(?<=^\d)[.)](?= )")


def markup(*paragraphs: str | None) -> types.MarkupContent:
    value = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    return types.MarkupContent(kind=types.MarkupKind.Markdown, value=value)


def escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", re.sub(r"\s+", " ", text))


def prose(text: str) -> str:
    """Plain text with `backticks` around code."""
    parts = re.split(r"`([^`]+)`", text)
    return "".join(code(part) if i % 2 else escape(part) for i, part in enumerate(parts))


def code(text: str) -> str:
    text = re.sub(r"\s+", " ", text)
    ticks = _ticks_around(text, least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def fence(text: str, language: str) -> str:
    ticks = _ticks_around(text, least=3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def link(name: str, uri: str, line: int) -> str:
    target = uri.replace("(", "%28").replace(")", "%29")
    return f"[{escape(name)}:{line}]({target}#L{line})"


def command(title: str, name: str, *arguments: object) -> str:
    # VS Code decodes the query twice.
    query = urllib.parse.quote(json.dumps(arguments).replace("%", "\\u0025"), safe="")
    return f"[{escape(title)}](command:{name}?{query})"


def lines(*texts: str | None) -> str:
    """One paragraph, with a break after each text."""
    return "  \n".join(text for text in texts if text)


def table(header: list[str], rows: list[list[str]]) -> str:
    # A bar ends a cell even inside code.
    cells = [[re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in (header, *rows)]
    # VS Code puts no room between columns.
    cells = [[row[0], *(f"&ensp;{cell}" for cell in row[1:])] for row in cells]
    cells.insert(1, [":--", *["--:"] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _ticks_around(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
