"""A program's ops with every float in float64. It draws the same random numbers."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Op, is_inexact, is_key
from jaxscope.engine.ir.structure import Leaf
from jaxscope.engine.jax_internals import jaxprs

_TYPES = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")
_ON_BITS = ("bitcast_convert_type", "nextafter", "select_and_gather_add", "rng_uniform")
_SCATTERS = {
    f"scatter{end}": getattr(lax, f"scatter{end}".replace("-", "_"))
    for mark in "-_"
    for end in ("", *(mark + name for name in ("add", "sub", "mul", "min", "max")))
}


def widened(x: Any) -> Any:
    return jnp.asarray(x).astype(_wide(x.dtype)) if _is_inexact(x) else x


def stays_narrow(op: Op) -> bool:
    """Whether it has code of its own, which was traced for the types that it had."""
    has_code = not isinstance(op.structure, Leaf) or any(jaxprs.in_params(op.params))
    has_floats = any(_is_inexact(x.aval) for x in op.inputs)
    return has_code and has_floats and op.name not in _SCATTERS and not op.bodies


def apply(op: Op, inputs: list[Any]) -> list[Any]:
    # A sampler that is given wider parameters would draw more bits, and so other numbers.
    if op.name in _ON_BITS or stays_narrow(op) or any(is_key(x.aval) for x in op.inputs):
        narrow = [
            x.astype(a.aval.dtype) if _is_inexact(x) else x for x, a in zip(inputs, op.inputs)
        ]
        return rewrite.apply(op, narrow)
    if op.name in _SCATTERS:
        return [_SCATTERS[op.name](*inputs, op.params["dimension_numbers"], mode=op.params["mode"])]
    types = {name: op.params[name] for name in _TYPES if op.params.get(name) is not None}
    wide = {name: _wide(kind) for name, kind in types.items() if jnp.issubdtype(kind, np.inexact)}
    exact = dict.fromkeys(op.params.keys() & {"precision"})
    return rewrite.apply(replace(op, params={**op.params, **wide, **exact}), inputs)


def _wide(dtype: Any) -> np.dtype:
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, np.complexfloating) else np.float64)


def _is_inexact(typed: Any) -> bool:
    return hasattr(typed, "dtype") and is_inexact(typed)
