"""The user's files that are loaded on demand, and their frames."""

from collections.abc import Iterable
from types import FrameType

from jaxscope.model.findings import Span

sliced_files: set[str] = set()
"""The files that the current request has loaded on demand."""


def users_lines(frames: Iterable[tuple[FrameType, int]]) -> list[Span]:
    return [
        Span(frame.f_code.co_filename, line)
        for frame, line in frames
        if frame.f_code.co_filename in sliced_files and line
    ]
