"""Where in its file a piece of compiled Python was written."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from jaxscope.model.findings import Span
from jaxscope.source.text import character_column


def line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def span_at(code: CodeType, offset: int, file: str, lines: Sequence[str]) -> Span:
    """Of the instruction at `offset`. Python 3.10 knows no columns."""

    def column(line: int, byte: int) -> int:
        return character_column(lines[line - 1], byte) if line <= len(lines) else byte

    if sys.version_info >= (3, 11):
        position = next(itertools.islice(code.co_positions(), offset // 2, None), None)
        line, end_line, start, end = position or (None, None, None, None)
        if line and end_line and start is not None and end is not None:
            return Span(file, line, column(line, start), end_line, column(end_line, end))
    return Span(file, line_at(code, offset))


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """It, and all that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def defined_at(debug_info: Any) -> tuple[str, int]:
    """The file and line of a jaxpr's function. The file is empty if JAX does not know it."""
    found = re.search(r" at (.*):(\d+)$", debug_info.func_src_info or "")
    return (found[1], int(found[2])) if found else ("", 0)
