"""Seeing arrays leave for the host, and move between devices. Neither is a compiled call."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import array

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import patches

SEES_NUMPY_READS = sys.version_info >= (3, 12)
"""On the CPU, NumPy reads by the buffer protocol, which only later Pythons let us hook."""

_ArrayImpl: Any = array.ArrayImpl
_READS_FOR_THE_PROGRAM = ("api", "array", "debugging", "numpy.array_methods", "tree_util")
_GO_BETWEENS = ("jax._src.array", "jax._src.core", "jax._src.profiler", "jaxscope.")


class TransferListener(Protocol):
    def host_read(self, array: jax.Array, host: Any) -> None: ...

    def moved(self, source: object, copy: jax.Array) -> None: ...


def install(listener: TransferListener) -> None:
    def notifying(read: Callable[..., Any]) -> Callable[..., Any]:
        def read_and_notify(self: jax.Array, *args: object) -> object:
            result = read(self, *args)
            if not guard.thread.ours:
                listener.host_read(self, result)
            return result

        return read_and_notify

    patches.HOST_VALUE.apply(lambda value: property(notifying(value.fget)))
    if SEES_NUMPY_READS:
        patches.HOST_BUFFER.apply(notifying)
    else:
        patches.HOST_ITEM.apply(lambda item: functools.wraps(item)(notifying(item)))
    with guard.guarded("following arrays between devices"):
        _hook_device_put(listener)


def is_read_by_jax() -> bool:
    """Whether the read in progress is JAX's own, as when it compiles an array in as a constant."""
    frame = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith("jax._src.") and module[9:] not in _READS_FOR_THE_PROGRAM


def shares_memory(host: np.ndarray, device_array: jax.Array) -> bool:
    """On the CPU, `device_put` does not copy a NumPy array that happens to be aligned."""
    address = host.__array_interface__["data"][0]
    if address % 16 or len(device_array.devices()) > 1:
        return False
    is_on_cpu = next(iter(device_array.devices())).platform == "cpu"
    return is_on_cpu and device_array.unsafe_buffer_pointer() == address


def _hook_device_put(listener: TransferListener) -> None:
    put = patches.DEVICE_PUT.current()

    def put_and_notify(*sources: object, **params: object) -> object:
        copies = put(*sources, **params)
        if not guard.thread.ours:
            with guard.guarded("following arrays between devices"):
                for source, copy in zip(sources, copies):
                    if copy is not source and type(copy) is _ArrayImpl:
                        listener.moved(source, copy)
        return copies

    patches.DEVICE_PUT.apply(lambda _: put_and_notify)
    patches.DEVICE_PUT_RULE.apply(lambda rule: put_and_notify if rule is put else rule)
