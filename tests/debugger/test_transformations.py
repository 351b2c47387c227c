"""`jax.debug.breakpoint()` under each transformation. A session is slow to start, so has many."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from debugger.dap_client import arrive
from jaxscope.engine.jax_internals import collectives

X = np.array([1.0, 2.0])


def expect(client, stack, **values):
    """The next stop has these top frames and these values. Goes on afterwards."""
    stop = client.stop()
    assert stop.reason == "breakpoint"
    assert stop.stack == stack
    for name, value in values.items():
        assert_allclose(stop.array(name), value, rtol=1e-6)
    stop.go()


def test_control_flow(client, write):
    program = write("""
        @jax.jit
        def inner(x):
            y = jnp.sin(x)
            jax.debug.breakpoint(ordered=True)  # @inner
            return y

        @jax.jit
        def outer(x):
            once = inner(x)  # @once
            return inner(once)  # @twice

        @jax.jit
        def other(x):
            return inner(x + 1)  # @other

        def cumulate(xs):
            scale = xs.sum()
            def body(total, x):
                total = total + scale * x
                jax.debug.breakpoint()  # @body
                return total, total
            return lax.scan(body, 0.0, xs)[0]  # @scan

        def double(n):
            jax.debug.breakpoint()  # @double
            return n * 2

        def negate(x):
            jax.debug.breakpoint()  # @negate
            return -x

        @jax.jit
        def branch(x):
            return lax.cond(x[0] > 0, negate, jnp.abs, x)  # @cond

        x = jnp.array([1.0, 2.0])
        outer(x)  # @call-outer
        other(x)  # @call-other
        inner(x)  # @call-inner
        print(jax.jit(cumulate)(x))  # @call-scan
        print(lax.while_loop(lambda n: n < 10, double, 3))  # @call-while
        print(branch(-x))
        print(branch(x))  # @call-cond
    """)
    line = program.line
    client.launch(program)

    # JAX traces `inner` once, yet each stop has its own values and its own callers.
    inner, module = ("inner", line("inner")), ("<module>", line("call-outer"))
    expect(client, [inner, ("outer", line("once")), module], x=X, y=np.sin(X))
    expect(client, [inner, ("outer", line("twice")), module], y=np.sin(np.sin(X)))
    expect(client, [inner, ("other", line("other")), ("<module>", line("call-other"))], x=X + 1)
    expect(client, [inner, ("<module>", line("call-inner"))], x=X)

    stack = [("body", line("body")), ("cumulate", line("scan")), ("<module>", line("call-scan"))]
    for x, total in zip(X, np.cumsum(X.sum() * X)):
        expect(client, stack, x=x, total=total, scale=X.sum())
    for n in (3, 6):
        expect(client, [("double", line("double")), ("<module>", line("call-while"))], n=n)
    stack = [("negate", line("negate")), ("branch", line("cond")), ("<module>", line("call-cond"))]
    expect(client, stack, x=X)

    assert client.finish() == 0
    assert client.output() == "9.0\n12\n[1. 2.]\n[-1. -2.]\n"
    assert client.output("stderr") == ""


def test_batching_and_differentiation(client, write):
    program = write("""
        def square(x):
            y = x * x
            jax.debug.breakpoint()  # @square
            return y

        def loss(w):
            h = w + 1
            return square(h).sum()  # @loss

        @jax.custom_vjp
        def clip(x):
            return x

        def forward(x):
            jax.debug.breakpoint()  # @forward
            return x, x

        def backward(saved, g):
            jax.debug.breakpoint()  # @backward
            return (jnp.minimum(g, saved),)

        clip.defvjp(forward, backward)

        def clipped(w):
            h = w + 1
            return 2.5 * clip(h).sum()  # @clipped

        def step(total, x):
            return total + jax.checkpoint(square)(total * x), None  # @step

        def looped(w):
            return lax.scan(step, w, jnp.ones(1))[0]  # @looped

        x = jnp.array([1.0, 2.0])
        print(jax.vmap(loss)(x))  # @vmap
        print(jax.jit(jax.vmap(loss))(x))  # @jit-vmap
        print(jax.grad(loss)(x))  # @grad
        print(jax.jit(jax.grad(loss))(x))  # @jit-grad
        print(jax.grad(jax.jit(loss))(x))  # @grad-jit
        print(jax.jit(jax.grad(jax.checkpoint(loss)))(x))  # @remat
        print(jax.grad(clipped)(x))  # @custom
        print(jax.jit(jax.grad(clipped))(x))  # @jit-custom
        print(jax.grad(looped)(3.0))  # @grad-scan
    """)
    line = program.line
    client.launch(program)

    def under(name):
        return [("square", line("square")), ("loss", line("loss")), ("<module>", line(name))]

    for name in ("vmap", "jit-vmap"):
        stop = client.stop()
        assert stop.stack == under(name)
        for lane, w in enumerate(X):
            stop.choose_lane(str(lane))
            assert (stop.array("w", frame=1), stop.array("y")) == (w, (w + 1) ** 2)
        stop.go()
    for name in ("grad", "jit-grad", "grad-jit", "remat"):
        stop = client.stop()
        assert stop.stack == under(name)
        assert_allclose(stop.array("jnp.sqrt(y)"), X + 1)
        assert_allclose(stop.array("jnp.exp(w)", frame=1), np.exp(X), rtol=1e-6)
        stop.go()

    for name in ("custom", "jit-custom"):
        module = ("<module>", line(name))
        stop = client.stop()
        assert stop.stack == [("forward", line("forward")), ("clipped", line("clipped")), module]
        assert_allclose(stop.array("x"), X + 1)
        assert "Trace" not in stop.variables(frame=1)["w"]
        stop.go()
        expect(client, [("backward", line("backward")), module], saved=X + 1, g=[2.5, 2.5])

    top, module = ("square", line("square")), ("<module>", line("grad-scan"))
    true_stack = [top, ("step", line("step")), ("looped", line("looped")), module]
    stop = client.stop()
    # Callers that JAX has inlined are missing, but none is wrong or repeated.
    assert stop.stack == [frame for frame in true_stack if frame in stop.stack]
    assert (stop.stack[0], stop.stack[-1], stop.array("y")) == (top, module, 9)
    stop.go()

    assert client.finish() == 0
    assert client.output() == "[4. 9.]\n" * 2 + "[4. 6.]\n" * 4 + "[2.  2.5]\n" * 2 + "7.0\n"
    assert client.output("stderr") == ""


def test_several_devices(client, write):
    program = write(
        """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, jax.numpy as jnp

        def shard(x):
            return x * 2  # @shard

        def each(x):
            return jax.lax.map(shard, x)

        def whole(x):
            doubled = jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec)(x)
            return doubled + 1  # @whole

        spec = jax.sharding.PartitionSpec("d")
        mesh = jax.sharding.Mesh(jax.devices(), ["d"])
        result = jax.jit(whole)(jnp.array([1.0, 2.0]))  # @call
        print(result)  # @after
        """,
        prelude="",
    )
    client.launch(program, ["shard", "whole"])

    # These stops are on XLA's threads, while the main thread waits.
    shards = {}
    for _ in X:
        stop = arrive(client, program, "shard")
        assert stop.names == ["shard", "each", "whole", "<module>"]
        device = stop.variables(scope="JAX")["device"][-1]
        shards[device] = stop.array("(jnp.ones((300, 300)) @ jnp.full((300, 300), x))[0, 0]")
        stop.go()
    assert shards == {"0": 300, "1": 600}
    arrive(client, program, "whole", doubled=2 * X).go("next")

    stop = client.stop()
    assert (stop.reason, stop.line) == ("step", program.line("after"))
    stop.go()
    assert client.finish() == 0
    assert (client.output(), client.output("stderr")) == ("[3. 5.]\n", "")


def test_the_other_devices_wait_out_a_long_stop(client, write):
    if not collectives.known_flags():
        pytest.skip("this XLA has no way to change how long a collective waits")
    # XLA's own limit of 40 seconds is cut to one, so that a short stop is too long.
    program = write(
        """
        import os, jax, jax.numpy as jnp
        os.environ["XLA_FLAGS"] = flags = (
            "--xla_cpu_collective_call_terminate_timeout_seconds=1 "
            "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1"
        )
        jax.config.update("jax_num_cpu_devices", 2)

        def body(x, _):
            return x + x.sum(), None  # @body

        mesh = jax.sharding.Mesh(jax.devices(), ["d"])
        halves = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
        x = jax.device_put(jnp.array([1.0, 2.0]), halves)
        print(jax.lax.scan(body, x, length=2)[0], os.environ["XLA_FLAGS"] == flags)
        """,
        prelude="",
    )
    client.launch(program, ["body"])
    stop = arrive(client, program, "body")
    stop.evaluate("__import__('time').sleep(2.5)")
    stop.go()
    arrive(client, program, "body").go()
    assert client.finish() == 0
    assert (client.output(), client.output("stderr")) == ("[13. 14.] True\n", "")


def test_arguments(client, write):
    program = write("""
        def leaf(x, **options):
            jax.debug.breakpoint(**options)
            return x

        def limited(x):
            return leaf(x, num_frames=2)

        def unfiltered(x):
            return leaf(x, filter_frames=False)

        @jax.jit
        def in_order(x):
            jax.debug.print("before", ordered=True)
            leaf(x, ordered=True)
            jax.debug.print("after", ordered=True)

        @jax.jit
        def with_tokens(x):
            jax.debug.breakpoint(token=x)
            tree = jax.debug.breakpoint(token={"y": x * 2})  # @token
            return tree["y"] + x

        x = jnp.array([1.0, 2.0])
        jax.jit(limited)(x)
        limited(x)
        jax.jit(leaf)(x)
        jax.jit(unfiltered)(x)
        in_order(x)
        for turn in range(2):
            print(with_tokens(x + turn))  # @call-token
        try:
            leaf(x, ordered=True, token=x)
        except ValueError as error:
            print(error)
    """)
    client.launch(program, justMyCode=False, env={"PYTHONUNBUFFERED": "1"})

    def files(stop):
        return [frame["source"]["path"] for frame in stop.frames]

    for _ in ("compiled", "eager"):
        stop = client.stop()
        assert stop.names == ["leaf", "limited"]
        stop.go()
    stop = client.stop()
    assert stop.names[:2] == ["leaf", "<module>"]
    assert not any("/jax/" in path or "/jaxscope/" in path for path in files(stop))
    stop.go()
    stop = client.stop()
    assert any("/jax/_src/" in path for path in files(stop))
    assert not any("/jaxscope/" in path for path in files(stop))
    stop.go()

    stop = client.stop()
    stop.evaluate("__import__('os').write(1, b'during\\n')")
    stop.go()

    # The breakpoint whose token is dropped is pruned.
    for turn in range(2):
        stop = client.stop()
        assert stop.stack[0] == ("with_tokens", program.line("token"))
        assert stop.stack[1] == ("<module>", program.line("call-token"))
        assert_allclose(stop.array("x"), X + turn)
        stop.go()

    assert client.finish() == 0
    assert client.output().splitlines() == [
        *("before", "during", "after", "[3. 6.]", "[6. 9.]"),
        "`ordered` and `token` are mutually exclusive arguments.",
    ]
