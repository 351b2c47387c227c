"""Child processes, and programs that leave without their exit handlers."""

import json
import os
import signal

import pytest

from programs import jaxscope, python

WORK = """\
import os, sys
def fault(name):
    import jax, jax.numpy as jnp
    functions = {
        "spawn": lambda x: jnp.log(x - 1),
        "fork": lambda x: jnp.log(x - 2),
        "forkserver": lambda x: jnp.log(x - 3),
        "grandchild": lambda x: jnp.log(x - 4),
        "watch": lambda x: jnp.log(x - 5),
        "run": lambda x: jnp.log(x - 6),
        "healthy": lambda x: x + 1,
    }
    return float(jax.jit(functions[name])(0.0))
if __name__ == "__main__":
    print(fault(sys.argv[1]), flush=True)
    exec("".join(sys.argv[2:]))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "work.py").write_text(WORK)
    return tmp_path


def run(project, source, *options):
    (project / "main.py").write_text(source)
    done = jaxscope(project, "run", "--json", "r.json", *options, "main.py")
    return done, json.loads((project / "r.json").read_text())


def notes_by_function(report):
    """The last note of each NaN."""
    nans = [finding for finding in report["findings"] if finding["code"] == "nan"]
    return {WORK.split("\n")[f["line"] - 1].split('"')[1]: f["notes"][-1] for f in nans}


def test_a_parent_without_jax_reports_for_its_children(project):
    source = """\
import concurrent.futures, multiprocessing, os, subprocess, sys, work
def call(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    print(done.returncode, done.stdout.strip(), done.stderr[:11].strip(), flush=True)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(work.fault, ["spawn"]), flush=True)
    server = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, server) as pool:
        print(pool.submit(work.fault, "forkserver").result(), flush=True)
    shell = f"{sys.executable} {os.path.abspath('work.py')} grandchild 'os._exit(3)'"
    call("-c", "import subprocess, sys; exit(subprocess.call(sys.argv[1], shell=True))", shell,
         cwd="/", env={"JAX_PLATFORMS": "cpu"})
    call("-c", "import jaxscope, work\\nwith jaxscope.watch() as w: work.fault('watch')\\n"
         "print(len(w.findings))")
    call("-m", "jaxscope", "run", "work.py", "run")
    call("work.py", "healthy", "os.kill(os.getpid(), 9)")
    call("-I", "-c", "pass")
"""
    done, report = run(project, source, "--fail-on", "error")
    told = ["[nan]", "nan", "3 nan", "0 1", "0 nan error[nan]", "-9 1.0", "0"]
    assert [line.strip() for line in done.stdout.splitlines()] == told, done.stderr
    assert done.returncode == 1
    assert notes_by_function(report) == dict.fromkeys(
        ["spawn", "forkserver", "grandchild", "watch", "run"], "found in a child process"
    )
    killed, isolated = (f for f in report["findings"] if f["code"] == "unchecked")
    assert "killed" in killed["message"] and "`-I`" in isolated["message"]
    assert done.stderr.endswith(
        "with 6 child processes; not everything was checked: "
        "the last calls of a child process are unchecked; a child Python was not watched\n"
    )
    again = jaxscope(project, "report").stdout
    assert again.startswith("\nerror[nan]") and done.stderr.endswith(again)
    assert "found in a child process" in done.stderr.removesuffix(again), "told while it ran"
    assert "log" in jaxscope(project, "replay").stdout


def test_forks_after_jax_is_imported(project):
    source = """\
import ctypes, multiprocessing, os, jax, work
fork = multiprocessing.get_context("fork")
def together(_):
    both.wait()
    return work.fault("fork")
both = fork.Barrier(2)
with fork.Pool(2) as pool:
    print(pool.map(together, range(2), chunksize=1))

def hang():
    work.fault("spawn")
    both.wait()
    mutex, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
fork.Process(target=hang, daemon=True).start()
both.wait()

