"""Stored runs as diagnostics, hints, hovers and quick fixes."""

import json
from dataclasses import replace

import pytest
from lsprotocol import types

from jaxscope.model.findings import Edit, Finding, Fix, Frame, Related, Span
from jaxscope.model.store import Store
from jaxscope.model.values import Leaf, Summary, Value

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL = """import jax.numpy as jnp
def norm(x):
    square = jnp.sum(x * x)
    return jnp.sqrt(square)
"""
SOURCES = {"model.py": MODEL}
SQRT = Span("model.py", 4, 11, 4, 27)
FINDING = Finding(
    "nan",
    "error",
    SQRT,
    "the derivative of `sqrt` is infinite at 0",
    pass_="backward",
    label="the input is 0",
    notes=("seen in ![x](http://a.invalid) <b>step</b>",),
    help="add a small `eps`",
    fix=Fix("Add an epsilon", (Edit(Span("model.py", 4, 20, 4, 26), "square + 1e-12"),)),
    related=(Related(Span("model.py", 3, 21, 3, 26), "inf times 0 became NaN here"),),
)
HEALTHY = Summary(-1.5, 2.5, 0.02, 3.1e-4, 0, 0)
SQUARE = Value(
    Span("model.py", 3, 4, 3, 10), "square", "variable", "norm", "f32[64,10]", HEALTHY, HEALTHY
)


def corners(where):
    return where.start.line, where.start.character, where.end.line, where.end.character


async def test_a_running_run_shows_in_a_file_that_is_not_open(editor, project, record):
    record(project, SOURCES, findings=(FINDING,), status="running")
    [diagnostic] = await editor.diagnostics(project / "model.py")
    assert (diagnostic.source, diagnostic.code) == ("jaxscope", "nan")
    assert diagnostic.message == FINDING.message
    assert diagnostic.severity == types.DiagnosticSeverity.Error
    assert diagnostic.data == {"pass": "backward", "stale": False}
    assert corners(diagnostic.range) == (3, 11, 3, 27)
    assert corners(diagnostic.related_information[0].location.range) == (2, 21, 2, 26)
    (project / "model.py").write_text("# changed on disk\n" + MODEL)
    await editor.diagnostics(project / "model.py", lambda d: d and d[0].range.start.line == 4)


async def test_only_a_newer_run_of_the_same_file_clears_its_markers(editor, project, record):
    model, other = project / "model.py", project / "other.py"
    record(project, SOURCES, findings=(FINDING,))
    editor.open(model)
    await editor.diagnostics(model)
    elsewhere = Finding("inf", "warning", Span("other.py", 1), "overflow")
    record(project, {"other.py": "x = 1\n"}, findings=(elsewhere,))
    await editor.diagnostics(other)
    assert editor.client.diagnostics[model.as_uri()]
    record(project, SOURCES, status="finished")
    await editor.diagnostics(model, lambda diagnostics: not diagnostics)
    assert editor.client.diagnostics[other.as_uri()]


async def test_a_marker_stays_until_a_run_exercises_its_line_and_pass(editor, project, record):
    model = project / "model.py"
    returned = replace(SQUARE, span=SQRT, role="return")
    forward, ended = replace(returned, grad=None), {"status": "finished", "jax": "0.6.2"}
    record(project, SOURCES, command=("train.py",), findings=(FINDING,), values=(returned,))
    editor.open(model)
    await editor.diagnostics(model)
    record(project, SOURCES, command=("train.py",), ended_by="ImportError", **ended)
    record(project, SOURCES, command=("predict.py",), values=(forward,), **ended)
    record(project, SOURCES, command=("train.py", "--eval"), values=(forward,), **ended)
    last = Finding("inf", "warning", Span("other.py", 1), "overflow")
    record(project, {"other.py": "x = 1\n"}, findings=(last,))
    await editor.diagnostics(project / "other.py")
    assert [d.message for d in editor.client.diagnostics[model.as_uri()]] == [FINDING.message]
    listed = (await editor.ask("timeline", model)).runs
    assert [run.outcome for run in listed[2:4]] == ["no findings", "crashed with ImportError"]
    record(project, SOURCES, command=("tune.py",), values=(returned,), **ended)
    await editor.diagnostics(model, lambda diagnostics: not diagnostics)


async def test_a_childs_finding_and_the_calls_that_led_to_it(editor, project, record):
    stack = Frame(Span("train.py", 2), "<module>"), Frame(SQRT, "norm")
    parent = record(project, {"train.py": "import model\nmodel.norm(0)\n"}, status="finished")
    findings = (replace(FINDING, stack=stack, related=()),)
    record(project, SOURCES, findings=findings, parent=parent.id, status="finished", jax="0.6.2")
    [diagnostic] = await editor.diagnostics(project / "model.py")
    [caller] = diagnostic.related_information
    assert (caller.message, caller.location.range.start.line) == ("called from the top level", 1)


