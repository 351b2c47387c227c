"""Just before a program is compiled, joins its stops into one chain.

A vector of `Wish`es, one for each route to a stop, passes through them all. That keeps them in the
order of the source, on any number of devices. It also lets the host, at one stop, switch others on
and off in the call that is running, which is what a step needs. Loops gain a counter on the way.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, sharding_impls, source_info_util

from jaxscope.engine.jax_internals import callback_origins, jax_frames, jaxprs
from jaxscope.engine.stops import lowering, stop_primitive
from jaxscope.engine.stops.lowering import HostCall, compute_p, host_p, plain_type
from jaxscope.engine.stops.stop_primitive import Guard, Lanes, Role, Route, Visit, Wish, stop_p

_core: Any = core
_UNSPECIFIED = sharding_impls.UNSPECIFIED  # pyright: ignore[reportPrivateImportUsage]
_PRINTS = ("debug_callback", "debug_print")
_CALLS = {
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"),
}
# What a call's parameters say of an added operand, and of an added result.
_PER_OPERAND = {
    **{"in_shardings": _UNSPECIFIED, "in_layouts": None, "donated_invars": False},
    **{"in_specs": jax.sharding.PartitionSpec(), "prevent_cse": False},
}
_PER_RESULT = {
    "out_shardings": _UNSPECIFIED,
    "out_layouts": None,
    "out_specs": jax.sharding.PartitionSpec(),
}


def route(jaxpr: Any, name: str, calls: Sequence[callback_origins.Call]) -> Any:
    """Returns `jaxpr` itself if it has nowhere to stop."""
    stops = (eqn for eqn in jaxprs.walk(jaxpr) if _is_stop(eqn))
    if all(_wish_when_compiling(eqn) is Wish.NEVER for eqn in stops):
        return jaxpr
    router = _Router(_count_routes(jaxpr, {}), calls)
    start = _Body()
    [wishes] = start.compute(lambda: [router.wishes(None)], [], [router.type])
    body, _ = jaxprs.opened(jaxpr)
    router.thread(start, body, wishes, _Scope(names=(_named(name),)))
    return jaxprs.with_body(jaxpr, start.eqns, list(body.outvars))


def extended(jaxpr: Any, invars: Sequence[Any], eqns: Sequence[Any], outvars: Sequence[Any]) -> Any:
    body, consts = jaxprs.opened(jaxpr)
    info = body.debug_info._replace(
        arg_names=("",) * len(invars), result_paths=("",) * len(outvars)
    )
    new = body.replace(invars=list(invars), eqns=list(eqns), outvars=list(outvars), debug_info=info)
    return new if body is jaxpr else _core.ClosedJaxpr(new, consts)


def _is_stop(eqn: Any) -> bool:
    return (
        eqn.primitive is stop_p
        and eqn.params["role"] is Role.STOP
        and not isinstance(eqn.params["point"], Guard)
    )


def _wish_when_compiling(eqn: Any) -> Wish:
    point = eqn.params["point"]
    return point.wish(Route(point, (), (), ()), None)


def _count_routes(jaxpr: Any, known: dict[int, int]) -> int:
    if id(jaxpr) not in known:
        known[id(jaxpr)] = sum(
            _is_stop(eqn) + sum(_count_routes(j, known) for j in core.jaxprs_in_params(eqn.params))
            for eqn in jaxprs.opened(jaxpr)[0].eqns
        )
    return known[id(jaxpr)]


def _named(name: str) -> Any:
    return source_info_util.Scope(name)


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What a stop knows of the equations around it."""

    sites: tuple[tuple[Any, int], ...] = ()
    names: tuple[Any, ...] = ()
    iterations: tuple[Any, ...] = ()
    masks: tuple[tuple[Any, Lanes], ...] = ()

    @property
    def variables(self) -> list[Any]:
        return [*(mask for mask, _ in self.masks), *self.iterations]

    def inside(self, eqn: Any, name: str | None) -> "_Scope":
        """The scope of one of `eqn`'s bodies, with variables of its own."""
        return _Scope(
            (*jax_frames.lines_of(eqn), *self.sites),
            (*self.names, *eqn.source_info.name_stack.stack, *([_named(name)] if name else [])),
            tuple(_like(v) for v in self.iterations),
            tuple((_like(v), lanes) for v, lanes in self.masks),
        )

    def iterating(self, iteration: Any) -> "_Scope":
        return dataclasses.replace(self, iterations=(*self.iterations, iteration))


