"""Taking taps out of every jaxpr that anything but JAX's own transformations will read."""

import sys
import weakref
from typing import Any

import jax
from jax._src import core, pjit, stages, util
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.tap_outputs import part_repeats
from jaxscope.engine.jax_internals.tap_primitives import FEATURE, is_essential, observe_p, probe_p

# What a function may be traced for and keep its taps. A Pallas kernel, the body of `lax.reduce`
# or a function under `sparsify` goes to an interpreter with its own table of rules.
KEEPS_TAPS = frozenset(
    {
        *("jit", "pmap", "shard_map", "scan", "fori_loop", "while_body", "while_cond"),
        *("cond", "switch", "checkpoint / remat", "remat", "closure_convert", "odeint"),
        *("custom_jvp fun", "custom_jvp jvp", "custom_vjp fun", "custom_vjp fwd", "custom_vjp bwd"),
        *("jvp", "vjp", "linearize", "value_and_grad", "jacfwd", "jacrev", "vmap"),
    }
)

_GO_BETWEENS = ("jax.", "equinox._make_jaxpr", "equinox._module", __name__)
_stripped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def strip(jaxpr: Any) -> Any:
    """The jaxpr that JAX would have traced without us. Always the same object, as caches need."""
    if jaxpr not in _stripped:
        result = _strip(jaxpr)
        # An entry that held its own key would never be dropped.
        _stripped[jaxpr] = None if result is jaxpr else result
    return _stripped[jaxpr] or jaxpr


def _strip(jaxpr: Any) -> Any:
    body, _ = jaxprs.opened(jaxpr)
    aliases: dict[int, Any] = {}
    eqns = []
    changed = False
    for eqn in body.eqns:
        invars = [aliases.get(id(v), v) for v in eqn.invars] if aliases else eqn.invars
        if eqn.primitive is probe_p:
            aliases[id(eqn.outvars[0])] = invars[0]
        if eqn.primitive in (probe_p, observe_p):
            changed = True
            continue
        params = jaxprs.map_nested(eqn.params, strip)
        changed |= params is not eqn.params
        eqns.append(eqn.replace(invars=invars, params=params) if changed else eqn)
    if not changed:
        return jaxpr
    outvars = [aliases.get(id(v), v) for v in body.outvars]
    if jax.__version_info__ < (0, 10):
        eqns = _drop_unused_results(eqns, outvars)
    return jaxprs.with_body(jaxpr, eqns, outvars)


def _drop_unused_results(eqns: list[Any], outvars: list[Any]) -> list[Any]:
    """JAX before 0.10 prints a result that nothing uses as `_`, and a tap was a use."""
    used = {id(v) for v in outvars} | {id(v) for eqn in eqns for v in eqn.invars}
    return [
        eqn.replace(outvars=[v if id(v) in used else core.DropVar(v.aval) for v in eqn.outvars])
        for eqn in eqns
    ]


def _restore_forwarding(jaxpr: Any) -> Any:
    """Return an input as itself, or `scan` would take a constant carry for a changing one."""
    inputs = {id(v): v for v in (*jaxpr.constvars, *jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive is probe_p and not eqn.params["tangent"] and id(eqn.invars[0]) in inputs:
            inputs[id(eqn.outvars[0])] = inputs[id(eqn.invars[0])]
    outvars = [inputs.get(id(v), v) for v in jaxpr.outvars]
    if all(new is old for new, old in zip(outvars, jaxpr.outvars)):
        return jaxpr
    return jaxprs.with_body(jaxpr, list(jaxpr.eqns), outvars)


def install() -> None:
    to_jaxpr = pe.JaxprStackFrame.to_jaxpr
    resolve_and_lower = pjit._resolve_and_lower

    def finish_tracing(frame: Any, *args: Any, **kwargs: Any) -> Any:
        jaxpr, *rest = to_jaxpr(frame, *args, **kwargs)
        keeps_taps = getattr(frame.debug_info, "traced_for", None) in KEEPS_TAPS
        with guard.guarded(FEATURE):
            jaxpr = _restore_forwarding(part_repeats(jaxpr)) if keeps_taps else strip(jaxpr)
        return (jaxpr, *rest)

    def lower(args: Any, jaxpr: Any, *rest: Any, **params: Any) -> Any:
        with guard.guarded(FEATURE):
            jaxpr = strip(jaxpr)
        return resolve_and_lower(args, jaxpr, *rest, **params)

    pe.JaxprStackFrame.to_jaxpr = finish_tracing  # type: ignore
    pjit._resolve_and_lower = lower
    _strip_traced_jaxprs()
    _drop_dead_observations()


def _drop_dead_observations() -> None:
    """Partial evaluation drops dead code, and observing a variable must not keep it alive."""
    tracers_to_jaxpr = pe.tracers_to_jaxpr

    def to_jaxpr(inputs: Any, outputs: Any, handles: Any, *args: Any, **kwargs: Any) -> Any:
        ours = [handle for handle in handles if handle.recipe.primitive is observe_p]
        if ours:
            # The list is the trace's own, where a tracer would look leaked once tracing is over.
            handles[:] = [handle for handle in handles if handle.recipe.primitive is not observe_p]
            live = {id(tracer) for tracer in util.toposort((*inputs, *outputs, *handles))}
            kept = (h for h in ours if id(h.parents[0]) in live or is_essential(h.recipe.params))
            handles = [*handles, *kept]
        return tracers_to_jaxpr(inputs, outputs, handles, *args, **kwargs)

    pe.tracers_to_jaxpr = to_jaxpr


def _strip_traced_jaxprs() -> None:
    """`jit(f).trace(x).jaxpr` is also how `make_jaxpr` and `export` come by a jaxpr."""
    original: Any = stages.Traced.__dict__["jaxpr"]

    def get(traced: Any) -> Any:
        jaxpr = original.__get__(traced)
        return jaxpr if _only_evaluated(sys._getframe(1)) else strip(jaxpr)

    stages.Traced.jaxpr = property(get, original.__set__)  # type: ignore


def _only_evaluated(frame: Any) -> bool:
    """Whether the jaxpr is for us, or for Equinox to evaluate, as diffrax's vector fields are."""
    while frame and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module == "equinox._ad" or module.startswith("jaxscope.engine.")
