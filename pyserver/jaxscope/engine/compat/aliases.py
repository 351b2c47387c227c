"""Holding an array's memory without holding the array."""

from typing import Any

from jax._src import array

_ArrayImpl: Any = array.ArrayImpl


def alias(x: Any) -> Any:
    """A second array on the same buffers. It is quick, and weak references to `x` still die."""
    return _ArrayImpl(x.aval, x.sharding, x._arrays, x._committed, True)
