"""Brings a line's forward values and its variables' gradients together in the backward pass.

A `Note` is a probe on one variable's tracer. As JAX transposes a jaxpr, we collect the cotangents
that reach notes, and the stops that lie among the tangents. At the jaxpr's end every gradient is
complete, and the stops are told so, last line first.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

from jax._src import source_info_util
from jax._src.interpreters import ad

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import tapping
from jaxscope.engine.jax_internals.tap_primitives import use_p
from jaxscope.engine.stops.stop_primitive import Role, stop_p
from jaxscope.engine.taps.tap_transposition import wrap_backward_passes


class Note:
    """Stands for the gradient of one tracer, summed over its uses from now until `detach`."""

    def __init__(self, tracer: Any) -> None:
        self._undo: Callable[[], None] = lambda: None
        if tapping.is_closed_over(tracer):
            self._undo = tapping.await_use(tapping.current_staging(), tracer, self._attach)
        else:
            self._attach(tracer)

    def _attach(self, tracer: Any) -> None:
        tapping.probe(tracer, self, 1)
        self._undo = functools.partial(tapping.probe, tracer, self, -1)

    def detach(self) -> None:
        """Later uses are the caller's."""
        self._undo()


@dataclasses.dataclass
class _Transposition:
    terms: dict[Note, list[Any]] = dataclasses.field(default_factory=dict)
    stops: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


class _Transpositions(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Transposition] = []


_running = _Transpositions()

on_pass_end: list[Callable[[], None]] = []
"""Each is called when a whole backward pass has been run or traced."""


def install() -> None:
    transpose_use = ad.primitive_transposes[use_p]

    def collect(cotangent: Any, operand: Any, *, taps: tuple[Any, ...], **params: Any) -> Any:
        for note in taps if _running.stack else ():
            if isinstance(note, Note):
                _running.stack[-1].terms.setdefault(note, []).append(cotangent)
        others = tuple(tap for tap in taps if not isinstance(tap, Note))
        return transpose_use(cotangent, operand, taps=others, **params)

    wrap_backward_passes(_stopping_afterwards)
    ad.primitive_transposes[use_p] = collect


def _stopping_afterwards(backward_pass: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward_pass)
    def transpose_and_stop(*args: Any, **kwargs: Any) -> Any:
        found = _Transposition()
        _running.stack.append(found)
        try:
            result = backward_pass(*args, **kwargs)
        finally:
            _running.stack.pop()
        gradient = functools.cache(lambda n, t=found.terms: _total(t[n]) if n in t else None)
        for point, operands, lanes, source in found.stops:
            with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
                point.flow_back(operands, lanes, gradient)
        for listener in () if _running.stack else on_pass_end:
            listener()
        return result

    return transpose_and_stop


def _total(terms: list[Any]) -> Any:
    """Adding them up is our work, in which the watcher must see no call of the program's."""
    before, guard.thread.ours = guard.thread.ours, True
    try:
        return ad.instantiate_zeros(functools.reduce(ad.add_tangents, terms))
    finally:
        guard.thread.ours = before


def _transpose_stop(_: Any, *operands: Any, point: Any, role: Role, lanes: Any, **__: Any) -> Any:
    if role is Role.LINEAR and _running.stack:
        values = operands[: point.arity]
        if not any(map(ad.is_undefined_primal, values)):
            _running.stack[-1].stops.append((point, values, lanes, source_info_util.current()))
    return [None] * len(operands)


ad.primitive_transposes[stop_p] = _transpose_stop
