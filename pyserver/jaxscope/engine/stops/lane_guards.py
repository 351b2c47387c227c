"""Under `vmap`, JAX runs every branch, and a loop's body for lanes that have finished.

So before such a body is mapped, it is put between two guards that say which lanes mean it.
"""

import threading
from collections.abc import Sequence

from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.ir import rebuild
from jaxscope.engine.ir.rebuild import Extension
from jaxscope.engine.ir.structure import Branch, Loop, structure
from jaxscope.engine.jax_internals import batching_hook, building, jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn, Params, Var
from jaxscope.engine.jax_internals.effect_primitives import debug_effect
from jaxscope.engine.stops.stop_primitive import LaneGuard, Role, open_guards, stop_p

UNGUARDED = "under `vmap`, breakpoints stop in branches that are not taken"

_Edited = tuple[Sequence[JaxprEqn], Sequence[Var]]


def install() -> None:
    batching_hook.install(_holds_stops, _batch_guarded, UNGUARDED)


def _holds_stops(params: Params) -> bool:
    return any(map(_has_stops, jaxprs.in_params(params)))


def _has_stops(jaxpr: Jaxpr) -> bool:
    return bool(jaxpr.effects) and any(eqn.primitive is stop_p for eqn in jaxprs.walk(jaxpr))


def _batch_guarded(eqn: JaxprEqn, mapped: set[Var], batch: batching_hook.Batch) -> object:
    with warning_on_failure(UNGUARDED):
        match structure(eqn):
            case Branch() if eqn.invars[0] in mapped:
                eqn = _guard_branches(eqn)
            case Loop(test=test) as loop if test is not None:
                eqn = _guard_loop(eqn, loop, test)
    # An error in an eager branch leaves its guard open.
    masks = open_guards.setdefault(threading.current_thread(), [])
    depth = len(masks)
    try:
        return batch(eqn)
    finally:
        del masks[depth:]


def _guard_branches(eqn: JaxprEqn) -> JaxprEqn:
    def edit(inner: Extension) -> _Edited:
        if not _has_stops(inner.body):
            return inner.body.eqns, []
        return _between_guards(inner.body.eqns, inner.constants[0], inner.branch), []

    return rebuild.extend(eqn, eqn.invars[:1], [], edit)[0]


def _guard_loop(eqn: JaxprEqn, loop: Loop, test: Jaxpr) -> JaxprEqn:
    [verdict] = jaxprs.opened(test)[0].outvars
    # The guard runs the test a second time. An inner `vmap` has put in a guard already.
    if not _has_stops(loop.body) or test.effects or jaxprs.shape_of(verdict):
        return eqn

    def edit(inner: Extension) -> _Edited:
        carry, goes_on = inner.body.invars[loop.consts :], building.like(verdict)
        ask = building.call(test, [*inner.constants, *carry], [goes_on])
        return [ask, *_between_guards(inner.body.eqns, goes_on, 1)], []

    return rebuild.extend(eqn, eqn.invars[: loop.test_consts], [], edit)[0]


def _between_guards(eqns: Sequence[JaxprEqn], operand: Var, equals: int) -> list[JaxprEqn]:
    def guard(is_end: bool) -> JaxprEqn:
        point = LaneGuard(equals, is_end)
        params = {"point": point, "role": Role.STOP, "lanes": (), "ordered": False}
        return building.equation(stop_p, [operand], [], params, {debug_effect(ordered=False)})

    return [guard(False), *eqns, guard(True)]
