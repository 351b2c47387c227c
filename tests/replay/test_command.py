"""`jaxscope replay` as a user runs it, and the captures that it cannot use."""

import json
import shutil
import zipfile

import numpy
import pytest

import programs
from debugger.dap_client import Client
from jaxscope.model.captures import Capture, CaptureStore, read_capture
from jaxscope.model.runs import Run
from jaxscope.model.store import MAX_RUNS, Store, new_run_id
from jaxscope.replay.calls import environment_of

PROGRAM = """
    print("the script ran")

    def loss(w):
        gap = w - 1
        return jnp.sqrt(gap).sum()

    step = jax.jit(lambda w: (w - 1, loss(w)))
    w = jnp.full(3, 3.5)
    for _ in range(5):
        w, value = step(w)
        print(value)
"""
FIX = "sqrt(gap)", "sqrt(jnp.abs(gap))"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "old-packages"
    folder.mkdir()
    return folder, programs.run(folder, PROGRAM)


@pytest.fixture
def project(recorded, tmp_path):
    """A copy, somewhere else: a capture must not mind that its project has moved."""
    return shutil.copytree(recorded[0], tmp_path / "my research-packages")


def replay(folder, *options):
    done = programs.jaxscope(folder, "replay", "--json", "replay.json", *options)
    assert "the script ran" not in done.stdout and "Traceback" not in done.stderr, done.stderr
    report = folder / "replay.json"
    return done, json.loads(report.read_text()) if report.exists() else None


def fix(folder):
    (folder / "main.py").write_text((folder / "main.py").read_text().replace(*FIX))


def capture_in(folder):
    (path,) = CaptureStore(folder).paths(kind="fault")
    return path


def test_the_fault_remains_and_then_is_gone(project, recorded):
    runs = {path: path.read_bytes() for path in Store(project).paths()}
    done, report = replay(project)
    (finding,), (original,) = report["findings"], recorded[1].findings
    assert (done.returncode, report["version"], report["verdict"]) == (1, 1, "remains")
    for field in ("code", "severity", "file", "line", "column", "pass", "message"):
        assert finding[field] == original[field]
    assert "return jnp.sqrt(gap).sum()" in done.stdout and "remains in call 4" in done.stdout

    fix(project)
    done, report = replay(project)
    assert (done.returncode, report["verdict"], report["findings"]) == (0, "gone", [])
    (gap,) = [value for value in report["values"] if value["name"] == "gap"]
    assert gap["value"]["max"] == -0.5
    assert runs == {path: path.read_bytes() for path in Store(project).paths()}

    script = project / "main.py"
    script.write_text(script.read_text().replace("(w - 1, loss", "(jnp.log(-w), loss"))
    done, report = replay(project)
    assert (done.returncode, report["verdict"]) == (1, "gone")
    assert "error[nan]: `log` produced NaN" in done.stdout and "now has a NaN" in done.stdout


