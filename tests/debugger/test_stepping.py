import importlib.util
from pathlib import Path

import pytest

from debugger.dap_client import Refused, Stop, arrive


def test_over_into_and_out(client, write):
    program = write("""
        @jax.jit
        def scale(x):
            doubled = 2 * x  # @scale
            return doubled  # @scaled

        def shift(x):
            return x + 1  # @shift

        def body(total, x):
            total = total + x  # @body
            return total, None  # @carry

        def model(x):
            a = scale(x)  # @a
            b = scale(a)  # @b
            jax.debug.print("b is {}", b)  # @print
            c = shift(b)  # @c
            d, _ = lax.scan(body, c, jnp.arange(2.0))  # @d
            return d  # @return

        def main():
            result = jax.jit(model)(1.0)
            print("plain", result)  # @caller
            result = jax.grad(model)(1.0)
            print("plain", result)  # @eager-caller

        main()
    """)
    client.launch(program, ["a"])

    def step(stop, command, name, **values):
        stop.go(command)
        return arrive(client, program, name, "step", **values)

    stop = step(arrive(client, program, "a"), "next", "b", a=2)
    stop = step(stop, "stepIn", "scale", x=2)
    assert stop.stack[1] == ("model", program.line("b"))
    stop = step(stop, "next", "scaled", doubled=4)
    stop = step(stop, "next", "print", b=4)
    stop = step(stop, "next", "c")
    stop = step(stop, "stepIn", "shift", x=4)
    stop = step(stop, "stepOut", "d", c=5)
    stop = step(stop, "stepIn", "body", x=0)
    stop = step(stop, "next", "carry", total=5)
    stop = step(stop, "next", "body", x=1)
    stop = step(stop, "stepOut", "return", d=6)
    step(stop, "next", "caller", result=6).go()

    stop = step(arrive(client, program, "a"), "next", "b", a=2)
    stop = step(step(stop, "next", "print"), "next", "c")
    stop = step(stop, "stepIn", "shift", x=4)
    stop = step(stop, "stepOut", "d", c=5)
    step(stop, "stepOut", "eager-caller", result=4).go()

    assert client.finish() == 0
    assert client.output() == "b is 4.0\nplain 6.0\nb is 4.0\nplain 4.0\n"
    links = {line for text, line in client.linked_output() if "plain" not in text}
    assert links == {program.line("print")}
    assert client.output("stderr") == ""


def test_stepping_from_a_jax_breakpoint(client, write):
    program = write("""
        @jax.jit
        def compiled(x):
            jax.debug.breakpoint(ordered=True)  # @first
            x = x + 1  # @between
            jax.debug.breakpoint(ordered=True)  # @second
            return x

        def loss(x):
            jax.debug.breakpoint()  # @loss
            y = x * x  # @after-loss
            return y

        def eager(n):
            jax.debug.breakpoint()  # @eager
            n = n + 1  # @after-eager
            return n

        def main():
            for _ in range(2):
                x = compiled(1.0)
                print(x)  # @after-compiled
            jax.grad(loss)(x)
            print(eager(1))

        main()
    """)
    client.launch(program)

    arrive(client, program, "first").go("next")
    arrive(client, program, "between", "step", x=1).go()
    arrive(client, program, "second", x=2).go("stepOut")
    arrive(client, program, "after-compiled", "step", x=2).go()
    # Continuing from the second stop forgets the step that led to it.
    arrive(client, program, "first").go("stepOut")
    arrive(client, program, "second").go()

    arrive(client, program, "loss").go("next")
    arrive(client, program, "after-loss", "step", x=2).go()

    # Eager code is ordinary Python, whose variables can be changed.
    stop = arrive(client, program, "eager")
    stop.evaluate("n = 41", context="repl")
    stop.go("next")
    arrive(client, program, "after-eager", "step").go()

    assert client.finish() == 0
    assert client.output() == "2.0\n" * 2 + "42\n"


def test_ordinary_breakpoints_steps_and_exceptions(client, write):
    program = write("""
        import sys

        @jax.jit
        def compiled(x):
            return x  # @compiled

        def helper(x):
            raise KeyError("missing")  # @raise

        x = compiled(jnp.arange(2))  # @call
        helper(x)  # @helper
    """)
    client.launch(program, breakpoints=["compiled", "call"], exceptions=["uncaught"])

    arrive(client, program, "call").go()
    stop = arrive(client, program, "compiled")
    assert stop.variables()["x"] == "i32[2] [0, 1]"
    stop.go("next")

    arrive(client, program, "helper", "step").go("stepIn")
    stop = arrive(client, program, "raise", "step")
    assert stop.names == ["helper", "<module>"]
    stop.go()
    stop = arrive(client, program, "raise", "exception")
    assert client.request("exceptionInfo", threadId=stop.thread)["exceptionId"] == "KeyError"
    stop.go()

    assert client.finish() == 1
    assert "KeyError: 'missing'" in client.output("stderr")
    assert "jaxscope" not in client.output("stderr")


