"""The errors that a program dies of."""

from programs import PRELUDE, check

# Each case dies as a test does under the pytest plugin, so that one process serves for all.
DYING = """
import gc
from jaxscope.engine.session.session import Session
(session,) = [o for o in gc.get_objects() if type(o) is Session]
def dies(function):
    try:
        function()
    except Exception as error:
        session.note_crash(error)
    else:
        raise SystemExit(f"{function.__name__} did not die")
x = np.ones(2, "f")
"""


def test_a_program_that_dies(tmp_path):
    outcome = check(
        tmp_path,
        """
        def relu(x):
            if x > 0:  # expect: trace-error "Python branches on a traced value"
                return x
        @jax.jit
        def loss(weight):
            return relu(weight)  # related: "`relu` is reached from here"
        loss(1.0)
        """,
        status=1,
    )
    assert outcome.findings[0]["notes"][0] == "the value depends on `weight`"
    assert "TracerBoolConversionError" in outcome.process.stderr.split("error[trace-error]")[0]


def test_shapes_and_tracers(tmp_path):
    check(
        tmp_path,
        """
        dies(lambda: jnp.ones((2, 3)) @ x)  # expect: trace-error "the inner sizes are 3 and 2"
        dies(lambda: jax.jit(lambda x: x + np.ones(3))(x))  # expect: trace-error "do not broadcast"
        dies(lambda: jax.jit(lambda n: jnp.zeros(n))(2))  # expect: trace-error
        dies(lambda: jax.jit(lambda x: np.sin(x))(x))  # expect: trace-error "concrete value"
        dies(lambda: jax.jit(lambda x: x[x > 0])(x))  # expect: trace-error "a traced mask"
        dies(lambda: jax.grad(jnp.sin)(x))  # expect: trace-error "scalar-output"
        dies(lambda: jax.vmap(jnp.add)(x, np.ones(3)))  # expect: trace-error "inconsistent sizes"
        dies(lambda: lax.cond(True, lambda: x, lambda: x[0]))  # expect: trace-error "equal output types"

        def per_device(x):
            return float(x)  # expect: trace-error "concrete value"
        dies(lambda: jax.pmap(per_device)(x))

        def per_shard(x):
            return x.reshape(2)  # expect: trace-error "cannot reshape"
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.sharding.PartitionSpec("i")
        dies(lambda: jax.jit(jax.shard_map(per_shard, mesh=mesh, in_specs=spec, out_specs=spec))(x))

        def body(total, row):
            return total + x, None  # related: "the body returns"
        dies(lambda: lax.scan(body, np.float32(0), x))  # expect: trace-error "goes in as `f32[]` and comes out as `f32[2]`"

        # These are not JAX's.
        def checks(x):
            raise ValueError("incompatible shapes")
        dies(lambda: jax.jit(checks)(x))
        dies(lambda: jax.jit(lambda x: np.ones(3).reshape(2))(x))
        dies(lambda: jax.jit(lambda x: {}["shape"])(x))
        """,
        prelude=PRELUDE + DYING,
        devices=2,
    )


def test_a_leak_is_blamed_on_the_line_that_stored_it(tmp_path):
    check(
        tmp_path,
        """
        class Encoder:
            def reset(self):
                self.hidden = x
            def __call__(self, x):
                hidden = jnp.tanh(x)  # related: "made here"
                self.size = len(x)
                self.hidden = hidden  # expect: trace-error "a traced `f32[2]` is stored in `self.hidden`"
                self.output = 2 * hidden
                return hidden
        encoder = Encoder()
        jax.jit(lambda x: encoder(x))(x)
        dies(lambda: encoder.hidden + 1)  # related: "used here"

        history = []
        def record(value):
            history.append({"loss": value})  # expect: trace-error "stored in `history`"
        def body(total, x):
            record(total * x)
            return total, None
        lax.scan(body, 1.0, x)
        dies(lambda: float(history[0]["loss"]))

        def remember(x):
            global latest
            latest = x  # expect: trace-error "stored in `latest`"
            return x
        jax.pmap(remember)(x)
        dies(lambda: jax.jit(lambda y: y + latest)(x))

        cache = {}
        def fill(x):
            cache["a"] = x + 1
            cache["b"] = x + 2  # expect: trace-error "stored in `cache`"
            cache["c"] = x + 3
        jax.jit(fill)(x)
        dies(lambda: jnp.sum(cache["b"]))
        """,
        prelude=PRELUDE + DYING,
        devices=2,
    )
