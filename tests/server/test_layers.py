"""Hints by layer, the model view, and statistics on request, from real runs."""

import shutil
from pathlib import Path

import pytest
from lsprotocol import types

from programs import jaxscope

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.asyncio(loop_scope="module")


def ran(project, example, settings=""):
    (project / "pyproject.toml").write_text(f"[tool.jaxscope]\n{settings}\n")
    shutil.copy(EXAMPLES / example, project)
    assert jaxscope(project, "run", example).returncode == 0
    return project / example


async def command(editor, name, *arguments):
    await editor.execute(types.Command("", f"jaxscope.{name}", arguments=[]), *arguments)


async def labels(editor, path):
    found = {}
    for hint in await editor.hints(path, 8, 24):
        found.setdefault(hint.position.line + 1, []).append(hint.label)
    return found


async def test_hints_and_the_model_view_by_layer(editor, project):
    editor.open(path := ran(project, "deep_network.py"))
    calm = await labels(editor, path)
    assert {line: len(hints) for line, hints in calm.items()} == dict.fromkeys(
        (10, 11, 12, 15, 17, 18, 19, 24), 1
    )
    assert calm[10][0].startswith("f32[64,16] ∇ ") and calm[10][0].endswith(" ▄▄▄▄▄▄▄▁▄▄▄▄")
    assert (await editor.ask("layers", path)).layers[:12] == [f"blocks[{n}]" for n in range(12)]

    await command(editor, "showLayer", "blocks[7]")
    picked = await labels(editor, path)
    assert picked[10][0].endswith("e-7 in blocks[7]") and picked[11][0].endswith(" in blocks[7]")
    assert picked[18] == calm[18]

    model = (await editor.ask("model", path, toggled=["params.blocks[7]"])).model
    rows = {row.path: row for row in model.rows}
    assert [row.name for row in model.rows if row.depth == 2] == [f"[{n}]" for n in range(12)]
    block, up = rows["params.blocks[7]"], rows["params.blocks[7].up"]
    assert (block.size, block.layer, up.line, up.type) == (528, "blocks[7]", 9, "f32[16,16]")
    norms = [rows[f"params.blocks[7].{name}"].numbers[0][-1] for name in ("bias", "down", "up")]
    assert block.numbers[0][-1] == pytest.approx(sum(n * n for n in norms) ** 0.5, rel=1e-3)
    assert rows["params.blocks"].numbers[3][0] == pytest.approx(11 * 16 / (12 * 528), rel=1e-3)
    heat = (await editor.ask("model", path, heat="inner in block:10: gradient norm")).model.heat
    assert min(heat.rows, key=lambda row: row.numbers[-1]).layer == "blocks[7]"
    await command(editor, "showLayer", None)

    editor.type(path, (17, 16), (17, 16), " 2 *")
    edited = await labels(editor, path)
    assert edited[10] == [calm[10][0].replace("∇", "(∇") + ")"]
    assert [hint.data["outdated"] for hint in await editor.hints(path, 18, 19)] == [True]
    assert "has been edited since" in await editor.hover_on(path, "inner")


async def test_statistics_that_were_put_off_are_computed_on_request(editor, project):
    path = project / "one_scan.py"
    source = (EXAMPLES / path.name).read_text().replace("3000", "300")
    path.write_text(source)
    (project / "pyproject.toml").write_text("[tool.jaxscope]\nexamine-seconds = 0.001\n")
    assert jaxscope(project, "run", path.name).returncode == 0
    editor.open(path)
    before = await editor.ask("timeline", path)
    assert (before.deferred, before.plot) == (["train"], None)

    await command(editor, "computeStatistics", before.run)
    after = await editor.ask("timeline", path)
    assert (after.deferred, after.functions) == ([], ["update, a loop in train"])
    (std,) = [s for s in after.plot.series if s.name == "std" and not s.isGradient]
    assert [lane[0][1] for lane in std.lanes] == [1, 1, 1]
    assert len({lane[-1][1] for lane in std.lanes}) == 3
    assert "iteration 299 of `update`" in await editor.hover_on(path, "actions")
