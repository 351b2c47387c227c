"""The size of one rounding, signs to give it, and an array in few numbers that show it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def digits(dtype: Any) -> int:
    return round(-math.log10(epsilon(dtype)))


def widened(x: Any) -> jax.Array:
    """In float32 at least."""
    return jnp.asarray(x).astype(jnp.promote_types(x.dtype, np.float32))


def signs(shape: tuple[int, ...], seed: Any) -> jax.Array:
    """1 or -1, by a hash of each element's position, which XLA fuses into whatever uses it."""
    h = jnp.asarray(seed).astype(np.uint32) * np.uint32(0x9E3779B9) + jnp.zeros(shape, np.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        h = h + stride * lax.broadcasted_iota(np.uint32, shape, axis)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        h = (h ^ (h >> 15)) * np.uint32(multiplier)
    return jnp.where(h >> 31 == 0, np.int8(1), np.int8(-1))


def fold(x: jax.Array, length: int) -> jax.Array:
    """Each element goes, with a sign, into one of so many sums. A small array stays as it is."""
    flat = x.ravel()
    if flat.size <= length:
        return flat
    flat, rest = flat * signs(flat.shape, 1), flat.size % length
    sums = flat[rest:].reshape(-1, length).sum(0)
    return sums + jnp.pad(flat[:rest], (0, length - rest))
