"""What the client may set. Anything missing or malformed takes its default."""

import math
from dataclasses import dataclass, field
from typing import Any

from jaxscope.source.traces import Limits


@dataclass(frozen=True)
class Settings:
    hints: bool = True
    limits: Limits = field(default_factory=Limits)

    @staticmethod
    def read(data: Any) -> "Settings":
        trace = member(data, "trace")
        return Settings(
            hints=member(member(data, "inlayHints"), "enabled") is not False,
            limits=Limits(
                seconds=_positive(member(trace, "timeoutSeconds"), Limits.seconds),
                megabytes=_positive(member(trace, "memoryMegabytes"), Limits.megabytes),
            ),
        )


def member(data: Any, name: str) -> Any:
    return data.get(name) if isinstance(data, dict) else None


def _positive(number: Any, default: float) -> float:
    return number if type(number) in (int, float) and 0 < number < math.inf else default