def test_into_a_call_that_is_already_compiled_and_out_again(client, write):
    program = write("""
        import functools

        @jax.jit
        def step(w):
            doubled = 2 * w  # @inside
            return doubled + 1

        def body(total, x):
            return total + x, None  # @body

        def batch():
            return 3.0  # @batch

        makers = [functools.partial(batch)]

        def main():
            w = step(step(jnp.float32(1)))
            w = step(w)  # @call
            w = step(w)  # @again
            w, _ = lax.scan(body, w, jnp.ones(2))  # @scan
            slope = jax.grad(lambda v: body(v, v)[0])(w)  # @grad
            w = step(w + makers[0]())  # @both
            print(w, slope)

        main()
    """)
    client.launch(program, ["call"])

    def step(stop, command, name, **values):
        stop.go(command)
        return arrive(client, program, name, "step", **values)

    stop = step(arrive(client, program, "call"), "stepIn", "inside", w=7)
    assert stop.names == ["step", "main", "<module>"]
    stop = step(step(stop, "stepOut", "again", w=15), "next", "scan", w=31)
    stop = step(step(stop, "stepIn", "body", total=31), "stepOut", "grad", w=33)
    stop = step(step(stop, "next", "both"), "stepIn", "batch")
    with pytest.raises(Refused, match="Only a compiled call that made a NaN"):
        stop.go("stepBack")
    stop = step(step(stop, "stepIn", "both"), "stepIn", "inside", w=36)
    stop.go()
    assert client.finish() == 0 and client.output() == "73.0 2.0\n"


def test_callers_have_the_variables_of_this_call_lane_and_iteration(client, write):
    program = write("""
        @jax.jit
        def inner(y):
            return jnp.sin(y)  # @inner

        def loss(w, key):
            def cell(h, x):
                scaled = w * x
                return h + inner(scaled), None
            shift = w + 100
            return lax.scan(cell, shift, jnp.arange(1.0, 3.0))[0]

        keys = jax.random.split(jax.random.key(0), 2)
        print(jax.jit(jax.vmap(jax.grad(loss)))(jnp.array([3.0, 5.0]), keys))
    """)
    client.launch(program, {"inner": {"condition": "y == 10"}}, ["backward"])
    for _ in ("forward", "backward"):
        stop = arrive(client, program, "inner", y=10)
        assert stop.names == ["inner", "cell", "loss", "<module>"]
        assert (stop.array("shift", frame=2), stop.array("w", frame=2)) == (105, 5)
        assert stop.array("key == keys[1]", frame=2)
        if stop.variables(scope="JAX")["pass"] == "forward":
            assert (stop.array("x", frame=1), stop.array("scaled", frame=1)) == (2, 10)
            assert "/vmap(jvp())/while/body/" in stop.variables(scope="JAX")["name stack"]
            stop.choose_lane("0")
            assert (stop.array("scaled", frame=1), stop.array("shift", frame=2)) == (6, 103)
        stop.go()
    assert client.finish() == 0


def test_from_a_nan_a_step_goes_back_and_forth_through_the_call(client, write):
    program = write("""
        def cell(h, x):
            shifted = h - x  # @shifted
            root = jnp.sqrt(shifted)  # @root
            return shifted, root  # @carry

        @jax.jit
        def run(h):
            start = 2 * h  # @start
            n = lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0)  # @count
            _, roots = lax.scan(cell, start, jnp.ones(9))  # @scan
            total = roots.sum() + n  # @total
            return total

        result = run(2.25)
        print(result)  # @after
    """)
    client.launch(program, exceptions=["nan"])
    assert client.capabilities["supportsStepBack"]

    def step(stop, command, name, iteration=None, reason="step", **values):
        stop.go(command)
        stop = arrive(client, program, name, reason, **values)
        assert stop.variables(scope="JAX").get("iteration") == iteration
        return stop

    stop = arrive(client, program, "root", "exception", shifted=-0.5)
    assert stop.variables(scope="JAX")["name stack"].startswith("jit(run)/")
    assert "while/body" in stop.variables(scope="JAX")["name stack"]
    assert [thread["name"] for thread in client.request("threads")["threads"]] == ["MainThread"]
    stop = step(stop, "stepBack", "shifted", "4", h=0.5)
    stop = step(stop, "stepBack", "carry", "3", root=0.5**0.5)
    stop = step(stop, "next", "shifted", "4")
    stop = step(stop, "reverseContinue", "start", h=2.25)
    stop = step(step(stop, "next", "count", start=4.5), "next", "scan", n=3)
    stop = step(stop, "stepIn", "shifted", "0", h=4.5)
    assert stop.array("start", frame=1) == 4.5
    client.set_breakpoints(program, {"carry": {"condition": "shifted < 2"}})
    stop = step(stop, "continue", "carry", "2", shifted=1.5)
    client.set_breakpoints(program, {})
    stop = step(stop, "continue", "root", "4", "exception")
    stop = step(step(stop, "next", "carry", "4", root=float("nan")), "stepOut", "total")
    stop = step(stop, "stepBack", "scan")
    stop.go("stepOut")
    arrive(client, program, "after", "step").go()
    assert client.finish() == 0 and client.output() == "nan\n"


