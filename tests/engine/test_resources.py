"""Memory and time: a large state, a full device, a slow call, and a machine with no CPU backend."""

import signal
import subprocess
import sys
import textwrap

import pytest

from jaxscope.engine.ir import memory
from programs import PRELUDE, WAITING, check, run

# The CPU reports no limit, so this gives it one, and the use that its live arrays add up to.
LIMITED = """
        from jaxscope.engine.ir import memory
        def stats(device):
            used = sum({a.unsafe_buffer_pointer(): a.nbytes for a in jax.live_arrays() if not a.is_deleted()}.values())
            return {"bytes_limit": LIMIT * 2**20, "bytes_in_use": used, "peak_bytes_in_use": used}
        memory.device_stats = stats
"""
TRAINING = """
        def update(w, t):
            loss = jnp.sqrt(7.5 - t)  # expect: nan forward
            return w + loss, loss
        step, w = jax.jit(update, donate_argnums=0), jax.device_put(np.zeros(2**22, np.float32))
        for t in range(1, 13):
            w, loss = step(w, t)
            print(loss)
"""


def test_a_tpus_temporaries_count_as_used():
    stats = {"bytes_limit": 1000, "bytes_in_use": 300, "peak_bytes_in_use": 350}
    assert (memory.free_bytes(stats), memory.headroom(stats)) == (650, 50)
    stats |= {"bytes_reserved": 100, "peak_bytes_reserved": 500}
    assert (memory.free_bytes(stats), memory.headroom(stats)) == (550, 450)


@pytest.mark.parametrize("how", ["step", "step.lower(state, 0).compile()"])
def test_a_large_state_has_no_copy_on_the_device_and_one_on_the_host(tmp_path, how):
    source = f"""
        import tracemalloc
        from jaxscope.engine.watch import large_states
        large_states.CHECK_SHARE = large_states.SNAPSHOT_SHARE = 0.5
        from jaxscope.engine.history import timeline_recorder
        timeline_recorder.MAX_BYTES = 0
        large = waiting.watcher().ledger.large
        state = [jnp.zeros(2**20, jnp.float32) for _ in range(4)]
        step = jax.jit(lambda state, t: [w + 1 for w in state], donate_argnums=0)
        step, on_device = {how}, 0
        tracemalloc.start()
        waiting.features().samples._examining.spend(1e6)
        for t in range(10_000):
            state = jax.block_until_ready(step(state, t))
            live = (a for a in jax.live_arrays() if a.size == 2**20 and not a.is_deleted())
            on_device = max(on_device, len({{a.unsafe_buffer_pointer() for a in live}}))
            if large.snapshots > 4:
                break
        print(large.snapshots, on_device, tracemalloc.get_traced_memory()[1] // 2**22)
    """
    outcome = check(tmp_path, source, prelude=WAITING, settings="hold-megabytes = 8")
    assert outcome.process.stdout.split() == ["5", "4", "4"]


def test_with_no_room_it_is_said_at_once_and_examined_at_the_end(tmp_path):
    source = f"""
        LIMIT = 28{LIMITED}{TRAINING}
        waiting.until(waiting.watcher().findings.listed)
        print("the end", w[0], file=sys.stderr)
    """
    outcome = check(tmp_path, source, prelude=WAITING, settings="hold-megabytes = 8")
    before, _ = outcome.process.stderr.split("the end nan")
    assert "a NaN came out of `update`" in before and "when that ends" in before
    assert outcome.findings[0]["moment"]["call"] == 8


def test_with_no_room_a_nan_in_the_state_stops_the_program_and_is_examined_then(tmp_path):
    source = f"\n        LIMIT = 28{LIMITED}{TRAINING}".replace("range(1, 13)", "range(1, 10**6)")
    outcome = check(tmp_path, source, settings='hold-megabytes = 8\nstop-on = "error"', status=1)
    assert "stopped the program: its state is NaN" in outcome.process.stderr
    assert outcome.findings[0]["moment"]["call"] == 8


def test_an_exit_handler_that_runs_later_keeps_its_arrays(tmp_path):
    prelude = "import atexit; atexit.register(lambda: print('saved', w.is_deleted()))\n" + PRELUDE
    source = f"\n        LIMIT = 28{LIMITED}{TRAINING}"
    outcome = run(tmp_path, source, prelude=prelude, settings="hold-megabytes = 8")
    assert outcome.process.stdout.endswith("saved False\n")
    assert [finding["code"] for finding in outcome.findings[:2]] == ["nan", "unchecked"]
    assert "MB more on each device" in outcome.findings[1]["message"]


def test_an_offloaded_array_stays_off_the_device(tmp_path):
    check(
        tmp_path,
        """
        from jaxscope.engine.jax_internals import isolation
        from jaxscope.engine.watch import arrays
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        kinds = {memory.kind for memory in jax.devices()[0].addressable_memories()}
        kind = "pinned_host" if "pinned_host" in kinds else "unpinned_host"
        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("a",)), P("a"), memory_kind=kind)
        x = jax.device_put(np.array([1, np.nan, np.inf, np.nan], np.float32), sharding)
        with isolation.ours():
            assert arrays.copy_on_device([x])[0].sharding.memory_kind == kind
            assert arrays.count_non_finite(x) == (2, 1)
            assert arrays.to_host(x)[0] == 1
        assert all(shard.data._npy_value is None for shard in x.addressable_shards)
        """,
        devices=2,
    )


NO_CPU_BACKEND = """\
import jax
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "other")
"""


