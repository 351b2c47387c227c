"""The transformations in progress, and which values a stop inside them can read.

Private modules are imported inside functions, so that one that moves fails its self-test only.
"""

import dataclasses
from typing import Any

import jax
import jax.core

from jaxscope.engine.jax_internals.self_tests import expect, holds


def is_ref(value: Any) -> bool:
    """Whether this is a mutable array, or a tracer of one."""
    if isinstance(value, jax.core.Tracer):
        return type(value.aval).__name__.endswith("Ref")
    return type(value).__module__.startswith("jax") and type(value).__name__ in (
        "Ref",
        "ArrayRef",
        "MutableArray",
    )


@dataclasses.dataclass(frozen=True)
class Traces:
    """The transformations in progress on this thread."""

    own: tuple[Any, ...]  # up to and including the innermost one that makes a jaxpr
    enclosing: tuple[Any, ...]
    is_staged: bool  # whether one of them makes a jaxpr

    def owns(self, tracer: Any) -> bool:
        return any(tracer._trace is trace for trace in self.own)

    def encloses(self, tracer: Any) -> bool:
        return any(tracer._trace is trace for trace in self.enclosing)

    def can_read_ref(self, ref: Any) -> bool:
        """Reading a frozen mutable array is accepted when tracing, and fails when compiling."""
        if not (self.is_staged and self.owns(ref) and holds(_test_frozen_refs)):
            return False
        return not _has_frozen_refs(self.own[-1])


def current_traces() -> Traces | None:
    """None if this JAX does not let us know."""
    return _current_traces() if holds(_test_trace_chain) else None


def _current_traces() -> Traces:
    from jax._src import core
    from jax._src.interpreters import partial_eval

    stack = reversed(core.unsafe_get_trace_stack(core.trace_ctx.trace))
    chain = [trace for trace in stack if trace is not None and trace is not core.eval_trace]
    staging = (n for n, t in enumerate(chain, 1) if isinstance(t, partial_eval.DynamicJaxprTrace))
    cut = next(staging, None)
    # A partial evaluation's tracers are tangents, and a callback that waits for one never runs.
    own = [trace for trace in chain[:cut] if not isinstance(trace, partial_eval.JaxprTrace)]
    return Traces(tuple(own), tuple(chain[cut:] if cut else ()), is_staged=cut is not None)


def _has_frozen_refs(staging_trace: Any) -> bool:
    frame = staging_trace.frame
    eqns = frame.get_eqns() if hasattr(frame, "get_eqns") else frame.eqns
    return any(eqn.primitive.name in ("freeze", "free_ref") for eqn in eqns)


def _test_trace_chain() -> None:
    """a breakpoint may fail in a reused inner `jit` or a `custom_vjp`"""

    def outer(x: Any) -> None:
        def middle(y: Any) -> None:
            def inner(z: Any) -> None:
                traces = _current_traces()
                expect(traces.owns(y) and traces.owns(z))
                expect(traces.encloses(x) and not traces.owns(x))

            jax.vmap(inner)(y[None])

        jax.jit(middle)(x)

    expect(_current_traces() == Traces((), (), is_staged=False))
    jax.make_jaxpr(outer)(1.0)


def _test_frozen_refs() -> None:
    """a breakpoint does not show mutable arrays"""
    from jax._src import core

    def traced(x: Any) -> None:
        ref = (getattr(core, "new_ref", None) or core.mutable_array)(x)  # pyright: ignore[reportAttributeAccessIssue]
        expect(is_ref(ref) and not is_ref(x) and not _has_frozen_refs(core.trace_ctx.trace))
        core.freeze(ref)
        expect(_has_frozen_refs(core.trace_ctx.trace))

    jax.make_jaxpr(traced)(1.0)


SELF_TESTS = (
    _test_trace_chain,
    _test_frozen_refs,
)
