"""A real profile in the editor: hints, hovers, heat, the flame graph and the HLO view."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")

SOURCE = (Path(__file__).parents[2] / "examples/slow_step.py").read_text()
SORT = next(n for n, line in enumerate(SOURCE.split("\n")) if "jnp.sort" in line)


def command(folder, *arguments):
    words = [sys.executable, "-m", "jaxscope", *arguments]
    subprocess.run(words, cwd=folder, capture_output=True, check=True)


def boxes(box):
    yield box
    for child in box.children:
        yield from boxes(child)


async def test_a_profile_is_shown_on_its_lines_until_the_next_run(editor, project):
    path = project / "slow.py"
    path.write_text(SOURCE)
    command(project, "profile", "slow.py")
    editor.open(path, SOURCE)
    heat = (await editor.ask("heat", path)).lines
    assert max(heat, key=lambda each: each.share).line == SORT
    assert " ms, " in str(await editor.hints(path, SORT, SORT + 1))
    hover = await editor.hover_on(path, "jnp.sort")
    assert "of the step: " in hover and "`blocks[3]`" in hover
    assert "a share of fusions with other lines" in await editor.hover_on(path, "jnp.where")
    assert "Compiling it took" in await editor.hover_on(path, "@jax.jit")

    listing = await editor.ask("listing", path, function="step", ir="hlo")
    assert "In the latest profile" in listing.heading[0] and "eqn~" not in listing.text
    rows = zip(listing.text.split("\n"), listing.rows)
    timed = [(row, listing.sources[n]) for row, n in rows if " sort(" in row]
    assert len(timed) == 4 and all(
        "ms" in r.partition("*/")[0] and s[0][1] == SORT for r, s in timed
    )

    editor.type(path, (0, 0), (0, 0), "\n")
    root = (await editor.ask("flameGraph", path)).root
    assert root.value == pytest.approx(sum(child.value for child in root.children))
    layers = [box for box in boxes(root) if box.name == "blocks[2]"]
    assert {box.kind for box in layers} == {"forward", "backward"}
    assert max(layers, key=lambda box: box.value).line == SORT + 1

    refreshes = editor.hint_refreshes
    command(project, "run", "slow.py")
    await editor.wait_until(lambda: editor.hint_refreshes > refreshes)
    assert (await editor.ask("heat", path)).lines == []
    assert "In the latest profile" in await editor.hover(path, SORT + 1, 15)


async def test_an_estimate_that_leaves_an_op_out_is_not_zero(editor, project):
    source = """import jax, jax.numpy as jnp
def f(x=jnp.ones((4, 8))):
    ranked = jnp.sort(x)
    return jnp.sort(ranked + 1)
"""
    editor.open(path := project / "ranks.py", source)
    assert "Forward: ? FLOP" in await editor.hover(path, 2, 18)
    assert "Forward: ≥ 32 FLOP" in await editor.hover(path, 3, 16)
