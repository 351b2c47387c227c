"""Finding the right call in a long run, and what counts as reaching the user."""

import pytest

from programs import WAITING, check, run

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


def test_a_large_state_is_not_held_again_while_its_check_lags(tmp_path):
    source = """
        import threading
        from jaxscope.engine.watch import large_states
        large_states._CHECKER_PATIENCE_SECONDS = 1
        step, w, most = jax.jit(lambda w: w + 1), jnp.zeros((512, 512)), 0
        with (busy := threading.Lock()):
            waiting.watcher().on_checker(busy.acquire)  # The checker waits for it.
            for _ in range(900):
                w = step(w).block_until_ready()
                most = max(most, sum(a.shape == w.shape for a in jax.live_arrays()))
        print(most)
    """
    outcome = check(tmp_path, source, prelude=WAITING, settings="hold-megabytes = 1")
    assert int(outcome.process.stdout) <= 3


def test_a_state_of_several_arrays_is_followed_whatever_else_touches_it(tmp_path):
    source = """
        def advance(state, value):
            return {"t": state["t"] + 1, "last": value, "w": state["w"] / 2 + 1}, state["t"]
        def fresh():
            return {"t": jnp.ones(()), "last": jnp.zeros(()), "w": jnp.zeros(3)}

        def donated(state):
            return advance(state, state["last"] + jnp.log(1299.5 - state["t"]))  # expect: nan
        step, state = jax.jit(donated, donate_argnums=0), fresh()
        for _ in range(1310):
            state, t = step(state)
            float(t)
        print(state["last"])

        def kept(state):
            return advance(state, jnp.sqrt(abs(state["t"] - 200) - 0.5))  # expect: nan
        step, state, states = jax.jit(kept), fresh(), []
        for _ in range(400):
            state, _ = step(state)
            states.append(state)
        print(states[199]["last"])

        def read(state):
            return advance(state, jnp.log1p(abs(state["t"] - 300) - 1.5))  # expect: nan
        step, state = jax.jit(read), fresh()
        for t in range(1, 400):
            state, _ = step(state)
            if t == 300:
                print(state["last"])

        step, state = jax.jit(lambda state: advance(state, state["w"].sum())), fresh()
        for t in range(1, 400):
            state, _ = step(state)
            if t == 300:
                state["w"] = jnp.arccos(state["w"])  # expect: nan
        print(state["last"])
    """
    outcome = check(tmp_path, source)
    assert [finding["moment"]["call"] for finding in outcome.findings[:3]] == [1300, 200, 300]


@pytest.mark.parametrize("fails_at", [None, 150, 2500])
def test_a_placeholder_in_the_state_is_no_fault_and_hides_none(tmp_path, fails_at):
    source = f"""
        @jax.jit
        def step(t, w, best):
            w = w + jnp.log({fails_at or 1e6} - 0.5 - t)  {"# expect: nan" * bool(fails_at)}
            return t + 1, w, jnp.where(t > 5000, t, best)
        state = jnp.ones(()), jnp.ones(3), jnp.full(20_000, jnp.nan, jnp.float32)
        for _ in range(3000):
            state = step(*state)
        print(state[1])
    """
    findings = check(tmp_path, source).findings
    assert [finding["moment"]["call"] for finding in findings] == [fails_at] * bool(fails_at)


def test_a_nan_that_is_written_over_a_placeholder_is_found(tmp_path):
    source = """
        @jax.jit
        def step(t, losses):
            loss = jnp.log(abs(t - 1499) - 0.5)
            return t + 1, losses.at[t].set(loss)
        t, losses = jnp.int32(0), jnp.full(2000, jnp.nan, jnp.float32)
        for _ in range(2000):
            t, losses = step(t, losses)
        print(losses.mean())
    """
    outcome = run(tmp_path, source)
    # A slow machine may add an `info`, for the results that it had no time to examine.
    (error,) = [finding for finding in outcome.findings if finding["severity"] != "info"]
    assert (error["line"], error["moment"]["call"]) == (outcome.line("jnp.log"), 1500)


