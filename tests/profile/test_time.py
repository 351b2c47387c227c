"""Planted faults rank first. Each is many times the rest, so no margin rests on the machine."""

import json
import signal
import textwrap

import pytest

from programs import PRELUDE, Outcome, jaxscope, python

PROGRAM = """
import sys, time
from jax.sharding import Mesh, NamedSharding, PartitionSpec

def block(weights, x):
    h = jnp.tanh(x @ weights)
    {planted}
    return h

def unrolled(params, x):
    for weights in params:
        x = block(weights, x)
    return x.mean()

def scanned(params, x):
    return lax.scan(lambda x, weights: (block(weights, x), None), x, params)[0].mean()

def rematted(params, x):
    for weights in params:
        x = jax.checkpoint(block)(weights, x)
    return x.mean()

@jax.jit
def step(params, x):
    return {call}

params, x = jnp.full((3, 16, 16), 0.1), jax.random.normal(jax.random.key(0), (256, 16))
if jax.device_count() > 1:
    x = jax.device_put(x, NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d")))
for _ in range(12):
    result = step(params, x).sum()
    {between}
print(result)
"""
WAYS = {
    "jit": ("unrolled(params, x)", 1),
    "scan": ("jax.grad(scanned)(params, x)", 1),
    "grad": ("jax.grad(unrolled)(params, x)", 1),
    "remat": ("jax.grad(rematted)(params, x)", 1),
    "sharding": ("jax.grad(unrolled)(params, x)", 2),
}
SLOW = "h = h * jnp.sort(jnp.sin(lax.stop_gradient(h)[..., None] * jnp.arange(32.0)))[..., 9]"
LARGE = """table = jnp.sin(h[..., None] * jnp.arange(512.0)) @ jnp.eye(512, 512)
    h = table[..., 7]"""


def profile(folder, source, devices=1, status=0, prelude=PRELUDE):
    source = prelude + textwrap.dedent(source)
    (folder / "main.py").write_text(source)
    (folder / "pyproject.toml").touch()
    env = {"JAX_NUM_CPU_DEVICES": str(devices)}
    process = jaxscope(folder, "profile", "--json", "report.json", "main.py", env=env)
    assert process.returncode == status, process.stderr
    assert "jaxscope: warning" not in process.stderr and "Traceback" not in process.stderr * (
        not status
    )
    return Outcome(source, process, json.loads((folder / "report.json").read_text()))


def planted(folder, way, planted="pass", between="pass"):
    call, devices = WAYS[way]
    return profile(folder, PROGRAM.format(planted=planted, call=call, between=between), devices)


def first(outcome, key, margin=3):
    best, second = sorted(outcome.report["lines"], key=lambda line: -line[key])[:2]
    assert best[key] > margin * second[key], outcome.process.stderr
    return best