def test_from_a_nan_in_the_backward_pass_steps_follow_that_pass(client, write):
    program = write("""
        def loss(w):
            square = w * w  # @square
            norm = jnp.sqrt(square)  # @norm
            return 3 * norm  # @return

        @jax.jit
        def train(w):
            slope = jax.grad(loss)(w)
            return w - slope  # @update

        train(0.0)
        print("done")  # @done
    """)
    client.launch(program, exceptions=["nan"])
    stop = arrive(client, program, "norm", "exception")
    route = [("stepBack", "return", "backward"), ("stepBack", "return", "forward")]
    route += [("next", name, "backward") for name in ("return", "norm", "square")]
    for command, name, pass_ in (*route, ("next", "update", "forward")):
        stop.go(command)
        stop = arrive(client, program, name, "step")
        assert stop.variables(scope="JAX")["pass"] == pass_
        if (name, pass_) == ("norm", "backward"):
            assert stop.array("grads['norm']") == 3
    assert stop.evaluate("(w := 2)", context="repl") == "2" and stop.array("w") == 0
    assert "`w` cannot be changed" in client.output("console")
    stop.go("stepIn")
    arrive(client, program, "done", "step").go()
    assert client.finish() == 0


def test_callers_under_remat_are_told_apart(client, write):
    program = write("""
        @jax.jit
        def inner(a):
            return jnp.sin(a)  # @inner

        @jax.checkpoint
        def block(h):
            return inner(h + 1)

        jax.jit(jax.value_and_grad(lambda w: block(w) + block(10 * w)))(1.0)
    """)
    client.launch(program, ["inner"])
    for h in (1, 10):
        stop = arrive(client, program, "inner", a=h + 1)
        assert stop.array("h", frame=1) == h
        stop.go()
    assert client.finish() == 0


def test_eager_code_has_its_variables_at_a_nan(client, write):
    program = write("""
        def spread(x):
            centred = x - 5
            root = jnp.sqrt(centred)  # @root
            centred = None
            return root

        def outer(x):
            return spread(2 * x) + 1

        print(outer(jnp.ones(1)))
    """)
    client.launch(program, exceptions=["nan"])
    stop = arrive(client, program, "root", "exception", centred=[-3], x=[2])
    assert stop.names == ["spread", "outer", "<module>"] and stop.array("x", frame=1) == [1]
    stop.go()
    assert client.finish() == 0


def test_in_the_loop_of_diffrax_in_both_passes(client, write):
    program = write("""
        import diffrax
        def final(rate):
            term = diffrax.ODETerm(lambda t, y, args: -rate * y)
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.25, 1.0, max_steps=4).ys[0]
        print(jax.jit(jax.grad(final))(2.0))
    """)
    solver = Path(importlib.util.find_spec("diffrax").origin).with_name("_integrate.py")
    lines = solver.read_text().splitlines()
    (line,) = [n for n, text in enumerate(lines, 1) if text.endswith(" = solver.step(")]
    started = client.send("launch", program=str(program.path), justMyCode=False)
    client.event("initialized")
    client.request("setBreakpoints", source={"path": str(solver)}, breakpoints=[{"line": line}])
    client.request("setExceptionBreakpoints", filters=["backward"])
    client.request("configurationDone")
    client.response(started)
    seen, slopes = {"forward": [], "backward": []}, []
    while (event := client.wait(lambda m: m.get("event") in ("stopped", "exited")))[
        "event"
    ] == "stopped":
        stop = Stop(client, event["body"])
        assert stop.line == line
        # The backward pass computes some steps again, and those have no gradients.
        if (
            pass_ := stop.variables(scope="JAX")["pass"]
        ) == "forward" or "Gradients" in stop.scopes():
            seen[pass_].append((stop.array("state.tprev"), stop.array("state.y")))
            slopes += [] if pass_ == "forward" else [stop.array("grads['y']")]
        stop.go()
    steps = [(0, 1), (0.25, 0.5), (0.5, 0.25), (0.75, 0.125)]
    assert seen == {"forward": steps, "backward": steps[::-1]} and slopes == [1, 0.5, 0.25, 0.125]
    assert client.output() == "-0.125\n" and "jaxscope" not in client.output("stderr")
