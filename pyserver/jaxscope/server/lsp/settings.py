"""What the client may set. Anything missing or malformed takes its default."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from jaxscope.server.lsp.documents import path_of
from jaxscope.source.traces import Limits

HINT_MODES = ("shapes", "statistics", "scopes", "cost")


@dataclass(frozen=True)
class ClientSettings:
    hints: bool = True
    hint_mode: str = HINT_MODES[0]
    traces_on_type: bool = True
    limits: Limits = field(default_factory=Limits)

    @staticmethod
    def read(data: object) -> "ClientSettings":
        trace, mode = member(data, "trace"), member(member(data, "inlayHints"), "show")
        return ClientSettings(
            hints=member(member(data, "inlayHints"), "enabled") is not False,
            hint_mode=str(mode) if mode in HINT_MODES else HINT_MODES[0],
            traces_on_type=member(trace, "onType") is not False,
            limits=Limits(
                seconds=_positive(member(trace, "timeoutSeconds"), Limits.seconds),
                megabytes=_positive(member(trace, "memoryMegabytes"), Limits.megabytes),
            ),
        )


def interpreters_by_folder(options: object) -> dict[Path, str]:
    given = member(options, "interpreters")
    return {
        Path(os.path.realpath(folder)): interpreter
        for uri, interpreter in (given.items() if isinstance(given, dict) else ())
        if isinstance(interpreter, str) and (folder := path_of(uri))
    }


def member(data: object, name: str) -> object:
    return data.get(name) if isinstance(data, dict) else None


def _positive(number: object, default: float) -> float:
    if isinstance(number, int | float) and not isinstance(number, bool) and 0 < number < 1e9:
        return number
    return default
