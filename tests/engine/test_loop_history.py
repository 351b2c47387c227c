"""History inside a compiled loop, against the same steps taken one by one with a zero added."""

import csv
import io
import json
import math

import pytest

from jaxscope.model.history import metrics
from jaxscope.model.store import Store
from jaxscope.model.tracks import Track
from programs import PRELUDE, check, jaxscope, python, run

MODEL = """
X = jnp.sin(jnp.arange(12.0)).reshape(4, 3)
START = {"layers": {"w": jnp.cos(jnp.arange(18.0)).reshape(2, 3, 3) * (jnp.arange(3) > 0)}}
def layer(x, each):
    hidden = jnp.tanh(x @ each[0]["w"]) + each[1]
    return x + hidden, hidden
def loss(params, zeros):
    x, hiddens = lax.scan(jax.checkpoint(layer), X, (params["layers"], zeros))
    return (x**2).mean(), hiddens
def descend(params, rate):
    grads, _ = jax.grad(loss, has_aux=True)(params, jnp.zeros((2, 4, 3)))
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)
"""
TRAININGS = {
    "scan": """
def update(params, _):
    return descend(params, 0.01), None
jax.jit(lambda params: lax.scan(update, params, length=300))(START)
""",
    "fori_loop": """
def update(_, params):
    return descend(params, 0.01)
lax.fori_loop(0, 300, update, START)
""",
    "while_loop": """
def update(state):
    return descend(state[0], 0.01), state[1] + 1
jax.jit(lambda params, n: lax.while_loop(lambda s: s[1] < n, update, (params, 0)))(START, 300)
""",
    "epochs": """
def update(params, _):
    return descend(params, 0.01), None
epoch, params = jax.jit(lambda params: lax.scan(update, params, length=100)[0]), START
for _ in range(3):
    params = epoch(params)
""",
}
SEEDS = """
def train(rate):
    def update(params, _):
        return descend(params, rate), None
    return lax.scan(update, START, length=300)
jax.jit(jax.vmap(train))(jnp.array([0.01, 0.02]))
"""


@pytest.fixture(scope="module")
def oracle():
    """By rate and step, each layer's norms: of `hidden`, its gradient, `w`, and the update."""
    import jax
    import numpy as np

    scope = {}
    exec(PRELUDE + MODEL, scope)
    gradient = jax.jit(jax.grad(scope["loss"], 1, has_aux=True))
    descend, found = jax.jit(scope["descend"]), {0.01: [], 0.02: []}
    for rate, steps in found.items():
        params = scope["START"]
        for _ in range(300):
            grads, hiddens = gradient(params, np.zeros((2, 4, 3), np.float32))
            old, params = params["layers"]["w"], descend(params, rate)
            arrays = hiddens, grads, old, params["layers"]["w"] - old
            steps.append([np.linalg.norm(np.reshape(x, (2, -1)), axis=1) for x in arrays])
    return found


def history(folder):
    process = jaxscope(folder, "report", "--history", "history.csv")
    assert process.returncode == 0 and "warning" not in process.stderr, process.stderr
    return list(csv.DictReader(io.StringIO((folder / "history.csv").read_text(encoding="utf-8"))))


def stored(folder):
    store = Store(folder)
    return store.read(store.paths()[0])


def assert_hidden_matches(rows, steps, lane=""):
    for layer in range(2):
        own = [
            r for r in rows if (r["name"], r["instance"]) == ("hidden", f"{lane}layers[{layer}]")
        ]
        assert {row["function"] for row in own} == {"update"}
        assert (own[0]["step"], own[-1]["step"]) == ("0", "299") and 64 <= len(own) <= 96
        for row in own:
            norms, gradients, *_ = steps[int(row["step"])]
            numbers = float(row["norm"]), float(row["grad_norm"])
            assert numbers == pytest.approx((norms[layer], gradients[layer]), rel=1e-3), row


@pytest.mark.parametrize("training", TRAININGS)
def test_iterations_are_the_steps(tmp_path, oracle, training):
    check(tmp_path, MODEL + TRAININGS[training], settings="examine-seconds = 300")
    assert_hidden_matches(history(tmp_path), oracle[0.01])
    track = Track(stored(tmp_path).timelines[0])
    assert [(p.name, p.type) for p in track.parameters] == [
        (f"params.layers[{layer}].w", "f32[3,3]") for layer in range(2)
    ]
    for layer, parameter in enumerate(track.parameters):
        norms, _, ratios, zeros, _ = parameter.rows
        steps = [oracle[0.01][step] for step in track.steps]
        assert norms == pytest.approx([step[2][layer] for step in steps], rel=1e-3)
        assert ratios == pytest.approx([s[3][layer] / s[2][layer] for s in steps], rel=2e-3)
        assert (zeros[0], zeros[-1]) == (0.3333, 0)
        assert "hidden = " in (PRELUDE + MODEL).split("\n")[parameter.span.line - 1]


