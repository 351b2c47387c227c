"""NaNs that no result shows, and those that pass through callbacks and mutable arrays."""

from programs import check, check_unchanged, run


def told(finding):
    return " ".join([*finding["notes"], *(place["message"] for place in finding["related"])])


def test_a_nan_that_leaves_through_a_callback(tmp_path):
    outcome = check(
        tmp_path,
        """
        import time
        from jax.experimental import io_callback
        @jax.jit
        def printing(w):
            def body(w, t):
                loss = jnp.log(w - t)  # expect: nan forward
                jax.debug.print("{}", loss)  # related: "left through this callback"
                jax.debug.callback(lambda: time.sleep(0.3))  # The call outlasts a window.
                return w, None
            return lax.scan(body, w, jnp.arange(4.0))[0]
        printing(1.5)

        seen = []
        @jax.jit
        def logging(t):
            metrics = {"root": jnp.sqrt(40.5 - t), "t": t}  # expect: nan forward
            lax.cond(t % 10 == 5, lambda: io_callback(seen.append, None, metrics), lambda: None)
        for t in range(1, 100):
            logging(t)

        @jax.jit
        def marking(t):
            row = jnp.arccos(jnp.where(t == 20, 2.0, 0.0) * jnp.ones(3))  # expect: nan forward
            jax.debug.callback(seen.append, row.at[0].set(jnp.nan))
            return t + 1
        t = jnp.int32(1)
        for _ in range(30):
            t = marking(t)
        """,
    )
    assert outcome.finding("jnp.log")["moment"]["iterations"] == [2]
    assert outcome.finding("jnp.sqrt")["moment"]["call"] == 45
    assert outcome.finding("jnp.arccos")["moment"]["call"] == 20


def test_a_nan_that_decides(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def next_token(t, key):
            logits = jnp.arange(9.0) * jnp.sqrt(700.5 - t)  # expect: nan forward
            return t + 1, jax.random.categorical(key, logits)  # related: "won this `argmax`"
        t, keys = jnp.int32(1), jax.random.split(jax.random.key(0), 1000)
        for key in keys:
            t, token = next_token(t, key)

        @jax.jit
        def bin_of(t):
            level = jnp.log(jnp.abs(t - 6) - 0.5)  # expect: nan forward
            return level.astype(jnp.int32)  # related: "cast to an integer"
        print([int(bin_of(t)) for t in range(1, 12)])

        @jax.jit
        def best(x):
            score = jnp.arcsin(x)  # expect: nan forward
            return jnp.argsort(score)[-1]  # related: "decided this sort"
        print(best(jnp.array([0.1, 2.0, 0.5])))

        @jax.jit
        def settle(x):
            def halve(carry):
                return carry[0] / 2, jnp.log2(carry[0] - 30)  # expect: nan forward
            return lax.while_loop(lambda c: c[1] > -9, halve, (x, 1.0))[0]  # related: "ended this"
        print(settle(100.0))

        ratios = jnp.arange(3.0) / jnp.arange(3.0)  # expect: nan forward
        print(jnp.argmin(ratios))  # related: "won this `argmin`"

        coins = jax.jit(lambda key, p: jax.random.bernoulli(key, jnp.log1p(p)))  # expect: nan
        print(coins(key, -2.0))

        x = error = jnp.array(3.0)
        while error > 1e-6:
            x, error = x - 2, jnp.arccosh(x - 0.5)  # expect: nan forward
        """,
    )
    assert outcome.finding("700.5")["moment"]["call"] == 701
    assert "earlier one" not in told(outcome.finding("700.5"))
    assert outcome.finding("t - 6")["moment"]["call"] == 6
    assert outcome.finding("log2")["moment"]["iterations"] == [2]


def test_a_nan_that_is_discarded_on_purpose_decides_nothing(tmp_path):
    check_unchanged(
        tmp_path,
        """
        x = jnp.array([4.0, -1.0, 9.0])
        @jax.jit
        def lookup(x):
            index = jnp.sqrt(x).astype(jnp.int32)
            return jnp.where(x > 0, jnp.arange(5.0)[index], 0)
        @jax.jit
        def padded(x):
            rows = jnp.log(x)[:, None] * jnp.arange(3.0)
            return jnp.where(x > 0, rows.argmax(1), -1), jnp.argsort(jnp.log(x))[0]
        @jax.jit
        def backtrack(x):
            is_bad = lambda step: ~(jnp.log(x - step) > -1)
            return lax.while_loop(is_bad, lambda step: step / 2, 8.0)
        @jax.jit
        def until_it_diverges(x):
            goes_on = lambda c: (c[1] > -9) & ~jnp.isnan(c[1])
            return lax.while_loop(goes_on, lambda c: (c[0] - 1, jnp.log(c[0])), (x, 0.0))[0]
        print(lookup(x), padded(x), backtrack(2.0), until_it_diverges(2.5))
        @jax.jit
        def propose(key, x):
            is_accepted = jax.random.bernoulli(key, jnp.sqrt(x - 5))
            return jnp.where(is_accepted, x - 5, x), is_accepted
        step = 8.0
        while not jnp.log(2 - jnp.array(step)) > -1:
            step /= 2
        print(propose(jax.random.key(0), x), step)
        print(jnp.nanargmax(jnp.log(x)), jnp.nanmedian(jnp.log(x)))
        index = jnp.sqrt(x).astype(jnp.int32)
        is_valid = x > 0
        print(jnp.where(x > 0, index + 1, 0), index[is_valid])
        print(jax.jit(lambda f: jnp.argsort(f))(np.array([0.1, np.nan, 0.05])))
        """,
    )


def test_what_a_callback_returned_is_recorded(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jax.experimental import io_callback
        scalar, fired = jax.ShapeDtypeStruct((), jnp.float32), [0]
        def load():
            fired[0] += 1
            return np.float32(-1 if fired[0] in (152, 305) else fired[0])

        @jax.jit
        def epoch(w):
            def step(w, _):
                batch = io_callback(load, scalar, ordered=True)
                return w + jnp.log(batch), None  # expect: nan forward
            return lax.scan(step, w, length=3)[0]
        w = jnp.zeros(())
        for _ in range(100):
            w = epoch(w)
        print(w, fired)

        @jax.jit
        def drain(n):
            def step(carry):
                return carry[0] + 1, carry[1] + jnp.sqrt(io_callback(load, scalar))  # expect: nan
            return lax.while_loop(lambda carry: carry[0] < n, step, (0, 0.0))[1]
        print(drain(2), drain(5), fired)

        def host(x):
            return np.where(x > 1, np.nan, x).astype(np.float32)
        @jax.jit
        def outside(x):
            return 2 * jax.pure_callback(host, scalar, x)  # expect: nan forward "did not look inside"
        @jax.jit
        def through(x):
            y = jnp.arccos(x)  # expect: nan forward
            return jax.pure_callback(np.negative, scalar, y)
        print(outside(2.0), through(2.0))
        """,
    )
    assert outcome.process.stdout.startswith("nan [300]\n34.72")
    assert outcome.process.stdout.splitlines()[1].endswith("nan [307]")
    for text, call, iteration in (("jnp.log", 51, 1), ("jnp.sqrt", 2, 2)):
        moment = outcome.finding(text)["moment"]
        assert (moment["call"], moment["iterations"]) == (call, [iteration])
    assert outcome.value("epoch.step", "batch")["value"]["max"] == 153


