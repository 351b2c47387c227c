"""A derivative that divides by the gap between two eigenvalues, when that gap is only rounding."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import Op
from jaxscope.engine.ir.roundings import digits, epsilon
from jaxscope.engine.ir.trials import Hit
from jaxscope.model.spelling import spell_number

_KEPT_ROUNDINGS = 10


def is_differentiated(op: Op) -> bool:
    if op.name not in ("eigh", "svd") or len(op.outputs) < 2:
        return False
    values = op.outputs[_position(op)].aval
    has_gaps = values.size and values.shape[-1] > 1
    return bool(has_gaps) and phase_of(op.place.full_stack, op.name).differentiated


def _position(op: Op) -> int:
    """Of the values among its results."""
    return min(range(len(op.outputs)), key=lambda n: op.outputs[n].aval.ndim)


def _rounding(values: jax.Array) -> jax.Array:
    return epsilon(values.dtype) * jnp.abs(values).max(-1, keepdims=True)


def facts(op: Op, outputs: list[Any]) -> list[Any]:
    """A gap of exactly 0 gives a NaN, which is followed as any other is."""
    values = outputs[_position(op)]
    gaps = jnp.abs(jnp.diff(values))
    is_noise = (gaps > 0) & (gaps < _KEPT_ROUNDINGS * _rounding(values))
    return [is_noise.sum(), jnp.where(is_noise, gaps, 0).max(), jnp.abs(values).max()]


def rounded_otherwise(op: Op, outputs: list[Any], shift: Any) -> list[Any]:
    position = _position(op)
    values = outputs[position]
    spread = jnp.sign(shift) * _rounding(values) * (jnp.arange(values.shape[-1]) % 2)
    return [*outputs[:position], values + spread.astype(values.dtype), *outputs[position + 1 :]]


def describe(op: Op, hit: Hit) -> dict[str, Any]:
    (_, gap, largest), dtype = hit.facts, op.outputs[_position(op)].aval.dtype
    kind = "eigenvalues" if op.name == "eigh" else "singular values"
    return {
        "message": f"the derivative of `{op.name}` divides by a gap that has lost all of {dtype}'s "
        f"{digits(dtype)} digits: two {kind} differ by {spell_number(gap)}, beside one of "
        f"{spell_number(largest)}",
        "label": f"two {kind} are equal but for rounding",
        "help": f"their vectors are arbitrary: use only the {kind}, or only the vectors of those "
        "that stand apart, or a formula that needs no decomposition",
    }
