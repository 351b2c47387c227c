"""How each primitive holds jaxprs. Supporting another is one entry in `STRUCTURES`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxscope.engine.jax_internals import jaxprs, kernels


@dataclass(frozen=True)
class Call:
    """It runs `jaxpr` once, on the operands at these positions."""

    jaxpr: Any
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Branch:
    """Its first operand chooses which of `jaxprs` is given the others."""

    jaxprs: tuple[Any, ...]


@dataclass(frozen=True)
class Loop:
    """Its operands are the constants of `test`, those of `body`, the carry, and what is scanned."""

    body: Any
    test: Any | None
    test_consts: int
    consts: int
    carry: int
    length: int | None = None
    """None if `test` decides."""
    reverse: bool = False


@dataclass(frozen=True)
class Map:
    """Each device runs `jaxpr` on its own shard."""

    jaxpr: Any


@dataclass(frozen=True)
class Kernel:
    """It runs whole. `interpreted` traces ordinary equations that compute the same."""

    interpreted: Callable[[], Any]


@dataclass(frozen=True)
class Leaf:
    """One operation. A jaxpr among its parameters, as a reduction's, only says which."""


@dataclass(frozen=True)
class Opaque:
    """It runs code that cannot be entered."""


Structure = Call | Branch | Loop | Map | Kernel | Leaf | Opaque

_LIBRARIES = ("equinox.", "lineax.")


def structure(eqn: Any) -> Structure:
    if rule := STRUCTURES.get(eqn.primitive.name):
        return rule(eqn)
    if getattr(eqn.primitive.impl, "__module__", "").startswith(_LIBRARIES):
        return _expansion(eqn)
    return Opaque() if jaxprs.holds_jaxpr(eqn) else Leaf()


def _call(eqn: Any) -> Structure:
    for value in eqn.params.values():
        if jaxprs.is_jaxpr(value):
            body, _ = jaxprs.opened(value)
            if (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars)):
                return Call(value, tuple(range(len(eqn.invars))))
    return Opaque()


def _linear_solve(eqn: Any) -> Structure:
    jaxpr, operands = jaxprs.solve_of(eqn.params, range(len(eqn.invars)))
    return Call(jaxpr, tuple(operands))


def _scan(eqn: Any) -> Structure:
    p = eqn.params
    return Loop(p["jaxpr"], None, 0, *jaxprs.scan_arity(p), p["length"], p["reverse"])


def _while(eqn: Any) -> Structure:
    p = eqn.params
    consts = p["cond_nconsts"], p["body_nconsts"]
    return Loop(p["body_jaxpr"], p["cond_jaxpr"], *consts, len(eqn.outvars))


def _expansion(eqn: Any) -> Structure:
    """A library's own primitive, such as Equinox's or Lineax's, in terms of JAX's."""
    primitive = eqn.primitive
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    try:
        jaxpr = jax.make_jaxpr(lambda *args: primitive.impl(*args, **eqn.params))(*shapes)
    except Exception:
        return Opaque()
    is_circular = any(inner.primitive is primitive for inner in jaxprs.walk(jaxpr))
    if is_circular or len(jaxpr.out_avals) != len(eqn.outvars):
        return Opaque()
    return Call(jaxpr, tuple(range(len(eqn.invars))))


_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "remat_opt"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"),
    *("linear_call", "composite", "custom_partitioning", "compute_on", "xla_metadata_call"),
)
_COMBINING = (
    *("reduce", "reduce_window", "select_and_scatter", "scatter", "scatter-add", "scatter-sub"),
    *("scatter-mul", "scatter-min", "scatter-max", "scatter_add", "scatter_sub", "scatter_mul"),
    *("scatter_min", "scatter_max"),
)

STRUCTURES: dict[str, Callable[[Any], Structure]] = {
    **dict.fromkeys(_CALLS, _call),
    "custom_linear_solve": _linear_solve,
    "cond": lambda eqn: Branch(tuple(eqn.params["branches"])),
    "scan": _scan,
    "while": _while,
    "shard_map": lambda eqn: Map(eqn.params["jaxpr"]),
    "xla_pmap": lambda eqn: Map(eqn.params["call_jaxpr"]),
    "pallas_call": lambda eqn: Kernel(partial(kernels.interpreted, eqn)),
    **dict.fromkeys(_COMBINING, lambda eqn: Leaf()),
    **dict.fromkeys(
        ("call_exported", "call_tf", "ffi_call", "call_hi_primitive"), lambda eqn: Opaque()
    ),
}
