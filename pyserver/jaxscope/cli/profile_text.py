"""A profile as ranked tables."""

import re
from collections import defaultdict
from collections.abc import Iterator

from jaxscope.cli.tables import Table
from jaxscope.cli.terminal import printable
from jaxscope.model.profiles import LineCost, Step
from jaxscope.model.runs import Run
from jaxscope.model.spelling import spell_bytes, spell_count, spell_seconds

_MAX_LINES, _MAX_HOLDERS, _MAX_LAYERS, _MAX_FUNCTIONS, _MAX_SOURCE = 12, 6, 12, 5, 48
_LEAST_SHARE, _TELLING_SHARE = 0.005, 0.05


def profile_text(run: Run, step: Step) -> str:
    tables = [
        _time(run, step),
        _layers(run, step),
        _changes(run, step),
        _memory(run, step),
        _compiles(run),
    ]
    remarks = [f"note: {note}" for note in step.notes] + [
        f"help: {text}" for text in _advice(run, step)
    ]
    last = f"jaxscope: {step.spell()}; measured over {spell_count(step.count, 'step')}"
    blocks = [table.text() for table in tables if table.rows]
    return "\n" + "\n\n".join([*blocks, "\n".join(map(printable, [*remarks, last]))])


def _time(run: Run, step: Step) -> Table:
    shown = [each for each in run.lines[:_MAX_LINES] if each.seconds > _LEAST_SHARE * step.seconds]
    parts = {
        "forward": "forward",
        "backward": "backward",
        "recomputed": "recomputed",
        "idle": "waiting",
    }
    parts = {
        title: name
        for title, name in parts.items()
        if any(_seconds(getattr(e, name), step) for e in shown)
    }
    rows = [
        [
            f"{each.seconds / step.seconds:.0%}",
            spell_seconds(each.seconds) + ("*" if each.shared > each.seconds / 2 else " "),
            *(_seconds(getattr(each, name), step) for name in parts.values()),
            *_source(run, each),
        ]
        for each in shown
    ]
    is_starred = any(row[1].endswith("*") for row in rows)
    notes = [
        "* is mostly a share of fusions with other lines, split by elements computed"
    ] * is_starred
    return Table(
        "Time in each step",
        ["share", "time ", *parts, "line", ""],
        ">" * (2 + len(parts)) + "<<",
        rows,
        notes,
    )


def _layers(run: Run, step: Step) -> Table:
    totals: dict[str, float] = defaultdict(float)
    for each in run.lines:
        for name, seconds in each.layers.items():
            totals[found[0] if (found := re.match(r".*?\d[\]']*|[^./]+", name)) else name] += (
                seconds
            )
    rows = [
        [f"{seconds / step.seconds:.0%}", spell_seconds(seconds), name]
        for name, seconds in sorted(totals.items(), key=lambda item: -item[1])[:_MAX_LAYERS]
        if seconds > _LEAST_SHARE * step.seconds
    ]
    return Table("By layer", ["share", "time", "layer"], ">><", rows if len(rows) > 1 else [])


def _changes(run: Run, step: Step) -> Table:
    ranked = sorted(run.lines, key=lambda each: -abs(each.seconds - (each.seconds_before or 0)))
    changes = ((each.spell_change(step.seconds), each) for each in ranked[:_MAX_LINES])
    rows = [[change, *_source(run, each)] for change, each in changes if change]
    return Table("Since the last profile", ["change", "line", ""], "><<", rows)


def _memory(run: Run, step: Step) -> Table:
    ranked = sorted(run.lines, key=lambda each: -each.peak_bytes)[:_MAX_HOLDERS]
    rows = [
        [
            f"{each.peak_bytes / step.peak_bytes:.0%}",
            spell_bytes(each.peak_bytes),
            f"{each.file}:{each.line}",
            each.holders[0].spell(),
        ]
        for each in ranked
        if each.holders and step.peak_bytes and each.peak_bytes > _LEAST_SHARE * step.peak_bytes
    ]
    return Table("Memory at the peak", ["share", "size", "line", "the largest"], ">><<", rows)


def _compiles(run: Run) -> Table:
    rows = [
        [
            spell_seconds(c.seconds),
            f"{c.compilations:,}",
            c.function,
            f"{c.span.file}:{c.span.line}",
        ]
        for c in sorted(run.compiled, key=lambda each: -each.seconds)[:_MAX_FUNCTIONS]
    ]
    return Table("Compiling", ["time", "times", "function", ""], ">><<", rows)


def _advice(run: Run, step: Step) -> Iterator[str]:
    for each in (each for each in run.lines if each.waiting > _TELLING_SHARE * step.seconds):
        yield f"{each.file}:{each.line}: {each.spell_advice()}"
    for saving in step.savings:
        yield f"{saving.span.file}:{saving.span.line}: {saving.spell()}"


def _seconds(seconds: float, step: Step) -> str:
    return spell_seconds(seconds) if seconds > step.seconds / 1000 else ""


def _source(run: Run, cost: LineCost) -> list[str]:
    text = "".join(run.sources.get(cost.file, "").split("\n")[cost.line - 1 : cost.line]).strip()
    return [
        f"{cost.file}:{cost.line}",
        text if len(text) <= _MAX_SOURCE else text[: _MAX_SOURCE - 1] + "…",
    ]
