"""Keeping an eager call's values as they were, without keeping the program's device full."""

import contextlib
import sys
import time
import weakref
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxscope.engine.jax_internals import rebuilding
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch.arrays import to_host
from jaxscope.model.captures import CaptureError

_LARGE_BYTES = 2**20
_MAX_COPIED_ITEMS, _MAX_COPIED_BYTES = 2000, 2**20
# A healthy call is let go sooner than this, and then nothing need be moved.
_SECONDS_ON_DEVICE = 0.5


@dataclass
class PlacedArray:
    """A JAX array's contents, and how it lay on the devices."""

    value: Any
    is_weak: bool
    sharding: NamedSharding | None

    def on_device(self) -> jax.Array:
        # The call that is given it may donate it.
        array = jax.device_put(to_host(self.value), None if self.is_weak else self.sharding)
        array = rebuilding.weakly_typed(array) if self.is_weak else array
        return array if self.sharding is None else jax.device_put(array, self.sharding)


class LargeArray:
    """Stands for a large array among a call's values."""

    def __init__(self, array: jax.Array) -> None:
        self.reference, self.since = weakref.ref(array), time.monotonic()
        self.kept: jax.Array | PlacedArray | None = None
        """The array, or later its `PlacedArray`. None for one that no capture has room for."""

    def content(self) -> jax.Array | PlacedArray:
        """Raises `CaptureError`."""
        content = self.reference() if self.kept is None else self.kept
        if content is None:
            raise CaptureError("the program had deleted or donated a large array of it")
        return content


class LargeArrays:
    def __init__(self) -> None:
        self.max_bytes = 0
        """Of the large arrays that one call may keep after the program has dropped them."""
        self._held: weakref.WeakValueDictionary[int, LargeArray] = weakref.WeakValueDictionary()

    def hold(self, array: jax.Array) -> LargeArray:
        held = self._held.get(id(array))
        if held is None or held.reference() is not array:
            held = self._held[id(array)] = LargeArray(array)
        return held

    def spill(self) -> None:
        """Move to the host what nothing else holds. Call this on the examiner's thread."""
        due = time.monotonic() - _SECONDS_ON_DEVICE
        for reference in self._held.valuerefs():
            held = reference()
            is_on_device = held is not None and type(held.kept) is ArrayImpl
            # `getrefcount` counts the attribute and its own argument.
            if held and is_on_device and held.since < due and sys.getrefcount(held.kept) <= 2:
                held.kept = _on_host(held.kept)


class Copier:
    """For one call. Copies what a training loop changes in place, as far as that is cheap."""

    def __init__(self, large_arrays: LargeArrays) -> None:
        self._large_arrays, self._room = large_arrays, large_arrays.max_bytes
        self._items, self._bytes = _MAX_COPIED_ITEMS, _MAX_COPIED_BYTES

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is ArrayImpl:
            return value if value.nbytes < _LARGE_BYTES else self._hold(value)
        if kind is dict or kind is list or kind is tuple:
            # Counting the container generously also ends a cycle before the stack does.
            self._items -= len(value) + 10
            if self._items < 0:
                return value
            if kind is dict:
                return {key: self.copy(item) for key, item in value.copy().items()}
            return kind([self.copy(item) for item in value])
        if kind is np.ndarray and value.nbytes <= self._bytes:
            self._bytes -= value.nbytes
            return value.copy()
        nnx = sys.modules.get("flax.nnx")
        if nnx and issubclass(kind, getattr(nnx, "Module", ())) and not hasattr(kind, "__del__"):
            # A module that only ever runs eagerly need not be one that NNX can take apart.
            with contextlib.suppress(Exception):
                return nnx.clone(value)
        return value

    def _hold(self, array: jax.Array) -> LargeArray:
        held = self._large_arrays.hold(array)
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            held.kept = array
        return held


class Unwrapper(Copier):
    """Undoes a `Copier`, for values that are passed to the program's code again."""

    def __init__(self) -> None:
        super().__init__(LargeArrays())

    def copy(self, value: Any) -> Any:
        """Raises `CaptureError`."""
        if type(value) is LargeArray:
            content = value.content()
            return content.on_device() if type(content) is PlacedArray else content
        return super().copy(value) if type(value) in (dict, list, tuple) else value


def sharding_of(leaf: object) -> NamedSharding | None:
    """None for an array on one device."""
    sharding = getattr(leaf, "sharding", None)
    is_spread = isinstance(sharding, NamedSharding)
    return sharding if is_spread and isinstance(sharding.mesh, Mesh) else None


def host_copy(array: jax.Array | np.ndarray) -> np.ndarray:
    """Raises `CaptureError`."""
    if not isinstance(host := to_host(array), np.ndarray | np.generic):
        raise CaptureError("an array of it was donated, or lies partly in other processes")
    return np.asarray(host)


def _on_host(array: Any) -> PlacedArray | None:
    host = to_host(array)
    return None if host is None else PlacedArray(host, array.weak_type, sharding_of(array))