def test_a_call_with_no_time_is_saved_and_its_lanes_are_computed_on_request(tmp_path, oracle):
    outcome = run(tmp_path, MODEL + SEEDS, settings="examine-seconds = 0.001")
    (notice,) = outcome.findings
    assert "`jaxscope report --values` can compute them" in notice["message"]
    assert not stored(tmp_path).timelines and "deferred" not in outcome.report
    # It is the source that ran which counts.
    (tmp_path / "main.py").write_text(outcome.source.replace("tanh", "sin"))
    rows = history(tmp_path)
    for lane, rate in enumerate(oracle):
        assert_hidden_matches(rows, oracle[rate], f"lane {lane}, ")
    assert (stored(tmp_path).findings, stored(tmp_path).deferred) == ((), {})


def test_a_loop_within_a_step_is_no_timeline(tmp_path):
    check(
        tmp_path,
        """
        def loss(w, x):
            return ((w * x - 1) ** 2).mean()
        @jax.jit
        def step(w, batches):
            def accumulate(total, x):
                return total + jax.grad(loss)(w, x), None
            return w - 0.01 * lax.scan(accumulate, 0.0, batches)[0]
        w = jnp.float32(2)
        for _ in range(3):
            w = step(w, jnp.ones((20, 2)))
        """,
    )
    (track,) = map(Track, stored(tmp_path).timelines)
    assert (track.function, track.loop, track.steps[0], track.steps[-1]) == ("step", None, 1, 3)
    (w,) = track.parameters
    assert [row[0] for row in w.rows[:3]] == pytest.approx([2, 2, 0.2], rel=1e-3)


def test_a_late_fault_has_each_iteration_before_it_and_every_lane_that_died(tmp_path):
    outcome = check(
        tmp_path,
        """
        def train(rate):
            def inner(std, _):
                return std - rate * jax.grad(lambda s: s)(std), None
            def update(std, _):
                std, _ = lax.scan(inner, std, length=2)
                return std, jnp.log(std)  # expect: nan forward
            return lax.scan(update, 1.0, length=3000)[1]
        print(jax.jit(jax.vmap(train))(jnp.array([1e-5, 2.0**-12 * 1.0001, 2.0**-11 * 1.0001]))[:, -1])
        """,
        settings="examine-seconds = 300",
    )
    assert "loop iteration 1023 of `update`, vmap lane 2" in outcome.process.stderr
    lanes = "NaN in 2 of its 3 vmap lanes: 1 (from iteration 2047), 2 (from iteration 1023)"
    assert lanes in outcome.process.stderr
    line = str(outcome.line("std, _ = "))
    rows = [r for r in history(tmp_path) if (r["line"], r["instance"]) == (line, "lane 2")]
    means = {int(row["step"]): float(row["mean"]) for row in rows}
    assert set(range(1023 - 47, 1024)) <= means.keys() and means[1022] > 0 > means[1023]
    tables = jaxscope(tmp_path, "report", "--values").stdout
    assert "update in main.py, iteration 1,023 of update" in tables
    assert "parameters at iteration 1,023 of update" in tables


def test_the_table_and_the_csv_keep_names_as_text(tmp_path):
    (tmp_path / "=model.py").write_text(
        PRELUDE
        + """
def scaled(θ):
    return θ * 2
@jax.jit
def step(x):
    for name in ("=1+1", "@sum\\x1b[2J"):
        with jax.named_scope(name):
            x = scaled(x)
    return x
step(jnp.array([3.0, 4.0]))
""",
        encoding="utf-8",
    )
    check(tmp_path, "import runpy; runpy.run_path('=model.py')")
    rows = [row for row in history(tmp_path) if row["name"] == "θ"]
    assert [(r["file"], r["instance"], float(r["norm"]), r["grad_norm"]) for r in rows] == [
        ("'=model.py", "", pytest.approx(math.hypot(5, 10)), ""),
        ("'=model.py", "'=1+1", 5, ""),
        ("'=model.py", "'@sum\x1b[2J", 10, ""),
    ]
    header = (tmp_path / "history.csv").read_text(encoding="utf-8").partition("\n")[0]
    assert header == "function,step,file,line,name,instance,min,max,mean,norm,grad_norm"
    table = jaxscope(tmp_path, "report", "--values").stdout
    assert "\x1b" not in table and "scaled in =model.py, call 1" in table
    assert ["=1+1", "3", "4", "3.5", "5"] in [line.split() for line in table.split("\n")]
    refused = jaxscope(tmp_path, "report", "--history", "nowhere/history.csv")
    assert refused.returncode == 2 and "Name a file in a folder that exists" in refused.stderr


