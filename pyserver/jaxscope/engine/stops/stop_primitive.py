"""The primitive that marks a place where the debugger may stop.

It has no result, and JAX's transformations carry it along with the values that it will show.
Unlike a callback, it stays whole under `vmap`, and runs once under `remat`. `stop_routing` turns it
into a call to the host.
"""

import contextlib
import dataclasses
import enum
import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Protocol

import numpy as np
from jax._src import (
    ad_util,
    config,
    core,
    debugging,
    mesh,
    sharding_impls,
    source_info_util,
    xla_bridge,
)
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine.jax_internals.callback_origins import Call

Lanes = tuple[tuple[int, tuple[int | None, ...]], ...]
"""For each `vmap`, outermost first: its size, and the axis that it maps in each operand."""


class Role(enum.Enum):
    STOP = enum.auto()
    AWAIT_DERIVATIVE = enum.auto()
    """Does nothing, but becomes `LINEAR` when it is differentiated."""
    LINEAR = enum.auto()
    """Lies among the tangents, where the backward pass will meet it."""


class Wish(enum.IntEnum):
    """When a running program should call the host at a point."""

    NEVER = 0
    IF_CONDITION = 1
    ALWAYS = 2


class Point(Protocol):
    @property
    def has_condition(self) -> bool:
        """Whether the first operand says if the compiled condition holds."""
        ...

    def wish(self, route: "Route", visit: "Visit | None") -> Wish:
        """Asked when compiling, and again after each `visit` to any point of the program."""
        ...

    def reach(self, visit: "Visit") -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """Until its end, only the lanes whose operand `equals` this are really running."""

    equals: int
    is_end: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """One way that a program reaches a point."""

    point: Point
    lanes: Lanes
    call_sites: tuple[tuple[CodeType, int], ...]
    """The calls that lead to the point's jaxpr, innermost first."""
    name_stack: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Visit:
    route: Route
    arrays: Sequence[Any]
    masks: Sequence[tuple[np.ndarray, Lanes]]
    """Which lanes take each enclosing branch or loop."""
    iterations: tuple[int, ...] = ()
    partition: int | None = None
    calls: tuple[Call, ...] | None = None
    """The runs in progress of the compiled program. None in eager code."""


open_guards: dict[threading.Thread, list[tuple[np.ndarray, Lanes]]] = {}
"""The masks of an eager `vmap`, which runs a `cond`'s branches one operation at a time."""


class _Stop(core.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Sequence[Any], *rest: Any) -> list[Any]:  # type: ignore
        params = rest[-1]
        if isinstance(trace, core.EvalTrace):
            _run_eagerly(args, **params)
        elif isinstance(trace, batching.BatchTrace):
            pairs = [trace.to_batch_info(x) for x in args]
            lanes = ((trace.axis_data.size, tuple(axis for _, axis in pairs)), *params["lanes"])
            _bind_in(trace.parent_trace, [x for x, _ in pairs], {**params, "lanes": lanes})
        elif isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
            pairs = [trace.to_primal_tangent_pair(x) for x in args]
            is_constant = all(type(tangent) is ad_util.Zero for _, tangent in pairs)
            if params["role"] is Role.AWAIT_DERIVATIVE and not is_constant:
                super().bind_with_trace(trace, args, *rest)
            else:
                _bind_in(trace.parent_trace, [x for x, _ in pairs], params)
        elif type(trace).__module__.startswith("jax._src."):  # others have no rule for us
            super().bind_with_trace(trace, args, *rest)
        return []


stop_p: Any = _Stop("jaxscope_stop")


def stage(
    point: Any,
    operands: Sequence[Any],
    role: Role = Role.STOP,
    lanes: Lanes = (),
    ordered: bool = False,
) -> None:
    stop_p.bind(*operands, point=point, role=role, lanes=lanes, ordered=ordered)


def effect_of(ordered: bool) -> Any:
    return debugging.ordered_debug_effect if ordered else debugging.debug_effect


def on_host(work: Callable[[], None]) -> None:
    """Do `work` on the CPU, since the program's devices wait for it, and outside any mesh."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.default_device(_cpu_device()))
        if use_concrete_mesh := getattr(sharding_impls, "_internal_use_concrete_mesh", None):
            stack.enter_context(use_concrete_mesh(getattr(mesh, "empty_concrete_mesh", None)))
        stack.enter_context(mesh.use_abstract_mesh(mesh.empty_abstract_mesh))
        work()


@functools.cache
def _cpu_device() -> Any:
    try:
        return xla_bridge.local_devices(backend="cpu")[0]
    except RuntimeError:
        # `JAX_PLATFORMS` leaves it out. A client that is not registered is ours alone.
        return xla_bridge.make_cpu_client().local_devices()[0]


def _bind_in(trace: Any, operands: list[Any], params: dict[str, Any]) -> None:
    with core.set_current_trace(trace):
        stop_p.bind(*operands, **params)


def _run_eagerly(arrays: Sequence[Any], point: Any, role: Role, lanes: Lanes, **_: Any) -> None:
    thread = threading.current_thread()
    if isinstance(point, Guard):
        masks = open_guards.setdefault(thread, [])
        if not point.is_end:
            masks.append((np.asarray(arrays[0]) == point.equals, lanes))
        elif masks:
            masks.pop()
    elif role is Role.STOP:
        route = Route(point, lanes, (), source_info_util.current_name_stack().stack)
        point.reach(Visit(route, arrays, tuple(open_guards.get(thread, ()))))


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    # The tangents are there only to put the equation in the part that gets transposed.
    anchors = [tangent for tangent in tangents if type(tangent) is not ad_util.Zero]
    return stop_p.bind(*primals, *anchors, **{**params, "role": Role.LINEAR}), []


def _never_recompute(_: Any, unknown: Any, instantiated: Any, eqn: Any) -> tuple[Any, ...]:
    if not any(unknown):
        return eqn, None, [], [], []
    needed = [v for v, has in zip(eqn.invars, instantiated) if not has and type(v) is core.Var]
    return None, eqn, [], [], needed


stop_p.def_impl(lambda *arrays, **params: _run_eagerly(arrays, **params) or [])
stop_p.def_effectful_abstract_eval(lambda *_, ordered, **__: ([], {effect_of(ordered)}))
ad.primitive_jvps[stop_p] = _jvp
pe.partial_eval_jaxpr_custom_rules[stop_p] = _never_recompute
