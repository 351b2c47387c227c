"""`jax.debug.breakpoint`, replaced by one that stops in the editor."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax

from jaxscope.debugger.runtime import frames, stopping
from jaxscope.debugger.runtime.capture import capture
from jaxscope.debugger.runtime.failures import warn_once
from jaxscope.engine.compat import debugging as compat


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
        try:
            return _break(top, _Options(filter_frames, num_frames), ordered, token)
        except Exception as error:
            warn_once(f"skipped the breakpoint at {top.f_code.co_filename}:{top.f_lineno}", error)
            return token

    jax.debug.breakpoint = breakpoint


@dataclasses.dataclass(frozen=True)
class _Options:
    filter_frames: bool
    num_frames: int | None


@dataclasses.dataclass
class _Site:
    """A breakpoint as it was traced. Its callback may run many times, or never."""

    recorded: list[frames.RecordedFrame]
    options: _Options
    # Under an eager `grad` or `vmap`, the recorded frames are still running during the callback.
    running_top: FrameType | None


def _break(top: FrameType, options: _Options, ordered: bool, token: Any) -> Any:
    traces = compat.current_traces()
    if traces is not None and not traces.own:
        _stop_in_python(top, options)
        return token
    compat.follow_callbacks_staged_by(_stage)
    limit = None if options.num_frames is None else max(options.num_frames, 1)
    captured = capture(top, options.filter_frames, limit)
    site = _Site(captured.frames, options, None if captured.is_staged else top)
    try:
        return _stage(site, captured.tracers, ordered, token)
    finally:
        site.running_top = None


def _stage(site: _Site, tracers: list[Any], ordered: bool, token: Any) -> Any:
    if token is None:
        jax.debug.callback(lambda *arrays: _on_hit(site, arrays), *tracers, ordered=ordered)
        return None

    def pass_token(token: Any, *arrays: Any) -> Any:
        _on_hit(site, arrays)
        return token

    # JAX runs a program with no effects from C++, where we would not see who called it.
    jax.debug.callback(lambda: None)
    # As with JAX's own breakpoint, no gradient flows through the token.
    token, tracers = jax.lax.stop_gradient((token, tracers))
    types = jax.eval_shape(lambda: token)
    return jax.pure_callback(pass_token, types, token, *tracers, vmap_method="sequential")


def _stop_in_python(top: FrameType, options: _Options) -> None:
    if not stopping.editor_is_connected() or stopping.is_evaluating(top):
        return
    stack = list(frames.stack(top))
    # A custom derivative's rule gets plain arrays from an eager `grad`, but its callers do not.
    if options.num_frames is None and not frames.hold_tracers(stack):
        stopping.stop(top)
        return
    callers = frames.live(stack[1:], options.filter_frames)
    if step := stopping.stop(frames.link([frames.copy(top), *callers], options.num_frames)):
        stopping.continue_step(top, step)


def _on_hit(site: _Site, arrays: Sequence[Any]) -> None:
    try:
        if stopping.editor_is_connected():
            _stop_in_traced_code(site, arrays)
    except Exception as error:
        top = site.recorded[0]
        warn_once(f"skipped the breakpoint at {top.code.co_filename}:{top.line}", error)


def _stop_in_traced_code(site: _Site, arrays: Sequence[Any]) -> None:
    origin = compat.origin()
    calls = list(origin.calls) if origin else []
    calls = [call for call in calls if call.thread is threading.current_thread()][-1:] or calls
    if any(stopping.is_evaluating(f) for f in [call.frame for call in calls] or [sys._getframe()]):
        return
    call = calls[0] if len(calls) == 1 else None
    waiting = site.running_top or (call.frame if call else sys._getframe())
    # The program's own checks are not meant for what the user types.
    with compat.outside_traces(), jax.transfer_guard("allow"), jax.debug_nans(False):
        stack = _call_stack(site, arrays, origin, waiting)
        step = stopping.stop(frames.link(stack, site.options.num_frames))
    if step and site.running_top is None:
        _explain_stepping()
        step = stopping.Step.OVER  # any step leaves the compiled code, and lands in its caller
    # This stop also ends the step that an earlier one began.
    go_on = functools.partial(_continue_step, waiting, step) if step else None
    if call:
        call.on_return = go_on
    elif go_on:
        go_on()


def _call_stack(
    site: _Site, arrays: Sequence[Any], origin: compat.Origin | None, waiting: FrameType
) -> list[frames.Frame | FrameType]:
    filter_frames = site.options.filter_frames
    recorded = [frame.rebuild(arrays) for frame in site.recorded]
    live = list(frames.stack(waiting))
    if site.running_top is not None:
        live = live[max(len(frames.under_transformations(live)), 1) :]
    sites = origin.call_sites if origin and site.running_top is None else ()
    compiled = [
        frames.call_site(code, line) for code, line in sites if frames.is_shown(code, filter_frames)
    ]
    return [*recorded, *compiled, *frames.live(live, filter_frames)]


def _continue_step(waiting: FrameType, step: stopping.Step) -> None:
    try:
        stopping.continue_step(waiting, step)
    except Exception as error:
        warn_once("cannot step out of compiled code", error)


@functools.cache
def _explain_stepping() -> None:
    stopping.tell_user(
        "compiled code has no lines to step through, so a step runs to the next "
        "`jax.debug.breakpoint()`, or else to the next line of the Python caller."
    )
