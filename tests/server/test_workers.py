"""Workers start when they are needed, stop when they are not, and may be killed."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import pytest
from lsprotocol import types

from jaxscope.server.tracing import pool
from jaxscope.source.traces import Limits, Request

SCRIPT = """import os, time, jax, jax.numpy as jnp
def pid(x):
    return jnp.ones(os.getpid(), bool)
def waiting(x):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return jnp.ones(os.getpid(), bool)
def leaking(x):
    jax.kept = bytearray(b"x") * 300 * 2**20
    return jnp.ones(os.getpid(), bool)
"""


def pid_in(hover):
    return int(re.search(r"bool\[(\d+)", hover)[1])


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def workers_of(editor):
    rows = subprocess.check_output(["ps", "-A", "-o", "ppid=,pid="], text=True).splitlines()
    pairs = (map(int, row.split()) for row in rows)
    return [pid for parent, pid in pairs if parent == editor.client._server.pid]


async def test_only_a_file_that_uses_jax_starts_a_worker(start_editor, tmp_path):
    (tmp_path / "ops.py").write_text("from jax.numpy import sin\n")
    async with start_editor(tmp_path) as editor:
        editor.open(tmp_path / "web.py", "import json\ndef f(x: int):\n    return json.dumps(x)\n")
        assert await editor.hover(tmp_path / "web.py", 1, 4) is None
        assert await editor.lenses(tmp_path / "web.py") == {}
        assert workers_of(editor) == []
        editor.open(tmp_path / "model.py", "import ops\ndef f():\n    return ops.sin(1.0)\n")
        await editor.wait_until(lambda: editor.statuses)
        assert editor.statuses[0][1].startswith("JAX 0.") and len(workers_of(editor)) == 1


@pytest.fixture
def script(editor, project):
    editor.configure({"trace": {"timeoutSeconds": 600, "onType": False}})
    editor.open(project / "m.py", SCRIPT)
    editor.statuses.clear()
    return project / "m.py"


@pytest.mark.asyncio(loop_scope="module")
async def test_a_killed_worker_is_replaced_and_the_function_not_blamed(editor, script):
    first = pid_in(await editor.hover(script, 1, 4))
    hover = asyncio.create_task(editor.hover(script, 3, 4))
    await editor.wait_until(lambda: ("tracing", "Tracing waiting") in editor.statuses)
    os.kill(first, signal.SIGKILL)
    script.with_name("go").touch()
    assert pid_in(await hover) != first


@pytest.mark.asyncio(loop_scope="module")
async def test_a_cancelled_trace_is_stopped_and_can_be_asked_for_again(editor, script):
    first = pid_in(await editor.hover(script, 1, 4))
    where = types.HoverParams(types.TextDocumentIdentifier(script.as_uri()), types.Position(3, 4))
    hover = editor.client.protocol.send_request("textDocument/hover", where, msg_id="slow")
    await editor.wait_until(lambda: ("tracing", "Tracing waiting") in editor.statuses)
    editor.client.cancel_request(types.CancelParams("slow"))
    await asyncio.gather(asyncio.wrap_future(hover), return_exceptions=True)
    await editor.wait_until(lambda: editor.statuses[-1][0] == "ready")
    script.with_name("go").touch()
    assert pid_in(await editor.hover(script, 3, 4)) == first


@pytest.mark.asyncio
async def test_an_edit_cancels_an_outdated_trace_at_once(tmp_path, monkeypatch, wait_until):
    monkeypatch.setattr(pool, "_ABANDONED_SECONDS", 10**6)
    file, statuses = str(tmp_path / "main.py"), []
    workers = pool.WorkerPool(sys.executable, lambda state, _: statuses.append(state))
    request = Request(file, 4, str(tmp_path), {file: SCRIPT}, limits=Limits(10**6))
    waiter = asyncio.create_task(workers.trace(request, "waiting"))
    await wait_until(lambda: statuses[-1:] == ["tracing"])
    waiter.cancel()
    await asyncio.gather(waiter, return_exceptions=True)
    workers.cancel_outdated({file: SCRIPT + "\n"})
    await wait_until(lambda: statuses[-1] == "ready")
    await workers.close()


@pytest.mark.asyncio(loop_scope="module")
async def test_a_worker_that_has_grown_is_replaced_after_it_answers(editor, script):
    first = pid_in(await editor.hover(script, 1, 4))
    assert pid_in(await editor.hover(script, 7, 4)) == first
    assert first not in workers_of(editor)


async def test_a_spare_worker_is_dismissed(tmp_path, monkeypatch, wait_until):
    monkeypatch.setattr(pool, "_SPARE_SECONDS", 1)
    (path := tmp_path / "m.py").write_text(SCRIPT)
    workers = pool.WorkerPool(sys.executable, lambda state, message: None)

    def trace(line):
        request = Request(str(path), line, str(tmp_path), limits=Limits(seconds=600))
        return asyncio.create_task(workers.trace(request, "f"))

    slow, quick = trace(4), trace(2)
    try:
        spare = pid_in((await quick).result)
        await wait_until(lambda: not is_running(spare))
        (tmp_path / "go").touch()
        assert pid_in((await slow).result) != spare
    finally:
        await workers.close()


async def test_the_status_is_never_ready_while_a_trace_waits_for_its_worker(tmp_path):
    (path := tmp_path / "m.py").write_text(SCRIPT)
    messages = []
    workers = pool.WorkerPool(sys.executable, lambda status, message: messages.append(message))
    try:
        workers.warm_up(path)
        await workers.trace(Request(str(path), 2, str(tmp_path)), "pid")
    finally:
        await workers.close()
    *before, last = dict.fromkeys(messages)
    assert before == ["Waiting to trace pid", "Tracing pid"] and last.startswith("JAX 0.")
