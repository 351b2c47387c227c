"""Whether this JAX carries a stop through its transformations as we assume."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxscope.engine.jax_internals import self_tests
from jaxscope.engine.stops import routing, stop_primitive
from jaxscope.engine.stops.stop_primitive import Route, Visit, Wish


def can_stage_stops() -> bool:
    return self_tests.holds(_test_stops)


class _Point:
    has_condition = False

    def __init__(self) -> None:
        self.routes: list[Route] = []

    def wish(self, route: Route, visit: Visit | None) -> Wish:
        self.routes.append(route)
        return Wish.ALWAYS

    def reach(self, visit: Visit) -> None:
        pass


def _test_stops() -> None:
    """breakpoints do not stop in compiled code"""
    point = _Point()

    def body(x: Any, _: None) -> Any:
        stop_primitive.stage(point, [x])
        return lax.sin(x), None

    def looped(x: Any) -> Any:
        return lax.scan(body, x, length=2)[0]

    traced = jax.jit(jax.vmap(jax.grad(looped))).trace(np.ones(3, np.float32))
    routing.route(traced.jaxpr, "test", [])
    traced.lower()
    self_tests.expect(any(route.lanes == ((3, (0,)),) for route in point.routes))
