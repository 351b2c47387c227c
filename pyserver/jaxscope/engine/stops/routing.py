"""Just before a program is compiled, joins its stops into one chain.

A vector of `Trigger`s, one for each route to a stop, passes through them all. That keeps them in
the order of the source, on any number of devices. It also lets the host, at one stop, switch others
on and off in the call that is running, which is what a step needs. Loops gain a counter on the way.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.ir import op_names, rebuild
from jaxscope.engine.ir.places import InLoop
from jaxscope.engine.ir.rebuild import Extension
from jaxscope.engine.ir.structure import Branch, Loop, Map, structure
from jaxscope.engine.jax_internals import building, jax_frames, jaxprs, name_stacks
from jaxscope.engine.jax_internals.core import (
    AbstractValue,
    Atom,
    Jaxpr,
    JaxprEqn,
    NameStackEntry,
    ShapedArray,
    Var,
)
from jaxscope.engine.jax_internals.effect_primitives import debug_effect
from jaxscope.engine.jax_internals.executions import Execution
from jaxscope.engine.jax_internals.host_calls import HostCall, compute_p, host_p, plain_type
from jaxscope.engine.jax_internals.name_stacks import Stack
from jaxscope.engine.stops import stop_primitive
from jaxscope.engine.stops.callers import Caller, Callers
from jaxscope.engine.stops.stop_primitive import LaneGuard, Route, Trigger, Visit, VmapAxes, stop_p

_PRINTS = ("debug_callback", "debug_print")
_MAX_CALLERS_OPERANDS = 20_000
"""Past so many in a program, only a breakpoint gets the variables of its callers."""
_COUNTER = plain_type((), np.int32)

_Edited = tuple[list[JaxprEqn], list[Var]]


def route(jaxpr: Jaxpr, name: str, executions: Sequence[Execution]) -> Jaxpr:
    """Returns `jaxpr` itself if it has nowhere to stop."""
    stops = (eqn for eqn in jaxprs.walk(jaxpr) if _is_stop(eqn))
    if all(_trigger_when_compiling(eqn) is Trigger.NEVER for eqn in stops):
        return jaxpr
    router = _Router(_count_routes(jaxpr, {}), executions)
    start = _Equations()
    [triggers] = start.compute(lambda: [router.triggers(None)], [], [router.type])
    body, _ = jaxprs.opened(jaxpr)
    router.thread(
        start,
        body,
        triggers,
        _Scope(op_name=name_stacks.root(name.removeprefix("jit(").removesuffix(")"))),
    )
    return jaxprs.with_body(jaxpr, start.eqns, list(body.outvars))


def _is_stop(eqn: JaxprEqn) -> bool:
    return eqn.primitive is stop_p and stop_primitive.may_stop(eqn.params)


def _trigger_when_compiling(eqn: JaxprEqn) -> Trigger:
    point = eqn.params["point"]
    return point.trigger(Route(point, (), (), ()), None)


def _count_routes(jaxpr: Jaxpr, known: dict[int, int]) -> int:
    if id(jaxpr) not in known:
        known[id(jaxpr)] = sum(
            _is_stop(eqn) + sum(_count_routes(inner, known) for inner in jaxprs.nested(eqn))
            for eqn in jaxprs.opened(jaxpr)[0].eqns
        )
    return known[id(jaxpr)]


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What a stop knows of the equations around it."""

    sites: tuple[tuple[CodeType, int], ...] = ()
    names: tuple[NameStackEntry, ...] = ()
    iterations: tuple[Var, ...] = ()
    masks: tuple[tuple[Var, VmapAxes], ...] = ()
    callers: tuple[Caller, ...] = ()
    """Innermost first."""
    op_name: Stack = dataclasses.field(default_factory=Stack)

    @property
    def variables(self) -> list[Atom]:
        of_callers = (atom for caller in self.callers for atom in caller.atoms)
        return [*(mask for mask, _ in self.masks), *self.iterations, *of_callers]

    def inside(self, eqn: JaxprEqn, inner: Extension) -> "_Scope":
        """The scope of one of `eqn`'s bodies, which has been given this one's `variables`."""
        kind, given = structure(eqn), iter(inner.constants)
        masks = tuple((next(given), lanes) for _, lanes in self.masks)
        iterations = tuple(next(given) for _ in self.iterations)
        callers = (
            dataclasses.replace(c, atoms=tuple(next(given) for _ in c.atoms)) for c in self.callers
        )
        bodies = list(op_names.nested(eqn, kind, self.op_name + name_stacks.entries_of(eqn)))
        return _Scope(
            (*jax_frames.lines_of(eqn), *self.sites),
            (
                *self.names,
                *eqn.source_info.name_stack.stack,
                *([InLoop(length=kind.length)] if isinstance(kind, Loop) else []),
            ),
            iterations,
            masks,
            tuple(callers),
            bodies[inner.branch if isinstance(kind, Branch) else -1][1],
        )

    def iterating(self, iteration: Var) -> "_Scope":
        return dataclasses.replace(self, iterations=(*self.iterations, iteration))