add = jax.jit(lambda x: x + 1)
add(1.0).block_until_ready()
idle = fork.Process(target=os._exit, args=(4,))
idle.start(), idle.join(), print(idle.exitcode)
late = fork.Process(target=add, args=(1.0,))
late.start(), late.join()
"""
    done, report = run(project, source)
    assert (done.returncode, done.stdout) == (0, "[nan, nan]\n4\n"), done.stderr
    assert notes_by_function(report) == {
        "fork": "found in 2 child processes",
        "spawn": "found in a child process",
    }
    (unwatched,) = [f for f in report["findings"] if f["code"] == "unchecked"]
    assert "had already used JAX" in unwatched["message"]


@pytest.mark.parametrize("path", [None, "", "site"])
def test_a_child_without_jax_sees_and_leaves_nothing(project, path):
    (project / "site").mkdir()
    (project / "site/sitecustomize.py").write_text("print('customised')")
    (project / "look.py").write_text(
        "import os, sys\n"
        "print(sorted(os.environ.items()), sys.path, 'jaxscope' in sys.modules,\n"
        "      getattr(sys.modules.get('sitecustomize'), '__file__', None), flush=True)"
    )
    source = f"""\
import os, subprocess, sys
os.environ.pop("PYTHONPATH", None)
os.environ.update({{}} if {path is None} else {{"PYTHONPATH": {path!r}}})
print(sorted(os.environ.items()), flush=True)
subprocess.run([sys.executable, "look.py"])
subprocess.run([sys.executable, "look.py"], env=dict(os.environ), close_fds=False)
os.system(f"{{sys.executable}} look.py")
"""
    done, _ = run(project, source)
    assert done.stdout == python(project, "main.py").stdout
    assert ("customised" in done.stdout) == (path == "site")
    assert (
        done.stderr == "jaxscope: the program did not import JAX, so there was nothing to watch\n"
    )
    assert len(os.listdir(project / ".jaxscope/runs")) == 1


@pytest.mark.parametrize(
    ("end", "status", "ended_by"),
    [("os._exit(5)", 5, "status 5"), ("os.abort()", -signal.SIGABRT, "SIGABRT")],
)
def test_sudden_ends_lose_nothing(project, end, status, ended_by):
    source = f"""\
import atexit, os, resource, sys, work
if "again" not in sys.argv:
    os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
atexit.register(print, "atexit", flush=True)
print(work.fault("spawn"), flush=True)
sys.stdout = open(1, "w", closefd=False)
print("never flushed")
{end}
"""
    done, report = run(project, source)
    assert (done.returncode, done.stdout, report["ended_by"]) == (status, "nan\n", ended_by)
    assert [*notes_by_function(report)] == ["spawn"]
    assert done.stderr.count("error[nan]") == done.stderr.count("jaxscope: the program") == 1
    assert len(os.listdir(project / ".jaxscope/runs")) == 1


def test_a_tests_children_are_its_own(project):
    (project / "test_it.py").write_text(
        "import subprocess, sys\n"
        "def test_child(): subprocess.run([sys.executable, 'work.py', 'spawn'], check=True)\n"
        "def test_none(): pass\n"
    )
    done = python(project, "-m", "pytest", "--jaxscope-fail-on", "error")
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "test: test_it.py::test_child" in done.stdout
    assert "found in a child process" in jaxscope(project, "report").stdout


def test_a_block_has_its_fork_and_is_stored_at_a_sudden_end(project):
    source = """\
import multiprocessing, os, jax, jaxscope, work
with jaxscope.watch():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work.fault, ["fork"])
    work.fault("watch")
    os._exit(3)
"""
    assert python(project, "-c", source).returncode == 3
    jaxscope(project, "report", "--json", "r.json")
    notes = notes_by_function(json.loads((project / "r.json").read_text()))
    assert notes.keys() == {"fork", "watch"} and notes["fork"] == "found in a child process"
