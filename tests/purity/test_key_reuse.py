"""Keys that are consumed twice, and keys that are only used again."""

from programs import PRELUDE, check, check_unchanged

RANDOM = PRELUDE + (
    "from jax.random import *; from jax.sharding import Mesh, PartitionSpec as P\n"
    "from jax.random import key as new; mesh = Mesh(np.array(jax.devices()), 'i')\n"
)


def test_eager_code_and_calls(tmp_path):
    check(
        tmp_path,
        """
        key = PRNGKey(0)
        a = normal(key)  # related: "first consumed here, by `normal`"
        b = uniform(key)  # expect: key-reuse "the key `key` is consumed again: it already went to `normal` on line 6"

        key = new(1)
        a = bits(key)
        key, _ = split(key)  # expect: key-reuse "already went to `bits`"

        keys = split(new(2), 3)
        a, b = normal(keys[0]), normal(keys[1])
        c = normal(keys[0])  # expect: key-reuse "a key is consumed again"

        keys = split(PRNGKey(3), 3)
        a = jax.vmap(normal)(keys)
        b = normal(keys[2])  # expect: key-reuse

        key = new(4)
        a, b = normal(fold_in(key, 1)), normal(fold_in(key, 2))
        c = normal(fold_in(key, 1))  # expect: key-reuse

        @jax.jit
        def flips_until_heads(key):
            is_tails = lambda flips: (uniform(key) < 0.9) & (flips < 5)  # expect: key-reuse
            return lax.while_loop(is_tails, lambda flips: flips + 1, 0)
        flips_until_heads(new(44))

        def layer(key, n):
            return normal(key, (n,))  # related: "`normal` takes it here"
        key = new(5)
        first = layer(key, 2)  # related: "first consumed"
        second = layer(key, 2)  # expect: key-reuse

        key = new(6)
        layers = [layer(key, n) for n in (2, 2)]  # expect: key-reuse "each pass of the loop"

        key = new(7)
        noisy = jax.tree.map(lambda x: x + normal(key), [1.0, 2.0])  # expect: key-reuse "each pass"

        key = new(8)
        for _ in range(2):
            _, subkey = split(key)  # expect: key-reuse "each pass"
            a = normal(subkey)

        @jax.jit
        def walk(x, key):
            return x + normal(key)  # related: "`normal` takes it here"
        x, key = jnp.zeros(()), new(9)
        for _ in range(3):  # related: "the key does not change in this loop"
            x = walk(x, key)  # expect: key-reuse "each pass"

        keys = split(new(10))
        for epoch in range(2):
            for key in keys:
                x = walk(x, key)  # expect: key-reuse "each pass of a loop"

        @jax.jit
        def forgets_to_advance(state):
            _, subkey = split(state["key"])
            return {"key": state["key"], "x": state["x"] + normal(subkey)}
        state = {"key": PRNGKey(11), "x": x}
        for _ in range(3):
            state = forgets_to_advance(state)  # expect: key-reuse

        stuck = jax.jit(lambda x, key: (x + bits(key), key))
        n, key = np.uint32(0), new(17)
        for _ in range(2):
            n, key = stuck(n, key)  # expect: key-reuse "each pass"

        KEY = new(18)
        for _ in range(2):
            x = walk(x, KEY)  # expect: key-reuse "the key `KEY`"

        key = PRNGKey(19)
        for epoch in range(2):  # related: "the key does not change in this loop"
            for step in range(2):
                x = walk(x, fold_in(key, step))  # expect: key-reuse

        noise_key = new(12)
        @jax.jit
        def captures(x):
            return x + normal(noise_key)
        for _ in range(2):
            x = captures(x)  # expect: key-reuse

        key = new(13)
        for _ in range(2):
            x = x - jax.grad(lambda x: x * normal(key))(x)  # expect: key-reuse

        spread = jax.pmap(lambda x, key: x + normal(key))
        xs, keys = np.zeros(2, "f"), split(PRNGKey(14))
        for _ in range(2):
            xs = spread(xs, keys)  # expect: key-reuse

        def shard(x, key):
            return x + normal(fold_in(key, lax.axis_index("i")))
        sharded = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i")))
        xs, key = np.zeros(2, "f"), new(15)
        for _ in range(2):
            xs = sharded(xs, key)  # expect: key-reuse

        key = new(16)
        a = normal(key)
        b = normal(key)  # jaxscope: ignore[key-reuse]
        """,
        prelude=RANDOM,
        devices=2,
    )


