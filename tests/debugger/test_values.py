"""What Variables, Watch, hover and the Debug Console show at a stop in compiled code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from debugger.dap_client import Refused


def test_arrays_and_pytrees(client, write):
    program = write("""
        import collections, types
        State = collections.namedtuple("State", "count mean")

        class Plain:
            pass

        @jax.tree_util.register_pytree_node_class
        class Picky:
            def __init__(self, x): self.x = x
            def tree_flatten(self): return [self.x], None
            @classmethod
            def tree_unflatten(cls, _, children): raise TypeError("no")

        def step(params, key, width):
            x = params["b"]
            large = jnp.log(jnp.arange(30_000.0).reshape(300, 100) - 1)
            half, mask = x.astype(jnp.bfloat16), x > 1
            mixed = {1: x, "state": State(3, x * 2)}
            plain = Plain()
            plain.weight, plain.itself = x * 3, plain
            picky = Picky(x)
            cell = jax.new_ref(x * 4) if hasattr(jax, "new_ref") else x * 4
            jax.debug.breakpoint(ordered=True)
            if hasattr(jax, "new_ref"):
                jax.freeze(cell)
            jax.debug.breakpoint(ordered=True)
            return jax.tree.map(jnp.negative, params)

        params = {"w": jnp.ones((3, 2)), "b": jnp.array([1.0, 2.5])}
        run = jax.jit(step, static_argnums=2, donate_argnums=0)
        print(run(params, jax.random.key(7), 5)["b"])
    """)
    client.launch(program)
    stop = client.stop()
    x = np.array([1.0, 2.5])
    logs = np.log(np.arange(1, 29_999))

    shown = stop.variables()
    assert shown["x"] == "f32[2] [1.0, 2.5]"
    assert shown["half"] == "bf16[2] [1, 2.5]"
    assert shown["mask"] == "bool[2] [False, True]"
    assert shown["width"] == "5"
    assert shown["key"] == "key<fry>[] [0, 7]"
    assert shown["params"] == "{'b': f32[2], 'w': f32[3,2]}"
    assert shown["mixed"] == "{1: f32[2], 'state': State(count=3, mean=f32[2])}"
    assert shown["large"] == (
        f"f32[300,100] 1 NaN, 1 inf, min 0 max {logs.max():.4g} mean {logs.mean():.4g}"
    )
    assert shown["picky"].startswith("<not available here")
    assert stop.variables("params")["'b'"] == shown["x"]
    element = stop.variables("large", "[200:300]", "[207]")["[5]"]
    assert_allclose(float(element.split()[1]), np.log(20_704), rtol=1e-6)

    assert stop.evaluate("x", context="hover") == shown["x"]
    assert "[nan, -inf, 0.0, ..." in stop.evaluate("large", context="repl")
    assert_allclose(stop.array("params['w'] @ jnp.tanh(x)"), np.ones((3, 2)) @ np.tanh(x), 1e-6)
    assert_allclose(stop.array("jnp.array([x[i] * width for i in range(2)])"), x * 5)
    assert_allclose(stop.array("plain.weight + mixed['state'].mean + cell"), x * 9)
    assert stop.array("jax.random.normal(key) == jax.random.normal(jax.random.key(7))")
    assert stop.evaluate("params['w']", frame=1) == "f32[3,2] deleted or donated"

    # The console keeps new names, and refuses changes that the compiled code would not see.
    stop.evaluate("total = x.sum()", context="repl")
    assert stop.evaluate("total") == "f32[] 3.5"
    with pytest.raises(Refused, match=r"^`x` cannot be changed in traced code\. Use a new name\.$"):
        stop.evaluate("x = x * 0", context="repl")
    scope = stop.locals_reference()
    answer = client.request("setVariable", variablesReference=scope, name="width", value="6")
    assert answer["value"] == "5"
    assert stop.evaluate("x * width") == "f32[2] [5.0, 12.5]"
    stop.go()

    # Reading the frozen `cell` would make the program fail to compile.
    client.stop().go()
    assert client.finish() == 0
    assert client.output() == "[-1.  -2.5]\n"


def test_nothing_stale_is_shown_as_real(client, write):
    program = write("""
        RATE = 2.0

        @jax.jit
        def inner(x):
            history = [1]
            jax.debug.breakpoint()
            history.append(2)
            return x * RATE

        @jax.jit
        def outer(x):
            for layer in range(2):
                x = inner(x)
            return x

        def main():
            global RATE
            for epoch in range(2):
                outer(jnp.float32(epoch + 1))
                RATE = 100.0

        main()
    """)
    client.launch(program)
    for epoch in range(2):
        for layer in range(2):
            stop = client.stop()
            assert stop.names == ["inner", "outer", "main", "<module>"]
            assert stop.array("x * RATE") == (epoch + 1) * 2 ** (layer + 1)
            assert stop.evaluate("history") == "[1]"
            assert stop.evaluate("epoch", frame=2) == str(epoch)
            # `inner` was traced once, when `layer` was 0.
            assert stop.variables(frame=1)["layer"] == str(layer)
            assert stop.array("x", frame=1) == (epoch + 1) * 2**layer
            # The breakpoint that this passes through must not stop, or hang.
            assert stop.array("outer(jnp.float32(1))") == 4
            stop.go()
    assert client.finish() == 0


def test_modules_and_pictures(client, write):
    program = write("""
        import equinox as eqx, numpy as np

        @eqx.filter_jit
        def apply(layer, x):
            return layer(x)  # @apply

        cube = jnp.arange(24.0).reshape(2, 3, 4).at[1, 2, 0].set(jnp.nan).at[1, 0, 1].set(-jnp.inf)
        large = np.tile(np.arange(4000, dtype=np.float32) - 3000, (1000, 1))
        large[777, 2345] = np.nan
        layer = eqx.nn.Linear(3, 2, key=jax.random.key(0))
        apply(eqx.tree_at(lambda m: m.bias, layer, jnp.array([jnp.nan, 1.0])), jnp.ones(3))
    """)
    client.launch(program, ["apply"])
    stop = client.stop()
    assert stop.variables()["layer"] == "Linear: 2 arrays, 8 elements, 1 NaN"
    assert stop.variables("layer")["bias"] == "f32[2] [nan, 1.0]"

    def picture(expression, *index):
        frame = stop.frames[0]["id"]
        return client.request("jaxscope/array", expression=expression, frameId=frame, index=index)

    plane = picture("cube", 1)
    assert plane["cells"] == [12, "inf", 14, 15, 16, 17, 18, 19, "nan", 21, 22, 23]
    assert (plane["min"], plane["max"], plane["mean"], sum(plane["histogram"])) == (
        12,
        23,
        17.7,
        10,
    )
    assert picture("cube", 99)["index"] == [1]
    assert picture("x.sum() > 0")["cells"] == [1]
    assert picture("cube.astype(jnp.bfloat16)[0, 0]")["cells"] == [0, 1, 2, 3]
    assert picture("x * jnp.nan")["min"] is None

    # A cell stands for a block, and one NaN in four million still shows.
    large = picture("large")
    cells = np.array(large["cells"], object).reshape(large["rows"], large["columns"])
    assert (large["block"], large["nan"]) == ([8, 32], 1)
    assert np.argwhere(cells == "nan").tolist() == [[777 // 8, 2345 // 32]]
    assert (cells[0, 0], cells[-1, -1]) == (-3000, 999)
    assert_allclose(large["histogram"], large["binned"] / 48, rtol=0.05)

    for expression, message in {
        "layer": "Only arrays",
        "x[:0]": "empty",
        "gone": "NameError",
    }.items():
        with pytest.raises(Refused, match=message):
            picture(expression)
    stop.go()
    assert client.finish() == 0
