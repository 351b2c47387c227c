"""Hiding a warning of our own making, and leaving the program's warnings as they were."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def ignoring_warnings(message: str = "", module: str = "") -> Iterator[None]:
    """`catch_warnings` would make Python show each of the program's earlier warnings again."""
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(message), Warning, re.compile(module), 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Another thread may have reset the filters.
        with contextlib.suppress(ValueError):
            filters.remove(entry)
