"""Sparklines, the timeline's answer, and picking a step or a run."""

import json
import random
from dataclasses import replace

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from jaxscope.model.findings import Finding, Moment, Span
from jaxscope.model.packing import pack
from jaxscope.model.runs import Part
from jaxscope.model.timelines import Series, Timeline
from jaxscope.model.tracks import Track
from jaxscope.model.values import Summary, Value
from jaxscope.server.history.growth import find_growth, tied_for_first

MODEL = """def loss(w):
    logits = w * 2
    total = logits.sum()
    return total
"""
SOURCES = {"model.py": MODEL}
SPANS = {
    "w": Span("model.py", 1, 9, 1, 10),
    "logits": Span("model.py", 2, 4, 2, 10),
    "total": Span("model.py", 3, 4, 3, 9),
}
LATEST = Summary(7, 7, 7, 7, 0, 0)
VALUES = tuple(
    Value(span, name, "variable", "loss", "f32[]", LATEST, LATEST, call=999)
    for name, span in SPANS.items()
)
STEPS = tuple(range(10, 1001, 10))
FAULT = Finding("nan", "error", SPANS["total"], "it broke", moment=Moment("step", 800))

in_one_loop = pytest.mark.asyncio(loop_scope="module")


def timeline(curves, steps=STEPS, kind="f32[]"):
    """A name that starts with `∇` is a gradient, and a norm of None is a NaN."""
    series = [
        Series(
            SPANS[name.lstrip("∇")], name.lstrip("∇"), "loss", kind, "", "∇" in name, "w" in name
        )
        for name in curves
    ]
    rows = [
        [[1, 0] if (n := curve(t)) is None else [0, 0, n, n, n, n] for t in steps]
        for curve in curves.values()
    ]
    return Timeline("step", tuple(steps), tuple(series), pack(json.dumps(rows)))


def climbing(start):
    return lambda t: None if t >= 800 else 1.05 ** max(t - start, 0)


DIVERGING = timeline({"total": climbing(600), "logits": climbing(500), "∇w": lambda t: t / 100})


async def show_run(editor, *arguments):
    await editor.execute(types.Command("", "jaxscope.showRun", arguments=[]), *arguments)


async def labels(editor, path):
    return {hint.position.line + 1: hint.label for hint in await editor.hints(path)}


@in_one_loop
async def test_a_hover_has_a_sparkline_that_ends_at_the_fault(editor, project, record):
    record(project, SOURCES, values=VALUES, timelines=(DIVERGING,))
    editor.open(model := project / "model.py")
    hover = await editor.hover_on(model, "logits")
    assert "`▁▁▁▁▁▁▁▁▁▁▁▁▁▁▁▂▂▃▄▅▆▆▇█×` norm 1 → NaN, calls 10–800, log scale" in hover
    assert "command:" not in hover
    [hint, *_] = await editor.hints(model)
    assert "`▁▁▂▂▂▂▃▃▃▄▄▄▅▅▅▆▆▆▆▇▇▇██` gradient 0.1 → 10, calls 10–1,000" in hint.tooltip.value


@in_one_loop
async def test_the_timeline_names_the_line_that_grew_first(editor, project, record):
    run = record(project, SOURCES, values=VALUES, timelines=(DIVERGING,), findings=(FAULT,))
    editor.open(model := project / "model.py", "\n" + MODEL)
    reply = await editor.ask("timeline", model)
    assert (reply.run, reply.functions) == (run.id, ["step"])
    assert (reply.plot.finding.step, reply.plot.finding.line) == (800, 3)
    growth = reply.plot.growth
    assert (
        growth.verdict == "model.py:2 started to grow first, between steps 520 and 530: `logits`."
    )
    assert [(line.line, line.step) for line in growth.lines] == [(2, 530), (3, 630)]
    assert "need not be the cause" in growth.caveat
    assert [s.samples[9][0] for s in reply.plot.series if s.isGradient and s.isShown] == [1]


@in_one_loop
async def test_a_curve_breaks_off_where_an_element_overflows(editor, project, record):
    rows = [[[0, 0, 9, 1, 9, 5], [0, 1, 1, 1, 1, 1]], [[0, 1, 2, 2, 2, 2], [0, 1, 3, 3, 3, 3]]]
    two = timeline({"total": float, "logits": float}, steps=(1, 2))
    record(project, SOURCES, timelines=(replace(two, numbers=pack(json.dumps(rows))),))
    editor.open(model := project / "model.py")
    series = (await editor.ask("timeline", model)).plot.series
    # The second has a mask from the start.
    assert [[sample[0] for sample in each.samples] for each in series] == [[9, None], [2, 3]]


