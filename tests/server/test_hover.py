"""The jaxpr on hover, through the protocol."""

import asyncio
import itertools
import os
import re
import venv

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")

SCRIPT = """import os, shutil
import jax.numpy as jnp
def wave(x):
    return jnp.sin(x)
def forever(x):
    while True:
        jnp.ndim(x)
def fatal(x):
    os._exit(jnp.ndim(x))
def tidy():
    shutil.rmtree("checkpoints")
def reset():
    tidy()
    return jnp.zeros(3)
def picky(x):
    return jnp.ravel(x).reshape(7, 11, 13, 17)
print(wave)
raise SystemExit
"""


@pytest.fixture
def script(editor, project):
    """Open, and never saved."""
    editor.open(project / "train.py", SCRIPT)
    return project / "train.py"


async def test_jaxpr_of_unsaved_text(editor, script):
    await editor.wait_until(lambda: editor.statuses)
    hover = await editor.hover(script, 2, 5)
    assert hover.startswith("`wave(x: f32[4]) -> f32[4]`") and "guessed" in hover
    assert "```jaxpr\n{ lambda ; x:f32[4]. let\n    a:f32[4] = sin x\n  in (a,) }\n```" in hover
    assert await editor.hover(script, 16, 7) == hover
    editor.type(script, (3, 15), (3, 18), "cos")
    assert "cos x" in await editor.hover(script, 2, 5)
    states = [state for state, _ in itertools.groupby(state for state, _ in editor.statuses)]
    assert states[:3] == ["ready", "tracing", "ready"]
    assert editor.statuses[0][1].startswith("JAX 0.")


async def test_a_change_to_an_imported_file_is_noticed(editor, project):
    editor.open(project / "main.py", "from ops import op\ndef f(x):\n    return op(x)\n")
    for name in ("tanh", "exp"):
        (project / "ops.py").write_text(f"from jax.numpy import {name} as op\n")
        assert f"{name} x" in await editor.hover(project / "main.py", 1, 4)


async def test_a_function_that_deletes_a_folder_does_no_harm(editor, project, script):
    (project / "checkpoints").mkdir()
    assert await editor.hover(script, 9, 5) is None
    assert "tried to delete `checkpoints`" in await editor.hover(script, 11, 5)
    assert (project / "checkpoints").is_dir()


async def test_the_advice_for_a_function_that_does_not_trace_works(editor, script):
    hover = await editor.hover(script, 14, 5)
    assert "cannot reshape" in hover and "train.py:16" in hover and "# jaxscope: args" in hover
    editor.type(script, (14, 0), (14, 0), "# jaxscope: args f32[17017]\n")
    assert "-> f32[7,11,13,17]" in await editor.hover(script, 15, 5)


async def test_a_syntax_error(editor, script):
    editor.type(script, (10, 0), (10, 0), "  )")
    hover = await editor.hover(script, 2, 5)
    assert "syntax error" in hover and "train.py:11" in hover


async def test_the_server_goes_on_after_a_fatal_function(editor, script):
    editor.configure({"trace": {"timeoutSeconds": 2}})
    hover = await editor.hover(script, 4, 5)
    assert ("tracing", "Tracing forever") in editor.statuses
    assert "stopped after 2 s" in hover and "timeoutSeconds" in hover and "train.py:" in hover
    editor.configure({})
    assert "exit code 1" in await editor.hover(script, 7, 5)
    assert "sin x" in await editor.hover(script, 2, 5)


async def test_a_slow_function_does_not_hold_up_another(editor, project):
    source = (
        "import os, time, jax.numpy as jnp\n"
        "def slow(x):\n"
        "    while not os.path.exists('go'):\n"
        "        time.sleep(0.05)\n"
        "    return jnp.cos(x)\n"
        "def quick(x):\n"
        "    return jnp.sin(x)\n"
    )
    editor.configure({"trace": {"timeoutSeconds": 120}})
    editor.open(project / "m.py", source)
    slow = asyncio.create_task(editor.hover(project / "m.py", 1, 5))
    await editor.wait_until(lambda: ("tracing", "Tracing slow") in editor.statuses)
    assert await editor.hints(project / "m.py") == []
    assert "sin x" in await editor.hover(project / "m.py", 5, 5)
    assert not slow.done()
    (project / "go").touch()
    assert "cos x" in await slow
    editor.configure({})


async def test_a_real_run_gives_markers_hints_and_arguments(editor, project):
    path = project / "train.py"
    path.write_text(
        "import jax, jax.numpy as jnp\n"
        "def norm(x):\n"
        "    square = jnp.sum(x * x)\n"
        "    return jnp.sqrt(square)\n"
        "print(jax.jit(jax.grad(norm))(jnp.zeros(5)))\n"
    )
    editor.open(path)
    await editor.run(path)
    [diagnostic] = await editor.diagnostics(path)
    assert (diagnostic.range.start.line, diagnostic.data["pass"]) == (3, "backward")
    assert "f32[] ∇ ⚠ inf" in [hint.label for hint in await editor.hints(path)]
    hover = await editor.hover(path, 1, 5)
    assert "x: f32[5]" in hover and "recorded run" in hover


async def test_leaving_during_a_trace_ends_the_worker_quietly(start_editor, tmp_path, capsys):
    path = tmp_path / "train.py"
    async with start_editor(tmp_path) as editor:
        editor.open(path, SCRIPT.replace("jnp.sin(x)", "jnp.ones(os.getpid(), bool)"))
        worker = int(re.search(r"bool\[(\d+)", await editor.hover(path, 2, 5))[1])
        endless = asyncio.create_task(editor.hover(path, 4, 5))
        await editor.wait_until(lambda: ("tracing", "Tracing forever") in editor.statuses)
    await asyncio.gather(endless, return_exceptions=True)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
    assert "Traceback" not in capsys.readouterr().err


async def test_an_untrusted_workspace_starts_no_interpreter(start_editor, tmp_path):
    spy = tmp_path / "python"
    spy.write_text(f"#!/bin/sh\ntouch '{tmp_path}/ran'\n")
    spy.chmod(0o755)
    async with start_editor(tmp_path, trusted=False, interpreter=str(spy)) as editor:
        editor.open(tmp_path / "train.py", SCRIPT)
        assert "trust this workspace" in await editor.hover(tmp_path / "train.py", 2, 5)
        assert [state for state, _ in editor.statuses] == ["untrusted"]
    assert not (tmp_path / "ran").exists()


async def test_an_unusable_interpreter_is_named_and_tried_again(start_editor, tmp_path):
    python, path = tmp_path / "env/bin/python", tmp_path / "train.py"
    async with start_editor(tmp_path, interpreter=str(python)) as editor:
        editor.open(path, SCRIPT)
        assert "does not start" in await editor.hover(path, 2, 5)

        venv.create(tmp_path / "env", symlinks=True)
        assert "JAX is not installed" in await editor.hover(path, 2, 5)
        state, message = editor.statuses[-1]
        assert state == "error" and str(python) in message and "pip install jax" in message

        [packages] = tmp_path.glob("env/lib/*/site-packages")
        (packages / "jax.py").write_text("print('noise', end='')\n__version__ = '0.4.30'\n")
        assert "JAX 0.4.30, and jaxscope needs 0.6.2" in await editor.hover(path, 2, 5)
