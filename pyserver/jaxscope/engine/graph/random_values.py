"""Values for arrays of which only the type is known. They are the same every time."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.activity import Array
from jaxscope.engine.jax_internals import jaxprs

NORMAL = "normal, scaled by 1/√rows for a matrix"
POSITIVE = "uniform between 0.1 and 0.9"


def random_values(types: Sequence[jax.ShapeDtypeStruct], positive: bool = False) -> list[Array]:
    generator = np.random.default_rng(0)

    def array(shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype)).shape
            bits = generator.integers(0, 2**32, words, np.uint32)
            return jaxprs.as_argument(bits, jax.ShapeDtypeStruct(shape, dtype))
        if not jnp.issubdtype(dtype, np.inexact):
            # An integer is most often an index or a label, and nearly any table has two rows.
            return generator.integers(0, 2, shape).astype(dtype)
        if positive:
            return np.asarray(generator.uniform(0.1, 0.9, shape), dtype)
        scale = 1 / math.sqrt(max(shape[-2], 1)) if len(shape) > 1 else 1
        return np.asarray(generator.normal(0, scale, shape), dtype)

    return [array(leaf.shape, leaf.dtype) for leaf in types]
