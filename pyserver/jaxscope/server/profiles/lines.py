"""A line's measured time and memory, as a hint and in its hover."""

from collections.abc import Iterator
from dataclasses import dataclass

from lsprotocol import types

from jaxscope.model.findings import Span
from jaxscope.model.profiles import LineCost, Saving, Step
from jaxscope.model.spelling import spell_bytes, spell_seconds
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored_run import StoredRun

SHOW_FLAME_GRAPH = "jaxscope.showFlameGraph"
_LEAST_SHARE, _TELLING_SHARE, _MAX_LAYERS = 0.01, 0.05, 8


@dataclass(frozen=True)
class Measured:
    step: Step
    cost: LineCost
    savings: tuple[Saving, ...]
    compile_seconds: float

    @property
    def share(self) -> float:
        return self.cost.seconds / self.step.seconds if self.step.seconds else 0.0

    def label(self) -> str:
        """Empty for a line that hardly counts."""
        cost, step = self.cost, self.step
        idle = " idle" * (cost.waiting > cost.seconds / 2)
        parts = [
            f"{spell_seconds(cost.seconds)}{idle}, {self.share:.0%}" * (self.share >= _LEAST_SHARE),
            cost.spell_change(step.seconds),
            f"holds {spell_bytes(cost.peak_bytes)}"
            * (cost.peak_bytes > 2 * _LEAST_SHARE * step.peak_bytes),
            *(saving.spell_briefly() for saving in self.savings),
        ]
        return " · ".join(filter(None, parts))

    def paragraphs(self) -> Iterator[str]:
        cost, step = self.cost, self.step
        if cost.seconds:
            change = cost.spell_change(step.seconds)
            share = f"{self.share:.0%}" if self.share >= _LEAST_SHARE else "under 1%"
            parts = ", ".join(cost.spell_parts())
            yield markdown.lines(
                f"**{spell_seconds(cost.seconds)}**, {share} of the step: {parts}.",
                change and f"That is {change} than in the profile before.",
                f"{spell_seconds(cost.shared)} of it is a share of fusions with other lines, "
                "split by the elements that each computes." * (cost.shared > cost.seconds / 100),
                f"Here {cost.spell_advice()}." * (cost.waiting > _TELLING_SHARE * step.seconds),
            )
        if len(cost.layers) > 1:
            slowest = sorted(cost.layers, key=cost.layers.__getitem__)[-_MAX_LAYERS:]
            rows = [
                [markdown.code(n), spell_seconds(s)] for n, s in cost.layers.items() if n in slowest
            ]
            title = (
                "layer"
                if len(rows) == len(cost.layers)
                else f"slowest of {len(cost.layers)} layers"
            )
            yield markdown.table([title, "time"], rows)
        if cost.holders:
            yield f"**{spell_bytes(cost.peak_bytes)}** at the peak:"
            yield "\n".join(f"- {markdown.prose(holder.spell())}" for holder in cost.holders)
        for saving in self.savings:
            yield markdown.prose(f"Compiled to find out: {saving.spell()}.")
        if self.compile_seconds:
            yield f"Compiling it took {spell_seconds(self.compile_seconds)}."


def by_line(stored: StoredRun | None, document: Document) -> dict[int, Measured]:
    """A line that has been edited since has none."""
    if stored is None or (step := stored.run.step) is None:
        return {}
    file, run = stored.files[document.path], stored.run
    costs = {each.line: each for each in run.lines if each.file == file}
    compiled = {each.span.line: each.seconds for each in run.compiled if each.span.file == file}
    savings = [each for each in step.savings if each.span.file == file]
    found = {}
    for line in {*costs, *compiled, *(each.span.line for each in savings)}:
        if span := document.follow(Span(file, line), run.sources.get(file, "")):
            own = tuple(each for each in savings if each.span.line == line)
            cost = costs.get(line) or LineCost(file, line)
            found[span.line] = Measured(step, cost, own, compiled.get(line, 0.0))
    return found


def shown(runs: Runs, document: Document) -> dict[int, Measured]:
    """Hints and heat give way to a later run of the file. The hover keeps the numbers."""
    stored, run = runs.profile_of(document.path), runs.current.get(document.path)
    return {} if stored and run and run.key > stored.key else by_line(stored, document)


def hints(measured: dict[int, Measured], document: Document) -> Iterator[types.InlayHint]:
    for line, each in sorted(measured.items()):
        if label := each.label():
            end = document.position(line, len(document.line(line).rstrip()))
            tooltip = markdown.markup(*each.paragraphs())
            yield types.InlayHint(end, label, tooltip=tooltip, padding_left=True)


def section(runs: Runs, document: Document, line: int, has_views: bool) -> str | None:
    measured = by_line(runs.profile_of(document.path), document).get(line)
    if measured is None or not (paragraphs := list(measured.paragraphs())):
        return None
    source = markdown.prose(f"In the latest profile, {measured.step.spell()}.")
    link = markdown.command("Flame graph", SHOW_FLAME_GRAPH) if has_views else None
    return markdown.markup(*paragraphs, markdown.lines(source, link)).value
