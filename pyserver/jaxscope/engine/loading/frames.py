"""The user's files that are loaded on demand, and their frames."""

import os
import sys
from collections.abc import Iterable
from types import FrameType

from jaxscope.engine import objects
from jaxscope.model.findings import Span

sliced_files: set[str] = set()
"""The files that the current request has loaded on demand."""


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> list[Span]:
    return [
        Span(frame.f_code.co_filename, line)
        for frame, line in frames
        if frame.f_code.co_filename in sliced_files and line
    ]


def is_users_class(cls: type) -> bool:
    module = sys.modules.get(objects.class_module(cls))
    return (
        module is not None and os.path.realpath(vars(module).get("__file__") or "") in sliced_files
    )
