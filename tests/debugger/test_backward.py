"""Stops in the backward pass, and at the birth of a NaN."""

import json
import subprocess
import sys

import numpy as np
import pytest

from debugger.dap_client import Refused, arrive

X = np.array([1.0, 2.0])


def test_gradients_beside_values(client, write):
    program = write("""
        def layer(params, x):
            z = params["w"] * x  # @z
            h = jnp.tanh(z)  # @h
            return h * z

        def loss(params, x):
            return layer(params, x).sum() + 100 * params["w"].sum()

        def unroll(w, xs):
            def cell(h, x):
                new = w * h + x  # @cell
                return new, None
            return lax.scan(cell, 1.0, xs)[0]

        params, x = {"w": jnp.array([0.5, 0.25])}, jnp.array([1.0, 2.0])
        print(jax.jit(loss)(params, x))
        print(jax.grad(loss)(params, x))
        print(jax.jit(jax.grad(jax.checkpoint(loss)))(params, x))
        print(jax.grad(lambda p: jax.vmap(jax.jit(loss), (None, 0))(p, jnp.stack([x, -x])).sum())(params))
        print(jax.jit(jax.grad(unroll))(3.0, jnp.arange(3.0)))
    """)
    client.launch(program, {"h": {}, "cell": {"condition": "grads['new'] > 2"}}, ["backward"])
    z = np.array([0.5, 0.5])
    dz = np.tanh(z) + z / np.cosh(z) ** 2

    def backward(name, reason="breakpoint", **values):
        stop = arrive(client, program, name, reason, **values)
        assert stop.variables(scope="JAX")["pass"] == "backward"
        return stop

    # With no gradient, there is only the forward stop.
    stop = arrive(client, program, "h")
    assert "Gradients" not in stop.scopes()
    stop.go()
    for _ in ("eager", "compiled"):
        arrive(client, program, "h", z=z).go()
        stop = backward("h", h=np.tanh(z))
        # `z` is used twice. What `loss` does with `params` is no part of this function's.
        stop.check(**{"grads['h']": z, "grads['z']": dz, "grads['params']['w']": dz * X})
        assert stop.variables(scope="Gradients").keys() == {"h", "z", "params"}
        with pytest.raises(Refused, match="x has no gradient here"):
            stop.evaluate("grads['x']")
        stop.go("next")
        backward("z", "step", **{"grads['z']": dz}).go()

    arrive(client, program, "h", z=z).go()
    stop = backward("h", **{"grads['z']": dz})
    stop.choose_lane("1")
    stop.check(z=-z, **{"grads['z']": -dz})
    stop.go()

    # A condition on `grads` stops only there. The iterations come last first.
    for index, (h, new, grad) in {1: (3, 10, 3), 0: (1, 3, 9)}.items():
        stop = backward("cell", h=h, new=new, **{"grads['new']": grad, "grads['w']": grad * h})
        assert stop.variables(scope="JAX")["iteration"] == str(index)
        stop.go()

    assert client.finish() == 0
    assert client.output("stderr") == client.output("console") == ""
    assert client.output() == subprocess.check_output([sys.executable, program.path], text=True)


