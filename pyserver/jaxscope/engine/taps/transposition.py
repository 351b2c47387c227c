"""Observing gradients without changing the order in which cotangents are added.

Floating-point addition is not associative. If a probe gathered its variable's cotangents and passed
on their sum, the gradient would change in its last bits. So just before a linear jaxpr is
transposed, its probes give way to one for each single use, which hands its cotangent straight on.
A variable's gradient is then the sum of the uses that were observed for it.
"""

from collections.abc import Sequence

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import backward_passes, jaxprs
from jaxscope.engine.jax_internals.core import Atom, Jaxpr, JaxprEqn, Literal, Var
from jaxscope.engine.jax_internals.tap_primitives import FEATURE, probe_p, use_p


def install() -> None:
    backward_passes.before(probe_p, _probe_if_possible)


def _probe_if_possible(jaxpr: Jaxpr, unobserved: set[Var]) -> Jaxpr:
    with guard.guarded(FEATURE):
        return _probe_each_use(jaxpr, unobserved)
    return jaxpr


def _probe_each_use(jaxpr: Jaxpr, unobserved: set[Var]) -> Jaxpr:
    roots: dict[int, Atom] = {}
    taps: dict[int, tuple[object, ...]] = {}
    models: dict[int, JaxprEqn] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive is probe_p:
            (before,), (after,), tap = eqn.invars, eqn.outvars, eqn.params["tap"]
            root = roots[id(after)] = roots.get(id(before), before)
            others = tuple(other for other in taps.get(id(before), ()) if other is not tap)
            taps[id(after)] = (*others, tap) if eqn.params["sign"] > 0 else others
            if eqn.params["tangent"] and not isinstance(root, Literal) and root not in unobserved:
                models[id(root)] = eqn

    eqns: list[JaxprEqn] = []
    transposition = object()

    def through_probes(operands: Sequence[Atom], user: JaxprEqn | None = None) -> list[Atom]:
        replaced, probes = [], []
        for operand in operands:
            root = roots.get(id(operand), operand)
            if model := models.get(id(root)):
                # The addition of this cotangent belongs to the line that used the variable.
                model = model.replace(source_info=user.source_info) if user else model
                params = {"taps": taps.get(id(operand), ()), "transposition": transposition}
                use = Var(root.aval)
                probes.append(
                    model.replace(primitive=use_p, invars=[root], outvars=[use], params=params)
                )
                root = use
            replaced.append(root)
        # They are transposed last first, and the first operand's cotangent must come first.
        eqns.extend(reversed(probes))
        return replaced

    for eqn in jaxpr.eqns:
        if eqn.primitive is not probe_p:
            invars = through_probes(eqn.invars, eqn)
            eqns.append(eqn.replace(invars=invars))
    return jaxprs.with_body(jaxpr, eqns, through_probes(jaxpr.outvars))