def test_mutable_arrays(tmp_path):
    outcome = check(
        tmp_path,
        """
        from jax._src import core
        new_ref = getattr(jax, "new_ref", None) or core.mutable_array
        total, level = new_ref(jnp.ones(3)), new_ref(jnp.float32(200.5))
        @jax.jit
        def add(total, x):
            level[...] = level[...] - 1
            total[...] = total[...] + x * jnp.log(level[...])  # expect: nan forward
        for _ in range(300):
            add(total, 1.0)
        print(total[...], level[...])

        cell = new_ref(jnp.zeros(2))
        cell[0] = jnp.sqrt(-1.0)  # expect: nan forward
        print(cell)

        healthy = new_ref(jnp.sqrt(jnp.array([-1.0, 4.0])))
        healthy[0] = 1.0
        print(healthy[...])
        """,
    )
    assert outcome.process.stdout.splitlines()[::2] == ["[nan nan nan] -99.5", "[1. 2.]"]
    assert outcome.finding("jnp.log")["moment"]["call"] == 201


def test_a_nan_that_is_only_summarised_or_left_in_a_dict_is_no_error(tmp_path):
    outcome = run(
        tmp_path,
        """
        hits, counts = jnp.array([1.0, 0.0]), jnp.array([2.0, 0.0])
        def summary(rows):
            return np.nanmean(np.stack(rows), axis=0)[0]

        recall = jax.jit(lambda h, c: h / c)  # meant: collected
        rows = [np.asarray(recall(hits, counts)) for _ in range(50)]
        print(summary(rows))

        evaluate = jax.jit(lambda h, c: {"loss": h.sum(), "f1": 2 * h / c})  # meant: other key
        metrics = jax.device_get(evaluate(hits, counts))
        print(metrics["loss"])

        score = jax.jit(lambda h, c: {"loss": h.sum(), "odds": h[1] / c[1]})  # meant: unread
        kept = score(hits, counts)
        print(kept["loss"])

        eager = {"share": hits / counts}  # meant: eager
        values = (counts / counts).tolist()  # meant: filtered
        print([v for v in values if not np.isnan(v)])

        def show(metrics):
            print(metrics["loss"], np.nanmean(metrics["groups"]))
        @jax.jit
        def log(h, c):
            jax.debug.callback(show, {"loss": h.sum(), "groups": 4 * h / c})  # meant: callback
        log(hits, counts)

        shown = (3 * hits / counts).tolist()  # wrong: printed too
        print(np.nanmean(shown), shown)

        def step(params):
            return {"w": params["w"] + jnp.log(-hits)}  # wrong: state
        params = jax.jit(step)({"w": hits})
        grads = jax.jit(jax.grad(lambda p: jnp.sqrt(p["w"] ** 2).sum()))({"w": hits})  # wrong: grad
        """,
    )
    lines = dict(enumerate(outcome.source.split("\n"), 1))
    expected = {n: "info" for n, line in lines.items() if "# meant" in line}
    expected |= {n: "error" for n, line in lines.items() if "# wrong" in line}
    assert {f["line"]: f["severity"] for f in outcome.findings} == expected, outcome.process.stderr
    assert "only hands it to `np.nanmean`" in told(outcome.finding("collected"))


