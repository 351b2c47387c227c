"""The editor's own breakpoints, in compiled code."""

import json
import subprocess
import sys

import numpy as np
import pytest

from debugger.dap_client import Program, Refused, arrive

X = np.array([1.0, 2.0])


def test_each_transformation(client, write, tmp_path):
    program = write("""
        @jax.jit
        def inner(x):
            y = jnp.sin(x)
            return jnp.stack(  # @inner
                [y * k for k in (1, 0)]
            ).sum(0)

        def body(total, x):
            with jax.named_scope("cell"):
                return total + x, inner(x)  # @body

        def double(n):
            return n * 2  # @double

        def negate(x):
            return -x  # @negate

        def square(x):
            y = x * x
            return y.sum()  # @square

        @jax.custom_vjp
        def clip(x):
            return x

        def backward(saved, g):
            return (jnp.minimum(g, saved),)  # @backward

        clip.defvjp(lambda x: (x, x), backward)

        x = jnp.array([1.0, 2.0])
        print(jax.jit(lambda x: lax.scan(body, 0.0, x))(x))  # @scan
        print(lax.while_loop(lambda n: n < 10, double, 3))
        branch = jax.jit(lambda x: lax.cond(x[0] > 0, negate, jnp.abs, x))
        print(branch(-x), branch(x))
        print(jax.grad(square)(x))
        print(jax.grad(jax.jit(square))(x))
        print(jax.jit(jax.grad(jax.checkpoint(square)))(x))
        print(jax.jit(jax.grad(lambda x: 1.5 * clip(x).sum()))(x))
    """)
    line = program.line
    client.launch(program, ["inner", "body", "double", "negate", "square", "backward"])

    for index, x in enumerate(X):
        stop = arrive(client, program, "body", x=x, total=X[:index].sum())
        assert stop.variables(scope="JAX")["iteration"] == str(index)
        stop.go()
        stop = arrive(client, program, "inner", y=np.sin(x))
        callers = [("body", line("body")), ("<lambda>", line("scan")), ("<module>", line("scan"))]
        assert stop.stack[1:] == callers
        facts = stop.variables(scope="JAX")
        assert facts["name stack"].endswith("/while/body/cell/jit(inner)")
        assert (facts["pass"], facts["iteration"]) == ("forward", str(index))
        assert "cpu" in facts["device"].lower()
        stop.go()
    for index, n in enumerate((3, 6)):
        stop = arrive(client, program, "double", n=n)
        assert stop.variables(scope="JAX")["iteration"] == str(index)
        stop.go()
    arrive(client, program, "negate", x=X).go()
    for _ in ("eager", "grad of jit", "remat"):
        arrive(client, program, "square", x=X, y=X**2).go()
    stop = arrive(client, program, "backward", saved=X, g=[1.5, 1.5])
    assert stop.variables(scope="JAX")["pass"] == "backward"
    stop.go()

    assert client.finish() == 0
    assert client.output() == subprocess.check_output([sys.executable, program.path], text=True)
    assert client.output("stderr") == ""

    # As `jaxscope run` would have, it leaves each variable's statistics.
    [path] = (tmp_path / ".jaxscope/runs").glob("*.json")
    run = json.loads(path.read_text())
    [y] = [v for v in run["values"] if (v["function"], v["name"]) == ("square", "y")]
    assert (run["status"], y["value"]["max"], y["grad"]["mean"]) == ("finished", 4, 1)
    assert run["findings"] == []


def test_lanes(client, write):
    program = write("""
        def negate(x):
            return -x  # @negate

        def halve(x):
            return x / 2  # @halve

        def branch(x):
            return lax.cond(x > 0, negate, jnp.abs, x)

        def product(column, scale):
            scaled = column * scale
            return scaled.sum()  # @product

        x = jnp.array([-1.0, 2.0, 5.0])
        for mapped in (jax.vmap(branch), jax.jit(jax.vmap(branch))):
            print(mapped(-jnp.abs(x)), mapped(x))
        print(jax.vmap(lambda x: lax.while_loop(lambda x: x > 1.5, halve, x))(x))
        table = jax.vmap(jax.vmap(product, (1, None)), (None, 0))
        print(jax.jit(table)(jnp.arange(4.0).reshape(2, 2), x))
    """)
    condition = {"condition": "scaled.sum() > 5"}
    client.launch(program, {"negate": {}, "halve": {}, "product": condition})

    for _ in ("eager", "compiled"):
        stop = arrive(client, program, "negate", x=2)
        assert stop.variables(scope="JAX")["lane"] == "1"
        assert stop.variables("lanes", "[2]", scope="JAX") == {"x": "f32[] 5.0"}
        stop.choose_lane("2")
        assert stop.variables()["x"] == stop.evaluate("x") == "f32[] 5.0"
        with pytest.raises(Refused, match="No such lane runs this line"):
            stop.choose_lane("0")
        stop.go()
    for x, lanes in ((2, ["[1]", "[2]"]), (2.5, ["[2]"])):
        stop = arrive(client, program, "halve", x=x)
        assert list(stop.variables("lanes", scope="JAX")) == lanes
        stop.go()
    stop = arrive(client, program, "product", column=[1, 3], scale=2)
    assert list(stop.variables("lanes", scope="JAX")) == ["[1, 1]", "[2, 0]", "[2, 1]"]
    stop.choose_lane("2, 0")
    stop.check(scaled=[0, 10])
    stop.go()

    assert client.finish() == 0
    assert client.output().startswith("[1. 2. 5.] [ 1. -2. -5.]\n" * 2 + "[-1.    1.    1.25]\n")
    assert client.output("stderr") == ""


