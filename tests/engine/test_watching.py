"""Finding the right call in a long run, and what counts as reaching the user."""

from programs import check, run

TRAINING = """
from functools import partial
@partial(jax.jit, donate_argnums={donated}, static_argnames="rate")
def step(state, batch, rate):
    w, count, key = state
    key, noise = jax.random.split(key)
    loss = jnp.log(batch).sum() * w.sum()  # expect: nan forward
    return (w - rate * loss + 1e-3 * jax.random.normal(noise, w.shape), count + 1, key), loss
state = jnp.ones(4), jnp.zeros((), int), jax.random.key(0)
batch = np.ones(3, np.float32)
for i in range(1, 3001):
    batch[:] = -1.0 if i == 333 else 1.0
    before = state[0]
    state, loss = step(state, batch, rate=0.1)
    loss.block_until_ready()
    assert before.is_deleted() == bool({donated})
print(loss)
"""


def test_step_is_found_though_the_batch_buffer_is_reused(tmp_path):
    (finding,) = check(tmp_path, TRAINING.format(donated=())).findings
    assert (finding["moment"]["call"], finding["count"]) == (333, 1)


def test_donated_state_is_rolled_forward(tmp_path):
    outcome = check(tmp_path, TRAINING.format(donated=(0,)))
    assert outcome.findings[0]["moment"]["call"] == 333
    assert outcome.value("step", "count")["value"]["max"] == 332


def test_state_past_the_cap_waits_on_the_host(tmp_path):
    source = """
        import gc, time
        def update(w, t):
            return w + jnp.sqrt(150.5 - t)  # expect: nan forward
        for step in (jax.jit(update), jax.jit(update, donate_argnums=0)):
            w, most = jnp.zeros((512, 512)), 0
            for t in range(140):
                w = step(w, t).block_until_ready()
                time.sleep(0.002)
                most = max(most, sum(a.shape == w.shape for a in jax.live_arrays()))
            print(most)
        for t in range(140, 160):
            w = step(w, t)
        print(w[0, 0])
    """
    outcome = check(tmp_path, source, settings="hold-megabytes = 1")
    assert outcome.findings[0]["moment"]["call"] == 140 + 152
    # The state, one copy of it, and a result or two of rolling forward in the background.
    assert all(int(most) <= 4 for most in outcome.process.stdout.split()[:2])


def test_what_is_held_is_soon_freed(tmp_path):
    check(
        tmp_path,
        """
        import gc, time, weakref
        @jax.jit
        def power(batch):
            squares = batch**2
            return squares.mean()
        batches, most = [], 0
        for i in range(1000):
            batch = jax.device_put(np.full((7, 5), i, np.float32))
            batches.append(weakref.ref(batch))
            float(power(batch))
            time.sleep(0.0005)
            most = max(most, sum(ref() is not None for ref in batches))
        assert most < 300, most
        del batch
        for _ in range(600):
            if not any(ref() is not None for ref in batches):
                break
            time.sleep(0.1)
        else:
            raise SystemExit("batches are still held")
        """,
    )


def test_ways_of_reaching_the_user(tmp_path):
    outcome = check(
        tmp_path,
        """
        def guard():
            loss = jax.jit(lambda x: jnp.log(x))(-1.0)  # expect: nan
            if not jnp.isfinite(loss):
                return jnp.nan_to_num(loss)
        guard()

        def through_numpy():
            return np.asarray(jnp.sqrt(-jnp.ones(2))).sum()  # expect: nan
        through_numpy()

        def unread_gradient():
            loss, grads = jax.jit(jax.value_and_grad(lambda x: x**0.5))(0.0)  # expect: inf backward
            print(loss)
        unread_gradient()

        def dropped_result():
            raw, safe = jax.jit(lambda x: (jnp.log(x), x))(-1.0)
            print(safe)
        dropped_result()

        def only_seen_through_argmax():
            step = jax.jit(lambda w: jnp.log(w))  # expect: nan
            w = jnp.full(2, 20.0)
            for _ in range(9):
                w = step(w)
            print(jnp.argmax(w))
        only_seen_through_argmax()

        for i in range(1, 9):
            print(1 / jnp.array(5.0 - i))  # expect: inf

        score = jax.jit(lambda x: jnp.arccos(x))  # expect: nan
        for x in (0.0, 2.0, 0.0, 3.0, 4.0):
            print(score(x))

        def loss(w):
            return jnp.abs(w) ** 0.5  # expect: inf backward
        for w in (2.0, 1.0, 0.0):
            print(jax.grad(loss)(w))
        """,
    )
    assert outcome.finding("5.0 - i")["moment"]["call"] == 5
    repeated = outcome.finding("arccos")
    assert (repeated["moment"]["call"], repeated["count"]) == (2, 3)
    moment = outcome.finding("jnp.abs")["moment"]
    assert (moment["function"], moment["call"]) == ("loss", 3)


def test_a_mask_in_the_state_does_not_hide_a_later_fault(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def step(best, x):
            best = jnp.maximum(best, jnp.where(jnp.arange(3) > 0, x, -jnp.inf))
            return best, jnp.sqrt(x)  # expect: nan
        best = jnp.full(3, -jnp.inf)
        for t in range(600):
            best, root = step(best, 500.5 - t)
            str(best), float(root)
        """,
    )
    assert outcome.findings[0]["moment"]["call"] == 502


def test_callbacks_fire_once_and_what_needs_one_is_unchecked(tmp_path):
    outcome = run(
        tmp_path,
        """
        from jax.experimental import io_callback
        fired = []
        def host(x):
            fired.append(1)
            print("host")
            return np.float32(-1)
        scalar = jax.ShapeDtypeStruct((), jnp.float32)

        @jax.jit
        def beside(x):
            jax.debug.print("debug {}", x, ordered=True)
            return io_callback(host, scalar, x, ordered=True), jnp.log(x)
        print(*beside(-1.0))

        @jax.jit
        def after(x):
            return jnp.sqrt(jax.pure_callback(host, scalar, x))
        print(after(1.0))
        """,
    )
    assert sorted(outcome.process.stdout.splitlines()) == [
        "-1.0 nan",
        "debug -1.0",
        "host",
        "host",
        "nan",
    ]
    call = outcome.line("print(after")
    found = [(finding["code"], finding["line"]) for finding in outcome.findings]
    assert found == [("nan", outcome.line("jnp.log")), ("nan", call), ("unchecked", call)]
    assert "callback" in outcome.findings[2]["message"]


def test_an_examination_that_runs_out_of_time_is_unchecked(tmp_path):
    source = "print(jax.jit(lambda x: jnp.log(x))(-1.0))"
    outcome = run(tmp_path, source, settings="examine-seconds = 1e-9")
    assert [finding["code"] for finding in outcome.findings[:2]] == ["nan", "unchecked"]
    assert "examine-seconds" in outcome.findings[1]["message"]


def test_silencing(tmp_path):
    check(
        tmp_path,
        """
        print(jnp.log(-1.0))  # jaxscope: ignore[nan]
        print(jnp.sqrt(-1.0))  # jaxscope: ignore
        print(jnp.arccos(2.0))  # jaxscope: ignore[blowup]  # expect: nan
        print(jnp.arcsin(2.0), "# jaxscope: ignore")  # expect: nan
        print(jnp.log(0.0))
        """,
        settings='ignore = ["inf"]',
    )
