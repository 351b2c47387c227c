"""The primitive that marks a place where the debugger may stop.

It has no result, and JAX's transformations carry it along with the values that it will show.
`routing` turns it into a call to the host.
"""

import dataclasses
import enum
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Protocol

import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.jax_internals import host_calls, marks
from jaxscope.engine.jax_internals.core import NameStackEntry, Params
from jaxscope.engine.jax_internals.effect_primitives import EffectPrimitive
from jaxscope.engine.jax_internals.executions import Execution

VmapAxes = tuple[tuple[int, tuple[int | None, ...]], ...]
"""For each `vmap`, outermost first: its size, and the axis that it maps in each operand."""


class Role(enum.Enum):
    STOP = enum.auto()
    AWAIT_DERIVATIVE = enum.auto()
    """Does nothing, but becomes `LINEAR` when it is differentiated."""
    LINEAR = enum.auto()
    """Lies among the tangents, where the backward pass will meet it."""
    CALLER = enum.auto()
    """Follows equations that have stops inside, with their statement's variables."""


class Trigger(enum.IntEnum):
    """When a running program should call the host at a point."""

    NEVER = 0
    IF_CONDITION = 1
    ALWAYS = 2


class StopPoint(Protocol):
    @property
    def has_condition(self) -> bool:
        """Whether the first operand says if the compiled condition holds."""
        ...

    @property
    def is_breakpoint(self) -> bool:
        """As against a place where only a step may end."""
        ...

    def trigger(self, route: "Route", visit: "Visit | None") -> Trigger:
        """Asked when compiling, and again after each `visit` to any point of the program."""
        ...

    def reach(self, visit: "Visit") -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class LaneGuard:
    """Until its end, only the lanes whose operand `equals` this are really running."""

    equals: int
    is_end: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """One way that a program reaches a point."""

    point: StopPoint
    lanes: VmapAxes
    call_sites: tuple[tuple[CodeType, int], ...]
    """The calls that lead to the point's jaxpr, innermost first."""
    name_stack: tuple[NameStackEntry, ...]
    op_name: str | None = None
    """The name stack as the compiled program spells it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Visit:
    route: Route
    arrays: Sequence[ArrayLike | None]
    """A caller's may be missing."""
    masks: Sequence[tuple[np.ndarray, VmapAxes]]
    """Which lanes take each enclosing branch or loop."""
    iterations: tuple[int, ...] = ()
    partition: int | None = None
    executions: tuple[Execution, ...] | None = None
    """The runs in progress of the compiled program. None in eager code."""
    callers: tuple["Visit", ...] = ()
    """For each `CALLER` on the way here, innermost first."""


open_guards: dict[threading.Thread, list[tuple[np.ndarray, VmapAxes]]] = {}
"""The masks of an eager `vmap`, which runs a `cond`'s branches one operation at a time."""

on_transposed: list[Callable[[Sequence[ArrayLike | None], Params], None]] = []
"""Each hears of a `LINEAR` stop that the backward pass has met."""


class _Stop(EffectPrimitive):
    def run(self, arrays: Sequence[ArrayLike], params: Params) -> None:
        thread, point, lanes = threading.current_thread(), params["point"], params["lanes"]
        if isinstance(point, LaneGuard):
            masks = open_guards.setdefault(thread, [])
            if not point.is_end:
                masks.append((np.asarray(arrays[0]) == point.equals, lanes))
            elif masks:
                masks.pop()
        elif params["role"] is Role.STOP:
            route = Route(point, lanes, (), marks.current_source().name_stack.stack)
            point.reach(Visit(route, arrays, tuple(open_guards.get(thread, ()))))

    def batched(self, params: Params, size: int, axes: tuple[int | None, ...]) -> Params:
        return {**params, "lanes": ((size, axes), *params["lanes"])}

    def linearized(self, params: Params) -> Params | None:
        return {**params, "role": Role.LINEAR} if params["role"] is Role.AWAIT_DERIVATIVE else None

    def transposed(self, operands: Sequence[ArrayLike | None], params: Params) -> None:
        for listener in on_transposed if params["role"] is Role.LINEAR else ():
            listener(operands, params)


stop_p = _Stop("jaxscope_stop")


def stage(
    point: object,
    operands: Sequence[ArrayLike],
    role: Role = Role.STOP,
    lanes: VmapAxes = (),
    ordered: bool = False,
) -> None:
    stop_p.bind(*operands, point=point, role=role, lanes=lanes, ordered=ordered)


def may_stop(params: Params) -> bool:
    """As against a guard, or a stop that only waits for the backward pass."""
    return params["role"] is Role.STOP and not isinstance(params["point"], LaneGuard)


def _report_unrouted(params: Params) -> host_calls.Report | None:
    """A stop that `routing` did not reach knows neither its callers nor its iteration."""
    point = params["point"]
    route = Route(point, params["lanes"], (), ())
    if not may_stop(params) or point.trigger(route, None) is Trigger.NEVER:
        return None
    return lambda partition, arrays: point.reach(Visit(route, arrays, (), (), partition, ()))


host_calls.lower_to_call(stop_p, _report_unrouted)
