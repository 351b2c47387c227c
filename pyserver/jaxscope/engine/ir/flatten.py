"""From a jaxpr to a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.compat import jaxprs, tap_primitives
from jaxscope.engine.ir import shards
from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.program import (
    CALLBACK,
    OBSERVATION,
    Atom,
    CannotExamine,
    Const,
    Op,
    Program,
    Var,
)

MAX_OPS = 500_000

_CALLS = {
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "remat_opt"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"),
    *("linear_call", "composite", "custom_partitioning", "compute_on", "xla_metadata_call"),
}
_IDENTITIES = {
    *(tap_primitives.PROBE, "name", "copy", "stop_gradient", "optimization_barrier", "stage"),
    *("sharding_constraint", "layout_constraint", "reshard", "relayout", "mesh_cast", "device_put"),
    *("pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast"),
    *("nondifferentiable", "nondifferentiable_backward", "nontraceable", "nonbatchable"),
}
_CALLBACKS = {"pure_callback", "io_callback", "buffer_callback", "debug_callback", "debug_print"}
_PRIMITIVE_LIBRARIES = ("equinox.", "lineax.")
_CHECKS = {"check", "inspect_sharding"}
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}

_Test = Callable[[Any], bool]


def flatten(
    jaxpr: Any,
    copies: Mapping[int, Any] | None = None,
    is_whole: _Test = lambda eqn: False,
    place: Place | None = None,
) -> Program:
    """Call this inside `isolation.ours()`. `copies` stand in for constants, by their ids.

    An equation that `is_whole` stays as it is, as one op. `place` is that of the jaxpr's caller.
    """
    names = getattr(jaxprs.opened(jaxpr)[0].debug_info, "arg_names", None) or ()
    program = _Flattener(copies or {}, is_whole).program(jaxprs.without_refs(jaxpr), place)
    for var, name in zip(program.inputs, names):
        var.name = name
    return program


class _Flattener:
    def __init__(self, copies: Mapping[int, Any], is_whole: _Test) -> None:
        self._copies, self._is_whole, self._count = copies, is_whole, 0

    def program(self, jaxpr: Any, place: Place | None, outer: Sequence[Atom] = ()) -> Program:
        program = Program([Var(v.aval) for v in jaxprs.opened(jaxpr)[0].invars])
        for var, source in zip(program.inputs, outer):
            var.outer = source
        program.outputs = self._inline(program, jaxpr, program.inputs, place)
        return program

    def _inline(
        self, program: Program, jaxpr: Any, inputs: Sequence[Atom], parent: Place | None
    ) -> list[Atom]:
        body, consts = jaxprs.opened(jaxpr)
        atoms: dict[Any, Atom] = dict(zip(body.invars, inputs))
        atoms.update(
            (v, Const(v.aval, _on_one_device(self._copies.get(id(c), c))))
            for v, c in zip(body.constvars, consts)
        )

        def read(v: Any) -> Atom:
            return Const(v.aval, _typed(v)) if isinstance(v, jaxprs.Literal) else atoms[v]

        gradients: dict[Any, Op] = {}
        for eqn in body.eqns:
            self._count += 1
            if self._count > MAX_OPS:
                raise CannotExamine(f"it has more than {MAX_OPS:,} equations")
            call = eqn.params["name"] if eqn.primitive.name in ("jit", "pjit") else None
            place = Place.of(eqn.source_info, parent, call)
            operands = [read(v) for v in eqn.invars]
            if eqn.primitive is not tap_primitives.observe_p:
                atoms.update(zip(eqn.outvars, self._add(program, eqn, operands, place)))
                continue
            transposition = eqn.params["transposition"]
            for tap in eqn.params["taps"]:
                op = gradients.get((tap, transposition))
                if op is None:
                    params = {"tap": tap, "is_gradient": bool(transposition), "lanes": []}
                    op = Op(OBSERVATION, None, params, [], [], place)
                    if transposition:
                        gradients[tap, transposition] = op
                    else:
                        program.ops.append(op)
                op.inputs += operands
                op.params["lanes"].append(eqn.params["lanes"])
        # A gradient is whole only when all of its terms have been computed.
        program.ops += gradients.values()
        return [read(v) for v in body.outvars]

    def _add(self, program: Program, eqn: Any, operands: list[Atom], place: Place) -> list[Atom]:
        name, params = eqn.primitive.name, eqn.params
        if self._is_whole(eqn):
            op = Op(name, eqn.primitive, params, operands, [], place, context=eqn.ctx)
            op.outputs = [Var(v.aval, op) for v in eqn.outvars]
            program.ops.append(op)
            return list(op.outputs)
        if name in _IDENTITIES and len(operands) == len(eqn.outvars):
            return operands
        if name in _CALLS and (callee := _callee(eqn)):
            return self._inline(program, callee, operands, place)
        if name == "custom_linear_solve":
            return self._inline(program, *jaxprs.solve_of(params, operands), place)
        if name in shards.MAPS:
            body = self.program(params.get("jaxpr") or params["call_jaxpr"], place)
            emulation = shards.emulate(name, params, body, [atom.aval for atom in operands])
            return self._inline(program, emulation, operands, place)
        if expansion := _expansion(eqn):
            return self._inline(program, expansion, operands, place)
        if not eqn.outvars or name in _CHECKS:
            return []
        op = Op(name, eqn.primitive, _unsharded(params), operands, [], place, context=eqn.ctx)
        op.outputs = [Var(v.aval, op) for v in eqn.outvars]
        if name == "cond":
            op.bodies = tuple(self.program(b, place, operands[1:]) for b in params["branches"])
        elif name in _BODIES:
            given = {"jaxpr": operands, "body_jaxpr": operands[params.get("cond_nconsts", 0) :]}
            op.bodies = tuple(
                self.program(params[key], place, given.get(key, ())) for key in _BODIES[name]
            )
            _link_carry(op)
        elif _reaches_host(eqn):
            op.name = CALLBACK
        program.ops.append(op)
        return list(op.outputs)


def _link_carry(loop: Op) -> None:
    body, first = loop.bodies[-1], 0
    if loop.name == "scan":
        start, count = jaxprs.scan_arity(loop.params)
        first = loop.params["length"] - 1 if loop.params["reverse"] else 0
    else:
        start, count = loop.params["body_nconsts"], len(loop.outputs)
    for var, result in zip(body.inputs[start : start + count], body.outputs):
        var.carried = result, first


def _callee(eqn: Any) -> Any | None:
    for value in eqn.params.values():
        if jaxprs.is_jaxpr(value):
            body, _ = jaxprs.opened(value)
            if (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars)):
                return value
    return None


def _expansion(eqn: Any) -> Any | None:
    """A library's own primitive, such as Equinox's or Lineax's, in terms of JAX's."""
    primitive = eqn.primitive
    if not getattr(primitive.impl, "__module__", "").startswith(_PRIMITIVE_LIBRARIES):
        return None
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    try:
        jaxpr = jax.make_jaxpr(lambda *args: primitive.impl(*args, **eqn.params))(*shapes)
    except Exception:
        return None
    is_circular = any(inner.primitive is primitive for inner in jaxprs.walk(jaxpr))
    return None if is_circular or len(jaxpr.out_avals) != len(eqn.outvars) else jaxpr


def _reaches_host(eqn: Any) -> bool:
    nested = (e for p in eqn.params.values() if jaxprs.is_jaxpr(p) for e in jaxprs.walk(p))
    return any(
        e.primitive.name in _CALLBACKS or e.params.get("has_side_effect") for e in (eqn, *nested)
    )


def _unsharded(params: Any) -> Any:
    sharded = [key for key in ("sharding", "out_sharding") if params.get(key) is not None]
    return {**params, **dict.fromkeys(sharded)} if sharded else params


def _typed(literal: Any) -> Any:
    return np.asarray(literal.val, literal.aval.dtype)


def _on_one_device(constant: Any) -> Any:
    if not isinstance(constant, jax.Array):
        return constant
    if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return jaxprs.as_argument(np.asarray(jaxprs.buffers(constant)[0]), constant)
    return np.asarray(constant)
