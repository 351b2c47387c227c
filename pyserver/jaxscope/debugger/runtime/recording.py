"""At trace time: records the user's frames, and picks the tracers to pass to the callback."""

import dataclasses
import dis
import functools
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType

import jax
import jax.numpy as jnp

from jaxscope.debugger.runtime import frames, snapshot
from jaxscope.debugger.runtime.frames import RecordedFrame
from jaxscope.debugger.runtime.snapshot import Snapshot
from jaxscope.engine.jax_internals import jax_frames, refs, trace_stack
from jaxscope.engine.jax_internals.core import ShapedArray, Tracer
from jaxscope.model.spelling import spell_type


@dataclasses.dataclass
class Recording:
    frames: list[RecordedFrame]  # innermost first
    tracers: list[jax.Array]
    depth: int  # how many of the frames are the user's, whichever were asked for
    is_staged: bool  # the code is becoming a jaxpr, so the callback will run after it has returned


def record(
    top: FrameType,
    filter_frames: bool,
    num_frames: int | None,
    variables: Mapping[str, object] | None = None,
) -> Recording:
    """Record the frames of the innermost function that JAX is tracing, and those that it called.

    Frames further out are left alone. JAX may reuse this trace for other callers, and then
    their values would be those of the first. `variables` stand in for those that `top` has now.
    """
    stack = list(frames.stack(top))
    staging = next((n for n, f in enumerate(stack) if f.f_code in jax_frames.STAGING), None)
    traces = trace_stack.current_traces()
    if not jax_frames.can_find_staging() or (traces and traces.is_staged and staging is None):
        staging = 1
    traced = frames.under_transformations(stack) if staging is None else stack[:staging]
    shown = [top, *(frame for frame in traced[1:] if frames.is_shown(frame.f_code, filter_frames))]
    operands = _Operands(
        traces,
        is_staged=staging is not None,
        # A custom derivative refuses to close over a value that is being differentiated.
        may_close_over=not any(jax_frames.is_custom_derivative(frame.f_code) for frame in stack),
    )
    recorded = [
        _record_frame(frame, operands, frame is top, variables if frame is top else None)
        for frame in shown[:num_frames]
    ]
    depth = 1 + sum(frames.is_shown(frame.f_code, filter_frames=True) for frame in traced[1:])
    return Recording(recorded, operands.tracers, depth, operands.is_staged)


class _Operands:
    """The tracers that the callback will receive as arrays."""

    def __init__(
        self, traces: trace_stack.Traces | None, is_staged: bool, may_close_over: bool
    ) -> None:
        self.is_staged = is_staged
        self.tracers: list[jax.Array] = []
        self._may_close_over = may_close_over
        self._traces = traces
        self._added: dict[int, Snapshot] = {}

    def add(self, tracer: Tracer, in_top_frame: bool, in_closure: bool) -> Snapshot:
        if not isinstance(tracer, Tracer):
            if self.is_staged:
                return snapshot.unavailable("a mutable array that is not an argument")
            return snapshot.constant(tracer)
        if self._traces is None:
            reachable = in_top_frame
        else:
            closed_over = in_closure and self._may_close_over and self._traces.encloses(tracer)
            reachable = closed_over or self._traces.owns(tracer)
        if not reachable:
            return frames.outside(tracer) if self.is_staged else frames.concrete(tracer)
        if id(tracer) not in self._added:
            self._added[id(tracer)] = self._pass(tracer)
        return self._added[id(tracer)]

    def _pass(self, tracer: Tracer) -> Snapshot:
        index = len(self.tracers)
        if refs.is_mutable_array(tracer):
            if self._traces is None or not self._traces.can_read_ref(tracer):
                return snapshot.unavailable("a mutable array that may have been frozen")
            tracer = tracer[...]
        if not isinstance(tracer.aval, ShapedArray):
            return snapshot.unavailable(f"{tracer.aval} is not an array")
        if jnp.issubdtype(tracer.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(tracer)
            self.tracers.append(jax.random.key_data(tracer))
            return Snapshot(lambda arrays: jax.random.wrap_key_data(arrays[index], impl=impl))
        is_extended = jnp.issubdtype(tracer.dtype, jax.dtypes.extended)
        if is_extended or tracer.dtype == jax.dtypes.float0:
            return snapshot.unavailable(
                f"{spell_type(str(tracer.dtype), tracer.shape)} has no data"
            )
        self.tracers.append(tracer)
        return Snapshot(lambda arrays: arrays[index])


def _record_frame(
    frame: FrameType, operands: _Operands, is_top: bool, given: Mapping[str, object] | None
) -> RecordedFrame:
    code = frame.f_code
    variables: dict[str, Snapshot] = {}
    # JAX's own frames hold tracers of every level, and a module's variables are its globals.
    if not jax_frames.is_jax_code(code) and frame.f_locals is not frame.f_globals:
        for name, value in dict(frame.f_locals if given is None else given).items():
            # An array may also come from a closure further out, as a solver's `args` do.
            in_closure = name in code.co_freevars or (is_top and issubclass(type(value), Tracer))
            add = functools.partial(operands.add, in_top_frame=is_top, in_closure=in_closure)
            variables[name] = snapshot.take(value, add)
    used = {name: frame.f_globals[name] for name in _globals_read(code) if name in frame.f_globals}
    return RecordedFrame(code, frame.f_lineno, frame.f_globals, variables, used)


@functools.lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> Sequence[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