def test_a_nan_in_one_part_of_the_state_hides_none_in_another(tmp_path):
    source = """
        @jax.jit
        def step(t, metric, w):
            metric = metric + jnp.sqrt(abs(t - 100) - 0.5)  # expect: nan
            return t + 1, metric, w + jnp.log(abs(t - 700) - 0.5)  # expect: nan
        state = jnp.ones(()), jnp.zeros(()), jnp.zeros(3)
        for _ in range(1000):
            state = step(*state)
        print(state)

        # This one spreads late, when the large array that it comes from is no longer held.
        @jax.jit
        def spread(t, online, target):
            online = online + jnp.log1p(abs(t - 100) - 1.5)  # expect: nan
            return t + 1, online, jnp.where(t == 900, online, target)
        state = jnp.ones(()), jnp.zeros(20_000), jnp.zeros(20_000)
        for t in range(1000):
            state = spread(*state)
            if t == 500:
                waiting.for_examiner()
        print(state[2][0])
    """
    findings = check(tmp_path, source, prelude=WAITING).findings
    assert [(f["moment"]["call"], f["count"]) for f in findings] == [(100, 1), (700, 1), (100, 1)]


def test_what_is_held_is_soon_freed(tmp_path):
    check(
        tmp_path,
        """
        import weakref
        @jax.jit
        def power(batch):
            squares = batch**2
            return squares.mean()
        batches, most = [], 0
        for i in range(1000):
            batch = jax.device_put(np.full((7, 5), i, np.float32))
            batches.append(weakref.ref(batch))
            float(power(batch))
            most = max(most, sum(ref() is not None for ref in batches))
        assert most < 300, most
        del batch
        waiting.until(lambda: not any(ref() is not None for ref in batches))
        """,
        prelude=WAITING,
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

        def call_rule(x):
            return jnp.log1p(x)  # expect: nan
        print(jax.jit(lambda x: call_rule(x))(-2.0))

        def unread_gradient():
            loss, grads = jax.jit(jax.value_and_grad(lambda x: x**0.5))(0.0)  # expect: inf backward
            print(loss)
        unread_gradient()

        def dropped_result():
            raw, safe = jax.jit(lambda x: (jnp.log(x), x))(-1.0)
            waiting.for_checker()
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
        prelude=WAITING,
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


def test_callbacks_fire_once_and_one_that_cannot_be_recorded_is_unchecked(tmp_path):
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

        @jax.jit
        def in_test(x):
            goes_on = lambda x: jax.pure_callback(host, scalar, x) > 0
            return jnp.log2(-lax.while_loop(goes_on, lambda x: x + 1, x))
        print(in_test(1.0))
        """,
    )
    assert sorted(outcome.process.stdout.splitlines()) == [
        "-1.0 nan",
        "debug -1.0",
        *["host"] * 3,
        *["nan"] * 2,
    ]
    call = outcome.line("print(in_test")
    found = [(finding["code"], finding["line"]) for finding in outcome.findings]
    traced = [("nan", outcome.line(text)) for text in ("jnp.log(", "jnp.sqrt")]
    assert found == [*traced, ("nan", call), ("unchecked", call)]
    assert "callback" in outcome.findings[3]["message"]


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


def test_reads_and_moves_that_are_no_calls(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def step(w, x):
            return w + 1, jnp.log(x)  # expect: nan forward "`log`"
        w = jnp.zeros(3)
        for x in (1.0, 1.0, 1.0, -0.5, 1.0):
            w, loss = step(w, x)
            print(loss.item())

        @jax.jit
        def other(w, x):
            return w + 1, jnp.arccos(x)  # expect: nan
        for x in (1.0, 1.0, 2.0, 1.0):
            w, loss = other(w, x)
            print(np.asarray(loss))

        x = jnp.array([-1.0, 1.0])
        features = jnp.log2(x)  # expect: nan
        print(features[1], (2 * jax.device_put(features, jax.devices()[1])).sum())
        print(jnp.nansum(jax.device_put(jnp.sqrt(x), jax.devices()[1])))

        table = jnp.log10(x)
        print(jax.jit(lambda v: jnp.where(v > 0, table, 0.0))(x))
        """,
        devices=2,
    )
    assert outcome.finding("jnp.log(x)")["moment"]["call"] == 4
    assert outcome.finding("arccos")["moment"]["call"] == 3


