"""Signals, full disks, and stores that cannot be written or read."""

import contextlib
import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import sys

import pytest

from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError
from programs import PRELUDE, jaxscope
from waiting import until

NAN = PRELUDE + "def loss(x):\n    return jnp.log(x - 2).sum()\nprint(jax.jit(loss)(jnp.ones(3)))\n"
TRAINING_ON = """
import atexit
atexit.register(print, "atexit")
step, w = jax.jit(lambda w: w * 0.5), jnp.ones(3)
try:
    print("ready", flush=True)
    while True:
        w = step(w)
finally:
    print("finally")
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    Store(tmp_path).write(Run("0", ("earlier.py",), status="finished", jax="0.6.2"))
    return tmp_path


def commands(project):
    store = Store(project)
    return [store.read(path).command[0] for path in store.paths()]


@contextlib.contextmanager
def started(project, *command):
    with subprocess.Popen(
        [sys.executable, "-u", *command],
        cwd=project,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell without job control starts its background commands with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "ready\n" in process.stdout
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "last_words"), [(signal.SIGINT, "finally\natexit\n"), (signal.SIGTERM, "")]
)
def test_a_signal_gives_the_report_and_pythons_status(project, number, last_words):
    (project / "main.py").write_text(NAN + TRAINING_ON)
    with started(project, "-m", "jaxscope", "run", "--json", "r.json", "main.py") as process:
        process.send_signal(number)
        assert process.stdout.read() == last_words
        assert "error[nan]: `log`" in process.stderr.read()
        assert process.wait() == -number
    report = json.loads((project / "r.json").read_text())
    assert (report["status"], report["findings"][0]["line"]) == ("finished", 3)


def test_a_programs_own_sigterm_handler_and_children_are_left_alone(project):
    (project / "main.py").write_text(
        """\
import multiprocessing, signal, time
fork = multiprocessing.get_context("fork")
running = fork.Event()
child = fork.Process(target=lambda: (running.set(), time.sleep(600)))
child.start(); running.wait(); child.terminate(); child.join()
def save(number, frame):
    if callable(previous):
        previous(number, frame)
    raise SystemExit(-child.exitcode)
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
previous = signal.signal(signal.SIGTERM, save)
assert previous is signal.SIG_DFL
print("ready")
time.sleep(600)
"""
    )
    with started(project, "-m", "jaxscope", "run", "main.py") as process:
        process.terminate()
        assert process.stderr.read() == ""
        assert process.wait() == signal.SIGTERM


def test_a_run_that_is_killed_leaves_its_finding(project):
    (project / "main.py").write_text(NAN + "print('ready'); input()")
    with started(project, "-m", "jaxscope", "run", "main.py"):
        store = Store(project)
        until(lambda: any(store.read(path).findings for path in store.paths()))
    shown = jaxscope(project, "report").stdout
    assert "main.py:3" in shown
    assert "still going, or was killed" in shown


@pytest.mark.parametrize(
    ("source", "summary"),
    [
        ("import os; os.kill(os.getpid(), 9)", "the run of main.py is still going, or was killed"),
        ("import jxa", "the program crashed with ModuleNotFoundError before it imported JAX"),
    ],
)
def test_a_run_that_ends_at_its_start_is_the_one_reported(project, source, summary):
    (project / "main.py").write_text(source)
    jaxscope(project, "run", "main.py")
    assert jaxscope(project, "report").stdout.startswith(f"jaxscope: {summary}")


def test_two_runs_at_once(project):
    (project / "slow.py").write_text(NAN + "print('ready'); input()")
    (project / "quick.py").write_text(NAN)
    with started(project, "-m", "jaxscope", "run", "slow.py") as slow:
        quick = jaxscope(project, "run", "quick.py")
        told = slow.communicate("\n")[1]
    assert "quick.py:3" in quick.stderr and "another run" not in quick.stderr
    assert "slow.py:3" in told and "another run has started" in told
    assert commands(project) == ["quick.py", "slow.py", "earlier.py"]


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))


def no_permission():
    # Root would write anyway: PR_CAPBSET_DROP of CAP_DAC_OVERRIDE makes it an ordinary owner.
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0


@pytest.mark.parametrize(
    ("limit", "cause"), [(no_room, "File too large"), (no_permission, "Permission denied")]
)
def test_a_store_that_cannot_be_written(project, limit, cause):
    (project / "main.py").write_text(NAN)
    folders = [project, project / ".jaxscope", project / ".jaxscope/runs"]
    for folder in folders if limit is no_permission else ():
        folder.chmod(0o555)
    done = jaxscope(project, "run", "main.py", preexec_fn=limit)
    for folder in folders:
        folder.chmod(0o755)
    assert (done.returncode, done.stdout) == (0, "nan\n")
    warnings = [line for line in done.stderr.splitlines() if "jaxscope: warning" in line]
    lost = [re.search("cannot save (.*?) in ", warning)[1] for warning in warnings]
    assert sorted(lost) == ["a capture"] * (limit is no_room) + ["this run"]
    assert all(cause in warning for warning in warnings)
    assert "error[nan]" in done.stderr
    assert os.listdir(project / ".jaxscope/runs") == ["0.json"]


def test_a_full_disk_keeps_what_the_run_had_saved(project):
    store = Store(project)
    (store.runs_folder / "0.tmp").symlink_to("/dev/full")
    with pytest.raises(StoreError, match="No space left on device"):
        store.write(Run("0", ("later.py",)))
    assert commands(project) == ["earlier.py"]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b'{"version": 1, "id": "1", "findi', "Run the program again"),
        (b"\0\xff" * 50, "Run the program again"),
        (b'{"version": 99}', "Upgrade jaxscope"),
    ],
)
def test_a_run_that_cannot_be_read_gives_way_to_an_earlier_one(project, content, advice):
    broken = project / ".jaxscope/runs/1.json"
    broken.write_bytes(content)
    done = jaxscope(project, "report")
    assert (done.returncode, done.stdout) == (0, "jaxscope: no findings in 0 calls\n")
    assert advice in done.stderr and "an earlier run in its place: earlier.py, " in done.stderr
    assert jaxscope(project, "report", "--fail-on", "error").returncode == 1
    Store(project).write(Run("2", ("next.py",)))
    assert broken.read_bytes() == content
