"""The user's calls that led to a finding."""

from programs import run


def stack(outcome, text):
    """Each frame's function, and the comment on its line."""
    finding, lines = outcome.finding(text), outcome.source.split("\n")
    assert [finding["stack"][-1][key] for key in ("line", "column")] == [
        finding["line"],
        finding["column"],
    ]
    return [f"{f['function']} {lines[f['line'] - 1].partition('# ')[2]}" for f in finding["stack"]]


def call(outcome, text):
    moment = outcome.finding(text)["moment"]
    return moment["function"], moment["call"]


def test_numeric_findings(tmp_path):
    outcome = run(
        tmp_path,
        """
        @jax.jit
        def shared(x):
            return jnp.log(x)  # log
        def healthy(x):
            return shared(x)
        def body(carry, x):
            return carry + shared(x), None  # body
        @jax.jit
        def total(xs):
            return lax.scan(body, 0.0, xs)[0]  # scan
        def drive(xs):
            return total(xs)  # drive
        print(jax.jit(healthy)(jnp.float32(1)))
        for _ in range(3):
            print(drive(jnp.ones(2)))
        print(drive(-jnp.ones(2)))  # second caller

        @jax.custom_vjp
        def gate(x):
            return x
        def gate_bwd(_, g):
            return (g * jnp.arccos(g),)  # rule
        gate.defvjp(lambda x: (x, None), gate_bwd)
        def gated(x):
            return 2 * gate(x)  # gated
        print(jax.jit(jax.grad(gated))(1.0))  # custom

        def length(x):
            return jnp.linalg.norm(x)  # norm
        def loss(x):
            return 2 * length(x)  # loss
        print(jax.grad(length)(jnp.ones(2)))
        print(jax.grad(loss)(jnp.zeros(2)))  # eager

        def unit(w):
            return w / jnp.sqrt(jnp.sum(w * w, axis=1, keepdims=True) + 1e-18)  # unit
        def cosine(w):
            return 1.0 + unit(w).sum()  # cosine
        print(jax.jit(jax.grad(cosine))(jnp.array([[1.0, 2.0], [0.0, 0.0]])))  # steep
        """,
    )
    assert stack(outcome, "# log") == [
        *("<module> second caller", "drive drive", "total scan", "body body", "shared log")
    ]
    assert stack(outcome, "# rule") == ["<module> custom", "gated gated", "gate_bwd rule"]
    assert stack(outcome, "# norm") == ["<module> eager", "loss loss", "length norm"]
    assert stack(outcome, "# unit") == ["<module> steep", "cosine cosine", "unit unit"]


def test_findings_at_the_border(tmp_path):
    outcome = run(
        tmp_path,
        """
        def show(x):
            print(x)  # print
        table = np.ones(2_000_000, np.float32)
        def look_up(x):
            return x * jnp.asarray(table)[x.astype(int)]  # table
        @jax.jit
        def noisy(x):
            show(x)  # show
            return look_up(x)  # look
        noisy(jnp.ones(2))  # noisy

        @jax.jit
        def draw(key):
            return jax.random.normal(key)
        def sample(key):
            a = draw(key)
            return a + draw(key)  # again
        draw(jax.random.key(1))
        sample(jax.random.key(0))  # sample

        @jax.jit
        def double(x):
            return 2 * x
        def sweep():
            for n in (1, 1, 2, 3, 4, 5):
                double(np.ones(n))  # sizes
        sweep()  # sweep

        def join(x):
            return x + jnp.ones(2)  # join
        @jax.jit
        def model(x):
            return join(x)  # model
        for n in (2, 2, 3):
            model(jnp.ones(n))  # dies
        """,
        status=1,
    )
    assert stack(outcome, "# print") == ["<module> noisy", "noisy show", "show print"]
    assert stack(outcome, "# table") == ["<module> noisy", "noisy look", "look_up table"]
    assert stack(outcome, "# again") == ["<module> sample", "sample again"]
    assert stack(outcome, "# sizes") == ["<module> sweep", "sweep sizes"]
    assert stack(outcome, "# join") == ["<module> dies", "model model", "join join"]
    assert [
        call(outcome, f"# {text}") for text in ("print", "table", "again", "sizes", "join")
    ] == [*(("noisy", 1), ("noisy", 1), ("draw", 3), ("double", 3), ("model", 3))]


def test_a_stale_value_has_the_callers_of_the_call_that_ran_it(run_program):
    outcome = run_program(
        """
        rate, kept = 1.0, []
        def scale(x):
            return rate * x  # rate
        @jax.jit
        def step(x):
            return scale(x)  # scale
        def early():
            step(1.0)
        def late():
            step(1.0)  # step
        early(), early()
        rate = 2.0
        late()  # late

        def keep(x):
            kept.append(2 * x)  # keep
        jax.jit(keep)(1.0)
        kept[0] + 1
        """,
        status=1,
    )
    assert stack(outcome, "# rate") == ["<module> late", "late step", "step scale", "scale rate"]
    assert call(outcome, "# rate") == ("step", 3)
    assert stack(outcome, "# keep")[-1] == "keep keep"
