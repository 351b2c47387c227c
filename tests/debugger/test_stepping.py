def arrive(client, program, reason, name):
    stop = client.stop()
    assert (stop.reason, stop.line) == (reason, program.line(name))
    return stop


def test_stepping_from_a_jax_breakpoint(client, write):
    program = write("""
        @jax.jit
        def compiled(x):
            jax.debug.breakpoint(ordered=True)  # @first
            x = x + 1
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
            for _ in range(3):
                x = compiled(1.0)
                print(x)  # @after-compiled
            for _ in range(2):
                jax.grad(loss)(x)  # @grad
            print(eager(1))

        main()
    """)
    client.launch(program)

    for command in ("next", "stepOut"):
        arrive(client, program, "breakpoint", "first").go("stepIn")
        arrive(client, program, "breakpoint", "second").go(command)
        stop = arrive(client, program, "step", "after-compiled")
        assert stop.evaluate("x") == "f32[] 2.0"
        stop.go()
    # Continuing from the second stop forgets the step that led to it.
    arrive(client, program, "breakpoint", "first").go("next")
    arrive(client, program, "breakpoint", "second").go()

    arrive(client, program, "breakpoint", "loss").go("next")
    arrive(client, program, "step", "after-loss").go()
    arrive(client, program, "breakpoint", "loss").go("stepOut")
    arrive(client, program, "step", "grad").go()

    # Eager code is ordinary Python, whose variables can be changed.
    stop = arrive(client, program, "breakpoint", "eager")
    stop.evaluate("n = 41", context="repl")
    stop.go("next")
    arrive(client, program, "step", "after-eager").go()

    assert client.finish() == 0
    assert client.output() == "2.0\n" * 3 + "42\n"
    assert client.output("console").count("no lines to step through") == 1


def test_ordinary_breakpoints_steps_and_exceptions(client, write):
    program = write("""
        import sys

        @jax.jit
        def compiled(x):
            jax.debug.breakpoint()  # @compiled
            return x

        def helper(x):
            raise KeyError("missing")  # @raise

        x = compiled(jnp.arange(2))  # @call
        helper(x)  # @helper
    """)
    client.launch(program, breakpoints=["compiled", "call"], exceptions=["uncaught"])

    arrive(client, program, "breakpoint", "call").go()
    # The editor's breakpoint stops once, while JAX traces. Then JAX's stops, once.
    stop = arrive(client, program, "breakpoint", "compiled")
    assert "Trace" in stop.variables()["x"]
    stop.go()
    stop = arrive(client, program, "breakpoint", "compiled")
    assert stop.variables()["x"] == "i32[2] [0, 1]"
    stop.go("next")

    arrive(client, program, "step", "helper").go("stepIn")
    stop = arrive(client, program, "step", "raise")
    assert stop.names == ["helper", "<module>"]
    stop.go()
    stop = arrive(client, program, "exception", "raise")
    assert client.request("exceptionInfo", threadId=stop.thread)["exceptionId"] == "KeyError"
    stop.go()

    assert client.finish() == 1
    assert "KeyError: 'missing'" in client.output("stderr")
    assert "jaxscope" not in client.output("stderr")
