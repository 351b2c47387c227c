"""`jax.debug.breakpoint`, replaced by one that stops in the editor."""

import functools
import sys
from types import FrameType
from typing import Any

import jax

from jaxscope.debugger.runtime import console, frames, stepping, stopping
from jaxscope.debugger.runtime.arrival import StackOptions
from jaxscope.debugger.runtime.capture import capture
from jaxscope.debugger.runtime.points import Point
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.jax_internals import callback_origins, trace_chain
from jaxscope.engine.stops import gradient_stops, lane_guards, routing, stop_self_test
from jaxscope.engine.stops.stop_primitive import Route, Visit


def install() -> None:
    stock = jax.debug.breakpoint

    @functools.wraps(stock)
    def breakpoint(
        *,
        backend: str | None = None,
        filter_frames: bool = True,
        num_frames: int | None = None,
        ordered: bool = False,
        token: Any = None,
        **kwargs: Any,
    ) -> Any:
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

    jax.debug.breakpoint = breakpoint
    callback_origins.rewrites.append(routing.route)
    stopping.on_any_stop(stepping.cancel)
    with warning_on_failure("under `vmap`, breakpoints stop in branches that are not taken"):
        lane_guards.install()
    with warning_on_failure("breakpoints will not stop in the backward pass"):
        gradient_stops.install()


def can_stage() -> bool:
    """The hooks on compiling and running go in with the first stop that is traced."""
    callback_origins.follow_callbacks_staged_by(_stage_with_token)
    return stop_self_test.can_stage_stops()


def _break(top: FrameType, options: StackOptions, ordered: bool, token: Any) -> Any:
    traces = trace_chain.current_traces()
    if traces is not None and not traces.own:
        _stop_in_python(top, options)
        return token
    if not can_stage():
        _stop_in_python(top, options)
        return token
    limit = None if options.num_frames is None else max(options.num_frames, 1)
    captured = capture(top, options.filter_frames, limit)
    point = Point(captured.frames, captured.depth, None, options)
    point.running_top = None if captured.is_staged else top
    if token is None:
        return point.stage(captured.tracers, ordered=ordered)
    try:
        return _stage_with_token(point, captured.tracers, token)
    finally:
        point.running_top = None


def _stage_with_token(point: Point, tracers: list[Any], token: Any) -> Any:
    def pass_token(token: Any, *arrays: Any) -> Any:
        origin = callback_origins.origin()
        sites = origin.call_sites if origin and point.running_top is None else ()
        calls = origin.calls if origin else None
        point.reach(Visit(Route(point, (), sites, ()), arrays, (), calls=calls))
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
