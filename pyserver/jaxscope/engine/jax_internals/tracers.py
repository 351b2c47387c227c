"""Changing what a tracer stands for, while it stays the same object."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Trace, Tracer

_FIELDS: dict[type, tuple[str, ...]] = {
    ad.JVPTracer: ("tangent",),
    ad.LinearizeTracer: ("tangent",),
    batching.BatchTracer: ("val",),
    pe.DynamicJaxprTracer: ("val", "parent"),
}

_frozen_counts: weakref.WeakKeyDictionary[Trace, int] = weakref.WeakKeyDictionary()
_awaited: dict[tuple[int, int], list[Callable[[Tracer], None]]] = {}


def can_redirect(x: Any) -> bool:
    """Whether it is a live tracer of an array of plain numbers."""
    return (
        type(x) in _FIELDS
        and x._trace.is_valid()
        and isinstance(x.aval, core.ShapedArray)
        and not jnp.issubdtype(x.aval.dtype, jax.dtypes.extended)
        and x.aval.dtype != jax.dtypes.float0
    )


def constant_of(x: Tracer) -> object | None:
    """The array behind a tracer that is a constant of its jaxpr."""
    constant = x._trace.get_const(x) if isinstance(x, pe.DynamicJaxprTracer) else None
    return None if isinstance(constant, Tracer) else constant


def in_trace_of(x: Tracer) -> contextlib.AbstractContextManager[object]:
    """What is bound inside passes by the transformations that began after `x` was made."""
    return core.set_current_trace(x._trace)


def redirect(x: Tracer, result: Tracer) -> None:
    """Later uses of `x` are uses of `result`, which must be an identity of it."""
    if result is x or type(result) is not type(x) or result._trace is not x._trace:
        return
    if isinstance(x, pe.DynamicJaxprTracer):
        frame: Any = x._trace.frame
        if hasattr(frame, "tracer_to_var"):
            variables = frame.tracer_to_var
            variables[id(x)], variables[id(result)] = variables[id(result)], variables[id(x)]
            return
        _freeze_operands(x._trace)
    for name in _FIELDS[type(x)]:
        setattr(x, name, getattr(result, name))


def _freeze_operands(trace: pe.DynamicJaxprTrace) -> None:
    """An equation reads its tracers only when tracing ends: give it ones that will not change."""
    eqns: list[Any] = trace.frame.tracing_eqns
    for index in range(_frozen_counts.get(trace, 0), len(eqns)):
        # It may be behind a weak reference, or until JAX 0.10 behind a closure.
        eqn: Any = eqns[index]() if callable(eqns[index]) else eqns[index]
        if hasattr(eqn, "in_tracers"):
            eqn.in_tracers = [_Operand(tracer) for tracer in eqn.in_tracers]
    _frozen_counts[trace] = len(eqns)


class _Operand:
    __slots__ = ("parent", "tracer", "val")

    def __init__(self, tracer: pe.DynamicJaxprTracer) -> None:
        # The tracer is kept because JAX forgets a constant when its tracer dies.
        self.tracer, self.val, self.parent = tracer, tracer.val, tracer.parent


def await_use(
    staging: Trace | None, x: Tracer, action: Callable[[Tracer], None]
) -> Callable[[], None]:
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


def install() -> None:
    @patches.NEW_CONSTANT.apply
    def _(new_const: Callable[..., Tracer]) -> Callable[..., Tracer]:
        def use_constant(trace: Trace, constant: object, *args: object, **kwargs: object) -> Tracer:
            tracer = new_const(trace, constant, *args, **kwargs)
            if _awaited:
                for action in _awaited.pop((id(trace), id(constant)), ()):
                    action(tracer)
            return tracer

        return use_constant
