"""How much memory jaxscope may take without making one of the program's allocations fail."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxscope.engine.ir.program import CannotExamine

# An allocator cannot hand out its last bytes in one piece.
_USABLE_SHARE = 0.95
_NEGLIGIBLE_HOST_BYTES = 2**24


class OutOfMemory(CannotExamine):
    pass


class FreeMemory:
    """The free memory of some devices. Beside a running program, its peak stays reserved for it."""

    def __init__(self, devices: Iterable[Any], is_beside_program: bool) -> None:
        self._headroom = {
            device: headroom(device_stats(device) or {}) if is_beside_program else 0
            for device in devices
        }

    def has(self, size: int) -> bool:
        """Whether each device can take so many more bytes."""
        for device, kept in self._headroom.items():
            if (stats := device_stats(device)) and stats.get("bytes_limit"):
                if size > free_bytes(stats) - kept:
                    return False
            elif device.platform == "cpu":
                return host_has(size * len(self._headroom))
        return True

    def require(self, size: int) -> None:
        if not self.has(size):
            raise OutOfMemory(
                f"it needs {size / 2**20:,.0f} MB more on each device than it may take"
            )


def device_stats(device: Any) -> Mapping[str, int] | None:
    return device.memory_stats()


def free_bytes(stats: Mapping[str, int]) -> float:
    return _USABLE_SHARE * stats["bytes_limit"] - _used(stats, "bytes")


def headroom(stats: Mapping[str, int]) -> int:
    """What the program has needed at its peak, beyond what it holds now."""
    return max(_used(stats, "peak_bytes") - _used(stats, "bytes"), 0)


def _used(stats: Mapping[str, int], prefix: str) -> int:
    # A TPU counts a program's temporaries apart from its arrays.
    return stats.get(f"{prefix}_in_use", 0) + stats.get(f"{prefix}_reserved", 0)


def host_has(size: int) -> bool:
    return size <= _NEGLIGIBLE_HOST_BYTES or size <= _USABLE_SHARE * free_host_bytes()


def free_host_bytes() -> float:
    """Within the job's cgroup, as a scheduler sets one. Only Linux is asked: the others swap."""
    free = [math.inf]
    with contextlib.suppress(OSError, LookupError):
        free.append(1024 * _number(Path("/proc/meminfo"), "MemAvailable:"))
        group = Path(re.findall(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text())[0])
        for folder in (Path("/sys/fs/cgroup") / part for part in (group, *group.parents)):
            with contextlib.suppress(OSError, LookupError):
                limit = _number(folder / "memory.max", "")
                free.append(limit - _number(folder / "memory.stat", "anon"))
    return min(free)


def _number(path: Path, label: str) -> int:
    return int(re.findall(rf"(?m)^{label} *(\d+)", path.read_text())[0])