def test_no_capture(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    done, report = replay(tmp_path)
    assert (done.returncode, report) == (2, None) and "jaxscope run SCRIPT" in done.stderr


def test_a_capture_that_is_cut_short(project):
    path = capture_in(project)
    path.write_bytes(path.read_bytes()[:-100])
    done, _ = replay(project)
    assert done.returncode == 2 and "cut short" in done.stderr
    assert "error[nan]" in programs.jaxscope(project, "report").stdout


@pytest.mark.parametrize(
    ("change", "words"), [({"jax": "0.5.0"}, "from JAX 0.5.0"), ({"version": 2}, "Upgrade")]
)
def test_a_capture_from_another_version(project, change, words):
    path = capture_in(project)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["capture.json"] = json.dumps(json.loads(members["capture.json"]) | change)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    done, report = replay(project)
    assert done.returncode and words in done.stdout + done.stderr
    assert report is None or [f["code"] for f in report["findings"]] == ["unchecked"]


LARGE = """
    def total(x):
        return jnp.log(x).sum()  # expect: nan
    jax.jit(lambda x: x.sum())(jnp.ones(2**17))
    print(jax.jit(total)(-jnp.ones(2**17)))
"""


def test_a_faulty_call_of_any_size_is_saved_and_a_healthy_one_is_not(tmp_path):
    programs.check(tmp_path, LARGE, settings="capture-megabytes = 0.1")
    word, faulty = sorted(path.stat().st_size for path in tmp_path.glob(".jaxscope/*/*.npz"))
    # Of the healthy call there is only word that it was too large, for `compare` to pass on.
    assert word < 2**13 and faulty // 2**19 == 1
    edit = (tmp_path / "main.py").read_text().replace("jnp.log(x)", "jnp.log(abs(x))")
    (tmp_path / "main.py").write_text(edit)
    assert replay(tmp_path)[1]["verdict"] == "gone"


def test_a_call_that_the_disk_has_no_room_for_keeps_its_finding(tmp_path):
    full = "import shutil; usage = shutil.disk_usage; "
    full += "shutil.disk_usage = lambda path: usage(path)._replace(free=2**20 - 1)\n"
    programs.check(
        tmp_path, LARGE, prelude=full + programs.PRELUDE, settings="capture-megabytes = 0.1"
    )
    done, report = replay(tmp_path)
    assert report["verdict"] == "unknown"
    assert "over half of the 1 MB that were free" in done.stdout
    assert capture_in(tmp_path).stat().st_size < 10_000


def test_a_captures_platform_gives_way_to_the_users(monkeypatch):
    def platforms(stored):
        capture = Capture("", "", environment={"JAX_PLATFORMS": stored})
        return environment_of(capture).get("JAX_PLATFORMS")

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert (platforms("cuda"), platforms("tpu,cpu")) == ("cuda", None)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert platforms("cuda") is None


def test_capturing_is_not_noticed(tmp_path):
    (tmp_path / "cloudpickle.py").write_text("WHOSE = 'mine'\n")
    outcome = programs.check(
        tmp_path,
        """
        import gc, weakref
        from jaxscope.engine.session.session import Session

        def attempt():
            table = {1.0, 2.0}
            print(jax.jit(lambda x: x - sum(table))(0.0))
            print(jax.grad(lambda x: x * sum(table))(0.0))
            return weakref.ref(table)

        def eager(x):
            return jnp.sin(x)

        x = jnp.ones(7) + 1
        gone, _ = weakref.ref(x), eager(x)
        del x, _
        closed_over = attempt()
        print(jax.jit(lambda x: jnp.log(x))(-1.0))  # expect: nan
        Session.current.watcher.settle(0)
        gc.collect()
        print(gone() is None, closed_over() is None)
        import cloudpickle
        print(cloudpickle.WHOSE)
        """,
    )
    assert outcome.process.stdout.split()[-3:] == ["True", "True", "mine"]
    assert not read_capture(capture_in(tmp_path)).problem


def test_a_large_argument_that_is_deleted_leaves_the_device_and_is_still_captured(tmp_path):
    outcome = programs.check(
        tmp_path,
        """
        import threading, weakref

        def score(x, batch):
            y, gone = x + 1, threading.Event()
            reference = weakref.ref(batch[0], lambda _: gone.set())
            del batch[0]
            print(gone.wait(300), reference())
            return jnp.log(y)  # expect: nan

        print(score(jnp.full(2, -2.0), [jax.device_put(np.full(2**18, 3, "f"))]))
        """,
    )
    assert outcome.process.stdout.startswith("True None")
    with numpy.load(capture_in(tmp_path)) as archive:
        names = [array.name for array in read_capture(capture_in(tmp_path)).arrays]
        assert set(archive[str(names.index("batch[0]"))]) == {3}


def test_an_exported_test_stands_alone(project):
    done = programs.jaxscope(project, "replay", "--export", "tests/test_root.py")
    assert done.returncode == 0, done.stderr
    assert programs.jaxscope(project, "replay", "--export", "main.py").returncode == 2
    shutil.rmtree(project / ".jaxscope")
    assert "import jaxscope" not in (project / "tests/test_root.py").read_text()
    command = "-m", "pytest", "-q", "tests"
    plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    failed = programs.python(project, *command, env=plain)
    assert "1 failed" in failed.stdout and "`sqrt` produced NaN" in failed.stdout, failed.stdout
    fix(project)
    passed = programs.python(project, *command, env=plain)
    assert "1 passed" in passed.stdout, passed.stdout


def test_debugging_a_capture_stops_at_the_birth(project, recorded):
    runs, client = Store(project).paths(), Client()
    try:
        arguments = ["replay", "--in-process", "--capture", str(capture_in(project))]
        launch = {"module": "jaxscope", "args": arguments, "cwd": str(project), "breakOnNaN": True}
        client.configure(client.send("launch", **launch))
        stop = client.stop()
        assert (stop.frames[0]["name"], stop.frames[0]["line"]) == (
            "loss",
            recorded[1].line("sqrt"),
        )
        stop.check(gap=[-0.5] * 3)
        stop.go()
        client.finish()
    finally:
        client.close()
    assert Store(project).paths() == runs


def test_captures_go_with_their_runs_and_stay_within_their_bound(tmp_path):
    store, shelf = Store(tmp_path), CaptureStore(tmp_path)
    runs = [Run(f"{new_run_id()}{n:02}") for n in range(MAX_RUNS + 2)]
    for run in runs:
        shelf.write(Capture(run.id, "f"), 0, lambda archive: archive.writestr("0", bytes(10_000)))
        store.write(run)
    assert [read_capture(path).run for path in shelf.paths()] == [r.id for r in runs[:1:-1]]
    shelf.prune(35_000, runs[-1].id)
    assert [read_capture(path).run for path in shelf.paths()] == [r.id for r in runs[:-4:-1]]