def test_compiled_code(tmp_path):
    check(
        tmp_path,
        """
        def twice(key):
            a = bits(key)  # related: "first consumed here, by `bits`"
            return a + bits(key)  # expect: key-reuse "went to `bits` on line 6"

        def splits_twice(key):
            starts = split(key, 2)
            goals = split(key, 3)  # expect: key-reuse "went to `split`"
            return bits(starts[0]) + bits(goals[0])

        def unrolled(key):
            total = 0
            for _ in range(2):
                total += bits(key)  # expect: key-reuse "each pass"
            return total

        def closed_over(key):
            def body(total, _):
                return total + bits(key), None  # expect: key-reuse "each iteration"
            return lax.scan(body, np.uint32(0), length=3)[0]  # related: "the loop"

        def carried_unchanged(key):
            def body(carry):
                n, key = carry
                _, subkey = split(key)  # expect: key-reuse "each iteration"
                return n + 1 + bits(subkey) % 2, key
            return lax.while_loop(lambda carry: carry[0] < 4, body, (np.uint32(0), key))[0]

        def carries_what_it_drew_from(key):
            def body(key, _):
                key, _ = split(key)  # expect: key-reuse "the iteration before"
                return key, bits(key)  # related: "first consumed"
            return lax.scan(body, key, length=3)[1]

        def after_a_branch(key):
            a = lax.cond(True, bits, lambda key: 2 * bits(key), key)
            return a + bits(key)  # expect: key-reuse

        def differentiated(key):
            def loss(w):
                def body(h, _):
                    return h * w * (1 + bits(key) % 2), None  # expect: key-reuse "each iteration"
                return lax.scan(body, 1.0, length=2)[0]
            return jax.grad(loss)(1.0)

        def per_shard(key):
            a = bits(key)
            return a + bits(key)  # expect: key-reuse

        def per_device(key):
            a = bits(key)
            return a + bits(key)  # expect: key-reuse

        @jax.jit
        def everything(seed):
            return (
                twice(PRNGKey(seed)), splits_twice(new(seed)), unrolled(new(seed)),
                closed_over(new(seed)), carried_unchanged(PRNGKey(seed)),
                carries_what_it_drew_from(new(seed)), after_a_branch(new(seed)),
                differentiated(new(seed)),
                jax.shard_map(per_shard, mesh=mesh, in_specs=P(), out_specs=P())(new(seed)),
            )
        everything(0)
        jax.pmap(per_device)(split(PRNGKey(0)))
        """,
        prelude=RANDOM,
        devices=2,
    )


def test_keys_that_are_fresh_or_meant(tmp_path):
    check_unchanged(
        tmp_path,
        """
        @jax.jit
        def walk(x, key):
            return x + normal(key)

        x, key = jnp.zeros(()), PRNGKey(0)
        for step in range(3):
            key, subkey = split(key)
            x = walk(x, subkey)
        for step in range(3):
            x = walk(x, fold_in(key, step))
        for subkey in split(new(1), 3):
            x = walk(x, subkey)
        for step in range(2):
            x = walk(walk(x, new(7)), clone(key))

        @jax.jit
        def fresh(key, step):
            keys = split(fold_in(key, step), 8)
            def advance(key, _):
                key, subkey = split(key)
                return key, bits(subkey)
            last, drawn = lax.scan(advance, keys[0], length=3)
            either = lambda p, key: lax.cond(p, bits, lambda key: 2 * bits(key), key)
            redrawn = jax.checkpoint(lambda w: jnp.sin(w * (bits(keys[1]) % 3)))
            return (
                drawn, bits(last), jax.grad(redrawn)(1.0), either(step > 0, keys[2]),
                lax.fori_loop(0, 3, lambda n, total: total + bits(fold_in(keys[3], n)), np.uint32(0)),
                lax.map(bits, keys[4:6]), jax.vmap(either)(np.array([True, False]), keys[6:]),
                lax.map(lambda _: bits(new(0)), np.zeros(2)),
            )
        key = new(2)
        for step in range(2):
            print(fresh(key, step))

        projection_key, NOISE_KEY, eval_key = split(new(3), 3)
        project = jax.jit(lambda x: x * normal(projection_key))
        for step in range(2):
            print(project(x), walk(x, NOISE_KEY), walk(x, eval_key))

        key = new(4)
        once = walk(x, key)
        again = walk(x, key)
        assert once == again

        key = new(5)
        slope = walk(x + 1, key) - walk(x - 1, key)

        key = new(6)
        for start in (0.5, 1.5):
            print(walk(jnp.float32(start), key))

        key = new(7)
        for _ in range(2):
            walk(x, key).block_until_ready()

        def run(key, x):
            for _ in range(2):
                key, subkey = split(key)
                x = walk(x, subkey)
            return x
        key = new(10)
        for start in [x, -x]:
            print(run(key, start))
        key = new(11)
        __import__("timeit").timeit(lambda: run(key, x), number=2)

        key = new(8)
        value = walk(x, key)
        slope = jax.grad(walk)(x, key)
        print(x, value, slope, permutation(new(9), 3), randint(new(9), (), 0, 5))
        """,
        prelude=RANDOM,
    )
