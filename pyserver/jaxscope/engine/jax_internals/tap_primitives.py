"""The primitives that mark a variable in a jaxpr.

`observe` has no result. It says "this is the value of that variable", or "this is a term of its
gradient", and nothing depends on it, so residuals and forwarding stay as they would have been.

`probe` is an identity that waits to be differentiated. With `sign` 1 it says that the uses of its
result count towards a variable's gradient, and with -1 that they no longer do. Its JVP moves it
onto the tangent alone. `taps/transposition.py` trades it for `use`, whose transpose is an
`observe`.

None of them reaches XLA: see `taps/removal.py`.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import ad_util, core, source_info_util, util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import JaxprEqn, Params, Primitive, Trace, Tracer

FEATURE = "recording variables"
OBSERVE, PROBE = "jaxscope_observe", "jaxscope_probe"

_DIFFERENTIATING = (ad.JVPTrace, ad.LinearizeTrace)
_TRANSPARENT = (batching.BatchTrace, pe.DynamicJaxprTrace, pe.JaxprTrace)

on_concrete: list[Callable[..., None]] = []
"""Each is called with the array and the parameters of an `observe` in eager code."""
cotangent_takers: list[Callable[[object, tuple[object, ...]], tuple[object, ...]]] = []
"""Each is offered a use's cotangent with its taps, and returns those that it leaves."""


class _Observe(Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Trace, args: Sequence[Any], *rest: Any) -> list[Any]:  # type: ignore
        (x,), params = args, rest[-1]
        if isinstance(trace, pe.DynamicJaxprTrace):
            return super().bind_with_trace(trace, args, *rest)
        if isinstance(trace, core.EvalTrace):
            for listener in on_concrete:
                listener(x, **params)
        elif isinstance(trace, _DIFFERENTIATING):
            _observe_in(trace.parent_trace, trace.to_primal_tangent_pair(x)[0], params)
        elif isinstance(trace, batching.BatchTrace):
            inner, axis = trace.to_batch_info(x)
            _observe_in(trace.parent_trace, inner, {**params, "lanes": (*params["lanes"], axis)})
        elif isinstance(trace, pe.JaxprTrace):
            _observe_partially(trace, trace.to_jaxpr_tracer(x), params)
        return []


class _Probe(Primitive):
    def bind_with_trace(self, trace: Trace, args: Sequence[Any], *rest: Any) -> Any:  # type: ignore
        (x,), params = args, rest[-1]
        if isinstance(trace, _DIFFERENTIATING):
            # Only the innermost differentiation counts: the gradients of several would mix.
            if params["tangent"] or type(trace.to_primal_tangent_pair(x)[1]) is ad_util.Zero:
                return x
        elif not isinstance(trace, _TRANSPARENT):
            # Eager code, or an interpreter that has no rule for us, such as `jet`.
            return x
        return super().bind_with_trace(trace, args, *rest)


class _Use(Primitive):
    def bind_with_trace(self, trace: Trace, args: Sequence[Any], *rest: Any) -> Any:  # type: ignore
        return args[0]


observe_p = _Observe(OBSERVE)
probe_p = _Probe(PROBE)
use_p = _Use("jaxscope_use")


def observe(x: object, taps: tuple[object, ...], transposition: object = None) -> None:
    """Observe a value, or a term of the gradient that `transposition` computes.

    `lanes` gathers the axis that each enclosing `vmap` adds, innermost first.
    """
    if isinstance(x, Tracer) or transposition:
        observe_p.bind(x, taps=taps, transposition=transposition, lanes=())
        return
    for listener in on_concrete:
        listener(x, taps=taps, transposition=None, lanes=())


def _observe_in(trace: Trace | None, x: object, params: Params) -> None:
    with core.set_current_trace(trace):
        observe_p.bind(x, **params)


def _observe_partially(trace: pe.JaxprTrace, tracer: pe.JaxprTracer, params: Params) -> None:
    if tracer.pval.is_known():
        _observe_in(trace.parent_trace, tracer.pval.get_known(), params)
        return
    source = source_info_util.current().replace(name_stack=trace._current_truncated_name_stack())
    recipe = pe.new_eqn_recipe(
        trace, [tracer], [], observe_p, dict(params), core.no_effects, source
    )
    trace.effect_handles.append(pe.EffectHandle([tracer], recipe))


def is_essential(params: Params) -> bool:
    return not params["transposition"] and params["taps"][0].is_essential


def _keep_if_used_anyway(*args: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Dead code must stay dead. JAX tells a rule nothing of its operand's uses, so we look."""
    eqn = args[-1]
    used_later = sys._getframe(1).f_locals.get("env", {})
    keep = isinstance(eqn.invars[0], core.Literal) or bool(used_later.get(eqn.invars[0]))
    keep = keep or is_essential(eqn.params)
    return [keep], eqn if keep else None


def install() -> None:
    """Partial evaluation drops dead code too, and has no rule by which to ask a primitive."""
    patches.PARTIAL_JAXPR.apply(_dropping_dead_observations)


def _dropping_dead_observations(tracers_to_jaxpr: Callable[..., object]) -> Callable[..., object]:
    def to_jaxpr(
        inputs: Sequence[Tracer],
        outputs: Sequence[Tracer],
        handles: list[Any],
        *args: object,
        **kwargs: object,
    ) -> object:
        ours = [handle for handle in handles if handle.recipe.primitive is observe_p]
        if ours:
            # The list is the trace's own, where a tracer would look leaked once tracing is over.
            handles[:] = [handle for handle in handles if handle.recipe.primitive is not observe_p]
            live = {id(tracer) for tracer in util.toposort((*inputs, *outputs, *handles))}
            kept = (h for h in ours if id(h.parents[0]) in live or is_essential(h.recipe.params))
            handles = [*handles, *kept]
        return tracers_to_jaxpr(inputs, outputs, handles, *args, **kwargs)

    return to_jaxpr


def _never_recompute(
    _: object, unknown: Sequence[bool], __: object, eqn: JaxprEqn
) -> tuple[Any, ...]:
    """Under `remat`, a second copy would count each value twice."""
    return (None, eqn, [], [], []) if unknown[0] else (eqn, None, [], [], [])


def _probe_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    if not isinstance(tangents[0], Tracer):
        return primals[0], tangents[0]  # Binding would change the type of a Python number.
    return primals[0], probe_p.bind(tangents[0], **{**params, "tangent": True})


def _use_transpose(
    cotangent: object, _: object, *, taps: tuple[object, ...], transposition: object
) -> list[object]:
    for take in cotangent_takers:
        taps = take(cotangent, taps)
    if taps and type(cotangent) is not ad_util.Zero:
        observe(cotangent, taps, transposition)
    return [cotangent]


observe_p.def_abstract_eval(lambda x, **_: [])
ad.primitive_transposes[observe_p] = lambda cotangents, x, **_: [None]
pe.dce_rules[observe_p] = _keep_if_used_anyway
pe.partial_eval_jaxpr_custom_rules[observe_p] = _never_recompute
mlir.register_lowering(observe_p, lambda ctx, x, **_: [])

probe_p.def_abstract_eval(lambda x, **_: x)
ad.primitive_jvps[probe_p] = _probe_jvp
ad.primitive_transposes[probe_p] = lambda cotangent, x, **_: [cotangent]
batching.defvectorized(probe_p)
mlir.register_lowering(probe_p, lambda ctx, x, **_: [x])

use_p.def_abstract_eval(lambda x, **_: x)
ad.primitive_transposes[use_p] = _use_transpose
