"""How each primitive holds jaxprs. Supporting another is one entry in `STRUCTURES`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jaxscope.engine.jax_internals import jaxprs, kernels
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """It runs `jaxpr` once, on the operands at these positions."""

    jaxpr: Jaxpr
    operands: tuple[int, ...]
    name: str | None = None
    """Of the function, if it is a `jit`."""


@dataclass(frozen=True)
class Branch:
    """Its first operand chooses which of `jaxprs` is given the others."""

    jaxprs: tuple[Jaxpr, ...]
    platforms: tuple[tuple[str, ...] | None, ...] | None = None
    """If the platform chooses, those of each branch. None among them stands for any."""


@dataclass(frozen=True)
class Loop:
    """Its operands are the constants of `test`, those of `body`, the carry, and what is scanned.

    Its results are the carry, and then whatever else `body` returns, stacked.
    """

    body: Jaxpr
    test: Jaxpr | None
    test_consts: int
    consts: int
    carry: int
    length: int | None = None
    """None if `test` decides."""
    reverse: bool = False

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        first = self.test_consts
        second, third = first + self.consts, first + self.consts + self.carry
        given = list(operands)
        return given[:first], given[first:second], given[second:third], given[third:]


@dataclass(frozen=True)
class Map:
    """Each device runs `jaxpr` on its own shard."""

    jaxpr: Jaxpr


@dataclass(frozen=True)
class Kernel:
    """It runs whole. `interpreted` traces ordinary equations that compute the same."""

    interpreted: Callable[[], Jaxpr]


@dataclass(frozen=True)
class Leaf:
    """One operation. A jaxpr among its parameters, as a reduction's, only says which."""


@dataclass(frozen=True)
class Opaque:
    """It runs code that cannot be entered."""


Structure = Call | Branch | Loop | Map | Kernel | Leaf | Opaque


class Entry(NamedTuple):
    read: Callable[[JaxprEqn], Structure]
    traced_for: tuple[str, ...] = ()
    """The `debug_info.traced_for` of its bodies, if they can hold primitives of ours.

    The variables of any other body have no statistics.
    """


def structure(eqn: JaxprEqn) -> Structure:
    """A lookup. It never traces, so it may be asked on the program's thread."""
    if entry := STRUCTURES.get(eqn.primitive.name):
        return entry.read(eqn)
    return Opaque() if jaxprs.holds_jaxpr(eqn) else Leaf()


def takes_our_primitives(traced_for: str | None) -> bool:
    return any(traced_for in entry.traced_for for entry in STRUCTURES.values())


def runs_jaxprs(primitive: str) -> bool:
    """Whether it is a call, a branch, a loop or a map, for one who has no equation of it."""
    return primitive in STRUCTURES and primitive not in (*_COMBINING, *_OPAQUE, "pallas_call")


class Body(NamedTuple):
    jaxpr: Jaxpr
    operands: Sequence[int]
    """For each of its inputs, the position of the operand that gives it, whole or in parts."""


def bodies(eqn: JaxprEqn) -> list[Body]:
    """The jaxprs that it runs, but for a kernel's."""
    positions = range(len(eqn.invars))
    match structure(eqn):
        case Call(jaxpr, operands):
            return [Body(jaxpr, operands)]
        case Branch(branches):
            return [Body(jaxpr, positions[1:]) for jaxpr in branches]
        case Loop(body, test) as loop:
            test_consts, consts, carry, xs = loop.split(positions)
            tests = [] if test is None else [Body(test, [*test_consts, *carry])]
            return [*tests, Body(body, [*consts, *carry, *xs])]
        case Map(jaxpr):
            return [Body(jaxpr, positions)]
        case _:
            return []


def _call(eqn: JaxprEqn, name: str | None = None) -> Structure:
    for value in eqn.params.values():
        if jaxprs.is_jaxpr(value):
            body, _ = jaxprs.opened(value)
            if (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars)):
                return Call(value, tuple(range(len(eqn.invars))), name)
    return Opaque()


def _linear_solve(eqn: JaxprEqn) -> Structure:
    jaxpr, operands = jaxprs.solve_of(eqn.params, range(len(eqn.invars)))
    return Call(jaxpr, tuple(operands))


def _cond(eqn: JaxprEqn) -> Structure:
    return Branch(tuple(eqn.params["branches"]), eqn.params.get("branches_platforms"))


def scan(params: Mapping[str, Any]) -> Loop:
    consts, carry = jaxprs.scan_arity(params)
    return Loop(params["jaxpr"], None, 0, consts, carry, params["length"], params["reverse"])


def _while(eqn: JaxprEqn) -> Structure:
    p = eqn.params
    consts = p["cond_nconsts"], p["body_nconsts"]
    return Loop(p["body_jaxpr"], p["cond_jaxpr"], *consts, len(eqn.outvars))


_CALLS = (
    *("call", "closed_call", "core_call", "eval_jaxpr", "remat_opt", "program_order"),
    *("custom_vjp_call_jaxpr", "custom_vmap_call", "custom_dce_call"),
    *("linear_call", "composite", "custom_partitioning", "compute_on", "xla_metadata_call"),
)
_COMBINING = (
    *("reduce", "reduce_window", "select_and_scatter", "scatter", "scatter-add", "scatter-sub"),
    *("scatter-mul", "scatter-min", "scatter-max", "scatter_add", "scatter_sub", "scatter_mul"),
    *("scatter_min", "scatter_max"),
)
_OPAQUE = (
    *("call_exported", "call_tf", "ffi_call", "call_hi_primitive"),
    # Their jaxprs work on refs.
    *("run_state", "for", "core_map", "mpmd_map", "thunky.call_thunky_nested", "thunky.cond"),
    *("thunky.while", "thunky.async_start", "thunky.collective_group"),
    # They occur inside a kernel, which interpret mode takes apart.
    *("run_scoped", "parallel_loop", "emit_pipeline", "pipeline_body", "jaxpr_call"),
    # A backend makes one kernel of each.
    *("cudnn_fusion", "custom_fusion", "fusible", "fused_call"),
    # They stand in a jaxpr only while JAX transforms it.
    *("custom_transpose_call", "dce_sential"),
)

STRUCTURES: dict[str, Entry] = {
    **dict.fromkeys(("jit", "pjit"), Entry(lambda eqn: _call(eqn, eqn.params["name"]), ("jit",))),
    **dict.fromkeys(("remat2", "checkpoint"), Entry(_call, ("checkpoint / remat", "remat"))),
    "custom_jvp_call": Entry(_call, ("custom_jvp fun", "custom_jvp jvp")),
    "custom_vjp_call": Entry(_call, ("custom_vjp fun", "custom_vjp fwd", "custom_vjp bwd")),
    **dict.fromkeys(_CALLS, Entry(_call)),
    "custom_linear_solve": Entry(_linear_solve),
    "cond": Entry(_cond, ("cond", "switch")),
    "scan": Entry(lambda eqn: scan(eqn.params), ("scan", "fori_loop")),
    "while": Entry(_while, ("while_body", "while_cond")),
    "shard_map": Entry(lambda eqn: Map(eqn.params["jaxpr"]), ("shard_map",)),
    "xla_pmap": Entry(lambda eqn: Map(eqn.params["call_jaxpr"]), ("pmap",)),
    "pallas_call": Entry(lambda eqn: Kernel(partial(kernels.interpreted, eqn))),
    **dict.fromkeys(_COMBINING, Entry(lambda eqn: Leaf())),
    **dict.fromkeys(_OPAQUE, Entry(lambda eqn: Opaque())),
}
