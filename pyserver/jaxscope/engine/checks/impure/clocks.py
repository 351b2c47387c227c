"""Making it seem much later, since two traces within a second may read the same time."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxscope.engine.checks.impure import state

_NAMES = [
    name + suffix
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time")
    for suffix in ("", "_ns")
]
FUNCTIONS = [getattr(time, name) for name in _NAMES if hasattr(time, name)]
DATES = (datetime.datetime, datetime.date)

# A prime, and more than a year: every unit of time changes, and so does any remainder.
_SHIFT_SECONDS = 40_000_003

Binding = tuple[dict[str, Any], str]

_originals: dict[int, Any] = {}


def unshifted(value: Any) -> Any:
    return _originals.get(id(value), value)


@contextlib.contextmanager
def shifted(times: int, bindings: Iterable[Binding]) -> Iterator[None]:
    """For this thread. `bindings` are globals that may be clocks, as after `from time import`."""
    seconds = times * _SHIFT_SECONDS
    stand_ins = {id(clock): _later(clock, seconds) for clock in FUNCTIONS}
    stand_ins |= {id(kind): _later_dates(kind, seconds) for kind in DATES}
    _originals.update((id(stand_ins[id(clock)]), clock) for clock in (*FUNCTIONS, *DATES))
    everywhere: list[Any] = [(vars(time), name) for name in _NAMES]
    everywhere += [(vars(datetime), kind.__name__) for kind in DATES]
    replaced = []
    for namespace, name in (*everywhere, *bindings):
        if stand_in := stand_ins.get(id(state.read_global(namespace, name))):
            replaced.append((namespace, name, namespace.get(name)))
            namespace[name] = stand_in
    try:
        yield
    finally:
        _originals.clear()
        for namespace, name, original in replaced:
            namespace.pop(name, None)
            if original:
                namespace[name] = original


def _later(clock: Any, seconds: int) -> Callable[[], float]:
    thread = threading.get_ident()
    shift = seconds * 10**9 if clock.__name__.endswith("_ns") else seconds
    return lambda: clock() + shift * (threading.get_ident() == thread)


def _later_dates(kind: Any, seconds: int) -> type:
    shift = datetime.timedelta(seconds=seconds)

    class Alike(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

    def reader(name: str) -> Any:
        # `today` asks `time.time`, which is shifted already.
        return staticmethod(lambda *args, **kwargs: getattr(kind, name)(*args, **kwargs) + shift)

    readers = {name: reader(name) for name in ("now", "utcnow") if hasattr(kind, name)}
    return Alike(kind.__name__, (kind,), readers)
