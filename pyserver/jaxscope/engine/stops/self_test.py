"""Whether this JAX carries a stop through its transformations as we assume."""

import jax
import numpy as np
from jax import lax

from jaxscope.engine.jax_internals import self_tests
from jaxscope.engine.stops import routing, stop_primitive
from jaxscope.engine.stops.stop_primitive import Route, Trigger, Visit


def can_stage_stops() -> bool:
    return self_tests.holds(_test_stops)


class _Point:
    has_condition, is_breakpoint = False, True

    def __init__(self) -> None:
        self.routes: list[Route] = []

    def trigger(self, route: Route, visit: Visit | None) -> Trigger:
        self.routes.append(route)
        return Trigger.ALWAYS

    def reach(self, visit: Visit) -> None:
        pass


def _test_stops() -> None:
    """breakpoints do not stop in compiled code"""
    point = _Point()

    def body(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        stop_primitive.stage(point, [x])
        return lax.sin(x), None

    def looped(x: jax.Array) -> jax.Array:
        return lax.scan(body, x, length=2)[0]

    traced = jax.jit(jax.vmap(jax.grad(looped))).trace(np.ones(3, np.float32))
    routing.route(traced.jaxpr, "test", [])
    traced.lower()
    self_tests.expect(any(route.lanes == ((3, (0,)),) for route in point.routes))


SELF_TESTS = (_test_stops,)