class _Equations:
    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []

    def compute(
        self,
        function: Callable[..., Sequence[ArrayLike]],
        inputs: Sequence[Atom],
        types: Sequence[AbstractValue],
    ) -> list[Var]:
        outputs = [Var(aval) for aval in types]
        params = {"function": function, "types": tuple(types)}
        self.eqns.append(building.equation(compute_p, inputs, outputs, params))
        return outputs

    def call_host(self, eqn: JaxprEqn, call: HostCall, inputs: list[Atom]) -> Var:
        """In the place of `eqn`. Returns the new triggers."""
        triggers, effects = building.like(inputs[0]), {debug_effect(call.ordered)}
        changes = {"primitive": host_p, "params": {"call": call}, "effects": effects}
        self.eqns.append(eqn.replace(invars=inputs, outvars=[triggers], **changes))
        return triggers

    def extend(
        self, eqn: JaxprEqn, scope: _Scope, state: Sequence[Var], edit: rebuild.Edit
    ) -> list[Var]:
        """Add `eqn`, with the scope's variables and `state` passed in. Returns the new state."""
        extended, state = rebuild.extend(eqn, scope.variables, state, edit)
        self.eqns.append(extended)
        return state


class _Router:
    """Each method that adds to `out` returns the triggers as they are afterwards."""

    def __init__(self, size: int, executions: Sequence[Execution]) -> None:
        self.type = plain_type((size,), np.int8)
        self._routes: list[Route] = []
        self._executions = executions
        self._latest: Visit | None = None
        self._operands_left = _MAX_CALLERS_OPERANDS

    def triggers(self, visit: Visit | None) -> np.ndarray:
        triggers = np.zeros(self.type.shape, np.int8)
        triggers[: len(self._routes)] = [each.point.trigger(each, visit) for each in self._routes]
        return triggers

    def thread(self, out: _Equations, body: Jaxpr, triggers: Var, scope: _Scope) -> Var:
        """Copy `body`'s equations to `out`."""
        callers = Callers(body)
        for position, eqn in enumerate(body.eqns):
            if _is_stop(eqn):
                triggers = self._stop(out, eqn, triggers, scope)
            elif eqn.primitive is stop_p:
                scope = _guarded(out, eqn, scope)
            elif eqn.primitive.name in _PRINTS and _is_plain_print(eqn):
                triggers = _print(out, eqn, triggers)
            elif _calls_host(eqn) and rebuild.can_extend(eqn):
                found = [*filter(None, [callers.of(position, out.eqns)]), *scope.callers]
                # Every device would get a whole copy of a caller's arrays.
                kept = () if isinstance(structure(eqn), Map) else tuple(found)
                triggers = self._enter(out, eqn, triggers, dataclasses.replace(scope, callers=kept))
            else:
                out.eqns.append(eqn)
        return triggers

    def _stop(self, out: _Equations, eqn: JaxprEqn, triggers: Var, scope: _Scope) -> Var:
        point, ordered = eqn.params["point"], eqn.params["ordered"]
        names = (*scope.names, *eqn.source_info.name_stack.stack)
        op_name = str(scope.op_name + name_stacks.entries_of(eqn))
        way = Route(point, eqn.params["lanes"], scope.sites, names, op_name)
        of_callers = [atom for caller in scope.callers for atom in caller.atoms]
        self._operands_left -= len(of_callers)
        has_room = self._operands_left >= 0 or point.is_breakpoint
        callers, of_callers = (scope.callers, of_callers) if has_room else ((), [])
        slot, n_masks, n_values = len(self._routes), len(scope.masks), len(eqn.invars)
        self._routes.append(way)
        mask_lanes = [lanes for _, lanes in scope.masks]

        def run(partition: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
            masks, rest = arrays[1 : 1 + n_masks], arrays[1 + n_masks :]
            running = tuple(self._executions)
            own = [e for e in running if e.thread is threading.current_thread()][-1:] or running
            eager = stop_primitive.open_guards.get(own[0].thread, ()) if len(own) == 1 else ()
            given = iter(rest[n_values:])
            iterations = tuple(int(next(given)) for _ in scope.iterations)
            outer = tuple(
                Visit(Route(c.note, c.lanes, (), ()), c.spread([next(given) for _ in c.atoms]), ())
                for c in callers
            )
            masked = (*eager, *zip(masks, mask_lanes))
            visit = Visit(way, rest[:n_values], masked, iterations, partition, running, outer)
            point.reach(visit)
            self._latest = dataclasses.replace(visit, arrays=(), masks=(), callers=())
            return self.triggers(visit)

        gate = None if ordered else _gate(slot, point.has_condition)
        call = HostCall(run, ordered, gate, 1 + n_masks + point.has_condition)
        masks = [mask for mask, _ in scope.masks]
        return out.call_host(
            eqn, call, [triggers, *masks, *eqn.invars, *scope.iterations, *of_callers]
        )

    def _enter(self, out: _Equations, eqn: JaxprEqn, triggers: Var, scope: _Scope) -> Var:
        match structure(eqn):
            case Loop(length=length, reverse=reverse) if length is not None:
                first, step = (length - 1, -1) if reverse else (0, 1)
                return self._counted_loop(out, eqn, triggers, scope, first, step)
            case Loop(test=test) if test is not None:
                [verdict] = jaxprs.opened(test)[0].outvars
                return self._tested_loop(out, eqn, triggers, scope, jaxprs.shape_of(verdict))
            case Map():
                triggers = self._once(out, eqn, triggers, scope)
                # Devices may now differ in their triggers, and would hang on the next shared stop.
                agree = HostCall(lambda *_: self.triggers(self._latest))
                return out.call_host(eqn, agree, [triggers])
            case _:
                return self._once(out, eqn, triggers, scope)

    def _once(self, out: _Equations, eqn: JaxprEqn, triggers: Var, scope: _Scope) -> Var:
        def edit(inner: Extension) -> _Edited:
            new = _Equations()
            after = self.thread(new, inner.body, inner.state[0], scope.inside(eqn, inner))
            return new.eqns, [after]

        return out.extend(eqn, scope, [triggers], edit)[0]

    def _counted_loop(
        self, out: _Equations, eqn: JaxprEqn, triggers: Var, scope: _Scope, first: int, step: int
    ) -> Var:
        def edit(inner: Extension) -> _Edited:
            new, (current, index) = _Equations(), inner.state
            after = self.thread(new, inner.body, current, scope.inside(eqn, inner).iterating(index))
            following = new.compute(lambda index: [index + np.int32(step)], [index], [_COUNTER])
            return new.eqns, [after, *following]

        start = out.compute(lambda: [np.int32(first)], [], [_COUNTER])
        return out.extend(eqn, scope, [triggers, *start], edit)[0]

    def _tested_loop(
        self, out: _Equations, eqn: JaxprEqn, triggers: Var, scope: _Scope, lanes: tuple[int, ...]
    ) -> Var:
        """Under `vmap` each lane has its own verdict, and needs its own copy of what is carried."""
        types = [self.type, _COUNTER]
        carried = [plain_type((*lanes, *aval.shape), aval.dtype) for aval in types]

        def spread(triggers: jax.Array, index: ArrayLike = np.int32(-1)) -> list[jax.Array]:  # noqa: B008
            pair = (triggers, index + np.int32(1))
            return [jnp.broadcast_to(x, aval.shape) for x, aval in zip(pair, carried)]

        def newest(triggers: jax.Array, index: jax.Array) -> list[jax.Array]:
            if not lanes:
                return [triggers, index]
            return [triggers.reshape(-1, *self.type.shape)[jnp.argmax(index)], index.max()]

        def edit(inner: Extension) -> _Edited:
            new = _Equations()
            current, index = new.compute(newest, inner.state, types)
            after = self.thread(new, inner.body, current, scope.inside(eqn, inner).iterating(index))
            following = new.compute(spread, [after, index], carried)
            return new.eqns, following

        last = out.extend(eqn, scope, out.compute(spread, [triggers], carried), edit)
        return out.compute(newest, last, types)[0]


def _gate(slot: int, has_condition: bool) -> Callable[..., jax.Array]:
    """Lanes are tested together here, and one by one on the host."""

    def gate(triggers: jax.Array, *tests: jax.Array) -> jax.Array:
        passes = triggers[slot] != np.int8(Trigger.NEVER)
        if has_condition:
            passes &= (triggers[slot] == np.int8(Trigger.ALWAYS)) | jnp.any(tests[-1])
        for mask in tests[: len(tests) - has_condition]:
            passes &= jnp.any(mask)
        return passes

    return gate


def _calls_host(eqn: JaxprEqn) -> bool:
    nested = (e for jaxpr in jaxprs.nested(eqn) for e in jaxprs.walk(jaxpr))
    return bool(eqn.effects) and any(_is_stop(e) or e.primitive.name in _PRINTS for e in nested)


def _guarded(out: _Equations, eqn: JaxprEqn, scope: _Scope) -> _Scope:
    guard = eqn.params["point"]
    if not isinstance(guard, LaneGuard):
        return scope
    if guard.is_end:
        return dataclasses.replace(scope, masks=scope.masks[:-1])
    types = [plain_type(jaxprs.shape_of(eqn.invars[0]), bool)]
    [mask] = out.compute(lambda x: [x == jnp.asarray(guard.equals, x.dtype)], eqn.invars, types)
    return dataclasses.replace(scope, masks=(*scope.masks, (mask, eqn.params["lanes"])))


def _is_plain_print(eqn: JaxprEqn) -> bool:
    return not eqn.params.get("partitioned") and all(
        type(v.aval) is ShapedArray and isinstance(v.aval.dtype, np.dtype) for v in eqn.invars
    )


def _print(out: _Equations, eqn: JaxprEqn, triggers: Var) -> Var:
    """What the program prints before a stop must be there to read at the stop."""
    show = functools.partial(eqn.primitive.impl, **eqn.params)

    def run(_: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
        show(*arrays[1:])
        return arrays[0]

    ordered = debug_effect(ordered=True) in eqn.effects
    return out.call_host(eqn, HostCall(run, ordered), [triggers, *eqn.invars])
