"""The lens that says how often a run compiled a function, and the rows that lenses take."""

import pytest

from jaxscope.model.compilations import Compiled
from jaxscope.model.findings import Span

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL = "import jax\n@jax.jit\ndef step():\n    return 1\n"


async def test_the_compilations_follow_edits_and_go_with_their_line(editor, project, record):
    path = project / "model.py"
    step = Compiled(Span("model.py", 2), "step", calls=1200, compilations=1, seconds=0.351)
    elsewhere = Compiled(Span("other.py", 1), "other", calls=1, compilations=1, seconds=1.0)
    record(project, {"model.py": MODEL, "other.py": "f = 1\n"}, compiled=(step, elsewhere))
    editor.open(path)
    titles = {line: lens.title for line, lens in (await editor.lenses(path)).items()}
    assert titles == {1: "1,200 calls · 1 compilation · 0.35 s compiling"}
    editor.type(path, (0, 0), (0, 0), "# a new line\n")
    assert list(await editor.lenses(path)) == [2]
    editor.type(path, (2, 0), (3, 0), "")
    assert await editor.lenses(path) == {}


SLOW = """import os, time, jax.numpy as jnp
# jaxscope: args f32[3]
def slow(x):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return jnp.sin(x)
"""


async def test_a_trace_fills_a_row_that_was_already_there(start_editor, tmp_path):
    path, settings = tmp_path / "model.py", {"trace": {"timeoutSeconds": 600}}

    async def titles():
        return {line: lens.title for line, lens in (await editor.lenses(path)).items()}

    async with start_editor(tmp_path, refreshes_lenses=True, settings=settings) as editor:
        editor.open(path, SLOW)
        assert await titles() == {2: "tracing…"}
        (tmp_path / "go").touch()
        await editor.wait_until(lambda: editor.lens_refreshes)
        assert await titles() == {2: "(x: f32[3]) -> f32[3] · your arguments"}