async def test_markers_hints_and_fixes_follow_edits_and_go_stale(editor, project, record):
    model = project / "model.py"
    record(project, SOURCES, findings=(FINDING,), values=(SQUARE,))
    editor.open(model)
    editor.type(model, (0, 0), (0, 0), "# a form feed \f is no line end\n")
    editor.type(model, (2, 0), (2, 0), "\n")
    await editor.diagnostics(model, lambda d: d and corners(d[0].range) == (5, 11, 5, 27))
    assert [hint.position for hint in await editor.hints(model)] == [types.Position(4, 10)]
    [action] = await editor.actions(model, 5)
    [edit] = action.edit.changes[model.as_uri()]
    assert (corners(edit.range), edit.new_text) == ((5, 20, 5, 26), "square + 1e-12")
    assert await editor.actions(model, 1) == []

    editor.type(model, (5, 20), (5, 26), edit.new_text)
    editor.type(model, (4, 21), (4, 22), "2")
    [stale] = await editor.diagnostics(model, lambda d: d[0].data["stale"])
    assert "stale" in stale.message and stale.severity == types.DiagnosticSeverity.Information
    assert stale.range.start.line == 5
    assert await editor.actions(model, 5) == await editor.hints(model) == []

    editor.type(model, (5, 26), (5, 34), "")
    await editor.diagnostics(model, lambda d: not d[0].data["stale"])


async def test_the_hover_explains_a_finding_and_keeps_text_as_text(editor, project, record):
    record(project, SOURCES, findings=(FINDING,))
    editor.open(project / "model.py")
    hover = await editor.hover(project / "model.py", 3, 16)
    for part in ("backward pass", "the input is 0", "add a small `eps`"):
        assert part in hover
    assert r"\!\[x\](http\://a.invalid) \<b\>step\</b\>" in hover
    assert "the input is 0" not in await editor.hover(project / "model.py", 3, 5)


async def test_hints_and_their_tables(editor, project, record):
    model, broken = project / "model.py", Summary(None, None, None, None, 3, 1)
    leaves = (Leaf("['a|b']", "f32[2]", HEALTHY, HEALTHY), Leaf("['w']", "f32[4]", HEALTHY, broken))
    tree = replace(SQUARE, span=Span("model.py", 2, 9, 2, 10), type="dict[2]", leaves=leaves)
    wide = replace(SQUARE, span=SQRT, role="return", type=f"f32[{'1024,' * 8}3]", grad=broken)
    editor.open(model, MODEL)
    refreshes = editor.hint_refreshes
    record(project, SOURCES, values=(SQUARE, tree, wide))
    await editor.wait_until(lambda: editor.hint_refreshes > refreshes)
    assert (await editor.hints(model))[0].label == "f32[64,10] ∇ 3.1e-4"
    editor.configure({"inlayHints": {"show": "statistics"}})
    square, _, returned = await editor.hints(model)
    assert square.label == "f32[64,10] μ 0.02 ∇ 3.1e-4"
    assert len(returned.label) == 43 and returned.label.endswith("…] μ 0.02 ∇ ⚠ NaN")
    assert "| gradient | -1.5 | 2.5 | 0.02 | 3.1e-4 | 0 | 0 |" in square.tooltip.value.replace(
        "&ensp;", ""
    )
    assert (await editor.hover(model, 2, 6)).startswith(square.tooltip.value)
    table = (await editor.hover(model, 1, 9)).replace("&ensp;", "")
    assert table.index("| ∇ `['w']` | – | – | – | – | **3** | **1** |") < table.index(r"['a\|b']")
    assert len(await editor.hints(model, 2, 2)) == 1

    editor.configure({"inlayHints": {"enabled": False}})
    assert await editor.hints(model) == []
    editor.configure({})
    assert len(await editor.hints(model)) == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"version": 1, "id"', "cannot read"), (json.dumps({"version": 99}), "Upgrade jaxscope")],
)
async def test_an_unreadable_run_is_reported_once(editor, project, record, content, words):
    model = project / "model.py"
    record(project, SOURCES, findings=(FINDING,))
    editor.open(model)
    await editor.diagnostics(model)
    editor.client.messages.clear()
    (Store(project).runs_folder / "9.json").write_text(content)
    await editor.wait_until(lambda: editor.client.messages)
    refreshes = editor.hint_refreshes
    record(project, {"other.py": ""})
    await editor.wait_until(lambda: editor.hint_refreshes > refreshes)
    assert [words in shown.message for shown in editor.client.messages] == [True]
    assert editor.client.diagnostics[model.as_uri()]


@pytest.mark.parametrize(("encoding", "start"), [("utf-16", 13), ("utf-8", 16)])
async def test_positions_with_a_store_above_a_linked_workspace(
    start_editor, tmp_path, record, encoding, start
):
    finding = Finding("nan", "error", Span("app/m.py", 1, 12, 1, 18), "NaN")
    record(tmp_path / "real", {"app/m.py": "μ = f('🙂') + log(x)\n"}, findings=(finding,))
    (tmp_path / "link").symlink_to(tmp_path / "real/app")
    path = tmp_path / "link/m.py"
    async with start_editor(tmp_path / "link", encoding, trusted=False) as editor:
        [diagnostic] = await editor.diagnostics(path)
        assert corners(diagnostic.range) == (0, start, 0, start + 6)
        editor.open(path)
        assert await editor.hover(path, 0, start - 1) is None
        assert await editor.hover(path, 0, start)
