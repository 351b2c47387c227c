"""Taking taps out of every jaxpr that anything but JAX's own transformations will read."""

import weakref

import jax

from jaxscope.engine import guard
from jaxscope.engine.ir import rebuild, structure
from jaxscope.engine.jax_internals import building, jaxpr_hooks, jaxprs
from jaxscope.engine.jax_internals.core import Atom, Jaxpr, JaxprEqn
from jaxscope.engine.jax_internals.tap_primitives import FEATURE, observe_p, probe_p
from jaxscope.engine.taps.repeated_outputs import separate_repeats

# What a function may be traced for and keep its taps, beside the bodies that the table names.
_TRANSFORMATIONS = frozenset(
    {
        *("jvp", "vjp", "linearize", "value_and_grad", "jacfwd", "jacrev", "vmap"),
        *("closure_convert", "odeint"),
    }
)

_stripped: weakref.WeakKeyDictionary[Jaxpr, Jaxpr | None] = weakref.WeakKeyDictionary()


def install() -> None:
    jaxpr_hooks.when_made(_finish)
    jaxpr_hooks.before_lowering(_strip_if_possible)
    jaxpr_hooks.when_read(lambda jaxpr, reader: jaxpr if _only_evaluates(reader) else strip(jaxpr))


def keeps_taps(traced_for: str) -> bool:
    """A Pallas kernel, the body of `lax.reduce` or a function under `sparsify` does not: it goes to
    an interpreter with its own table of rules."""
    return traced_for in _TRANSFORMATIONS or structure.takes_our_primitives(traced_for)


def strip(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr that JAX would have traced without us. Always the same object, as caches need."""
    if jaxpr not in _stripped:
        result = _strip(jaxpr)
        # An entry that held its own key would never be dropped.
        _stripped[jaxpr] = None if result is jaxpr else result
    return _stripped[jaxpr] or jaxpr


def _strip(jaxpr: Jaxpr) -> Jaxpr:
    body: Jaxpr = jaxprs.opened(jaxpr)[0]
    aliases: dict[int, Atom] = {}
    eqns = []
    changed = False
    for eqn in body.eqns:
        invars = [aliases.get(id(v), v) for v in eqn.invars] if aliases else eqn.invars
        if eqn.primitive is probe_p:
            aliases[id(eqn.outvars[0])] = invars[0]
        if eqn.primitive in (probe_p, observe_p):
            changed = True
            continue
        stripped = rebuild.map_jaxprs(eqn, strip)
        changed |= stripped is not eqn
        eqns.append(stripped.replace(invars=invars) if aliases else stripped)
    if not changed:
        return jaxpr
    outvars = [aliases.get(id(v), v) for v in body.outvars]
    if jax.__version_info__ < (0, 10):
        eqns = _drop_unused_results(eqns, outvars)
    return jaxprs.with_body(jaxpr, eqns, outvars)


def _drop_unused_results(eqns: list[JaxprEqn], outvars: list[Atom]) -> list[JaxprEqn]:
    """JAX before 0.10 prints a result that nothing uses as `_`, and a tap was a use."""
    used = {id(v) for v in outvars} | {id(v) for eqn in eqns for v in eqn.invars}
    return [
        eqn.replace(outvars=[v if id(v) in used else building.unused(v.aval) for v in eqn.outvars])
        for eqn in eqns
    ]


def _restore_forwarding(jaxpr: Jaxpr) -> Jaxpr:
    """Return an input as itself, or `scan` would take a constant carry for a changing one."""
    inputs = {id(v): v for v in (*jaxpr.constvars, *jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive is probe_p and not eqn.params["tangent"] and id(eqn.invars[0]) in inputs:
            inputs[id(eqn.outvars[0])] = inputs[id(eqn.invars[0])]
    outvars = [inputs.get(id(v), v) for v in jaxpr.outvars]
    if all(new is old for new, old in zip(outvars, jaxpr.outvars)):
        return jaxpr
    return jaxprs.with_body(jaxpr, list(jaxpr.eqns), outvars)


def _finish(jaxpr: Jaxpr, traced_for: str) -> Jaxpr:
    if not keeps_taps(traced_for):
        return _strip_if_possible(jaxpr)
    with guard.guarded(FEATURE):
        jaxpr = separate_repeats(jaxpr)
        # JAX has by then settled which residuals are inputs, and asserts that no other is.
        return jaxpr if jaxpr_hooks.is_known_half() else _restore_forwarding(jaxpr)
    return jaxpr


def _strip_if_possible(jaxpr: Jaxpr) -> Jaxpr:
    with guard.guarded(FEATURE):
        return strip(jaxpr)
    return jaxpr


def _only_evaluates(module: str) -> bool:
    """Whether the jaxpr is for us, or for Equinox to evaluate, as diffrax's vector fields are."""
    return module == "equinox._ad" or module.startswith("jaxscope.engine.")
