from debugger.dap_client import arrive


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
