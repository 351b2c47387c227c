"""A `jax.distributed` job of two real processes, with two CPU devices each."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

from jaxscope.model.store import Store
from programs import PRELUDE, jaxscope

START = """\
import functools, sys
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_cpu_collectives_implementation", "gloo")
me = int(sys.argv[2])
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, me, coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(me)
def shared(x, *axes):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P(*axes)), x)
"""
TRAINING = """
def loss(w, x):
    logs = jnp.log(x)
    return jnp.mean((logs @ w - 1) ** 2)

@functools.partial(jax.jit, donate_argnums=0)
def step(w, x):
    value, grad = jax.value_and_grad(loss)(w, x)
    return w - 0.1 * grad, value

w = shared(np.ones(3, np.float32))
for n in range(1, 61):
    x = rng.uniform(1, 2, (8, 3)).astype(np.float32)
    if (me, n) == (1, 41):
        x[6, 2] = -1
    w, value = step(w, shared(x, "data"))
    print(f"<{n} {value}>")

def spread(x):
    squares = ((x[:, None] - x[None]) ** 2).sum(-1) + jnp.eye(len(x))
    return (1 / squares).sum() + jnp.sqrt(x).sum()

x = rng.uniform(1, 2, (8, 3)).astype(np.float32)
x[0, 0] = 1 if me else -1
print(f"<{jax.jit(spread)(shared(x, 'data'))}>")
"""


SHARDED_WEIGHTS = """
from jaxscope.engine.watch import arrays
to_host = arrays.to_host
def only_own_shards(x):
    host = to_host(x)
    assert np.shape(x) != (512, 512) or host is x or host.nbytes == x.nbytes // 2
    return host
arrays.to_host = only_own_shards

def loss(w, x):
    hidden = x @ w
    return jnp.sqrt(hidden).mean()

@functools.partial(jax.jit, donate_argnums=0, out_shardings=(NamedSharding(mesh, P("data")), None))
def step(w, x):
    value, grad = jax.value_and_grad(loss)(w, x)
    return w - grad - 0.01 * (jnp.arange(512) == 300), value

# It takes the rows of both processes to tell when a column's sum falls below zero.
w = shared(np.full((256, 512), 0.505 if me else 0.105, np.float32), "data")
for n in range(1, 41):
    w, value = step(w, shared(np.ones((4, 512), np.float32), "data"))
    print(f"<{n} {value}>")
"""


def launch(folder, *launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env.update(JAX_NUM_CPU_DEVICES="2", JAXSCOPE_DEBUG="1")
    command = [sys.executable, *launcher, "main.py", str(port)]
    options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([*command, str(n)], text=True, **options) for n in range(2)]
    try:
        told = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], told
    # Gloo announces its connections on stdout.
    return [(re.findall("<(.*)>", out), err) for out, err in told]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "pyproject.toml").touch()
    (folder / "main.py").write_text(PRELUDE + START + textwrap.dedent(TRAINING))
    return folder, launch(folder, "-m", "jaxscope", "run")


def line_of(folder, text):
    lines = (folder / "main.py").read_text().split("\n")
    return next(n for n, line in enumerate(lines, 1) if text in line)


def report(folder):
    done = jaxscope(folder, "report", "--json", "report.json")
    return done.stdout, json.loads((folder / "report.json").read_text())["findings"]


def test_a_job(job, tmp_path):
    folder, watched = job
    assert [out for out, _ in watched] == [out for out, _ in launch(folder)]
    assert watched[0][0][40] == "41 nan"

    shown, findings = report(folder)
    by_line = {finding["line"]: finding for finding in findings}
    assert len(findings) == 2, shown
    log, sqrt = by_line[line_of(folder, "jnp.log")], by_line[line_of(folder, "jnp.sqrt")]
    moment = log["moment"]
    assert (moment["process"], moment["shard"], moment["call"], moment["index"]) == (
        1,
        3,
        41,
        [2, 2],
    )
    assert "found in process 1" in log["notes"]
    assert any("in process 0 too" in place["message"] for place in log["related"])
    assert (sqrt["operation"], sqrt["moment"]["process"], sqrt["moment"]["shard"]) == ("sqrt", 0, 0)
    for _, stderr in watched:
        assert "jaxscope: warning" not in stderr
        assert stderr.endswith(shown)

    # At home: another path, a file that has been edited, and later the record of one host alone.
    home = tmp_path / "my checkout"
    shutil.copytree(folder, home)
    text = (home / "main.py").read_text()
    (home / "main.py").write_text("# new\n" + text.replace("jnp.sqrt(x)", "jnp.sqrt(x * x)"))
    shown, _ = report(home)
    assert f"note: this is now line {log['line'] + 1}" in shown
    assert shown.count("note: stale: this line has changed") == 1

    store = Store(home)
    ((*parts,),) = store.groups()
    next(path for path in parts if store.read(path).part.process == 1).unlink()
    shown, _ = report(home)
    assert "`log` produced NaN" in shown and "found in process 1" in shown
    assert "this store has no record of process 1" in shown


def write(folder, source, settings=""):
    (folder / "pyproject.toml").write_text(f"[tool.jaxscope]\n{settings}")
    (folder / "main.py").write_text(PRELUDE + START + source)


def test_weights_that_are_sharded_across_processes(tmp_path):
    write(tmp_path, SHARDED_WEIGHTS, "hold-megabytes = 1")
    watched = launch(tmp_path, "-m", "jaxscope", "run")
    first_nan = next(int(line.split()[0]) for line in watched[0][0] if line.endswith("nan"))
    shown, (finding,) = report(tmp_path)
    assert (finding["line"], finding["operation"]) == (line_of(tmp_path, "jnp.sqrt"), "sqrt"), shown
    assert finding["moment"]["call"] == first_nan == 32
    assert finding["label"] == "8 of 4096 inputs are negative"
    assert not any("jaxscope: warning" in stderr for _, stderr in watched)


def test_a_process_that_does_not_come_holds_up_no_other(tmp_path):
    source = """
from jaxscope.engine.session.session import Session
from jaxscope.engine.watch import meetings
meetings.MEETING_SECONDS = 0.5
Session.current.watcher._meetings.is_over = me == 1
step = jax.jit(lambda x: jnp.log(x).sum())
for n in range(30):
    print(f"<{step(shared(np.full(2, 20.5 - n, np.float32), 'data'))}>")
"""
    write(tmp_path, source)
    (out, stderr), _ = launch(tmp_path, "-m", "jaxscope", "run")
    assert len(out) == 30 and out[-1] == "nan"
    assert "origin is unknown" in stderr and "other processes" in stderr
