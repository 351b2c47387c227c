"""Making equations and jaxprs, whose parameters are spelt differently in each JAX."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import core, sharding_impls
from jax.sharding import PartitionSpec

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import (
    AbstractValue,
    Atom,
    ClosedJaxpr,
    Effect,
    Jaxpr,
    JaxprEqn,
    Params,
    Primitive,
    Var,
)

_UNSPECIFIED = sharding_impls.UNSPECIFIED  # pyright: ignore[reportPrivateImportUsage]
_ON_DEVICE = getattr(getattr(core, "MemorySpace", None), "Device", None)
# What a call's parameters say of an added operand, and of an added result.
_PER_OPERAND = {
    "in_shardings": _UNSPECIFIED,
    "in_layouts": None,
    "donated_invars": False,
    "in_specs": PartitionSpec(),
    "prevent_cse": False,
    "exclude_mask": False,
}
_PER_RESULT = {
    "out_shardings": _UNSPECIFIED,
    "out_layouts": None,
    "out_specs": PartitionSpec(),
    "out_memory_spaces": _ON_DEVICE,
}


def like(atom: Atom) -> Var:
    return Var(atom.aval)


def unused(aval: AbstractValue) -> Var:
    return core.DropVar(aval)


def equation(
    primitive: Primitive,
    invars: Sequence[Atom],
    outvars: Sequence[Var],
    params: Params,
    effects: Iterable[Effect] = (),
) -> JaxprEqn:
    return core.new_jaxpr_eqn(list(invars), list(outvars), primitive, dict(params), set(effects))


def call(jaxpr: Jaxpr, invars: Sequence[Atom], outvars: Sequence[Var]) -> JaxprEqn:
    """`jaxpr` has no effects."""
    primitive = getattr(core, "closed_call_p", None) or getattr(core, "eval_jaxpr_p")  # noqa: B009
    return equation(primitive, invars, outvars, {"call_jaxpr": jaxpr})


def with_signature(
    jaxpr: Jaxpr, invars: Sequence[Var], eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]
) -> Jaxpr:
    """It keeps the constants of `jaxpr`, and loses the names of its arguments and results."""
    body, consts = jaxprs.opened(jaxpr)
    info = body.debug_info._replace(
        arg_names=("",) * len(invars), result_paths=("",) * len(outvars)
    )
    new = body.replace(invars=list(invars), eqns=list(eqns), outvars=list(outvars), debug_info=info)
    return new if body is jaxpr else _closed(new, consts)


def _closed(body: Jaxpr, consts: Sequence[object]) -> Jaxpr:
    make: Any = ClosedJaxpr
    return make(body, consts)


def _as_closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else _closed(jaxpr, ())


def widened_call(params: Params, operands: int, results: int) -> dict[str, Any]:
    """The parameters of a call or a `shard_map` that gains some last operands and results."""
    widened = dict(params)
    for defaults, count in ((_PER_OPERAND, operands), (_PER_RESULT, results)):
        for name, default in defaults.items():
            if isinstance(params.get(name), tuple | list):
                widened[name] = (*params[name], *[default] * count)
    return widened


def as_while(eqn: JaxprEqn, test: Jaxpr, body: Jaxpr, test_consts: int, consts: int) -> JaxprEqn:
    """`eqn` as JAX's own `while`, of these parts."""
    params = {
        **(eqn.params if eqn.primitive is lax.while_p else {}),
        "cond_jaxpr": _as_closed(test),
        "cond_nconsts": test_consts,
        "body_jaxpr": _as_closed(body),
        "body_nconsts": consts,
    }
    return eqn.replace(primitive=lax.while_p, params=params)


def as_scan(
    eqn: JaxprEqn, body: Jaxpr, consts: int, carry: int, length: int | None, reverse: bool
) -> JaxprEqn:
    """`eqn` as JAX's own `scan`, of these parts. If it was one, it is unrolled as it was."""
    params = dict(eqn.params if eqn.primitive is lax.scan_p else _default_scan_params())
    params.update(jaxpr=_as_closed(body), length=length, reverse=reverse)
    if "ft_in" in params:
        from jax._src import flattree  # pyright: ignore[reportAttributeAccessIssue]

        counts = consts, carry, len(eqn.invars) - consts - carry, len(eqn.outvars) - carry
        fixed, carried, xs, ys = map(flattree.nones, counts)
        params.update(
            ft_in=flattree.pack((fixed, carried, xs)), ft_out=flattree.pack((carried, ys))
        )
    else:
        params.update(num_consts=consts, num_carry=carry)
    if "linear" in params:
        # What was added lies between the old constants and the old carry, and is not linear.
        linear, start = eqn.params.get("linear", ()), eqn.params.get("num_consts", 0)
        added = (False,) * (len(eqn.invars) - len(linear))
        params["linear"] = (*linear[:start], *added, *linear[start:])
    return eqn.replace(primitive=lax.scan_p, params=params)


def _default_scan_params() -> Params:
    def loop(x: jax.Array) -> jax.Array:
        return lax.scan(lambda carry, _: (lax.sin(carry), None), x, length=2)[0]

    return next(e for e in jax.make_jaxpr(loop)(1.0).eqns if e.primitive is lax.scan_p).params
