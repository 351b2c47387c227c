"""The second trace leaves no mark, and says so when it cannot be made."""

import pytest

PROGRAM = """
import atexit, io, logging, multiprocessing, os, signal, sqlite3, subprocess, sys, threading
import scipy.stats, warnings
x = jnp.arange(4.0)
logging.basicConfig(filename="log.txt", level=logging.INFO)
open("input.txt", "w").write("".join(f"{n}\\n" for n in range(50)))
source, sink = open("input.txt", "rb", buffering=0), open("buffered.txt", "w")
sink.write("before\\n")
atexit.register(lambda: open("exits.txt", "a").write("exit\\n"))

def warn():
    warnings.warn("shown once")
warn()

@jax.jit
def writes(x):
    print("compiling")
    os.write(1, b"raw\\n")
    logging.info("tracing")
    sink.write("traced\\n"), sink.flush()
    with open("appended.txt", "a") as file:
        file.write("traced\\n")
    return x * 2
writes(x), writes(x)
warn()

@jax.jit
def reads(x):
    factor = int(source.readline())  # expect: impure "another value in each trace"
    return x * factor
reads(x)

@jax.jit
def hidden_in_a_library(x):
    noise = scipy.stats.norm.rvs(size=4)  # expect: impure "another value in each trace"
    doubled = 2 * noise
    return x + doubled
np.random.seed(0)
hidden_in_a_library(x)

mapped = np.memmap("mapped.bin", "int32", "w+", shape=1)
def maps(x):
    np.add.at(mapped, 0, 1)
    return x + 1

def spawns(x):
    subprocess.run([sys.executable, "-S", "-c", "open('spawned.txt', 'a').write('ran')"])
    return x + 1

def computes(x):
    with jax.ensure_compile_time_eval():
        table = jnp.cumsum(jnp.ones(4))
    return x + table

from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
def waits(x):
    return x + pool.submit(int, "3").result()

for function in (maps, spawns, computes, waits):
    jax.jit(function)(x)

sizes = {"wide": 2}
def outgrown(x):
    assert len(sizes) == 1
    return x * len(sizes)
outgrown = jax.jit(outgrown)
outgrown(x)
sizes["deep"] = 3
outgrown(x)

sink.close()
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no children")
print(int(source.readline()), int(mapped[0]), np.random.randint(1000), signal.pthread_sigmask(0, []))
"""


@pytest.fixture(scope="module")
def outcome(run_program):
    return run_program(PROGRAM)


def test_files_and_streams_are_written_once(outcome):
    texts = {path.name: path.read_text() for path in outcome.folder.glob("*.txt")}
    del texts["input.txt"]
    assert texts == {
        "log.txt": "INFO:root:tracing\n",
        "buffered.txt": "before\ntraced\n",
        "appended.txt": "traced\n",
        "spawned.txt": "ran",
        "exits.txt": "exit\n",
    }
    assert [outcome.process.stdout.count(word) for word in ("compiling", "raw")] == [1, 1]
    assert outcome.process.stderr.count("UserWarning: shown once") == 1
    assert "fork()" not in outcome.process.stderr


def test_offsets_shared_memory_random_state_and_signals_are_untouched(outcome):
    import numpy as np

    expected = np.random.RandomState(0)
    expected.standard_normal(4)
    assert f"no children\n1 1 {expected.randint(1000)} set()\n" in outcome.process.stdout


def test_state_inside_a_library_is_blamed_on_the_line_that_took_it(outcome):
    outcome.check()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("spawns", "would start a process"),
        ("waits", "uses a `ThreadPoolExecutor`, which cannot be copied"),
    ],
)
def test_a_second_trace_that_cannot_be_made_is_owned_up_to(outcome, function, reason):
    notice = outcome.of("unchecked")[outcome.line(f"def {function}(")]
    assert notice["severity"] == "info"
    assert f"`{function}` was not traced twice" in notice["message"] and reason in notice["message"]


def test_a_mapped_file_and_computing_with_xla_are_no_obstacle(outcome):
    untraced = {f["line"] for f in outcome.findings if "not traced twice" in f["message"]}
    assert untraced == {outcome.line("def spawns("), outcome.line("def waits(")}


def test_a_change_that_cannot_be_put_to_the_test_is_owned_up_to(outcome):
    notice = outcome.of("unchecked")[outcome.line("assert len(sizes)")]
    assert "`sizes` has changed" in notice["message"] and "AssertionError" in notice["message"]


def test_without_the_flag_only_what_is_free_is_checked(run_program):
    outcome = run_program(
        """
        import sys, time
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("started"))
        def step(params, x):
            print(params)  # expect: impure "prints a tracer"
            text = f"x is {x}"
            print(text)  # expect: impure "prints a tracer"
            print(x)  # jaxscope: ignore[impure]
            return params["w"] * x * time.time()
        jax.jit(jax.grad(step))({"w": 1.0}, 2.0)
        lax.scan(lambda c, v: (c + v, print(v)), 0.0, jnp.ones(2))  # expect: impure "iteration"
        def eager(x):
            print(x)
            return x * x
        jax.grad(eager)(1.0), jax.vmap(eager)(jnp.ones(2)), jax.eval_shape(eager, 1.0)
        """,
        flags=(),
    )
    outcome.check()
    assert "started" not in outcome.process.stdout
