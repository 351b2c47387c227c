"""How much memory the worker has used, and when it has grown enough to be replaced."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

MAX_GROWTH_MEGABYTES = 200


class MemoryGrowth:
    """JAX keeps caches, and every class that was ever registered as a pytree, until it exits."""

    def __init__(self) -> None:
        self._megabytes = 0.0

    @property
    def is_too_much(self) -> bool:
        return self._megabytes > MAX_GROWTH_MEGABYTES

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        before, modules = peak_megabytes(), len(sys.modules)
        yield
        # A new worker would load the same libraries again.
        if len(sys.modules) <= modules:
            self._megabytes += peak_megabytes() - before


def peak_megabytes() -> float:
    if sys.platform == "win32":
        return _peak_bytes_on_windows() / 2**20
    if sys.platform == "linux":
        # `ru_maxrss` would count the process that started this one.
        return _status_bytes("VmHWM") / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextlib.contextmanager
def allocations_capped(megabytes: float) -> Iterator[None]:
    """One huge allocation can hold the interpreter's lock, and so outrun the watchdog."""
    if sys.platform != "linux" or not (used := _status_bytes("VmData")):
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    # Thread stacks count towards this limit while they use no memory, hence the slack.
    cap = used + int(min(megabytes, 2**30) * 2**20) + 2**30
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _status_bytes(field: str) -> int:
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(field.encode()):
                return int(line.split()[1]) * 1024
    return 0


def _peak_bytes_on_windows() -> int:
    assert sys.platform == "win32"

    class Counters(ctypes.Structure):
        """`PROCESS_MEMORY_COUNTERS`, whose first size is the peak working set."""

        _fields_ = (("header", ctypes.c_uint32 * 2), ("sizes", ctypes.c_size_t * 8))

    counters, this_process = Counters(), ctypes.c_void_p(-1)
    read = ctypes.windll.kernel32.K32GetProcessMemoryInfo
    read(this_process, ctypes.byref(counters), ctypes.sizeof(counters))
    return counters.sizes[0]
