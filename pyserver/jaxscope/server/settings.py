"""What the client may set. Anything missing or malformed takes its default."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxscope.server.documents import path_of
from jaxscope.source.traces import Limits

HINT_MODES = ("shapes", "statistics", "scopes", "cost")


@dataclass(frozen=True)
class Settings:
    hints: bool = True
    hint_mode: str = HINT_MODES[0]
    traces_on_type: bool = True
    limits: Limits = field(default_factory=Limits)

    @staticmethod
    def read(data: Any) -> "Settings":
        trace, mode = member(data, "trace"), member(member(data, "inlayHints"), "show")
        return Settings(
            hints=member(member(data, "inlayHints"), "enabled") is not False,
            hint_mode=mode if mode in HINT_MODES else HINT_MODES[0],
            traces_on_type=member(trace, "onType") is not False,
            limits=Limits(
                seconds=_positive(member(trace, "timeoutSeconds"), Limits.seconds),
                megabytes=_positive(member(trace, "memoryMegabytes"), Limits.megabytes),
            ),
        )


def interpreters_by_folder(options: Any) -> dict[Path, str]:
    given = member(options, "interpreters")
    return {
        Path(os.path.realpath(folder)): interpreter
        for uri, interpreter in (given.items() if isinstance(given, dict) else ())
        if isinstance(interpreter, str) and (folder := path_of(uri))
    }


def member(data: Any, name: str) -> Any:
    return data.get(name) if isinstance(data, dict) else None


def _positive(number: Any, default: float) -> float:
    return number if type(number) in (int, float) and 0 < number < 1e9 else default
