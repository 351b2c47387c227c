"""Stops are chained through whatever the table of structures knows, with no editor needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import core

from jaxscope.engine.ir.structure import STRUCTURES, Entry, Loop
from jaxscope.engine.stops import routing, stop_primitive
from jaxscope.engine.stops.stop_primitive import Trigger


class Point:
    has_condition = False

    def __init__(self):
        self.visits = []

    def trigger(self, route, visit):
        return Trigger.ALWAYS

    def reach(self, visit):
        self.visits.append((visit.iterations, float(visit.arrays[0])))

    def double(self, x):
        stop_primitive.stage(self, [x])
        return 2 * x


def run_routed(function, x):
    jaxpr = routing.route(jax.make_jaxpr(function)(x), "test", [])
    (result,) = jax.jit(core.jaxpr_as_fun(jaxpr))(x)
    jax.effects_barrier()
    return result


@pytest.mark.parametrize("has_test", [False, True])
def test_a_made_up_loop_counts_its_iterations(monkeypatch, has_test):
    def read(eqn):
        if has_test:
            return Loop(eqn.params["step"], eqn.params["test"], 0, 0, 1)
        return Loop(eqn.params["step"], None, 0, 0, 1, length=3)

    monkeypatch.setitem(STRUCTURES, "repeat", Entry(read))
    repeat_p, point, x = core.Primitive("repeat"), Point(), np.float32(1)
    repeat_p.def_effectful_abstract_eval(lambda x, step, test: (x, step.effects))
    step, test = jax.make_jaxpr(point.double)(x), jax.make_jaxpr(lambda x: x < 5)(x)

    assert run_routed(lambda x: repeat_p.bind(x, step=step, test=test), x) == 8
    assert point.visits == [((0,), 1), ((1,), 2), ((2,), 4)]


def with_jvp_rule(function):
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvps(lambda tangent, *_: 2 * tangent)
    return wrapped


@pytest.mark.parametrize(
    "call",
    [
        jax.jit,
        jax.checkpoint,
        with_jvp_rule,
        lambda f: lambda x: lax.switch(x.astype(int) % 2, [f, f], x),
    ],
)
def test_a_stop_in_a_call_knows_the_loop_around_it(call):
    point = Point()

    def program(x):
        return lax.scan(lambda x, _: (call(point.double)(x), None), x, length=2, reverse=True)[0]

    assert run_routed(program, jnp.float32(1)) == 4
    assert point.visits == [((1,), 1), ((0,), 2)]
