"""The lens that says how often a run called and compiled a function."""

import pytest

from jaxscope.model.compilations import Compiled
from jaxscope.model.findings import Span

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL = "import jax\n@jax.jit\ndef step():\n    return 1\n"


async def test_it_follows_edits_and_goes_with_its_line(editor, project, record):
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
