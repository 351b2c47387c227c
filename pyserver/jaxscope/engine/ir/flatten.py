"""From a jaxpr to a `Program`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import shards
from jaxscope.engine.ir.places import InLoop, Place
from jaxscope.engine.ir.program import (
    CALLBACK,
    CONSTRAINT,
    OBSERVATION,
    STAND_IN,
    Atom,
    CannotExamine,
    Const,
    Op,
    Program,
    Var,
    is_small,
    shape_dtype,
    shaped,
)
from jaxscope.engine.ir.structure import (
    Branch,
    Call,
    Kernel,
    Loop,
    Map,
    Opaque,
    Structure,
    structure,
)
from jaxscope.engine.jax_internals import aliases, callbacks, jaxprs, name_stacks, tap_primitives
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn, Literal

MAX_OPS = 500_000

_IDENTITIES = {
    *(tap_primitives.PROBE, "name", "copy", "stop_gradient", "optimization_barrier", "stage"),
    *("sharding_constraint", "layout_constraint", "reshard", "relayout", "mesh_cast", "device_put"),
    *("pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast"),
    *("nondifferentiable", "nondifferentiable_backward", "nontraceable", "nonbatchable"),
}
_CHECKS = {"check", "inspect_sharding"}
_CONSTRAINTS = {"sharding_constraint": "sharding", "reshard": "dst_sharding"}

_LIBRARIES = ("equinox.", "lineax.")

_Test = Callable[[JaxprEqn], bool]


def flatten(
    jaxpr: Jaxpr,
    copies: Mapping[int, Any] | None = None,
    is_whole: _Test = lambda eqn: False,
    place: Place | None = None,
    keeps_shardings: bool = False,
    keeps_prints: bool = False,
) -> Program:
    """Call this inside `isolation.ours()`. `copies` stand in for constants, by their ids.

    An equation that `is_whole` stays as it is, as one op. `place` is that of the jaxpr's caller.
    A program that `keeps_prints` has callbacks with no results, and is only fit to be traced again.
    """
    names = getattr(jaxprs.opened(jaxpr)[0].debug_info, "arg_names", None) or ()
    flattener = _Flattener(copies or {}, is_whole, keeps_shardings, keeps_prints)
    program = flattener.program(jaxprs.without_refs(jaxpr), place)
    for var, name in zip(program.inputs, names):
        var.name = name
    return program


class _Flattener:
    def __init__(
        self, copies: Mapping[int, Any], is_whole: _Test, keeps_shardings: bool, keeps_prints: bool
    ) -> None:
        self._keeps_prints = keeps_prints
        self._copies, self._is_whole, self._count = copies, is_whole, 0
        self._keeps_shardings, self._is_in_map = keeps_shardings, False

    def program(self, jaxpr: Jaxpr, place: Place | None, outer: Sequence[Atom] = ()) -> Program:
        program = Program([Var(v.aval) for v in jaxprs.opened(jaxpr)[0].invars])
        for var, source in zip(program.inputs, outer):
            var.outer = source
        program.outputs = self._inline(program, jaxpr, program.inputs, place)
        return program

    def _inline(
        self, program: Program, jaxpr: Jaxpr, inputs: Sequence[Atom], parent: Place | None
    ) -> list[Atom]:
        body, consts = jaxprs.opened(jaxpr)
        atoms: dict[Any, Atom] = dict(zip(body.invars, inputs))
        atoms.update(
            (v, Const(v.aval, _small_on_host(self._copies.get(id(c), c))))
            for v, c in zip(body.constvars, consts)
        )

        def read(v: Any) -> Atom:
            return Const(v.aval, _typed(v)) if isinstance(v, Literal) else atoms[v]

        gradients: dict[Any, Op] = {}
        for eqn in body.eqns:
            self._count += 1
            if self._count > MAX_OPS:
                raise CannotExamine(f"it has more than {MAX_OPS:,} equations")
            kind = structure(eqn)
            call = kind.name if isinstance(kind, Call) else None
            operands = [read(v) for v in eqn.invars]
            if call and call.startswith(STAND_IN):
                place = Place.of(eqn.source_info, parent)
                op = Op(call.removeprefix(STAND_IN), eqn.primitive, eqn.params, operands, [], place)
                op.structure, op.is_stand_in = Opaque(), True
                atoms.update(zip(eqn.outvars, _append(program, op, eqn)))
                continue
            place = Place.of(eqn.source_info, parent, call)
            if eqn.primitive is not tap_primitives.observe_p:
                atoms.update(zip(eqn.outvars, self._add(program, eqn, kind, operands, place)))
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

    def _add(
        self, program: Program, eqn: JaxprEqn, kind: Structure, operands: list[Atom], place: Place
    ) -> list[Atom]:
        name, params = eqn.primitive.name, eqn.params
        op = Op(name, eqn.primitive, params, operands, [], place, context=eqn.ctx)
        if self._is_whole(eqn):
            op.structure = _expansion(eqn) or kind
            return _append(program, op, eqn)
        if name in _CONSTRAINTS:
            return [self._constrain(program, operands[0], params[_CONSTRAINTS[name]], place)]
        if name in _IDENTITIES and len(operands) == len(eqn.outvars):
            return operands
        op.params, op.structure = _unsharded(params), _expansion(eqn) or kind
        match op.structure:
            case Call(jaxpr, positions):
                place.enter = partial(name_stacks.inside_call, eqn=eqn, jitted=place.call)
                return self._inline(program, jaxpr, [operands[i] for i in positions], place)
            case Map(jaxpr):
                return self._map(program, op, jaxpr)
            case Kernel(interpreted) if self._is_in_map:
                # XLA cannot split a kernel over devices, as it can the equations that stand for it.
                return self._inline(program, interpreted(), operands, place)
            case _ if name in _CHECKS or not (eqn.outvars or self._is_kept_print(op)):
                return []
            case Branch(branches):
                places = [copy.copy(place) for _ in branches]
                for index, each in enumerate(places):
                    each.enter = partial(name_stacks.inside_branch, index=index)
                op.bodies = tuple(
                    self.program(*pair, operands[1:]) for pair in zip(branches, places)
                )
            case Loop() as loop:
                self._add_bodies(op, loop)
            case _ if _reaches_host(eqn):
                op.name = CALLBACK
        results = _append(program, op, eqn)
        if op.params is params:
            return results
        return [self._constrain(program, var, var.aval.sharding, place) for var in results]

    def _is_kept_print(self, op: Op) -> bool:
        has_body = isinstance(op.structure, Branch | Loop)
        return self._keeps_prints and (has_body or op.name in callbacks.ALL)

    def _add_bodies(self, op: Op, loop: Loop) -> None:
        op.place.loop = InLoop(length=loop.length)
        op.place.enter = partial(name_stacks.inside_loop_body, has_test=loop.test is not None)
        body = self.program(loop.body, op.place, op.inputs[loop.test_consts :])
        op.bodies = (self.program(loop.test, op.place), body) if loop.test else (body,)
        first = loop.length - 1 if loop.reverse and loop.length else 0
        for var, result in zip(body.inputs[loop.consts :][: loop.carry], body.outputs):
            var.carried = result, first

    def _map(self, program: Program, op: Op, jaxpr: Jaxpr) -> list[Atom]:
        def constrained(atoms: list[Atom], specs: str) -> list[Atom]:
            pairs = zip(atoms, shards.shardings(op.params, specs) or [None] * len(atoms))
            return [self._constrain(program, *pair, op.place) for pair in pairs]

        operands = constrained(op.inputs, "in_specs")
        was_in_map, self._is_in_map = self._is_in_map, True
        body = self.program(jaxpr, op.place)
        emulation = shards.emulate(op.name, op.params, body, [atom.aval for atom in operands])
        results = self._inline(program, emulation, operands, op.place)
        self._is_in_map = was_in_map
        return constrained(results, "out_specs")

    def _constrain(self, program: Program, atom: Atom, sharding: Any, place: Place) -> Atom:
        is_named = isinstance(sharding, jax.sharding.NamedSharding)
        if not (self._keeps_shardings and is_named and atom.aval.shape) or self._is_in_map:
            return atom
        op = Op(CONSTRAINT, None, {"sharding": sharding}, [atom], [], place)
        op.outputs = [Var(atom.aval, op)]
        program.ops.append(op)
        return op.outputs[0]


def _expansion(eqn: JaxprEqn) -> Structure | None:
    """A library's own primitive, such as Equinox's or Lineax's, in terms of JAX's."""
    primitive = eqn.primitive
    if not getattr(primitive.impl, "__module__", "").startswith(_LIBRARIES):
        return None
    shapes = [shape_dtype(v.aval) for v in eqn.invars]
    try:
        jaxpr = jax.make_jaxpr(lambda *args: primitive.impl(*args, **eqn.params))(*shapes)
    except Exception:
        return Opaque()
    is_circular = any(inner.primitive is primitive for inner in jaxprs.walk(jaxpr))
    if is_circular or len(jaxpr.out_avals) != len(eqn.outvars):
        return Opaque()
    return Call(jaxpr, tuple(range(len(eqn.invars))))


def _append(program: Program, op: Op, eqn: JaxprEqn) -> list[Atom]:
    op.outputs = [Var(v.aval, op) for v in eqn.outvars]
    program.ops.append(op)
    return list(op.outputs)


def _reaches_host(eqn: JaxprEqn) -> bool:
    nested = (e for p in eqn.params.values() if jaxprs.is_jaxpr(p) for e in jaxprs.walk(p))
    return any(
        e.primitive.name in callbacks.ALL or e.params.get("has_side_effect") for e in (eqn, *nested)
    )


def _unsharded(params: Any) -> Any:
    sharded = [key for key in ("sharding", "out_sharding") if params.get(key) is not None]
    return {**params, **dict.fromkeys(sharded)} if sharded else params


def _typed(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, shaped(literal).dtype)


def _small_on_host(constant: Any) -> Any:
    """On the host, it goes with arguments on any device."""
    if not isinstance(constant, jax.Array) or not is_small(constant):
        return constant
    if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return jaxprs.as_argument(aliases.read(jaxprs.buffers(constant)[0]), constant)
    return aliases.read(constant)
