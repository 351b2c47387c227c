"""Reading Python source as the interpreter does."""

import ast
import io
import tokenize
from pathlib import Path

from jaxscope.source.quiet import ignoring_warnings


def read_source(path: Path) -> str | None:
    """The file's text with `\\n` line ends, whatever its encoding, or None if it cannot be read."""
    try:
        return decode_source(path.read_bytes())
    except OSError:
        return None


def decode_source(data: bytes) -> str:
    """More lenient than `tokenize.open`, since `import` lets any bytes pass in a comment."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0], "replace")
    except (SyntaxError, LookupError, ValueError):
        return data.decode("utf-8-sig", "replace")


def syntax_tree(text: str) -> ast.Module:
    """Raises `SyntaxError` for any text that Python cannot parse."""
    try:
        # It is for Python to warn about a file's escapes, and only once.
        with ignoring_warnings(module="<unknown>"):
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise SyntaxError("it is nested too deeply for Python to parse") from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None


def character_column(line: str, byte_offset: int) -> int:
    """Python's own columns count UTF-8 bytes."""
    return len(line.encode("utf-8", "replace")[:byte_offset].decode("utf-8", "ignore"))
