"""What each line of a file computes and saves, from a run's compiled programs or from a trace."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

from jaxscope.model.findings import Span
from jaxscope.model.programs import Flag, Profile, Program, Saved, Work
from jaxscope.model.spelling import spell_bytes, spell_flops
from jaxscope.server.explorer.hlo import hlo_of_program
from jaxscope.server.lsp.documents import Document
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.traces import Answer

Locate = Callable[[str, int], int | None]
"""From a line as it was traced to its number in the document now."""


@dataclass
class LineProfile:
    """One line in one program or trace."""

    work: list[Work] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    caveats: tuple[str, ...] = ()
    program: Program | None = None
    is_hypothetical: bool = False
    """The backward pass is the one that differentiating the function would give."""

    def __add__(self, other: "LineProfile") -> "LineProfile":
        return LineProfile(
            self.work + other.work,
            self.saved + other.saved,
            self.flags + other.flags,
            other.caveats,
            other.program,
            other.is_hypothetical,
        )

    def flops(self, backward: bool) -> int:
        return sum(work.flops for work in self.work if work.backward == backward)

    def bytes(self, backward: bool) -> int:
        return sum(work.bytes for work in self.work if work.backward == backward)

    def spell_cost(self, backward: bool) -> str:
        is_partial = any(work.is_partial for work in self.work if work.backward == backward)
        return (
            f"{spell_flops(self.flops(backward), is_partial)}, {spell_bytes(self.bytes(backward))}"
        )

    @property
    def saved_bytes(self) -> int:
        return sum(saved.bytes for saved in self.saved)

    @property
    def has_backward(self) -> bool:
        return any(work.backward for work in self.work)


def of_the_run(
    overlay: Overlay, document: Document
) -> tuple[StoredRun | None, list[dict[int, LineProfile]]]:
    """One table for each program that has lines of this file. Ask off the event loop."""
    if (stored := overlay.runs.current.get(document.path)) is None:
        return None, []

    @cache
    def locate(file: str, line: int) -> int | None:
        if stored.paths.get(file) != document.path or file not in stored.run.sources:
            return None
        span = document.follow(Span(file, line), stored.run.sources[file])
        return span and span.line

    tables = []
    for program in stored.run.programs:
        lines = program.profile
        table = _tabulate(lines, lines.work, lines.saved, locate)
        hlo = hlo_of_program(stored, program) if table and program.layout.devices > 1 else None
        for flag in hlo.collectives if hlo else ():
            if line := locate(flag.file, flag.line):
                table.setdefault(line, LineProfile()).flags.append(flag)
        for line_profile in table.values():
            line_profile.program = program
        tables += [table] if table else []
    return stored, tables


def of_a_trace(answer: Answer, locate: Locate) -> dict[int, LineProfile]:
    if answer.profile is None:
        return {}
    saved = (answer.gradient or answer.profile).saved
    table = _tabulate(answer.profile, both_passes(answer), saved, cache(locate))
    for line_profile in table.values():
        line_profile.is_hypothetical = answer.gradient is not None
    return table


def both_passes(answer: Answer) -> list[Work]:
    backward = [work for work in (answer.gradient or Profile()).work if work.backward]
    return [*(answer.profile or Profile()).work, *backward]


def heaviest(candidates: Iterable[LineProfile]) -> LineProfile:
    """The training step, as against the evaluation or the initialisation."""
    return max(candidates, key=lambda line: (line.has_backward, line.flops(backward=False)))


def _tabulate(
    profile: Profile, work: Iterable[Work], saved: Iterable[Saved], locate: Locate
) -> dict[int, LineProfile]:
    table: dict[int | None, LineProfile] = defaultdict(lambda: LineProfile(caveats=profile.caveats))
    for item in work:
        table[locate(item.file, item.line)].work.append(item)
    for kept in saved:
        table[locate(kept.file, kept.line)].saved.append(kept)
    for flag in profile.flags:
        table[locate(flag.file, flag.line)].flags.append(flag)
    return {line: line_profile for line, line_profile in table.items() if line is not None}
