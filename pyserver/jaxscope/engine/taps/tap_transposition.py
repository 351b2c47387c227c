"""Observing gradients without changing the order in which cotangents are added.

Floating-point addition is not associative. If a probe gathered its variable's cotangents and passed
on their sum, the gradient would change in its last bits. So just before a linear jaxpr is
transposed, its probes give way to one for each single use, which hands its cotangent straight on.
A variable's gradient is then the sum of the uses that were observed for it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax._src import core
from jax._src.interpreters import ad

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.tap_primitives import FEATURE, probe_p, use_p


def install() -> None:
    wrap_backward_passes(_probing_each_use)


def wrap_backward_passes(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """JAX 0.7 has two. Before, it has only the first, which later just calls the second."""
    for name in ("backward_pass", "backward_pass3"):
        function = getattr(ad, name, None)
        if function and "backward_pass3" not in inspect.unwrap(function).__code__.co_names:
            setattr(ad, name, wrap(function))


def _probing_each_use(backward_pass: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward_pass)
    def transpose(
        jaxpr: Any, transform_stack: Any, consts: Any, primals: Any, cotangents: Any
    ) -> Any:
        if any(eqn.primitive is probe_p for eqn in jaxpr.eqns):
            # JAX updates these in place, in ways that an ordinary cotangent would replace.
            in_place = getattr(ad, "RefAccum", ())
            unobserved = {v for v, x in zip(jaxpr.invars, primals) if isinstance(x, in_place)}
            with guard.guarded(FEATURE):
                jaxpr = _probe_each_use(jaxpr, unobserved)
        return backward_pass(jaxpr, transform_stack, consts, primals, cotangents)

    return transpose


def _probe_each_use(jaxpr: Any, unobserved: set[Any]) -> Any:
    roots: dict[int, Any] = {}
    taps: dict[int, tuple[Any, ...]] = {}
    models: dict[int, Any] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive is probe_p:
            (before,), (after,), tap = eqn.invars, eqn.outvars, eqn.params["tap"]
            root = roots[id(after)] = roots.get(id(before), before)
            others = tuple(other for other in taps.get(id(before), ()) if other is not tap)
            taps[id(after)] = (*others, tap) if eqn.params["sign"] > 0 else others
            if (
                eqn.params["tangent"]
                and not isinstance(root, core.Literal)
                and root not in unobserved
            ):
                models[id(root)] = eqn

    eqns: list[Any] = []
    transposition = object()

    def through_probes(operands: list[Any], user: Any = None) -> list[Any]:
        replaced, probes = [], []
        for operand in operands:
            root = roots.get(id(operand), operand)
            if model := models.get(id(root)):
                # The addition of this cotangent belongs to the line that used the variable.
                model = model.replace(source_info=user.source_info) if user else model
                params = {"taps": taps.get(id(operand), ()), "transposition": transposition}
                use = core.Var(root.aval)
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
