"""One run as read from a store, with its files' paths resolved."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxscope.model.findings import Pass
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError
from jaxscope.model.tracks import Track
from jaxscope.model.values import layer_names

LinePass = tuple[str, int, Pass]
"""A file, a line, and a pass in which it ran."""


@dataclass(frozen=True, eq=False)
class StoredRun:
    root: Path
    run: Run

    @property
    def key(self) -> str:
        """The same for all the processes of a job."""
        return self.run.part.job if self.run.part else self.run.id

    @cached_property
    def tracks(self) -> list[Track]:
        return [track for track in self.all_tracks if len(track.steps) > 1]

    @cached_property
    def all_tracks(self) -> list[Track]:
        """One of a single step is there for its parameters."""
        return [Track(timeline) for timeline in self.run.timelines]

    @cached_property
    def layers(self) -> list[str]:
        """The names by which one can be picked. Bare indices count only if there are no others."""
        labels = ([each.label for each in value.instances] for value in self.run.values)
        names = dict.fromkeys(name for each in labels for name in layer_names(each))
        return [name for name in names if not name[:1].isdigit()] or list(names)

    @cached_property
    def paths(self) -> dict[str, Path]:
        """Each file that the run names, by its spelling in the run."""
        findings = self.run.findings
        spans = [item.span for item in (*findings, *self.run.values)]
        spans += [stop.span for value in self.run.values for stop in value.stops]
        spans += [series.span for timeline in self.run.timelines for series in timeline.series]
        spans += [related.span for finding in findings for related in finding.related]
        spans += [frame.span for finding in findings for frame in finding.stack]
        spans += [edit.span for finding in findings if finding.fix for edit in finding.fix.edits]
        files = {*self.run.sources, *(item.file for item in (*spans, *self.run.signatures))}
        if step := self.run.step:
            files |= {item.file for item in (*self.run.lines, *step.stacks)}
            files |= {item.span.file for item in (*step.savings, *self.run.compiled)}
        for program in self.run.programs:
            files |= {work.file for work in program.profile.work} | {program.file or ""} - {""}
        return {file: (self.root / file).resolve() for file in files}

    @cached_property
    def files(self) -> dict[Path, str]:
        """The run's spelling of each file that it ran or blames."""
        blamed = (finding.span.file for finding in self.run.findings)
        return {self.paths[file]: file for file in (*self.run.sources, *blamed)}

    @cached_property
    def executed(self) -> set[LinePass]:
        found: set[LinePass] = set()
        for work in (work for program in self.run.programs for work in program.profile.work):
            found.add((work.file, work.line, "backward" if work.backward else "forward"))
            if "jvp(" in work.stack:
                found.add((work.file, work.line, "tangent"))
        for value in self.run.values:
            passes: tuple[Pass, ...] = ("forward", "backward") if value.grad else ("forward",)
            found |= {(value.span.file, value.span.line, pass_) for pass_ in passes}
        return found


def read_run(store: Store, path: Path) -> StoredRun:
    stored = StoredRun(store.root, store.read(path))
    try:
        _ = stored.paths
    except (OSError, ValueError, RuntimeError) as error:
        raise StoreError(f"cannot read {path}: {error}. Run the program again.") from None
    return stored
