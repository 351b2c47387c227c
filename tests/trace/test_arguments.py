"""Where a trace's arguments come from."""

import collections
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscope.engine.hover.from_description import rebuild
from jaxscope.engine.loading.descriptions import describe
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.traces import Request


def arguments(answer):
    assert answer.failure is None, answer.failure
    return [(argument.spelling, argument.origin) for argument in answer.arguments]


def test_sources_are_tried_in_order(trace):
    plain = "def f(x):\n    return jnp.sin(x)\n"
    called = plain + "f(jnp.ones(9))\n"
    annotated = called.replace("(x):", "(x: Float[Array, 'n 2']):")
    commented = "# jaxscope: args bf16[6]\n" + annotated
    recorded = ({"x": describe(jnp.ones(7))},)
    assert arguments(trace(plain)) == [("x: f32[4]", "guess")]
    assert arguments(trace(called)) == [("x: f32[9]", "call")]
    assert arguments(trace(annotated)) == [("x: f32[4,2]", "annotation")]
    assert arguments(trace(annotated, recorded=recorded)) == [("x: f32[7]", "recorded")]
    assert arguments(trace(commented, recorded=recorded)) == [("x: bf16[6]", "explicit")]
    assert arguments(trace(commented, arguments="1.3")) == [("x: f32[]", "explicit")]


def test_calls_are_followed_through_callers_and_transformations(trace):
    answer = trace("""
        def f(params, x):
            return jnp.sum(x @ params["w"])
        def step(params, x):
            return jax.grad(f)(params, x)
        def main():
            params = {"w": jnp.ones((3, 5))}
            fast = jax.jit(step)
            for _ in range(10**9):
                params = fast(params, *[jnp.ones((8, 3))])
        main()
    """)
    assert arguments(answer) == [("params: {'w': f32[3,5]}", "call"), ("x: f32[8,3]", "call")]


def test_a_call_in_a_loop_gets_the_first_batch(trace):
    answer = trace("""
        import os
        def f(w, x):
            return jnp.sum(x @ w)
        w, data = jnp.ones(3), jnp.ones((100, 3))
        while True:
            for start in range(0, 100, 25):
                os._exit(1)
                batch = data[start : start + 25]
                w = w - jax.grad(f)(w, batch)
    """)
    assert arguments(answer) == [("w: f32[3]", "call"), ("x: f32[25,3]", "call")]


def test_a_call_is_not_worth_loading_data_for(trace):
    answer = trace("""
        import os
        def load_data():
            os._exit(1)
        def f(w, x):
            return x @ w
        f(jnp.ones((7, 2)), load_data())
    """)
    assert arguments(answer) == [("w: f32[7,2]", "call"), ("x: f32[7,7]", "guess")]


def test_a_guess_does_not_hide_that_the_real_call_fails(trace):
    answer = trace("def f(a, b):\n    return a + b\nf(jnp.ones(2), jnp.ones(3))\n")
    assert "a: f32[2], b: f32[3]" in answer.notes[0] and "incompatible shapes" in answer.notes[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("def f(k, n): return jax.random.normal(k, (n,))", "k: key<fry>[], n=4"),
        ("def f(x): return jnp.linalg.cholesky(x)", "x: f32[4,4]"),
        ("def f(x, y): return jnp.take_along_axis(x, y, 1)", "x: f32[4,4], y: i32[4,4]"),
        ("W = jnp.ones((784, 10))\ndef f(x): return jnp.tanh(x) @ W", "x: f32[784]"),
        ("def f(s): return s.pos + s.vel.sum()", "s: Guess(pos=f32[4], vel=f32[4])"),
        (
            "def f(p, x):\n    for w, b in p:\n        x = jnp.dot(w, x) + b\n    return x",
            "p: [(f32[4,4], f32[4]), (f32[4,4], f32[4])], x: f32[4,4]",
        ),
    ],
)
def test_guesses(trace, function, expected):
    assert ", ".join(spelling for spelling, _ in arguments(trace(function))) == expected


def test_a_layer_named_key_takes_no_seed(trace):
    script = """
        class Attention:
            def key(self, x):
                return x * 2
            def scores(self, x):
                return x.T @ self.key(x)
    """
    assert arguments(trace(script, name="Attention.scores"))[-1] == ("x: f32[4]", "guess")


def test_static_arguments_of_jit(trace):
    script = """
        from functools import partial
        @partial(jax.jit, static_argnums=1)
        def f(x, times, shift):
            for _ in range(times):
                x = jnp.sin(x)
            return x + shift
    """
    answer = trace(script, arguments="f32[3], 2, 1")
    assert [spelling for spelling, _ in arguments(answer)] == [
        "x: f32[3]",
        "times=2",
        "shift: i32[]",
    ]
    assert answer.text.count("sin") == 2 and "jit" not in answer.text
    assert trace(script).text.count("sin") == 4