@in_one_loop
async def test_a_picked_step_shows_in_hints_until_the_next_run(editor, project, record):
    run = record(project, SOURCES, values=VALUES, timelines=(DIVERGING,))
    editor.open(model := project / "model.py")
    assert (await labels(editor, model))[1] == "f32[] ∇ 7"
    refreshes = editor.hint_refreshes
    await show_run(editor, run.id, 251)
    assert await labels(editor, model) == {1: "f32[] ∇ 2.5", 2: "f32[]", 3: "f32[]"}
    assert "call 250" in await editor.hover_on(model, "logits")
    assert editor.hint_refreshes > refreshes
    await show_run(editor, run.id, 900)
    assert (await labels(editor, model))[2] == "f32[] ⚠ NaN"
    record(project, SOURCES, values=VALUES, timelines=(DIVERGING,), findings=(FAULT,))
    await editor.diagnostics(model)
    assert (await labels(editor, model))[1] == "f32[] ∇ 7"


@in_one_loop
async def test_switching_runs_switches_markers_and_hints(editor, project, record):
    older = record(project, SOURCES, values=VALUES[:1], findings=(FAULT,), command=("a.py",))
    record(project, SOURCES, values=VALUES)
    editor.open(model := project / "model.py")
    assert len(await labels(editor, model)) == 3
    await show_run(editor, older.id)
    assert [d.message for d in await editor.diagnostics(model)] == ["it broke"]
    assert len(await labels(editor, model)) == 1
    reply = await editor.ask("timeline", model)
    assert (reply.run, reply.plot) == (older.id, None)
    assert (reply.runs[1].command, reply.runs[1].outcome) == ("a.py", "1 error, unfinished")
    await show_run(editor, None)
    await editor.diagnostics(model, lambda found: not found)
    for wrong in (["gone"], [older.id, "ten"], [older.id, 10, -1]):
        with pytest.raises(JsonRpcException, match=r"no run 'gone'|expected a run's id"):
            await show_run(editor, *wrong)


@pytest.mark.asyncio
async def test_a_client_with_no_views_is_asked_which_run(start_editor, tmp_path, record):
    record(tmp_path, SOURCES, findings=(FAULT,), command=("old.py",))
    record(tmp_path, SOURCES)
    async with start_editor(tmp_path, trusted=False) as editor:

        @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
        def answer(params):
            return next(action for action in params.actions if "old.py" in action.title)

        editor.open(tmp_path / "model.py")
        await show_run(editor)
        assert await editor.diagnostics(tmp_path / "model.py")


@in_one_loop
async def test_the_processes_of_a_job_are_one_run(editor, project, record):
    first = record(project, SOURCES, id="9" * 20 + "-1", part=Part("9" * 20 + "-1", 0, 2))
    record(project, SOURCES, id="9" * 20 + "-2", part=Part(first.id, 1, 2), findings=(FAULT,))
    editor.open(model := project / "model.py")
    assert "found in process 1" in await editor.hover_on(model, "total")
    runs = (await editor.ask("timeline", model)).runs
    assert [run.id for run in runs if run.id.startswith("9")] == [first.id]


@in_one_loop
@pytest.mark.parametrize(
    "damage",
    [{"numbers": "?"}, {"numbers": pack("[[7]]")}, {"steps": STEPS[::-1]}, {"steps": ()}],
)
async def test_a_damaged_timeline_leaves_the_rest_of_its_run(editor, project, record, damage):
    record(project, SOURCES, values=VALUES, timelines=(replace(DIVERGING, **damage),))
    editor.open(model := project / "model.py")
    assert "call 999" in await editor.hover_on(model, "logits")
    assert (await editor.ask("timeline", model)).plot is None


def grown(curves, fault=None, **options):
    return find_growth(Track(timeline(curves, **options)), fault)


def test_lines_that_start_between_the_same_samples_are_tied():
    found = grown({"total": climbing(503), "logits": climbing(502), "∇w": climbing(600)}, 800)
    assert [growth.series.name for growth in tied_for_first(found)] == ["total", "logits"]


def test_an_array_with_two_names_is_one_line():
    found = grown({"total": climbing(500), "∇w": climbing(500)}, 800)
    assert [growth.series.name for growth in found] == ["w"]


def test_healthy_curves_are_not_growth():
    noise = random.Random(0)
    steps = (*range(1, 32), *range(32, 3000, 40))
    for fault in (None, 3000):
        for curve in (
            lambda t: t,  # a running sum
            lambda t: (t - 1) ** 2,  # a bias, under a warm-up
            lambda t: min(1.5**t if t < 30 else 1e9, 1000),  # logits from a tiny start
            lambda t: 1 / t,
            lambda t: 0,
            *[lambda t: abs(noise.gauss(0, 1))] * 50,  # a scalar's gradient
        ):
            assert not grown({"total": curve}, fault, steps=steps)
    assert not grown({"total": lambda t: 1.02**t}, kind="i32[]")
    assert not grown({"total": lambda t: 1000 if t == 1000 else 1})


def test_slow_growth_counts_with_no_fault_and_an_early_rise_is_not_its_start():
    [slow] = grown({"total": lambda t: 1.01 ** max(t - 300, 0)})
    assert (slow.after, slow.by) == (430, 440)
    [late] = grown({"total": lambda t: min(t**3, 1e5) * 1.2 ** max(t - 900, 0)})
    assert (late.after, late.by) == (900, 910)
