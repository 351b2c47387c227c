"""Which arrays have a gradient, and which ops a partial, as far as is known without running."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.rules import CUSTOM
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program, is_inexact
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.nans import flow

_CONSTANT = frozenset({"stop_gradient", "nondifferentiable", "floor", "ceil", "round", "sign"})
_WHOLE = CUSTOM | _CONSTANT | {"copy", "pure_callback"}

_ELEMENTWISE = flow.ELEMENTWISE | {"select_n", "copy", "stop_gradient"}
_ELEMENTWISE_IN_A_CALL = _ELEMENTWISE | {
    *("jit", "pjit", "custom_jvp_call", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
    *("is_finite", "pvary"),
}

Cotangents = list[Any | None]
"""None is a zero that is known without computing it, and that therefore meets no infinity."""


def is_whole(eqn: Any) -> bool:
    """Whether flattening must leave it as it is, or else lose its derivative."""
    return eqn.primitive.name in _WHOLE


def is_elementwise(op: Op) -> bool:
    if op.name != "custom_jvp_call":
        return op.name in _ELEMENTWISE
    return len(op.outputs) == 1 and all(
        eqn.primitive.name in _ELEMENTWISE_IN_A_CALL
        or not eqn.outvars
        or not any(v.aval.shape for v in eqn.invars)
        for eqn in jaxprs.walk(op.params["call_jaxpr"])
    )


def loop_arity(op: Op) -> tuple[int, int, int]:
    """How many of a loop's operands its body is not given, are constant, and are carried."""
    if op.name == "scan":
        return 0, *jaxprs.scan_arity(op.params)
    return op.params["cond_nconsts"], op.params["body_nconsts"], len(op.outputs)


def activate(program: Program, inputs: Iterable[Atom], active: set[Atom]) -> None:
    """Add `inputs` to `active`, with all that depends on them in a way that has a derivative."""
    active.update(inputs)
    for op in program.ops:
        if op.name == OBSERVATION or op.name in _CONSTANT or active.isdisjoint(op.inputs):
            continue
        if not op.bodies:
            active.update(var for var in op.outputs if is_inexact(var.aval))
            continue
        skipped, consts, carried = (1, 0, 0) if op.name == "cond" else loop_arity(op)
        for body in op.bodies if op.name == "cond" else op.bodies[-1:]:
            fresh = [v for v, atom in zip(body.inputs, op.inputs[skipped:]) if atom in active]
            while fresh:
                activate(body, fresh, active)
                carries = zip(body.inputs[consts : consts + carried], body.outputs)
                fresh = [var for var, result in carries if result in active and var not in active]
            carries = [*body.inputs[consts : consts + carried], *[None] * len(op.outputs)]
            for var, result, carry in zip(op.outputs, body.outputs, carries):
                if result in active or carry in active:
                    active.add(var)


def carries_with_cotangents(op: Op, entering: Cotangents, active: set[Atom]) -> list[bool]:
    """JAX gives these an array as their cotangent, even where it is known to be zero."""
    body, (_, n_consts, n_carry) = op.bodies[-1], loop_arity(op)
    carries = body.inputs[n_consts : n_consts + n_carry]
    needed = {y for y, cotangent in zip(body.outputs, entering) if cotangent is not None}
    if not needed:
        return [False] * n_carry
    needed.update(var for var, cotangent in zip(carries, entering) if cotangent is not None)
    count = 0
    while count < (count := len(needed)):
        needed.update(y for var, y in zip(carries, body.outputs) if var in needed)
        for inner in reversed(body.ops):
            if any(var in needed and var in active for var in inner.outputs):
                needed.update(inner.inputs)
    return [var in active and (var in needed or not _drops_idle_carries()) for var in carries]


@functools.cache
def _drops_idle_carries() -> bool:
    """Whether a carry that leads nowhere has no cotangent. That changed between versions."""

    def example(x: Any) -> Any:
        return jax.lax.scan(lambda c, _: ((c[0] * x, jnp.sqrt(c[0])), None), (x, x), length=2)[0][0]

    return bool(np.isfinite(jax.jit(jax.grad(example))(0.0)))