def test_conditions_hit_counts_and_logpoints(client, write):
    program = write("""
        def long(h, t):
            h = h + 1
            return h, None  # @long

        def short(h, t):
            a = h + t  # @host
            b = a * 2  # @count
            c = b + 1  # @log
            d = c - 1  # @typo
            e = jnp.stack([d, d])  # @syntax
            f = e[0]  # @ambiguous
            return f / 2, None  # @global

        # With a host callback in each iteration, this would outlast the client's patience.
        print(lax.scan(long, jnp.zeros(2), jnp.arange(1_000_000))[0])
        run = jax.jit(lambda: lax.scan(short, 0.0, jnp.arange(4.0))[0])
        for epoch in range(2):
            print(run())  # @python
    """)
    client.launch(
        program,
        {
            "long": {"condition": "999_990 < jnp.abs(h).max() < 999_993 and not t % 2"},
            "host": {"condition": "epoch == 0 and float(t) == 1"},
            "count": {"condition": "t > 0", "hitCondition": "2"},
            "log": {"condition": "t == 3", "logMessage": "b is {b}"},
            "typo": {"condition": "missing > 1"},
            "syntax": {"condition": "d >"},
            "ambiguous": {"condition": "e > 0"},
            "global": {"condition": "epoch == 1 and t == 0"},
            "python": {"condition": "epoch == 1"},
        },
    )
    stop = arrive(client, program, "long", h=[999_991] * 2, t=999_990)
    assert stop.variables(scope="JAX")["iteration"] == "999990"
    stop.go()
    arrive(client, program, "host", t=1).go()
    arrive(client, program, "count", t=2, a=3).go()
    arrive(client, program, "python").go()
    arrive(client, program, "global", t=0).go()

    assert client.finish() == 0
    assert client.linked_output() == [("b is 12.0\n", program.line("log"))] * 2
    typo, syntax, ambiguous = client.output("console").splitlines()
    assert f"line {program.line('typo')} failed (NameError: name 'missing'" in typo
    assert "SyntaxError" in syntax
    assert "add `.any()` or `.all()`" in ambiguous
    assert client.output("stderr") == ""


def test_adding_and_removing_while_the_program_runs(client, write):
    program = write("""
        def body(total, x):
            doubled = 2 * x  # @first
            return total + doubled, None  # @second

        run = jax.jit(lambda xs: lax.scan(body, 0.0, xs)[0])
        xs = jnp.arange(3.0)
        run(xs)
        print(run(xs))  # @cached
        print(run(xs + 10))
        print(run(xs))
    """)
    client.launch(program, ["cached"])
    stop = arrive(client, program, "cached")
    client.set_breakpoints(program, ["first"])
    stop.go()
    # These changes reach the very call that is stopped, as "Run to Cursor" needs.
    stop = arrive(client, program, "first", x=0)
    client.set_breakpoints(program, {"second": {"condition": "x == 2 or x == 11"}})
    stop.go()
    arrive(client, program, "second", doubled=4, total=2).go()
    stop = arrive(client, program, "second", doubled=22)
    client.set_breakpoints(program, [])
    stop.go()
    assert client.finish() == 0
    assert (client.output(), client.output("stderr")) == ("6.0\n66.0\n6.0\n", "")


def test_stopping_at_trace_time(client, write):
    program = write("""
        @jax.jit
        def mismatch(x):
            return x @ jnp.ones(3)  # @mismatch

        mismatch(jnp.ones(2))
    """)
    client.launch(program, ["mismatch"], stopAtTraceTime=True)
    stop = arrive(client, program, "mismatch")
    assert stop.evaluate("isinstance(x, jax.core.Tracer), x.shape") == "(True, (2,))"
    stop.go()
    assert client.finish() == 1


def test_a_library_under_pytest(client, write, tmp_path):
    library = tmp_path / "site-packages"
    library.mkdir()
    solver = Program(
        library / "solver.py",
        """
        def euler(y, _):
            return y * 0.5, None  # @euler

        def solve(y):
            return lax.scan(euler, y, length=1)[0]
        """,
    )
    program = write("""
        import solver

        def test_solve():
            @jax.jit
            def run(y):
                jax.debug.print("from {}", y)  # @print
                return solver.solve(y)

            assert run(3.0) == 1.5
    """)
    environment = {"PYTHONPATH": str(library), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = {"args": ["train.py"], "cwd": str(tmp_path), "env": environment}
    client.configure(
        client.send("launch", module="pytest", justMyCode=False, **options), solver, ["euler"]
    )
    stop = arrive(client, solver, "euler", y=3)
    assert stop.names[:4] == ["euler", "solve", "run", "test_solve"]
    assert client.linked_output() == [("from 3.0\n", program.line("print"))]
    stop.go()
    assert client.finish() == 0
    assert "1 passed" in client.output()