def test_break_on_nan(client, write, tmp_path):
    program = write("""
        def masked(x):
            jax.debug.print("{}", jnp.sqrt(x))  # @printed
            return jnp.where(x > 0, jnp.log(x), 0.0)

        def cell(level, drop):
            level = level - drop
            root = jnp.log(level)  # @forward
            return level, root

        @jax.jit
        def drain(level):
            return lax.scan(cell, level, jnp.ones(5))[1].sum()  # @scan

        def distance(x, target):
            gap = x - target
            length = jnp.sqrt((gap**2).sum())  # @backward
            return length

        def walk(x):
            def visit(total, target):
                return total + 3 * distance(x, target), None
            return lax.scan(visit, 0.0, jnp.arange(6.0).reshape(3, 2))[0]

        def eager(x):
            square = x * x
            return jnp.sqrt(square)  # @eager

        @jax.jit
        def split(x):
            cube = x**3
            return jnp.cbrt(cube)  # @split

        def lane(x):
            shifted = x - 2
            return jnp.arccos(shifted)  # @lane

        x = jnp.array([-1.0, 2.0])
        print(jax.jit(masked)(x), jnp.where(x > 0, jnp.log(x), 0.0))
        for level in (9.5, 2.5, 1.5):
            total = drain(level)  # @call
        gradient = jax.jit(jax.grad(walk))(jnp.array([2.0, 3.0]))
        gradient = jax.grad(eager)(0.0)
        gradient = jax.grad(split)(0.0)
        angles = jax.jit(jax.vmap(lane))(jnp.array([2.0, 2.5, 7.0]))
        plain = jnp.log1p(x - 1)  # @plain
        print(plain)
    """)
    assert "nan" in [f["filter"] for f in client.capabilities["exceptionBreakpointFilters"]]
    client.launch(program, exceptions=["nan", "uncaught"])
    line = program.line

    arrive(client, program, "printed", "exception", x=[-1, 2]).go()
    stop = arrive(client, program, "forward", "exception", level=-0.5, drop=1)
    assert stop.stack[1:] == [("drain", line("scan")), ("<module>", line("call"))]
    assert (stop.array("level", frame=1), stop.evaluate("level", frame=2)) == (2.5, "2.5")
    facts = stop.variables(scope="JAX")
    assert (facts["pass"], facts["call"], facts["iteration"]) == ("forward", "2", "2")
    info = client.request("exceptionInfo", threadId=stop.thread)
    assert info["description"].startswith("`log` produced NaN")
    stop.go()

    stop = arrive(client, program, "backward", "exception", target=[2, 3], gap=[0, 0], length=0)
    assert stop.names == ["distance", "visit", "walk", "<module>"]
    facts = stop.variables(scope="JAX")
    assert (facts["pass"], facts["iteration"]) == ("backward", "1")
    stop.check(**{"grads['length']": 3, "grads['gap']": [np.nan] * 2})
    assert (
        "derivative of `sqrt`"
        in client.request("exceptionInfo", threadId=stop.thread)["description"]
    )
    stop.go()

    arrive(client, program, "eager", "exception", square=0, **{"grads['square']": np.inf}).go()
    arrive(client, program, "split", "exception", cube=0, **{"grads['cube']": np.inf}).go()
    stop = arrive(client, program, "lane", "exception", x=7, shifted=5)
    assert stop.variables(scope="JAX")["lane of the NaN"] == "2"
    stop.go()
    arrive(client, program, "plain", "exception").go()

    assert client.finish() == 0
    assert client.output("stderr") == ""
    [path] = (tmp_path / ".jaxscope/runs").glob("*.json")
    marked = {finding["line"] for finding in json.loads(path.read_text())["findings"]}
    names = "printed", "forward", "backward", "eager", "split", "lane", "plain"
    assert marked == set(map(line, names))


def test_frames_name_their_layer(client, write):
    program = write("""
        def layer(x, weights):
            y = x + weights["shift"]  # @y
            return jnp.sqrt(y), None  # @root

        @jax.jit
        def model(params):
            x = 1.0
            for weights in params["first"]:
                x, _ = jax.jit(layer)(x, weights)
            return lax.scan(layer, x, params["rest"])[0]

        first = [{"shift": 3.0}, {"shift": 7.0}]
        print(model({"first": first, "rest": {"shift": jnp.array([1.0, -5.0])}}))
    """)
    client.launch(program, {"y": {}}, ["nan"])
    for label in ("first[0]", "first[1]", "rest[0]", "rest[1]"):
        stop = arrive(client, program, "y")
        assert stop.frames[0]["name"] == f"layer · {label}"
        assert stop.variables(scope="JAX")["layer"] == label
        stop.go()
    stop = arrive(client, program, "root", "exception")
    assert [frame["name"] for frame in stop.frames[:2]] == ["layer · rest[1]", "model"]
    stop.go()
    client.finish()