def _like(variable: Any) -> Any:
    return _core.Var(variable.aval)


class _Body:
    def __init__(self) -> None:
        self.eqns: list[Any] = []

    def compute(self, function: Callable[..., Any], inputs: Sequence[Any], types: Any) -> list[Any]:
        outputs = [_core.Var(aval) for aval in types]
        params = {"function": function, "types": tuple(types)}
        self.eqns.append(_core.new_jaxpr_eqn(list(inputs), outputs, compute_p, params, set()))
        return outputs

    def call_host(self, eqn: Any, call: HostCall, inputs: list[Any]) -> Any:
        wishes = _like(inputs[0])
        effects = {stop_primitive.effect_of(call.ordered)}
        changes = {"primitive": host_p, "params": {"call": call}, "effects": effects}
        self.eqns.append(eqn.replace(invars=inputs, outvars=[wishes], **changes))
        return wishes


class _Router:
    def __init__(self, size: int, calls: Sequence[callback_origins.Call]) -> None:
        self.type = plain_type((size,), np.int8)
        self._routes: list[Route] = []
        self._calls = calls
        self._latest: Visit | None = None

    def wishes(self, visit: Visit | None) -> np.ndarray:
        wishes = np.zeros(self.type.shape, np.int8)
        wishes[: len(self._routes)] = [each.point.wish(each, visit) for each in self._routes]
        return wishes

    def thread(self, out: _Body, body: Any, wishes: Any, scope: _Scope) -> Any:
        """Copy `body`'s equations to `out`. Returns the wishes as they are at its end."""
        for eqn in body.eqns:
            name = eqn.primitive.name
            rule = _RULES.get("call" if name in _CALLS else name)
            if _is_stop(eqn):
                wishes = self._stop(out, eqn, wishes, scope)
            elif eqn.primitive is stop_p:
                scope = _guarded(out, eqn, scope)
            elif name in _PRINTS and _is_plain_print(eqn):
                wishes = _print(out, eqn, wishes)
            elif rule and _calls_host(eqn):
                wishes = rule(self, out, eqn, wishes, scope)
            else:
                out.eqns.append(eqn)
        return wishes

    def _stop(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        point, ordered = eqn.params["point"], eqn.params["ordered"]
        names = (*scope.names, *eqn.source_info.name_stack.stack)
        way = Route(point, eqn.params["lanes"], scope.sites, names)
        slot, n_masks, n_values = len(self._routes), len(scope.masks), len(eqn.invars)
        self._routes.append(way)
        mask_lanes = [lanes for _, lanes in scope.masks]

        def run(partition: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
            masks, rest = arrays[1 : 1 + n_masks], arrays[1 + n_masks :]
            calls = tuple(self._calls)
            own = [c for c in calls if c.thread is threading.current_thread()][-1:] or calls
            eager = stop_primitive.open_guards.get(own[0].thread, ()) if len(own) == 1 else ()
            iterations = tuple(int(index) for index in rest[n_values:])
            masked = (*eager, *zip(masks, mask_lanes))
            visit = Visit(way, rest[:n_values], masked, iterations, partition, calls)
            point.reach(visit)
            self._latest = dataclasses.replace(visit, arrays=(), masks=())
            return self.wishes(visit)

        gate = None if ordered else lowering.gate_of(slot, point.has_condition)
        call = HostCall(run, ordered, gate, 1 + n_masks + point.has_condition)
        masks = [mask for mask, _ in scope.masks]
        return out.call_host(eqn, call, [wishes, *masks, *eqn.invars, *scope.iterations])

    def _callee(self, jaxpr: Any, scope: _Scope) -> Any:
        """`jaxpr`, taking the scope's variables and the wishes last, and returning those last."""
        body, _ = jaxprs.opened(jaxpr)
        out, wishes = _Body(), _core.Var(self.type)
        after = self.thread(out, body, wishes, scope)
        invars = [*body.invars, *scope.variables, wishes]
        return extended(jaxpr, invars, out.eqns, [*body.outvars, after])

    def call(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        key = next(key for key, value in eqn.params.items() if jaxprs.is_jaxpr(value))
        is_jit = eqn.primitive.name in ("jit", "pjit")
        inner = scope.inside(eqn, f"jit({eqn.params['name']})" if is_jit else None)
        params = {**eqn.params, key: self._callee(eqn.params[key], inner)}
        for defaults, count in ((_PER_OPERAND, len(scope.variables) + 1), (_PER_RESULT, 1)):
            for name, default in defaults.items():
                if isinstance(params.get(name), tuple | list):
                    params[name] = (*params[name], *[default] * count)
        return _append(out, eqn, [*scope.variables, wishes], params)

    def cond(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        branches = tuple(
            self._callee(branch, scope.inside(eqn, f"cond/branch_{index}_fun"))
            for index, branch in enumerate(eqn.params["branches"])
        )
        return _append(out, eqn, [*scope.variables, wishes], {**eqn.params, "branches": branches})

    def shard_map(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        if len(jaxprs.manual_axes(eqn.params)) < len(eqn.params["mesh"].shape):
            out.eqns.append(eqn)  # JAX has no callback with a result under a partly manual mesh
            return wishes
        wishes = self.call(out, eqn, wishes, scope)
        # Devices may now differ in their wishes, and would hang on the next shared stop.
        agree = HostCall(lambda *_: self.wishes(self._latest))
        return out.call_host(eqn, agree, [wishes])

    def scan(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        params = eqn.params
        n_consts, _ = jaxprs.scan_arity(params)
        first, step = (params["length"] - 1, -1) if params["reverse"] else (0, 1)
        [start] = out.compute(lambda: [np.int32(first)], [], [plain_type((), np.int32)])
        body, _ = jaxprs.opened(params["jaxpr"])
        inner, new, carry = scope.inside(eqn, "while/body"), _Body(), [_like(wishes), _like(start)]
        after = self.thread(new, body, carry[0], inner.iterating(carry[1]))
        following = new.compute(lambda index: [index + np.int32(step)], carry[1:], [start.aval])
        invars = _insert(body.invars, n_consts, [*inner.variables, *carry])
        jaxpr = extended(params["jaxpr"], invars, new.eqns, [after, *following, *body.outvars])
        params = {**_widened_scan(params, len(scope.variables), len(carry)), "jaxpr": jaxpr}
        operands = _insert(eqn.invars, n_consts, [*scope.variables, wishes, start])
        results = [*map(_like, carry), *eqn.outvars]
        out.eqns.append(eqn.replace(invars=operands, outvars=results, params=params))
        return results[0]

    def while_(self, out: _Body, eqn: Any, wishes: Any, scope: _Scope) -> Any:
        params = eqn.params
        test, _ = jaxprs.opened(params["cond_jaxpr"])
        body, _ = jaxprs.opened(params["body_jaxpr"])
        # Under `vmap` each lane has its own verdict, and needs its own copy of what is carried.
        lanes = test.outvars[0].aval.shape
        types = [self.type, plain_type((), np.int32)]
        carried = [plain_type((*lanes, *aval.shape), aval.dtype) for aval in types]

        def spread(wishes: Any, index: Any = np.int32(-1)) -> list[Any]:  # noqa: B008
            pair = (wishes, index + np.int32(1))
            return [jnp.broadcast_to(x, aval.shape) for x, aval in zip(pair, carried)]

        def newest(wishes: Any, index: Any) -> list[Any]:
            if not lanes:
                return [wishes, index]
            return [wishes.reshape(-1, *self.type.shape)[jnp.argmax(index)], index.max()]

        inner, new, carry = scope.inside(eqn, "while/body"), _Body(), [*map(_core.Var, carried)]
        current, index = new.compute(newest, carry, types)
        after = self.thread(new, body, current, inner.iterating(index))
        following = new.compute(spread, [after, index], carried)
        invars = [*inner.variables, *body.invars, *carry]
        params = {
            **params,
            "body_nconsts": params["body_nconsts"] + len(scope.variables),
            "body_jaxpr": extended(
                params["body_jaxpr"], invars, new.eqns, [*body.outvars, *following]
            ),
            "cond_jaxpr": extended(
                params["cond_jaxpr"], [*test.invars, *map(_like, carry)], test.eqns, test.outvars
            ),
        }
        operands = _insert(eqn.invars, params["cond_nconsts"], scope.variables)
        operands += out.compute(spread, [wishes], carried)
        last = [*map(_like, carry)]
        out.eqns.append(eqn.replace(invars=operands, outvars=[*eqn.outvars, *last], params=params))
        return out.compute(newest, last, types)[0]


_RULES = {
    "call": _Router.call,
    "cond": _Router.cond,
    "scan": _Router.scan,
    "while": _Router.while_,
    "shard_map": _Router.shard_map,
}


def _append(out: _Body, eqn: Any, operands: list[Any], params: dict[str, Any]) -> Any:
    wishes = _like(operands[-1])
    invars, outvars = [*eqn.invars, *operands], [*eqn.outvars, wishes]
    out.eqns.append(eqn.replace(invars=invars, outvars=outvars, params=params))
    return wishes


def _insert(items: Sequence[Any], position: int, added: Sequence[Any]) -> list[Any]:
    return [*items[:position], *added, *items[position:]]


def _widened_scan(params: Any, added_consts: int, added_carry: int) -> dict[str, Any]:
    n_consts, n_carry = jaxprs.scan_arity(params)
    if "ft_in" in params:
        from jax._src import flattree  # pyright: ignore[reportAttributeAccessIssue]

        consts, carry = (
            flattree.nones(n_consts + added_consts),
            flattree.nones(n_carry + added_carry),
        )
        xs, ys = params["ft_in"].unpack()[2], params["ft_out"].unpack()[1]
        trees = {"ft_in": flattree.pack((consts, carry, xs)), "ft_out": flattree.pack((carry, ys))}
        return {**params, **trees}
    widened = {"num_consts": n_consts + added_consts, "num_carry": n_carry + added_carry}
    if "linear" in params:
        added = [False] * (added_consts + added_carry)
        widened["linear"] = tuple(_insert(params["linear"], n_consts, added))  # type: ignore
    return {**params, **widened}


def _calls_host(eqn: Any) -> bool:
    nested = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxprs.walk(jaxpr))
    return bool(eqn.effects) and any(_is_stop(e) or e.primitive.name in _PRINTS for e in nested)


def _guarded(out: _Body, eqn: Any, scope: _Scope) -> _Scope:
    guard = eqn.params["point"]
    if not isinstance(guard, Guard):
        return scope
    if guard.is_end:
        return dataclasses.replace(scope, masks=scope.masks[:-1])
    types = [plain_type(eqn.invars[0].aval.shape, bool)]
    [mask] = out.compute(lambda x: [x == jnp.asarray(guard.equals, x.dtype)], eqn.invars, types)
    return dataclasses.replace(scope, masks=(*scope.masks, (mask, eqn.params["lanes"])))


def _is_plain_print(eqn: Any) -> bool:
    return not eqn.params.get("partitioned") and all(
        type(v.aval) is core.ShapedArray and isinstance(v.aval.dtype, np.dtype) for v in eqn.invars
    )


def _print(out: _Body, eqn: Any, wishes: Any) -> Any:
    """What the program prints before a stop must be there to read at the stop."""
    show = functools.partial(eqn.primitive.impl, **eqn.params)

    def run(_: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
        show(*arrays[1:])
        return arrays[0]

    ordered = stop_primitive.effect_of(True) in eqn.effects
    return out.call_host(eqn, HostCall(run, ordered), [wishes, *eqn.invars])
