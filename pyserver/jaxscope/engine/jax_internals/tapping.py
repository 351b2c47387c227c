"""Tapping a tracer in place.

The tracer stays the same object and comes to stand for the probe's result, so that the user's
containers need no rebuilding and `is` answers as it did.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import array, core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import tap_primitives
from jaxscope.engine.jax_internals.tap_removal import KEEPS_TAPS

_FIELDS: dict[type, tuple[str, ...]] = {
    ad.JVPTracer: ("tangent",),
    ad.LinearizeTracer: ("tangent",),
    batching.BatchTracer: ("val",),
    pe.DynamicJaxprTracer: ("val", "parent"),
}
Tracer: Any = core.Tracer
CONCRETE_TYPES = (array.ArrayImpl, np.ndarray)
_RUNS_USER_CODE = (pe.DynamicJaxprTrace, ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace)

_frozen_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_awaited: dict[tuple[int, int], list[Callable[[Any], None]]] = {}


def is_tracing() -> bool:
    trace = core.trace_ctx.trace
    return trace is not core.eval_trace and trace is not None


def _traces() -> Iterator[Any]:
    """The transformations now in force, innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None and trace is not core.eval_trace:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def current_staging() -> Any | None:
    """The trace that is building a jaxpr of what runs now, or None under eager transformations."""
    return next((trace for trace in _traces() if isinstance(trace, pe.DynamicJaxprTrace)), None)


def outermost_trace() -> Any:
    return list(_traces())[-1]


def is_differentiating() -> bool:
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in _traces())


def keeps_taps(staging: Any) -> bool:
    return getattr(staging.frame.debug_info, "traced_for", None) in KEEPS_TAPS


def is_tappable(x: Any) -> bool:
    return (
        type(x) in _FIELDS
        and tap_primitives.FEATURE not in guard.failures
        and x._trace.is_valid()
        and isinstance(x.aval, core.ShapedArray)
        and not jnp.issubdtype(x.aval.dtype, jax.dtypes.extended)
        and x.aval.dtype != jax.dtypes.float0
    )


def is_closed_over(x: Any) -> bool:
    """Whether the jaxpr now being built will take `x` as a constant, some time later."""
    inner = itertools.takewhile(lambda trace: trace is not x._trace, _traces())
    return any(isinstance(trace, pe.DynamicJaxprTrace) for trace in inner)


on_observe: list[Callable[[Any, Any], None]] = []
"""Each is called with an array and the tap that is about to record it."""


def observe(x: Any, tap: Any) -> None:
    for listener in on_observe:
        listener(x, tap)
    # JAX may yet fold a constant away, and an equation of ours would hold it in the jaxpr.
    concrete = _constant_of(x) if isinstance(x, core.Tracer) else x
    if concrete is not None:
        tap_primitives.observe(concrete, (tap,))
        return
    with core.set_current_trace(x._trace):
        tap_primitives.observe(x, (tap,))


def _constant_of(x: Any) -> Any | None:
    constant = x._trace.get_const(x) if isinstance(x, pe.DynamicJaxprTracer) else None
    return None if isinstance(constant, core.Tracer) else constant


def probe(x: Any, tap: Any, sign: int) -> None:
    """From here on, uses of `x` go through a probe."""
    if _constant_of(x) is not None:
        return
    with core.set_current_trace(x._trace):
        probed = tap_primitives.probe_p.bind(x, tap=tap, sign=sign, tangent=False)
    if probed is x or type(probed) is not type(x) or probed._trace is not x._trace:
        return
    if isinstance(x, pe.DynamicJaxprTracer):
        frame: Any = x._trace.frame
        if hasattr(frame, "tracer_to_var"):
            variables = frame.tracer_to_var
            variables[id(x)], variables[id(probed)] = variables[id(probed)], variables[id(x)]
            return
        _freeze_operands(x._trace)
    for name in _FIELDS[type(x)]:
        setattr(x, name, getattr(probed, name))


def _freeze_operands(trace: Any) -> None:
    """An equation reads its tracers only when tracing ends: give it ones that will not change."""
    eqns = trace.frame.tracing_eqns
    for index in range(_frozen_counts.get(trace, 0), len(eqns)):
        # It may be behind a weak reference, or until JAX 0.10 behind a closure.
        eqn: Any = eqns[index]() if callable(eqns[index]) else eqns[index]
        if hasattr(eqn, "in_tracers"):
            eqn.in_tracers = [_Operand(tracer) for tracer in eqn.in_tracers]
    _frozen_counts[trace] = len(eqns)


class _Operand:
    __slots__ = ("parent", "tracer", "val")

    def __init__(self, tracer: Any) -> None:
        # The tracer is kept because JAX forgets a constant when its tracer dies.
        self.tracer, self.val, self.parent = tracer, tracer.val, tracer.parent


def await_use(staging: Any, x: Any, action: Callable[[Any], None]) -> Callable[[], None]:
    """Call `action` with the tracer that stands for closed-over `x`, when `x` is next used.

    Making that tracer now would add a constant to the jaxpr. Returns a way to stop waiting.
    """
    key = (id(staging), id(x))
    _awaited.setdefault(key, []).append(action)

    def cancel() -> None:
        actions = [other for other in _awaited.pop(key, ()) if other is not action]
        if actions:
            _awaited[key] = actions

    return cancel


def install(on_new_trace: Callable[[], None] | None) -> None:
    new_const = pe.DynamicJaxprTrace.new_const
    init = core.Trace.__init__

    def use_constant(trace: Any, constant: Any, *args: Any, **kwargs: Any) -> Any:
        tracer = new_const(trace, constant, *args, **kwargs)
        if _awaited:
            for action in _awaited.pop((id(trace), id(constant)), ()):
                action(tracer)
        return tracer

    def start_trace(trace: Any) -> None:
        init(trace)
        if on_new_trace and isinstance(trace, _RUNS_USER_CODE):
            on_new_trace()

    pe.DynamicJaxprTrace.new_const = use_constant  # type: ignore
    if on_new_trace:
        core.Trace.__init__ = start_trace  # type: ignore