def test_a_fault_hides_behind_no_marker_and_no_earlier_fault(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def in_its_place(t):
            y = jnp.ones(4).at[0].set(jnp.log(jnp.abs(t - 90) - 0.5))  # expect: nan forward
            return jnp.where((jnp.arange(4) == 1) & (t != 90), jnp.nan, y)
        print(np.isnan([np.asarray(in_its_place(t)) for t in range(1, 200)]).sum())

        @jax.jit
        def now_and_then(t):
            score = jnp.arcsin(t / 2600)  # expect: nan forward
            return t + 1, jnp.where(t % 100 == 0, score, jnp.nan)
        t = jnp.ones(())
        for _ in range(3000):
            t, score = now_and_then(t)
            float(score)

        @jax.jit
        def step(t, state):
            first = jnp.sqrt(jnp.abs(t - 20) - 0.5)  # expect: nan forward
            second = jnp.arccos(1.5 - jnp.minimum(jnp.abs(t - 300), 1))  # expect: nan forward
            loss = jnp.log2(400.5 - t)  # expect: nan forward
            return t + 1, state + jnp.stack([first, second, t]), loss
        t, state = jnp.ones(()), jnp.zeros(3)
        for _ in range(500):
            t, state, loss = step(t, state)
            float(loss)
        """,
    )
    assert [finding["moment"]["call"] for finding in outcome.findings] == [90, 2700, 20, 300, 401]


def test_a_fault_is_dated_to_its_first_step(tmp_path):
    outcome = check(
        tmp_path,
        """
        @jax.jit
        def grow(u):
            energy = 4 * (1.05 * u) ** 2  # expect: inf forward
            return 1.05 * u, energy
        u = jnp.ones(())
        for _ in range(1500):
            u, energy = grow(u)
        print(energy)

        def loss(w):
            return jnp.sqrt(w["a"] ** 2).sum()  # expect: nan backward
        @jax.jit
        def train(w):
            value, grads = jax.value_and_grad(loss)(w)
            return {"a": w["a"] - grads["a"]}, value
        w = {"a": jnp.zeros(2)}
        for _ in range(3):
            w, value = train(w)
            print(value)

        def chain(w, rate):
            return lax.scan(lambda h, _: (h * rate, None), w, length=40)[0].sum()  # expect: blowup
        slope = jax.jit(jax.grad(chain))
        for t in range(1, 600):
            float(slope(jnp.zeros(()), 1.0 + (t >= 333)))
        """,
    )
    assert outcome.finding("h * rate")["moment"]["call"] == 333
    # Four times the square of 1.05 ** 896 is the first past float32. The square alone comes later.
    assert outcome.finding("energy = 4")["moment"]["call"] == 896
    assert outcome.finding('w["a"] ** 2')["moment"]["output"] == "result[0]['a']"


def test_eager_hints_are_from_the_faulty_call(tmp_path):
    outcome = check(
        tmp_path,
        """
        def eager(x):
            gap = jnp.sqrt(x - x[0])  # expect: nan backward
            return gap.sum()
        x = jnp.arange(3.0)
        for _ in range(3):
            x = x - jax.grad(eager)(x)
        print(x)
        """,
    )
    gap, x = outcome.value("eager", "gap"), outcome.value("eager", "x")
    assert (gap["call"], gap["value"]["nan"], x["grad"]["nan"]) == (1, 0, 1)
