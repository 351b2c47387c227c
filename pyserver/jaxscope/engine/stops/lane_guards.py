"""Under `vmap`, JAX runs every branch, and a loop's body for lanes that have finished.

So before such a body is mapped, it is put between two guards that say which lanes mean it.
"""

import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import batching

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.stops.routing import extended
from jaxscope.engine.stops.stop_primitive import Guard, Role, effect_of, open_guards, stop_p

_core: Any = core


def install() -> None:
    rules: Any = batching.fancy_primitive_batchers
    map_cond, map_while = rules[jax.lax.cond_p], rules[jax.lax.while_p]

    def cond(axis_data: Any, args: Any, dims: Any, *, branches: Any, **params: Any) -> Any:
        if dims[0] is None or not any(map(_has_stops, branches)):
            return map_cond(axis_data, args, dims, branches=branches, **params)
        index = _core.mapped_aval(axis_data.size, dims[0], jax.typeof(args[0]))
        guarded = tuple(_guard_branch(branch, index, n) for n, branch in enumerate(branches))
        masks = open_guards.setdefault(threading.current_thread(), [])
        depth = len(masks)
        try:
            args, dims = (*args, args[0]), (*dims, dims[0])
            return map_cond(axis_data, args, dims, branches=guarded, **params)
        finally:
            del masks[depth:]

    def while_(axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
        test, body, n = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
        # The guard runs the test a second time. An inner `vmap` has put in a guard already.
        if _has_stops(body) and not test.effects and not test.out_avals[0].shape:
            params["body_jaxpr"] = _guard_loop(test, body, n)
            params["body_nconsts"] += n
            args, dims = (*args[:n], *args), (*dims[:n], *dims)
        return map_while(axis_data, args, dims, **params)

    rules[jax.lax.cond_p], rules[jax.lax.while_p] = cond, while_


def _has_stops(jaxpr: Any) -> bool:
    return bool(jaxpr.effects) and any(eqn.primitive is stop_p for eqn in jaxprs.walk(jaxpr))


def _between_guards(eqns: Sequence[Any], operand: Any, equals: int) -> list[Any]:
    def guard(is_end: bool) -> Any:
        params = {"point": Guard(equals, is_end), "role": Role.STOP, "lanes": (), "ordered": False}
        return _core.new_jaxpr_eqn([operand], [], stop_p, params, {effect_of(False)})

    return [guard(False), *eqns, guard(True)]


def _guard_branch(branch: Any, index_type: Any, number: int) -> Any:
    body, index = jaxprs.opened(branch)[0], _core.Var(index_type)
    eqns = _between_guards(body.eqns, index, number) if _has_stops(branch) else body.eqns
    return extended(branch, [*body.invars, index], eqns, body.outvars)


def _guard_loop(test: Any, loop: Any, n_consts: int) -> Any:
    body = jaxprs.opened(loop)[0]
    consts = [_core.Var(aval) for aval in test.in_avals[:n_consts]]
    carry = body.invars[len(body.invars) - len(body.outvars) :]
    verdict = _core.Var(test.out_avals[0])
    params = {"call_jaxpr": test}
    ask = _core.new_jaxpr_eqn([*consts, *carry], [verdict], _closed_call(), params, set())
    eqns = [ask, *_between_guards(body.eqns, verdict, 1)]
    return extended(loop, [*consts, *body.invars], eqns, body.outvars)


def _closed_call() -> Any:
    return getattr(core, "closed_call_p", None) or _core.eval_jaxpr_p
