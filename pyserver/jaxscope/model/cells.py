"""A notebook's cell has no file, so a span names it by its text."""

import hashlib

_PREFIX = "<cell "


def cell_name(text: str) -> str:
    digest = hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()
    return f"{_PREFIX}{digest[:8]}>"


def is_cell(file: str) -> bool:
    return file.startswith(_PREFIX)
