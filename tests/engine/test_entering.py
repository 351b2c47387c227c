"""What holds a jaxpr is entered, or else is named as not having been."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxscope.engine.ir import structure
from programs import check, run


def test_structures():
    def program(x):
        x = jax.jit(jnp.sin)(x)
        x = lax.cond(x[0] > 0, jnp.cos, jnp.tan, x)
        x = lax.scan(lambda c, y: (c * x + y, y), x, jnp.ones((2, 3)))[0]
        x = lax.while_loop(lambda y: y[0] < x[1], lambda y: y + 1, x)
        return x.at[jnp.array([0, 0])].add(1.0)

    eqns = jax.make_jaxpr(program)(jnp.ones(3)).eqns
    found = {eqn.primitive.name.replace("pjit", "jit"): structure.structure(eqn) for eqn in eqns}
    assert found["jit"].operands == (0,)
    assert len(found["cond"].jaxprs) == 2
    assert (found["scan"].test, found["scan"].consts, found["scan"].carry) == (None, 1, 1)
    assert (found["while"].test_consts, found["while"].consts, found["while"].carry) == (1, 0, 1)
    assert next(v for k, v in found.items() if k.startswith("scatter")) == structure.Leaf()


def test_kernels_solvers_and_shifts(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jax.experimental import pallas as pl
        from jax.sharding import Mesh, PartitionSpec as P
        def kernel(source, target):
            target[...] = jnp.log(source[...])  # expect: nan forward "negative input"
        block = pl.BlockSpec((2,), lambda i: (i,))
        x = jnp.ones(200).at[151].set(-3.0)
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        logs = pl.pallas_call(kernel, shape, grid=(100,), in_specs=[block], out_specs=block, interpret=True)
        print(jax.jit(lambda x: logs(x).sum())(x))

        def root(a):
            def solve(residual, guess):
                return jnp.sqrt(a * guess)  # expect: nan forward
            return lax.custom_root(lambda y: y * y - a, 1.0, solve, lambda linear, y: y / linear(1.0))
        print(jax.jit(root).lower(-1.0).compile()(-1.0))

        def stage(x):
            received = lax.ppermute(x, "stage", [(0, 1), (1, 2), (2, 3)])
            return jnp.log1p(received)  # expect: nan forward
        mesh = Mesh(np.array(jax.devices()), ("stage",))
        shifted = jax.jit(jax.shard_map(stage, mesh=mesh, in_specs=P("stage"), out_specs=P("stage")))
        print(shifted(jnp.zeros(8).at[3].set(-2.0).at[7].set(-2.0)))
        """,
        devices=4,
    )
    moment = outcome.finding("jnp.log(source")["moment"]
    assert (moment["iterations"], moment["index"]) == ([75], [1])
    finding = outcome.finding("log1p")
    assert (finding["moment"]["shard"], finding["label"]) == (2, "1 of 8 inputs is below -1")


def test_what_cannot_be_entered_is_named(tmp_path):
    check(
        tmp_path,
        """
        from jax import export
        exported = export.export(jax.jit(jnp.log))(jax.ShapeDtypeStruct((2,), jnp.float32))
        @jax.jit
        def score(x):
            return exported.call(x).sum()  # expect: nan forward "jaxscope did not look inside"
        print(score(-jnp.ones(2)))
        """,
    )


def test_a_late_nan_in_a_training_that_is_one_loop(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jaxscope.engine.nans.blame import Blamer
        entered, explain = [], Blamer.explain
        def counting(*args):
            entered.append(None)
            assert len(entered) < 30, "healthy or spoilt iterations were entered"
            return explain(*args)
        Blamer.explain = counting

        def train(last):
            def minibatch(w, t):
                return w + jnp.sqrt(last - t), None  # expect: nan forward
            def update(w, t):
                w = lax.scan(minibatch, w, t + jnp.arange(3) / 4)[0]
                return w, w.sum()
            return lax.scan(update, jnp.zeros(2), jnp.arange(50_000.0))[1]
        print(jax.jit(jax.vmap(train))(jnp.array([1e6, 45_000.1, 40_000.3]))[:, -1])
        """,
    )
    moment = outcome.findings[0]["moment"]
    assert (moment["iterations"], moment["lanes"]) == ([40_000, 2], [2])


def test_a_loop_hides_no_late_fault_behind_a_placeholder_or_a_mask(tmp_path):
    outcome = check(
        tmp_path,
        """
        def record(t, losses):
            return losses.at[t].set(jnp.log(abs(t - 700) - 0.5))  # expect: nan forward
        print(jax.jit(lambda: lax.fori_loop(0, 1000, record, jnp.full(1000, jnp.nan)).sum())())

        def step(w, t):
            return w + jnp.sqrt(899.5 - t), jnp.log2(t - 2000)  # expect: nan forward
        print(jax.jit(lambda ts: (lambda w, logs: w + jnp.nansum(logs))(*lax.scan(step, 0.0, ts)))(jnp.arange(1000.0)))

        def count_down(n):
            return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] + jnp.log1p(s[0] - n + 2)), (n, 0.0))[1]  # expect: nan
        print(jax.jit(jax.vmap(count_down))(jnp.array([2.0, 5.0])))
        """,
    )
    assert outcome.finding("losses.at")["moment"]["iterations"] == [700]
    finding = outcome.finding("899.5")
    assert (finding["operation"], finding["moment"]["iterations"]) == ("sqrt", [900])
    moment = outcome.finding("log1p")["moment"]
    assert (moment["iterations"], moment["lanes"]) == ([4], [1])


def test_memory_that_was_never_written_is_no_fault(tmp_path):
    outcome = run(
        tmp_path,
        """
        # An accelerator leaves garbage where the CPU has zeros.
        from jax._src.interpreters import mlir
        from jax._src.lax import lax as primitives
        garbage = mlir.lower_fun(lambda shape, dtype, **_: jnp.full(shape, jnp.nan, dtype), False)
        if hasattr(primitives, "empty_p") and hasattr(lax, "empty"):
            for platform in (None, "cpu"):
                mlir.register_lowering(primitives.empty_p, garbage, platform)
        @jax.jit
        def decode(cache, t):
            cache = cache.at[t].set(t / 2)
            return cache, jnp.where(jnp.arange(8) <= t, cache, 0.0).sum()
        for cache in (jnp.empty(8), jax.jit(lambda: {"keys": jnp.empty(8)})()["keys"]):
            for t in range(5):
                cache, total = decode(cache, t)
                print(total)
        """,
    )
    assert outcome.findings == []
