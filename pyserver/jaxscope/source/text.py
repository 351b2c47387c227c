"""Reading Python source as the interpreter does."""

import importlib.util
from pathlib import Path


def read_source(path: Path) -> str | None:
    """The file's text with `\\n` line ends, whatever its encoding, or None if it has none."""
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeError, LookupError):
        return None


def character_column(line: str, byte_offset: int) -> int:
    """Python's own columns count UTF-8 bytes."""
    return len(line.encode("utf-8", "replace")[:byte_offset].decode("utf-8", "ignore"))
