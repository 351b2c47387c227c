"""`jax.debug.breakpoint`, replaced by one that stops in the editor."""

import functools
import sys
from collections.abc import Callable
from types import FrameType

import jax

from jaxscope.debugger.runtime import console, frames, stepping, stopping
from jaxscope.debugger.runtime.arrival import StackOptions
from jaxscope.debugger.runtime.points import Point
from jaxscope.debugger.runtime.recording import record
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.jax_internals import jax_debug, trace_stack
from jaxscope.engine.stops import gradient_stops, lane_guards, origins, self_test
from jaxscope.engine.stops.stop_primitive import Route, Visit


def install() -> None:
    jax_debug.replace_breakpoint(_stopping_in_editor)
    stopping.on_any_stop(stepping.cancel)
    with warning_on_failure(lane_guards.UNGUARDED):
        lane_guards.install()
    with warning_on_failure("breakpoints will not stop in the backward pass"):
        gradient_stops.install()


def _stopping_in_editor(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def breakpoint(
        *,
        backend: str | None = None,
        filter_frames: bool = True,
        num_frames: int | None = None,
        ordered: bool = False,
        token: object = None,
        **kwargs: object,
    ) -> object:
        if backend is not None:  # the user asks for one of JAX's own debuggers by name
            return stock(
                backend=backend,
                filter_frames=filter_frames,
                num_frames=num_frames,
                ordered=ordered,
                token=token,
                **kwargs,
            )
        if token is not None and ordered:
            raise ValueError("`ordered` and `token` are mutually exclusive arguments.")
        top = sys._getframe(1)
        with warning_on_failure(
            f"skipped the breakpoint at {top.f_code.co_filename}:{top.f_lineno}"
        ):
            return _break(top, StackOptions(filter_frames, num_frames), ordered, token)
        return token

    return breakpoint


def can_stage() -> bool:
    """The hooks on compiling and running go in with the first stop that is traced."""
    origins.follow_callbacks_staged_by(_stage_with_token)
    return self_test.can_stage_stops()


def _break(top: FrameType, options: StackOptions, ordered: bool, token: object) -> object:
    traces = trace_stack.current_traces()
    if traces is not None and not traces.own:
        _stop_in_python(top, options)
        return token
    if not can_stage():
        _stop_in_python(top, options)
        return token
    limit = None if options.num_frames is None else max(options.num_frames, 1)
    recording = record(top, options.filter_frames, limit)
    point = Point(recording.frames, recording.depth, None, options)
    point.running_top = None if recording.is_staged else top
    if token is None:
        return point.stage(recording.tracers, ordered=ordered)
    try:
        return _stage_with_token(point, recording.tracers, token)
    finally:
        point.running_top = None


def _stage_with_token(point: Point, tracers: list[jax.Array], token: object) -> object:
    def pass_token(token: object, *arrays: jax.Array) -> object:
        origin = origins.origin()
        sites = origin.call_sites if origin and point.running_top is None else ()
        executions = origin.executions if origin else None
        point.reach(Visit(Route(point, (), sites, ()), arrays, (), executions=executions))
        return token

    # JAX runs a program with no effects from C++, where we would not see who called it.
    jax.debug.callback(lambda: None)
    # As with JAX's own breakpoint, no gradient flows through the token.
    token, tracers = jax.lax.stop_gradient((token, tracers))
    types = jax.eval_shape(lambda: token)
    return jax.pure_callback(pass_token, types, token, *tracers, vmap_method="sequential")


def _stop_in_python(top: FrameType, options: StackOptions) -> None:
    if not console.editor_is_connected() or stopping.is_evaluating(top):
        return
    stack = list(frames.stack(top))
    # A custom derivative's rule gets plain arrays from an eager `grad`, but its callers do not.
    if options.num_frames is None and not frames.hold_tracers(stack):
        stopping.stop(top)
        return
    callers = frames.live(stack[1:], options.filter_frames)
    if step := stopping.stop(frames.link([frames.copy(top), *callers], options.num_frames)):
        stopping.continue_step(top, step)
