"""Functions that are compiled again and again, and large constants."""

import json

from programs import check, jaxscope


def test_what_changed_is_named(tmp_path):
    outcome = check(
        tmp_path,
        """
        import dataclasses, functools
        x = np.ones(2, "f")

        @jax.jit  # related: "`total` is defined here"
        def total(batch):
            return batch["x"][0]
        for n in range(17, 21):
            total({"x": np.ones((32, n), "f")})  # expect: retrace "`total` is compiled 4 times: a shape changes, `batch['x']: f32[32,17] → f32[32,18]`"

        scale = jax.jit(lambda x, config: x, static_argnames="config")
        @dataclasses.dataclass(frozen=True)
        class Config:
            depth: int
            rate: float
        for n in range(4):
            scale(x, config=Config(2, n / 2))  # expect: retrace "a static value changes, `config.rate: 0.0 → 0.5`"

        class Plain: ...
        for _ in range(4):
            scale(x, config=Plain())  # expect: retrace "`config` is a new object"

        def apply(x):
            inner = jax.jit(lambda x: -x)  # related: "a new function is compiled here"
            return inner(x)  # expect: retrace "it is a new function on each call"
        for _ in range(4):
            apply(x)

        last = jax.jit(lambda history: history[-1])
        for n in range(1, 5):
            last([x] * n)  # expect: retrace "`history: list[1] → list[2]`"

        @jax.jit
        def tick(clock):
            return clock + np.float32(1)
        clock = 0.0
        for _ in range(50):
            clock = tick(clock)  # expect: retrace "twice: a type changes, `clock: weak f32[] → f32[]`"

        tock = jax.jit(lambda clock: clock + np.float32(1))
        clock = tock(0.0)
        clock = tock(clock)  # expect: retrace "twice: a type changes"

        for labels in [np.zeros(3, "i4"), np.zeros(3, "f")]:
            last([labels])  # expect: retrace "`history[0]: i32[3] → f32[3]`"

        def power(x, n):
            return x**n
        spread = jax.pmap(power, static_broadcasted_argnums=1)
        for n in range(4):
            spread(x, n)  # expect: retrace "`power` is compiled 4 times: a static value changes, `n: 0 → 1`"

        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.sharding.PartitionSpec("i")
        for _ in range(4):
            jax.jit(jax.shard_map(lambda x: -x, mesh=mesh, in_specs=spec, out_specs=spec))(x)  # expect: retrace "new function"

        for n in range(4):
            lax.scan(lambda c, x: (c + n, x), np.float32(0), x)  # expect: retrace "`lax.scan` is compiled 4 times: its body is a new function"

        # None of these is at fault.
        first = jax.jit(lambda x, flag: x[0], static_argnums=1)
        for flag in (True, False):
            for n in (5, 5, 3):
                first(np.ones(n, "f"), flag)
        for n in (16, 32, 64, 128):
            first(np.ones(n, "f"), True)
        for n in (6, 7, 9, 10) * 60:
            first(np.ones(n, "f"), True)
        def train(n):
            for _ in range(2):
                first(np.ones(n, "f"), True)
        train(21)
        train(22)
        train(23)
        train(24)
        for is_double in (True, False):
            jax.config.update("jax_enable_x64", is_double)
            first([1.0], True)
        for dtype in ("f2", "i4"):
            first(np.ones(2, dtype), True)
        jax.tree.map(lambda x: first(x, True), [np.ones(n, "f") for n in range(11, 15)])
        """,
        devices=2,
    )
    finding = outcome.finding('total({"x"')
    calls, sizes = finding["notes"]
    assert calls == "it had 4 calls"
    assert float(finding["label"].removesuffix(" s lost")) > 0
    assert sizes == "`batch['x']` was `f32[32,17]`, `f32[32,18]`, `f32[32,19]`, `f32[32,20]`"
    (stored,) = (tmp_path / ".jaxscope/runs").glob("*.json")
    compiled = {c["function"]: c for c in json.loads(stored.read_text())["compiled"]}
    counts = {name: (c["calls"], c["compilations"]) for name, c in compiled.items()}
    assert (counts["tick"], counts["power"]) == ((50, 2), (4, 4))
    assert compiled["tick"]["line"] == outcome.line("def tick") - 1


def test_a_test_may_try_many_cases(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "model.py").write_text(
        "import jax, numpy as np\n"
        "first = jax.jit(lambda x: x[0])\n"
        "def head(n):\n"
        "    return first(np.ones(n))\n"
        "def decode():\n"
        "    return [first(np.ones(n)) for n in range(20, 24)]\n"
    )
    (tmp_path / "test_model.py").write_text(
        "import model, unittest\n"
        "class Test(unittest.TestCase):\n"
        "    def test_shapes(self):\n"
        "        for n in range(3, 8):\n"
        "            model.head(n)\n"
        "    def test_decode(self):\n"
        "        model.decode()\n"
    )
    assert jaxscope(tmp_path, "run", "--json", "r.json", "-m", "unittest").returncode == 0
    findings = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert [(f["code"], f["file"], f["line"]) for f in findings] == [("retrace", "model.py", 6)]


def test_large_constants_are_named(tmp_path):
    check(
        tmp_path,
        """
        import functools
        table = np.ones((1000, 1100), "f")  # related: "`table` is set here"
        small = np.ones((100, 100), "f")

        @jax.jit
        def lookup(n):
            kept = jnp.asarray(small)[n, 0] + jnp.asarray(np.broadcast_to(np.float32(1), (2000, 2000)))[n, 0]
            return jnp.take(table, n) + kept  # expect: large-constant "`table` (f32[1000,1100], 4.4 MB) is baked into the compiled `lookup`"
        lookup(0)
        jax.jit(lambda table, n: table[n])(table, 0)

        class Index:
            def __init__(self):
                self.data = {"rows": np.arange(1_200_000.0)}
            @functools.partial(jax.jit, static_argnums=0)
            def find(self, n):
                return jnp.take(self.data["rows"], n)  # expect: large-constant "`self.data['rows']` (f32[1200000], 4.8 MB)"
        Index().find(0)

        def make(rows):
            def body(total, n):
                return total + rows[n], None  # expect: large-constant "`rows` (f32[1100000]"
            return jax.jit(lambda ns: lax.scan(body, 0.0, ns))
        make(jnp.asarray(table.ravel()))(np.arange(2))

        def apply(weights, n):
            return sum(jnp.take(w, n) for w in weights)  # expect: large-constant "`weights` (5 arrays, 5 MB)"
        jax.jit(functools.partial(apply, [np.ones(250_000, "f") for _ in range(5)]))(0)

        class Model:
            def apply(self, params, n):
                return jnp.take(params["w"], n)  # expect: large-constant "`params['w']` (f32[1000,1100]"
        jax.jit(functools.partial(Model().apply, {"w": table + 1}))(0)

        def unnamed(*args):
            return jnp.take(args[0]["w"], args[1])  # expect: large-constant "an array (f32[1000,1100]"
        jax.jit(functools.partial(unnamed, {"w": table + 2}))(0)

        def per_device(n):
            return jnp.take(table, n)  # expect: large-constant "`table`"
        jax.pmap(per_device)(np.arange(2))

        def per_shard(n):
            return jnp.take(table, n)  # expect: large-constant "`table`"
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.sharding.PartitionSpec("i")
        jax.jit(jax.shard_map(per_shard, mesh=mesh, in_specs=spec, out_specs=spec))(np.arange(2))

        jax.jit(lambda n: jnp.take(np.arange(2_000_000), n))(0)  # expect: large-constant "an array (i32[2000000], 8 MB)"
        """,
        devices=2,
    )