def test_a_block_gives_its_own_numbers_to_a_logger(tmp_path, oracle):
    program = """
import json, jaxscope
def other(y):
    return y + 1
with jaxscope.watch():
    jax.jit(other)(1.0)
with jaxscope.watch() as run:
    step, params = jax.jit(descend), START
    for _ in range(2):
        params = step(params, 0.01)
(hidden,) = [value for value in run.values if value.name == "hidden"]
print(json.dumps([run.metrics, run.history, sorted({v.function for v in run.values}), hidden.instances[1].grad.norm]))
"""
    (tmp_path / "main.py").write_text(PRELUDE + MODEL + program)
    process = python(tmp_path, "main.py")
    assert not process.stderr
    logged, records, functions, gradient = json.loads(process.stdout)
    _, gradients, weights, _ = oracle[0.01][1]
    assert list(logged) == ["1", "2"] and "other" not in functions
    expected = pytest.approx(gradients[1], rel=1e-3)
    assert gradient == expected
    assert logged["2"]["layer/hidden:6/layers[1]/grad_norm"] == expected
    assert logged["2"]["params.layers[0].w/norm"] == pytest.approx(weights[0], rel=1e-3)
    (row,) = [
        r for r in records if (r["step"], r["name"], r["instance"]) == (2, "hidden", "layers[1]")
    ]
    assert (row["function"], row["line"], row["grad_norm"]) == ("descend", 6, expected)


STEPS = {
    "decayed": "new = 0.9 * (w - 0.1 * g)",
    "clipped": "new = jnp.clip(w - 0.1 * g, 0.85, 2)",
    "guarded": "new = jnp.where(jnp.isfinite(g).all(), w - 0.1 * g, w)",
    "averaged_before": "mean = 0.5 * mean + 0.5 * w; new = 0.9 * w - 0.1 * g",
    "averaged_after": "new = w - 0.1 * g; mean = 0.5 * mean + 0.5 * new",
}


def test_the_update_is_what_the_step_did_to_the_weights(tmp_path):
    steps = (
        f"@jax.jit\ndef {name}(w, mean):\n"
        f"    g = jax.grad(lambda p: (p * p).sum())(w)\n    {step}\n    return mean, new\n"
        f"print(abs(1 - {name}(jnp.ones(4), jnp.zeros(4))[1][0]))\n"
        for name, step in STEPS.items()
    )
    changes = check(tmp_path, "".join(steps)).process.stdout.split()
    ratios = {
        t.function: t.parameters[0].rows[2][0] for t in map(Track, stored(tmp_path).timelines)
    }
    assert ratios == pytest.approx(dict(zip(STEPS, map(float, changes))), rel=1e-3)


def test_microbatches_are_pooled_and_namesakes_kept_apart(tmp_path):
    check(
        tmp_path,
        """
        def critic(params, x):
            return (params * x).sum()
        def actor(params):
            return params.sum()
        @jax.jit
        def step(c, a):
            return c - sum(jax.grad(critic)(c, x) for x in (1.0, 7.0)), a - jax.grad(actor)(a)
        step(jnp.ones(1), jnp.full(1, 3.0))
        """,
    )
    numbers = metrics(stored(tmp_path))[1]
    assert (numbers["critic:params/norm"], numbers["actor:params/norm"]) == (1, 3)
    assert numbers["critic:params/grad_norm"] == 5


def test_epochs_of_different_lengths_are_not_counted_on(tmp_path):
    check(
        tmp_path,
        """
        @jax.jit
        def epoch(w, xs):
            def update(w, x):
                return w - jax.grad(lambda w: w * x)(w), None
            return lax.scan(update, w, xs)[0]
        w = jnp.zeros(())
        for length in (20, 20, 7):
            w = epoch(w, jnp.ones(length))
        """,
    )
    (loop,) = [t for t in stored(tmp_path).timelines if t.function == "update"]
    assert (loop.loop.call, loop.steps) == (3, tuple(range(7)))
