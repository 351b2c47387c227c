"""Brings a line's forward values and its variables' gradients together in the backward pass.

As JAX transposes a jaxpr, we collect the cotangents that reach probes, and the stops that lie among
the tangents. At the jaxpr's end every gradient is complete, and the stops are told so, last line
first.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import (
    backward_passes,
    marks,
    tap_primitives,
    trace_stack,
    tracers,
)
from jaxscope.engine.jax_internals.core import Params, SourceInfo, Tracer
from jaxscope.engine.stops import stop_primitive
from jaxscope.engine.taps import tapping


class GradientProbe:
    """Stands for the gradient of one tracer, summed over its uses from now until `detach`."""

    def __init__(self, tracer: Tracer) -> None:
        self._undo: Callable[[], None] = lambda: None
        if trace_stack.is_closed_over(tracer):
            self._undo = tracers.await_use(trace_stack.current_staging(), tracer, self._attach)
        else:
            self._attach(tracer)

    def _attach(self, tracer: Tracer) -> None:
        tapping.probe(tracer, self, 1)
        self._undo = functools.partial(tapping.probe, tracer, self, -1)

    def detach(self) -> None:
        """Later uses are the caller's."""
        self._undo()


@dataclasses.dataclass
class _Transposition:
    terms: dict[GradientProbe, list[object]] = dataclasses.field(default_factory=dict)
    stops: list[tuple[Sequence[ArrayLike | None], Params, SourceInfo]] = dataclasses.field(
        default_factory=list
    )


class _Transpositions(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Transposition] = []


_running = _Transpositions()

on_pass_end: list[Callable[[], None]] = []
"""Each is called when a whole backward pass has been run or traced."""


def install() -> None:
    backward_passes.around(_transpose_and_stop)
    tap_primitives.cotangent_takers.append(_take_cotangent)
    stop_primitive.on_transposed.append(_note_stop)


def _take_cotangent(cotangent: object, taps: tuple[object, ...]) -> tuple[object, ...]:
    for tap in taps if _running.stack else ():
        if isinstance(tap, GradientProbe):
            _running.stack[-1].terms.setdefault(tap, []).append(cotangent)
    return tuple(tap for tap in taps if not isinstance(tap, GradientProbe))


def _note_stop(operands: Sequence[ArrayLike | None], params: Params) -> None:
    values = operands[: params["point"].arity]
    if _running.stack and not any(value is None for value in values):
        _running.stack[-1].stops.append((values, params, marks.current_source()))


def _transpose_and_stop(transpose: Callable[[], object]) -> object:
    found = _Transposition()
    _running.stack.append(found)
    try:
        result = transpose()
    finally:
        _running.stack.pop()
    gradient = functools.cache(lambda p, t=found.terms: _total(t[p]) if p in t else None)
    for values, params, source in found.stops:
        with marks.as_source(source):
            params["point"].stage_backward(values, params["lanes"], gradient)
    for listener in () if _running.stack else on_pass_end:
        listener()
    return result


def _total(terms: list[object]) -> jax.Array:
    """Adding them up is our work, in which the watcher must see no call of the program's."""
    before, guard.thread.ours = guard.thread.ours, True
    try:
        return backward_passes.total(terms)
    finally:
        guard.thread.ours = before
