"""Which ops can wrap, and what they would have given."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.program import Op, Program, is_integer
from jaxscope.engine.ir.trials import Hit, shifted

ARITHMETIC = (
    *("add", "sub", "mul", "neg", "integer_pow", "square", "dot_general"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "reduce_window_sum", "scatter-add"),
)


def may_wrap(op: Op) -> bool:
    if op.name not in (*ARITHMETIC, "convert_element_type") or not op.outputs[0].aval.size:
        return False
    old, new = op.inputs[0].aval, op.outputs[0].aval
    if not (is_integer(old) and is_integer(new)):
        return False
    if op.name in ARITHMETIC:
        return not (op.name == "mul" and is_word(new))
    before, after = jnp.iinfo(old.dtype), jnp.iinfo(new.dtype)
    is_narrower = before.min < after.min or before.max > after.max
    return is_narrower and (after.bits < 32 or after.bits < before.bits)


def is_word(aval: Any) -> bool:
    """Whether it has a type that is chosen for its bits."""
    return aval.dtype in (np.uint32, np.uint64)


def true_value(op: Op, inputs: list[Any]) -> jax.Array:
    floats = [
        x if op.name == "scatter-add" and position == 1 else jnp.asarray(x).astype(np.float32)
        for position, x in enumerate(inputs)
    ]
    if op.name == "scatter-add":
        operand, indices, updates = floats
        numbers = op.params["dimension_numbers"]
        return jax.lax.scatter_add(operand, indices, updates, numbers, mode=op.params["mode"])
    types = op.params.keys() & {"new_dtype", "preferred_element_type", "out_dtype"}
    params = {**op.params, **dict.fromkeys(types, np.dtype(np.float32))}
    return rewrite.apply(replace(op, params=params), floats)[0]


def has_wrapped(true: jax.Array, result: Any) -> jax.Array:
    """It is then off by a multiple of its type's range, which no rounding comes near."""
    half_range = 2.0 ** (jnp.iinfo(result.dtype).bits - 1)
    return jnp.abs(true - result.astype(np.float32)) > half_range


def describe(op: Op, hit: Hit, program: Program) -> dict[str, Any]:
    (count, rounded, wrapped), aval, flow = hit.facts, op.outputs[0].aval, Flow.of(program)
    span = 2 ** jnp.iinfo(aval.dtype).bits
    is_exact = abs(rounded) < span * 2**16
    true = (
        f"{wrapped + round((rounded - wrapped) / span) * span:,}" if is_exact else f"{rounded:.3g}"
    )
    name = flow.name_of(op.outputs)
    among = f", in {count:,} of {aval.size:,} elements" * (aval.size > 1)
    wider = "a float, or in int64 with `jax_enable_x64`" if span > 2**16 else "int32 or a float"
    return {
        "message": f"{f'`{name}`' if name else 'an integer'} wrapped: {true} does not fit "
        f"{aval.dtype}, and became {wrapped:,}{among}",
        "label": f"wraps {aval.dtype}",
        "help": f"compute it in {wider}",
    }


class Unwrapped:
    least_change = 0.0

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        true = true_value(op, inputs)
        mask = has_wrapped(true, outputs[0])
        worst = jnp.argmax(jnp.where(mask, jnp.abs(true), -1))
        return [mask.sum(), true.ravel()[worst], outputs[0].ravel()[worst]]

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        """It saturates, or else is only shifted, so that a comparison notices as a sum does."""
        (y,), true = outputs, true_value(op, inputs)
        other = jnp.where(shift == 1, true.astype(y.dtype), shifted(y, shift))
        return [jnp.where(has_wrapped(true, y), other, y)]
