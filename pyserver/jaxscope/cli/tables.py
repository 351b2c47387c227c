"""A run's statistics as tables, for a terminal, a notebook or a spreadsheet."""

import csv
import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxscope.cli.terminal import printable, text_width
from jaxscope.model import history
from jaxscope.model.bars import depth_bars
from jaxscope.model.runs import Run
from jaxscope.model.spelling import spell_number, spell_share
from jaxscope.model.tracks import Parameter, Track, training_sample
from jaxscope.model.values import Instance, Summary, Value

_MAX_LISTED_INSTANCES, _BARS = 16, 24
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    alignment: str
    """`<` or `>` for each column."""
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [list(map(printable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(text_width, column)) for column in zip(*rows)]
        lines = (
            "  ".join(
                format(cell, f"{side}{width - text_width(cell) + len(cell)}")
                for cell, side, width in zip(row, self.alignment, widths)
            ).rstrip()
            for row in rows
        )
        notes = (printable(f"note: {note}") for note in self.notes)
        return "\n".join([printable(self.title), *lines, *notes])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ("left" if side == "<" else "right" for side in self.alignment)
            styled = (
                f'<{tag} style="text-align:{side};white-space:pre">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides)
            )
            return f"<tr>{''.join(styled)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b><table>'
            f"<thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )


def of_values(run: Run, only: str = "") -> list[Table]:
    """One for each function, or for those of that name."""
    tracks, by_function = list(map(Track, run.timelines)), dict[str, list[Value]]()
    for value in (v for v in run.values if only in ("", *v.function.split("."), v.function)):
        when = f", call {value.call:,}" if value.call else ""
        if sample := training_sample(tracks, run.findings, value):
            track, index = sample
            value = track.at(value, index) or value
            when = f", iteration {track.steps[index]:,} of {track.function}"
        by_function.setdefault(f"{value.function} in {value.span.file}{when}", []).append(value)
    header = "line", "name", "type", "min", "max", "mean", "norm", "∇ norm", ""
    return [
        Table(
            title,
            header,
            "><<>>>>><",
            [row for value in own for row in _rows_of(value)],
            [f"{value.name}: {note}" for value in own for note in _notes_on(value)],
        )
        for title, own in by_function.items()
    ]


def _notes_on(value: Value) -> list[str]:
    stops = [stop.spell(f"line {stop.span.line} of {stop.span.file}") for stop in value.stops]
    return [value.note, *stops] if value.note else stops


def of_parameters(run: Run) -> list[Table]:
    """For each timeline that has any."""
    header = "parameter", "type", "norm", "∇ norm", "update/norm", "zeros", "∇ zeros"
    tables = []
    for track in (track for track in map(Track, run.timelines) if track.parameters):
        rows, index = [], track.telling_sample(run.findings)
        for parameter in _by_layer(track.parameters):
            last = [row[index] for row in parameter.rows]
            numbers = ("not finite" if n == math.inf else _spell(n) for n in last[:3])
            shares = ("" if n is None else spell_share(n) for n in last[3:])
            rows.append([parameter.name, parameter.type, *numbers, *shares])
        title = f"parameters at {track.unit} {track.steps[index]:,} of {track.function}"
        tables.append(Table(title, header, "<<>>>>>", rows))
    return tables


def of_history(run: Run, name: str) -> list[Table]:
    """One for each variable of that name."""
    by_variable: dict[tuple[str, str, int], list[list[str]]] = {}
    for each in (record for record in history.records(run) if record["name"] == name):
        numbers = each["min"], each["max"], each["mean"], each["norm"], each["grad_norm"]
        row = [f"{each['step']:,}", each["instance"], *map(_spell, numbers)]
        by_variable.setdefault((each["function"], each["file"], each["line"]), []).append(row)
    header = "step", "instance", "min", "max", "mean", "norm", "∇ norm"
    return [
        Table(f"{name} at {file}:{line}, over the steps of {function}", header, "><>>>>>", rows)
        for (function, file, line), rows in by_variable.items()
    ]


def write_history(run: Run, path: Path) -> None:
    """Raises `OSError`."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(history.Record.__annotations__)
        writer.writerows(map(_as_text, record.values()) for record in history.records(run))


def _by_layer(parameters: list[Parameter]) -> list[Parameter]:
    """In the order of a tree, as a stack's arrays come one after another with all their layers."""
    starts = (each.keys[:end] for each in parameters for end in range(len(each.keys) + 1))
    rank = {keys: number for number, keys in enumerate(dict.fromkeys(starts))}
    return sorted(parameters, key=lambda p: [rank[p.keys[: n + 1]] for n in range(len(p.keys))])


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that looks like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _rows_of(value: Value) -> Iterator[list[str]]:
    instances, has_gradient = value.instances, value.grad is not None
    chart = depth_bars(instances, has_gradient, _BARS) if instances else ""
    more = f"{chart} {len(instances)} pooled" if instances else ""
    yield [str(value.span.line), value.name, value.type, *_numbers(value, more)]
    if len(instances) > _MAX_LISTED_INSTANCES:
        instances = value.extremes(2)
    for each in instances:
        yield ["", f"  {each.label}", each.type * (each.type != value.type), *_numbers(each, "")]


def _numbers(item: Value | Instance, more: str) -> list[str]:
    s = item.value
    numbers = (s.min, s.max, s.mean, s.norm) if s else (None,) * 4
    remarks = more, _faults(item.value, ""), _faults(item.grad, " in ∇")
    return [
        *map(_spell, (*numbers, item.grad and item.grad.norm)),
        ", ".join(filter(None, remarks)),
    ]


def _faults(summary: Summary | None, where: str) -> str:
    counts = ((summary.nan, "NaN"), (summary.inf, "inf")) if summary else ()
    return ", ".join(f"{count:,} {kind}{where}" for count, kind in counts if count)


def _spell(number: float | None) -> str:
    return "" if number is None else spell_number(number, 3)
