"""Where in its file a piece of compiled Python was written."""

import re
from collections.abc import Iterator
from types import CodeType
from typing import Any


def line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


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
