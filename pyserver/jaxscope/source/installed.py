"""Telling an installed package's files by their path."""

import re

INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


def is_installed(path: str) -> bool:
    """The path may be from another machine."""
    return not INSTALL_FOLDERS.isdisjoint(re.split(r"[/\\]", path))
