"""Which files and frames are the user's own."""

import os
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import FrameType

from jaxscope.bundle import PACKAGE
from jaxscope.model.findings import Span
from jaxscope.source.installed import is_installed

_LIBRARY_ROOTS = tuple(
    os.path.realpath(folder) + os.sep for folder in (sysconfig.get_path("stdlib"), PACKAGE)
)

sliced_files: set[str] = set()
"""The files that the current request has loaded on demand."""


@cache
def is_library(file: str) -> bool:
    """Whether the file is installed, or is part of Python or of jaxscope."""
    if file.startswith("<"):
        return True
    path = os.path.realpath(file)
    return path.startswith(_LIBRARY_ROOTS) or is_installed(path)


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> list[Span]:
    return [
        Span(frame.f_code.co_filename, line)
        for frame, line in frames
        if frame.f_code.co_filename in sliced_files and line
    ]
