"""The edits that have no array of their own: those that show elsewhere, or took no effect."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxscope.engine.capture.restoring import Restorer
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.source import changes
from jaxscope.source.edits import follow, split_lines

_FEW = 3
_DEFINED = re.compile(r"(?:def |class |(?:from \S+ )?import (?:\S+ as )?|\w+\.)?(\w+)")


class Edited(NamedTuple):
    span: Span
    """Where it is now."""
    old_text: str


def edited_lines(files: Iterable[str], then: Project, now: Project) -> list[Edited]:
    """Those that were changed or taken away, but for comments."""
    found = []
    for file in files:
        old, new = then.text(file), now.text(file)
        for number, line in enumerate(split_lines(old) if old != new else (), 1):
            current = follow(Span(file, number), old, new)
            if current.stale and line.partition("#")[0].strip():
                found.append(Edited(current.span, line.strip()))
    return found


def likely_causes(line: str, edits: Sequence[Edited]) -> Sequence[Edited]:
    """An edit to a constant or an optimiser has no array of its own, and shows where it is used."""
    words = set(re.findall(r"\w+", line))
    named = [e for e in edits if (name := _DEFINED.match(e.old_text)) and name[1] in words]
    return edits if len(edits) <= _FEW and not named else named[:_FEW]


def idle_edits(then: tuple[Project, Restorer], now: tuple[Project, Restorer]) -> list[Span]:
    """Those that neither side ran, as one to the data or to the optimiser in an argument."""
    sides, files = (then, now), now[1].capture.sources
    old, new = ({file: project.text(file) for file in files} for project, _ in sides)
    ran_then, ran_now = ({Span(s.file, s.line) for s in r.account.marks.ran()} for _, r in sides)
    found = []
    for change in changes.compare(old, new).changes:
        unit, file = change.unit, change.unit.span.file
        before = after = Span(file, unit.span.line)
        if change.is_removal:
            after = Span(file, follow(before, old[file], new[file]).span.line)
        else:
            before = Span(file, follow(after, new[file], old[file]).span.line)
        # The saved instances keep the fields that they had.
        is_saved = unit.kind == "field" and unit.owner[-1] in now[1].classes
        has_run = (before in ran_then or after in ran_now) and not is_saved
        if not (has_run or change.is_in_new_helper or unit.kind in ("import", "output")):
            found.append(after)
    return list(dict.fromkeys(found))
