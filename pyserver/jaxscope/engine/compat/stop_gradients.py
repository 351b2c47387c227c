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
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine.compat import tapping
from jaxscope.engine.compat.stop_primitive import Role, stop_p
from jaxscope.engine.compat.tap_primitives import probe_p


class Note:
    """Stands for the gradient of one tracer, summed over its uses from now until `detach`."""

    def __init__(self, tracer: Any) -> None:
        self._undo: Callable[[], None] = lambda: None
        if tapping.is_closed_over(tracer):
            self._undo = tapping.await_use(tapping.current_staging(), tracer, self._attach)
        else:
            self._attach(tracer)

    def _attach(self, tracer: Any) -> None:
        self._undo = _checkpoint(tracer)
        tapping.probe(tracer, self, 1)

    def detach(self) -> None:
        """Later uses, which are the caller's, go round the probe."""
        self._undo()


def _checkpoint(tracer: Any) -> Callable[[], None]:
    """Returns a function that makes `tracer` stand again for what it stands for now."""
    is_staged = isinstance(tracer, pe.DynamicJaxprTracer)
    variables = getattr(tracer._trace.frame, "tracer_to_var", None) if is_staged else None
    if variables is not None:
        return functools.partial(variables.__setitem__, id(tracer), variables[id(tracer)])
    fields = {name: getattr(tracer, name) for name in tapping._FIELDS.get(type(tracer), ())}

    def restore() -> None:
        if is_staged:
            tapping._freeze_operands(tracer._trace)
        for name, value in fields.items():
            setattr(tracer, name, value)

    return restore


@dataclasses.dataclass
class _Transposition:
    cotangents: dict[Note, Any] = dataclasses.field(default_factory=dict)
    stops: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


class _Transpositions(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Transposition] = []


_running = _Transpositions()

on_pass_end: list[Callable[[], None]] = []
"""Each is called when a whole backward pass has been run or traced."""


def install() -> None:
    name = "backward_pass3" if hasattr(ad, "backward_pass3") else "backward_pass"
    backward_pass, transpose_probe = getattr(ad, name), ad.primitive_transposes[probe_p]

    @functools.wraps(backward_pass)
    def transpose_and_stop(*args: Any, **kwargs: Any) -> Any:
        found = _Transposition()
        _running.stack.append(found)
        try:
            result = backward_pass(*args, **kwargs)
        finally:
            _running.stack.pop()
        for point, operands, lanes, source in found.stops:
            with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
                point.flow_back(operands, lanes, found.cotangents)
        for listener in () if _running.stack else on_pass_end:
            listener()
        return result

    def collect(cotangent: Any, operand: Any, **params: Any) -> list[Any]:
        if not isinstance(params["tap"], Note):
            return transpose_probe(cotangent, operand, **params)
        if params["tangent"] and _running.stack:
            _running.stack[-1].cotangents[params["tap"]] = ad.instantiate_zeros(cotangent)
        return [cotangent]

    setattr(ad, name, transpose_and_stop)
    ad.primitive_transposes[probe_p] = collect


def _transpose_stop(_: Any, *operands: Any, point: Any, role: Role, lanes: Any, **__: Any) -> Any:
    if role is Role.LINEAR and _running.stack:
        values = operands[: point.arity]
        if not any(map(ad.is_undefined_primal, values)):
            _running.stack[-1].stops.append((point, values, lanes, source_info_util.current()))
    return [None] * len(operands)


ad.primitive_transposes[stop_p] = _transpose_stop
