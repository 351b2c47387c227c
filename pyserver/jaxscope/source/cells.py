"""A notebook's cell as plain Python, line for line."""

import ast
import re
from functools import lru_cache

from jaxscope.source.quiet import ignoring_warnings

_MAGIC = re.compile(r"\s*(?:[%!?]|[\w.,()\s]+=\s*[%!]|[\w.*]+\?\??\s*$)")
_RUNS_ITS_BODY = re.compile(r"%%(?:time|timeit|capture|prun)\b")


@lru_cache(maxsize=1024)
def as_python(cell: str) -> str:
    """Magics become `pass`. A cell that is still no Python becomes comments, to spare the rest."""
    lines = cell.split("\n")
    first = next((n for n, line in enumerate(lines) if line.strip()), 0)
    is_foreign = lines[first].startswith("%%") and not _RUNS_ITS_BODY.match(lines[first])
    while not is_foreign and (number := _line_of_error("\n".join(lines))) is not None:
        # The parser stops at a magic's own line, or at the end of a bracket that it opened.
        magics = (n for n in reversed(range(min(number, len(lines)))) if _MAGIC.match(lines[n]))
        if (magic := next(magics, None)) is None:
            is_foreign = True
        else:
            _replace_magic(lines, magic)
    return "\n".join(f"# {line}" for line in cell.split("\n")) if is_foreign else "\n".join(lines)


@lru_cache(maxsize=1024)
def essence(cell: str) -> str:
    """What the editor's text of a cell has in common with the text that IPython ran."""
    lines = (line.rstrip() for line in cell.split("\n"))
    plain = ("" if _MAGIC.match(line) or "get_ipython()" in line else line for line in lines)
    return "\n".join(plain).strip("\n")


def _replace_magic(lines: list[str], start: int) -> None:
    indent, end = lines[start][: -len(lines[start].lstrip())], start
    while lines[end].endswith("\\") and end + 1 < len(lines):
        end += 1
    lines[start : end + 1] = [f"{indent}pass", *[""] * (end - start)]


def _line_of_error(text: str) -> int | None:
    try:
        with ignoring_warnings(module="<unknown>"):
            ast.parse(text)
    except SyntaxError as error:
        return error.lineno or 1
    except (ValueError, RecursionError, MemoryError):
        return 0
    return None
