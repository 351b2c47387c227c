"""Giving each position its own gradient, where a jaxpr returns one array several times.

The function returned one tracer, with one probe. Only the jaxpr has a slot for each position.
"""

from collections import defaultdict

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, Var
from jaxscope.engine.jax_internals.tap_primitives import observe_p, probe_p


def separate_repeats(jaxpr: Jaxpr) -> Jaxpr:
    slots: dict[int, list[int]] = defaultdict(list)
    for slot, var in enumerate(jaxpr.outvars):
        slots[id(var)].append(slot)
    if len(slots) == len(jaxpr.outvars):
        return jaxpr
    used = {id(v) for eqn in jaxpr.eqns if eqn.primitive is not observe_p for v in eqn.invars}
    added, outvars = [], list(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        if eqn.primitive is not probe_p or eqn.params["tangent"] or eqn.params["sign"] < 0:
            continue
        repeat, (result,) = eqn.params["tap"].repeat, eqn.outvars
        # Otherwise the array went on through other code, which may have moved it.
        if not repeat or id(result) in used or len(slots[id(result)]) != len(repeat.positions):
            continue
        for slot, own in zip(slots[id(result)], repeat.positions):
            for tap in (tap for taps in repeat.positions for tap in taps):
                before, after = outvars[slot], Var(result.aval)
                outvars[slot] = after
                params = {**eqn.params, "tap": tap, "sign": 1 if tap in own else -1}
                added.append(eqn.replace(invars=[before], outvars=[after], params=params))
        repeat.withdraw_notes()
    return jaxprs.with_body(jaxpr, [*jaxpr.eqns, *added], outvars) if added else jaxpr
