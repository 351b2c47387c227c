"""The transformations in progress on this thread, and which tracers belong to them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.jax_internals import patches, refs
from jaxscope.engine.jax_internals.core import Params, Trace, Tracer
from jaxscope.engine.jax_internals.self_tests import expect, holds

_RUN_USER_CODE = (pe.DynamicJaxprTrace, ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace)


def is_tracing() -> bool:
    trace = core.trace_ctx.trace
    return trace is not core.eval_trace and trace is not None


def _traces() -> Iterator[Trace]:
    """Innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None and trace is not core.eval_trace:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def current_staging() -> Trace | None:
    """The trace that is building a jaxpr of what runs now, or None under eager transformations."""
    return next((trace for trace in _traces() if isinstance(trace, pe.DynamicJaxprTrace)), None)


def traced_for(staging: Any) -> str:
    """What its jaxpr is for, as in `jit` or `scan`."""
    return getattr(staging.frame.debug_info, "traced_for", None) or ""


def count_equations(staging: Any) -> int:
    return len(_equations(staging))


def params_with_effects(staging: Any, start: int) -> list[Params]:
    """Of the equations that it has got since it had so many."""
    # JAX holds one with no effect weakly, as it may yet be dropped.
    return [eqn.params for eqn in _equations(staging)[start:] if getattr(eqn, "effects", None)]


def _equations(staging: Any) -> list[Any]:
    frame = staging.frame
    return frame.tracing_eqns if hasattr(frame, "tracing_eqns") else frame.eqns


def origin_of(tracer: Any) -> tuple[str, str]:
    """What made it a tracer, as in `jit` or `vmap`, and the file of the function so traced."""
    while has_tangent(tracer):
        tracer = tracer.primal
    if not isinstance(tracer, pe.DynamicJaxprTracer):
        return "vmap" if isinstance(tracer, batching.BatchTracer) else "", ""
    info: Any = tracer._debug_info
    return info.traced_for, defined_at(info)[0]


def named_axes() -> dict[str, int]:
    """The sizes of the axes that `vmap`, `pmap` and `shard_map` have named."""
    return {name: n for name, n in core.get_axis_env().axis_sizes.items() if isinstance(name, str)}


def outermost_trace() -> Trace:
    return list(_traces())[-1]


def is_differentiating() -> bool:
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in _traces())


def has_tangent(x: object) -> bool:
    return issubclass(type(x), ad.JVPTracer | ad.LinearizeTracer)


def is_closed_over(x: Tracer) -> bool:
    """Whether the jaxpr now being built will take `x` as a constant, some time later."""
    inner = itertools.takewhile(lambda trace: trace is not x._trace, _traces())
    return any(isinstance(trace, pe.DynamicJaxprTrace) for trace in inner)


def on_new_trace(listener: Callable[[], None]) -> None:
    """It is called by the constructor of each trace under which the user's code may run."""

    @patches.START_TRACE.apply
    def _(init: Callable[[Trace], None]) -> Callable[[Trace], None]:
        def start_trace(trace: Trace) -> None:
            init(trace)
            if isinstance(trace, _RUN_USER_CODE):
                listener()

        return start_trace


def outside_constructors(frame: FrameType) -> FrameType:
    """The first frame, from this one outwards, that is not the constructor of such a trace."""
    codes = set()
    for kind in (*_RUN_USER_CODE, *(sub for k in _RUN_USER_CODE for sub in k.__subclasses__())):
        init = vars(kind).get("__init__")
        while init is not None:
            codes.add(id(init.__code__))
            init = getattr(init, "__wrapped__", None)
    while frame.f_back and id(frame.f_code) in codes:
        frame = frame.f_back
    return frame


@dataclasses.dataclass(frozen=True)
class Traces:
    """The transformations in progress, as a stop inside them can read their values."""

    own: tuple[Trace, ...]  # up to and including the innermost one that makes a jaxpr
    enclosing: tuple[Trace, ...]
    is_staged: bool  # whether one of them makes a jaxpr

    def owns(self, tracer: Tracer) -> bool:
        return any(tracer._trace is trace for trace in self.own)

    def encloses(self, tracer: Tracer) -> bool:
        return any(tracer._trace is trace for trace in self.enclosing)

    def can_read_ref(self, ref: Tracer) -> bool:
        """Reading a frozen mutable array is accepted when tracing, and fails when compiling."""
        if not (self.is_staged and self.owns(ref) and holds(_test_frozen_refs)):
            return False
        return not _has_frozen_refs(self.own[-1])


def current_traces() -> Traces | None:
    """None if this JAX does not let us know."""
    return _current_traces() if holds(_test_trace_stack) else None


def _current_traces() -> Traces:
    stack = reversed(core.unsafe_get_trace_stack(core.trace_ctx.trace))
    chain = [trace for trace in stack if trace is not None and trace is not core.eval_trace]
    staging = (n for n, t in enumerate(chain, 1) if isinstance(t, pe.DynamicJaxprTrace))
    cut = next(staging, None)
    # A partial evaluation's tracers are tangents, and a callback that waits for one never runs.
    own = [trace for trace in chain[:cut] if not isinstance(trace, pe.JaxprTrace)]
    return Traces(tuple(own), tuple(chain[cut:] if cut else ()), is_staged=cut is not None)


def _has_frozen_refs(staging_trace: Any) -> bool:
    frame = staging_trace.frame
    eqns = frame.get_eqns() if hasattr(frame, "get_eqns") else frame.eqns
    return any(eqn.primitive.name in ("freeze", "free_ref") for eqn in eqns)


def _test_trace_stack() -> None:
    """a breakpoint may fail in a reused inner `jit` or a `custom_vjp`"""

    def outer(x: Tracer) -> None:
        def middle(y: Any) -> None:
            def inner(z: Tracer) -> None:
                traces = _current_traces()
                expect(traces.owns(y) and traces.owns(z))
                expect(traces.encloses(x) and not traces.owns(x))

            jax.vmap(inner)(y[None])

        jax.jit(middle)(x)

    expect(_current_traces() == Traces((), (), is_staged=False))
    jax.make_jaxpr(outer)(1.0)


def _test_frozen_refs() -> None:
    """a breakpoint does not show mutable arrays"""

    def traced(x: Tracer) -> None:
        ref = (getattr(core, "new_ref", None) or core.mutable_array)(x)  # pyright: ignore[reportAttributeAccessIssue]
        expect(refs.is_mutable_array(ref) and not refs.is_mutable_array(x))
        expect(not _has_frozen_refs(core.trace_ctx.trace))
        core.freeze(ref)
        expect(_has_frozen_refs(core.trace_ctx.trace))

    jax.make_jaxpr(traced)(1.0)


SELF_TESTS = (_test_trace_stack, _test_frozen_refs)