def test_vmap_as_a_decorator_takes_batches_from_callers_and_lanes_from_a_run(trace):
    script = "@jax.vmap\ndef f(x):\n    return jnp.sum(x)\n"
    assert trace(script, arguments="f32[8,3]").result == "f32[8]"
    assert trace(script, recorded=({"x": describe(jnp.ones(3))},)).result == "f32[]"


def test_gradient_uses_a_custom_rule(trace):
    answer = trace(
        """
        @jax.custom_vjp
        def f(x):
            return jnp.sin(x)
        f.defvjp(lambda x: (f(x), x), lambda x, g: (g * jnp.tanh(x),))
        """,
        grad=True,
    )
    assert "tanh" in answer.text and "cos" not in answer.text


def test_what_a_loop_body_captures_becomes_an_argument(trace):
    script = """
        def smooth(xs, decay):
            def step(mean, x):
                return decay * mean + x, None
            return jax.lax.scan(step, 0.0, xs)
    """
    assert arguments(trace(script, name="smooth.step"))[-1] == ("decay: f32[]", "guess")
    chosen = trace(script, name="smooth.step", arguments="1.0, 1.0, decay=f32[6]")
    assert chosen.result == "(f32[6], None)"


def test_nested_functions_and_methods(trace):
    script = """
        def make(width):
            w = jnp.ones((width, 2))
            calls = 0
            def layer(x):
                nonlocal calls
                calls += 1
                return x @ w
            return layer
        layer = make(4)
        class Model:
            scale = 19
            def __call__(self, x):
                return jnp.sin(x) * self.scale
    """
    assert "f32[4,2]" in trace(script, name="make.layer").text
    assert "19" in trace(script, name="Model.__call__").text


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("f32[3", "is not a list of arguments"),
        ("f32[-1], 1", "not negative"),
        ("f32[3]", "leave out `y`"),
        ("1, 2, 3", "takes 2 arguments, and got 3"),
        ("1, z=2", "no parameter `z`"),
        ("f32[3], f32[]", "branches on a traced value"),
    ],
)
def test_arguments_that_do_not_fit(trace, given, words):
    answer = trace("def f(x, y):\n    return jnp.sin(x) if y else x\n", arguments=given)
    assert words in answer.failure.message


def test_recorded_arguments_give_the_jaxpr_that_the_run_saw(trace):
    source = """
import jax, collections
State = collections.namedtuple("State", "w count")
def f(state, key, scale, mode, act, *rest, **options):
    noise = jax.random.normal(key, state.w["a"].shape) if mode == "noisy" else 0
    return act(state.w["a"] * scale) + noise + rest[0] + options["shift"] + state.count
"""
    namespace, seen = {"__name__": "__main__"}, {}
    exec(source, namespace)

    def run(state, key, scale, extra):
        call = {"state": state, "key": key, "scale": scale, "mode": "noisy", "act": jnp.tanh}
        seen.update(call, rest=(extra,), options={"shift": 2})
        seen.update({name: describe(value) for name, value in seen.items()})
        return namespace["f"](*call.values(), extra, shift=2)

    state = namespace["State"]({"a": jnp.ones(3, jnp.bfloat16)}, jnp.int32(0))
    expected = jax.make_jaxpr(run)(state, jax.random.key(0), 0.5, np.ones(3))
    text = trace(source, recorded=(json.loads(json.dumps(seen)),)).text
    types_and_primitives = re.compile(r"(?<=:)\w+\[[\d,]*\]|(?<== )\w+")
    assert types_and_primitives.findall(text) == types_and_primitives.findall(str(expected))


def test_an_argument_that_was_not_recorded_is_filled_in(trace):
    recorded = ({"x": describe(jnp.ones(7)), "act": describe(iter(()))},)
    answer = trace("def f(x, act):\n    return jnp.sin(act(x))\n", recorded=recorded)
    assert [origin for _, origin in arguments(answer)] == ["recorded", "guess"]


def test_describing_runs_no_user_code_and_is_bounded():
    touched = []

    class Meta(type):
        def __getattribute__(cls, name):
            touched.append(name)
            return super().__getattribute__(name)

    class Spy(metaclass=Meta):
        def __getattribute__(self, name):
            touched.append(name)

    cycle = []
    cycle.append(cycle)
    for value in (Spy(), cycle, list(range(10**5)), "x" * 10**5, 10**5000):
        assert describe(value)["kind"] == "opaque"
    assert touched == []


def test_descriptions_are_strict_json_and_round_trip():
    pair = collections.namedtuple("Pair", "a b")
    value = {1: [None, True, float("inf"), 2j], "k": pair("text", (np.dtype("bfloat16"),))}
    data = json.loads(json.dumps(describe(value), allow_nan=False))
    assert rebuild(data, Workspace(Request("/m.py", 1, "/"))) == value