@pytest.mark.parametrize("way", WAYS)
def test_a_slow_line_and_then_a_large_one_rank_first(tmp_path, way):
    outcome = planted(tmp_path, way, SLOW)
    line, step = first(outcome, "seconds"), outcome.report["step"]
    assert (line["file"], line["line"]) == ("main.py", outcome.line("jnp.sort"))
    assert (line["recomputed"] > line["seconds"] / 5) == (way == "remat")
    assert len(line["layers"]) == 3 and all(f"[{n}]" in "".join(line["layers"]) for n in range(3))
    assert (step["function"], step["devices"]) == ("step", WAYS[way][1])
    total = sum(each["seconds"] for each in outcome.report["lines"])
    assert total == pytest.approx(step["seconds"], rel=0.01)

    outcome = planted(tmp_path, way, LARGE)
    line = first(outcome, "peak_bytes")
    assert line["line"] == outcome.line("table = ")
    largest = line["holders"][0]
    assert largest["name"] == "table" and largest["type"].endswith("512]")
    assert largest["bytes"] % (256 * 16 * 512 * 4 // WAYS[way][1]) == 0
    if way in ("scan", "grad", "sharding"):
        assert "saved" in [holder["use"] for holder in line["holders"]]


@pytest.mark.parametrize("way", WAYS)
def test_a_blocking_read_is_blamed_for_the_time_that_the_device_waits(tmp_path, way):
    outcome = planted(tmp_path, way, SLOW, "shown = float(result)\n    time.sleep(0.004)")
    line = first(outcome, "waiting", margin=2)
    assert (line["line"], line["blocks"]) == (outcome.line("float(result)"), True)


def test_python_that_is_slower_than_the_device_is_blamed_itself(tmp_path):
    outcome = planted(tmp_path, "grad", between="float(result)\n    time.sleep(0.1)")
    line = first(outcome, "seconds")
    assert (line["line"], line["blocks"]) == (outcome.line("time.sleep"), False)
    assert f"main.py:{line['line']}: the device stands idle for" in outcome.process.stderr


def test_the_program_is_unchanged_and_the_next_profile_says_what_got_faster(tmp_path):
    slow = planted(tmp_path, "grad", SLOW)
    assert slow.process.stdout == python(tmp_path, "main.py").stdout
    (compiled,) = slow.report["compiled"]
    assert (compiled["function"], compiled["compilations"]) == ("step", 1)
    assert not (tmp_path / ".jaxscope/runs").exists()
    source = PROGRAM.format(planted="h = h * 2", call=WAYS["grad"][0], between="pass")
    quick = profile(tmp_path, "\n\n" + source)
    (line,) = [each for each in quick.report["lines"] if each["line"] == quick.line("h * 2")]
    assert line["seconds_before"] == first(slow, "seconds")["seconds"]
    assert f"faster  main.py:{line['line']} " in quick.process.stderr


def test_savings_are_what_the_changed_program_needs_less(tmp_path):
    source = """
        def loss(params, x):
            print("traced")
            scale = 2.0
            def block(x, weights, *, times=1):
                return x + jnp.sin(jnp.tanh(x @ weights) * scale) @ weights.T * times
            for weights in params:
                x = block(x, weights)
            return x.mean()

        def step(params, x):
            return jax.tree.map(lambda p, g: p - g, params, jax.grad(loss)(params, x))

        step = jax.jit(step)
        params = [jnp.full((128, 1024), 0.01) for _ in range(8)]
        for _ in range(6):
            params = step(params, jnp.ones((512, 128)))
    """
    outcome = profile(tmp_path, source)
    assert outcome.process.stdout == python(tmp_path, "main.py").stdout
    step = outcome.report["step"]
    changes = {
        "donating `params`": ("jax.jit(step)", "jax.jit(step, donate_argnums=0)"),
        "`jax.checkpoint` around `block`": ("x = block(", "x = jax.checkpoint(block)("),
    }
    assert step["savings"]
    for saving in step["savings"]:
        (change,) = [change for text, change in changes.items() if text in saving["change"]]
        changed = profile(tmp_path, source.replace(*change)).report["step"]
        assert step["peak_bytes"] - changed["peak_bytes"] == saving["bytes"]


@pytest.mark.parametrize("around", ["all", "some"])
def test_a_program_that_starts_the_profiler_keeps_its_trace(tmp_path, around):
    start, stop = (0, 11) if around == "all" else (4, 5)
    between = f"""if _ == {start}: jax.profiler.start_trace("theirs")
    if _ == {stop}: result.block_until_ready(); jax.profiler.stop_trace()"""
    outcome = planted(tmp_path, "grad", SLOW, between)
    assert first(outcome, "seconds")["line"] == outcome.line("jnp.sort")
    (trace,) = tmp_path.glob("theirs/plugins/profile/*/*.xplane.pb")
    assert b"jit_step" in trace.read_bytes()
    assert ("the program took itself" in outcome.process.stderr) == (around == "all")


def test_so_does_one_that_traces_a_block(tmp_path):
    source = """
        step, x = jax.jit(lambda x: jnp.sort(jnp.sin(x))), jnp.arange(50_000.0)
        with jax.profiler.trace("theirs"):
            for _ in range(8):
                x = step(x)
            x.block_until_ready()
    """
    outcome = profile(tmp_path, source)
    assert first(outcome, "seconds")["line"] == outcome.line("jnp.sort")
    assert outcome.report["step"]["count"] == 8 and list(tmp_path.glob("theirs/plugins/profile/*"))


def test_a_training_that_is_one_call(tmp_path):
    source = """
        def update(x, _):
            x = jnp.sin(x * 7)
            return jnp.sort(x), None
        print(jax.jit(lambda x: lax.scan(update, x, length=1000)[0])(jnp.arange(20_000.0))[0])
    """
    outcome = profile(tmp_path, source)
    assert first(outcome, "seconds")["line"] == outcome.line("jnp.sort")
    assert "its first call was measured" in outcome.process.stderr


def test_code_that_runs_op_by_op_and_is_interrupted(tmp_path):
    source = """
        import os, signal
        x = jnp.arange(30_000.0)
        for _ in range(250):
            x = jnp.sin(x)
            small = jnp.sort(x[:8])
            x = jnp.sort(x)
        os.kill(os.getpid(), signal.SIGINT)
    """
    outcome = profile(tmp_path, source, status=-signal.SIGINT)
    assert first(outcome, "seconds")["line"] == outcome.line("x = jnp.sort")


def test_with_nothing_to_measure_it_says_so_and_keeps_the_status(tmp_path):
    outcome = profile(tmp_path, "raise SystemExit(3)", status=3)
    assert "nothing was profiled: this process made no compiled call" in outcome.process.stderr
    missing = jaxscope(tmp_path, "profile", "absent.py")
    assert missing.returncode == 2 and "there is no file" in missing.stderr


def test_the_step_is_the_function_that_takes_the_time(tmp_path):
    source = """
        train = jax.jit(lambda x: jnp.sort(jnp.sin(x)))
        @jax.jit
        def evaluate(x):
            return x[0] + 1
        x = jnp.arange(30_000.0)
        for epoch in range(6):
            for _ in range(20):
                x = train(x)
            for _ in range(4):
                float(evaluate(x))
    """
    outcome = profile(tmp_path, source)
    assert outcome.report["step"]["function"] == "<lambda>" and outcome.report["step"]["count"] > 8
    assert first(outcome, "seconds")["line"] == outcome.line("jnp.sort")


def test_no_saving_is_claimed_of_a_function_that_has_changed_since(tmp_path):
    source = """
        training = True
        @jax.jit
        def step(w):
            return jnp.sort(w[..., None] * jnp.arange(4.0))[..., 1] if training else w + 1
        w = jnp.ones((512, 1024), jnp.float32)
        for _ in range(5):
            w = step(w)
        training = False
    """
    assert profile(tmp_path, source).report["step"]["savings"] == []