def test_host_memory_that_changes_after_the_call(tmp_path):
    check(
        tmp_path,
        """
        def pair(a, b):
            root = jnp.sqrt(a)
            return root + b
        constant = np.full(2, 4.0, np.float32)
        first = jax.jit(lambda x: pair(x * constant, jnp.log(x - 2)))(1.0)  # expect: nan

        storage = np.zeros(128, np.float32)
        start = -storage.ctypes.data % 64 // 4
        aligned = storage[start : start + 16]
        aligned[:] = 4
        second = jax.jit(lambda a: pair(a, jnp.log2(a - 9)))(jax.device_put(aligned))  # expect: nan
        third = jax.jit(lambda a: pair(a, jnp.log10(a - 9)))(np.broadcast_to(aligned, (2, 16)))  # expect: nan
        jax.block_until_ready((first, second, third))
        constant[:] = aligned[:] = -4
        """,
    )


def test_values_that_the_program_handles_are_no_errors(tmp_path):
    outcome = run(
        tmp_path,
        """
        gradient = jax.jit(jax.grad(lambda w, scale: scale * w.astype(jnp.float16).astype(jnp.float32).sum()))
        scale = 2.0**17
        while not jnp.isfinite(gradient(jnp.ones(2), scale)).all():
            scale /= 2

        z = jnp.asarray(np.array([1.0, np.nan])) * 2
        if jnp.isnan(z).any():
            z = jnp.nan_to_num(z)

        print(np.nanmean(jax.jit(lambda r: 100 * jnp.where(r > 0, r, jnp.nan))(z)))

        value, pullback = jax.jit(lambda x: jax.vjp(jnp.sqrt, x))(z)
        print(value)
        """,
    )
    assert [finding["severity"] for finding in outcome.findings] == ["info"] * 3


def test_unrelated_overflows_are_separate_findings(tmp_path):
    check(
        tmp_path,
        """
        def first(x):
            return jnp.exp(x)  # expect: inf
        def second(x):
            return jnp.cosh(x)  # expect: inf
        print(jax.jit(first)(100.0), jax.jit(second)(100.0))
        """,
    )


def test_a_donated_batch_that_came_from_numpy(tmp_path):
    outcome = check(
        tmp_path,
        """
        step = jax.jit(lambda w, batch: (w + 1, jnp.log(batch)), donate_argnums=(0, 1))  # expect: nan
        w = jnp.zeros(())
        for i, convert in enumerate([jax.device_put, jnp.asarray, jnp.array] * 2):
            w, logs = step(w, convert(np.full(3, 3.5 - i, np.float32)))
            print(logs)
        """,
    )
    assert (outcome.findings[0]["moment"]["call"], outcome.findings[0]["count"]) == (5, 2)


def test_a_donated_argument_of_a_call_that_is_slow_to_start(tmp_path):
    check(
        tmp_path,
        """
        import threading
        def slow(name, *_, **__):
            if "backend_compile" in name and "jaxscope" not in threading.current_thread().name:
                waiting.for_checker()
        w = jnp.zeros(3) - 1
        jax.monitoring.register_event_duration_secs_listener(slow)
        print(jax.jit(lambda w: jnp.log(w), donate_argnums=0)(w))  # expect: nan forward "`log`"
        """,
        prelude=WAITING,
    )


def test_a_birth_downstream_of_an_eager_finiteness_test(tmp_path):
    check(
        tmp_path,
        """
        for shift in (0, 0, 0, 1):
            x = jnp.arange(3.0) - shift
            print(jnp.sqrt(jnp.where(jnp.isfinite(x), x, 0) * 2))  # expect: nan forward "negative input"
        """,
    )


def test_a_call_that_compiles_leaves_none_of_the_programs_frames_in_a_cycle(tmp_path):
    outcome = run(
        tmp_path,
        """
        import gc, weakref
        class Local: pass
        def train():
            local = Local()
            jax.jit(lambda x: x * 2)(jnp.ones(3))
            return weakref.ref(local)
        gc.disable()
        print(train()())
        """,
    )
    assert outcome.process.stdout == "None\n"