def test_no_cpu_backend_is_needed(tmp_path):
    outcome = check(
        tmp_path,
        """
        try:
            print(jax.devices("cpu"))
        except RuntimeError:
            print("none")
        from jaxscope.engine.jax_internals import isolation
        with isolation.ours(), isolation.on_cpu():
            print(jnp.ones(2).sum())
        def shifted(x):
            return jnp.log(x - 2).sum()  # expect: nan forward
        print(jax.jit(shifted)(jnp.ones(3)))
        """,
        prelude=NO_CPU_BACKEND + PRELUDE,
    )
    assert outcome.process.stdout.split() == ["none", "2.0", "nan"]
    assert outcome.value("shifted", "x")["value"]["mean"] == 1


def test_when_time_runs_out_what_is_known_is_told(tmp_path):
    outcome = run(
        tmp_path,
        """
        from jaxscope.engine.nans.blame import Blamer
        explain = Blamer.explain
        def explain_until_a_loop_is_entered(blamer, *args):
            if blamer.iterations:
                blamer.runner.deadline.limit(-0.1)
            return explain(blamer, *args)
        Blamer.explain = explain_until_a_loop_is_entered
        def train(last):
            return {"loss": lax.scan(lambda w, t: (w + jnp.sqrt(last - t), None), 0.0, jnp.arange(900.0))[0]}
        step = jax.jit(jax.vmap(train))
        for last in (1e3, 700.5):
            print(step(jnp.array([1e3, last])))
        """,
    )
    found, gap = outcome.findings[:2]
    assert found["notes"] == [
        "it came out of call 2, in `result['loss']`",
        "it was first seen in call 2 of `train`, loop iteration 701, vmap lane 1",
    ]
    assert (found["moment"]["iterations"], found["moment"]["lanes"]) == ([701], [1])
    assert "examine-seconds" in gap["message"]


SLOW = """
        from jaxscope.engine.watch import examiner
        examiner.USUAL_SECONDS = 1e-9
        waiting.watcher().events.new_function.append(lambda f: setattr(f, "seconds", 100.0))
        def shifted(x):
            return jnp.log(x - 2).sum()
"""


def test_the_default_budget_grows_with_the_calls_own_time(tmp_path):
    outcome = run(tmp_path, SLOW + "        print(jax.jit(shifted)(np.ones(3)))", prelude=WAITING)
    assert outcome.findings[0]["operation"] == "log"


def test_statistics_that_cannot_fit_are_not_started(tmp_path):
    outcome = run(
        tmp_path, SLOW + "        print(jax.jit(shifted)(np.full(3, 3.0)))", prelude=WAITING
    )
    (notice,) = outcome.findings
    assert notice["severity"] == "info" and "would take about 300 s" in notice["message"]
    assert outcome.report["values"] == []


def test_findings_come_before_statistics_which_ctrl_c_skips(tmp_path):
    source = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        from jaxscope.engine.taps import statistics
        statistics.read = lambda *_: threading.Event().wait()
        def shifted(x):
            return jnp.log(x - 2).sum()
        print(jax.jit(shifted)(jnp.ones(3)))
    """
    (tmp_path / "main.py").write_text(PRELUDE + textwrap.dedent(source))
    command = [sys.executable, "-m", "jaxscope", "run", "main.py"]
    options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **options) as process:
        try:
            assert any(line.startswith("help: ") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            rest = process.stderr.read()
            assert (process.wait(60), process.stdout.read()) == (0, "nan\n")
        finally:
            process.kill()
    assert "no statistics" in rest and "Ctrl+C was pressed" in rest
    assert "error[nan]" not in rest and "1 error, 1 notice" in rest


def test_slow_steps_get_new_snapshots_too(tmp_path):
    source = """
        import time
        large = waiting.watcher().ledger.large
        step, w = jax.jit(lambda w: w + 1, donate_argnums=0), jax.device_put(np.zeros(2**20, np.float32))
        for _ in range(4):
            w = step(w)
            time.sleep(1.2)  # A slow step, which outlasts a window.
        print(large.snapshots)
    """
    outcome = check(tmp_path, source, prelude=WAITING, settings="hold-megabytes = 1")
    assert int(outcome.process.stdout) >= 2


def test_ctrl_c_during_a_snapshot_loses_no_state(tmp_path):
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from jaxscope.engine.watch import large_states
        large_states.CHECK_SHARE = large_states.SNAPSHOT_SHARE = 1e3
        def interrupted(large, _):
            large.due, large_states.SNAPSHOT_SHARE = None, 0
            raise KeyboardInterrupt
        large_states.LargeState.refresh = interrupted
        step, w = jax.jit(lambda w: w + 1, donate_argnums=0), jnp.zeros(2**20, jnp.float32)
        try:
            while large_states.SNAPSHOT_SHARE:
                w = step(w)
            waiting.until(lambda: False)
        except KeyboardInterrupt:
            print("saved", w[0] > 0)
    """
    outcome = check(tmp_path, source, prelude=WAITING, settings="hold-megabytes = 1")
    assert outcome.process.stdout == "saved True\n"


def test_a_launch_that_outlasts_its_deadline_is_not_waited_for(tmp_path):
    source = """
        from jaxscope.engine.nans.blame import Blamer
        def slow_to_compile(key):
            for _ in range(300):
                key = jax.random.split(key)[0]
            return key
        lowered = jax.jit(slow_to_compile).lower(jax.random.key(0))
        Blamer.explain = lambda *_: [lowered.compile({"xla_cpu_enable_fast_math": n % 2 > 0}) for n in range(10**6)]
        log = open("log.txt", "w")
        log.write("never flushed")
        print(jax.jit(jnp.log)(-1.0))
    """
    outcome = run(tmp_path, source, settings="examine-seconds = 1")
    assert [finding["code"] for finding in outcome.findings] == ["nan", "unchecked"]
    assert "examine-seconds" in outcome.findings[1]["message"]
    assert (tmp_path / "log.txt").read_text() == "never flushed"
