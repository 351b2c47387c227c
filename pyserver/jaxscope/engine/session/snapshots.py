"""Filling in a `Run` from what has been seen so far."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxscope.engine import guard
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Frame, Related, Span
from jaxscope.model.runs import Run

if TYPE_CHECKING:
    from jaxscope.engine.watch.watcher import Watcher


def with_results(run: Run, watcher: "Watcher") -> Run:
    return replace(
        run,
        calls=watcher.ledger.serial,
        values=tuple(watcher.board.values()),
        signatures=watcher.signatures(),
        programs=watcher.programs.listed(),
        compiled=watcher.border.retraces.listed(),
        timelines=watcher.samples.chronicle.timelines.listed(),
    )


def with_sources(run: Run, project: Project, script: str | None) -> Run:
    spans = [item.span for finding in run.findings for item in _places(finding)]
    spans += [item.span for item in (*run.values, *run.compiled)]
    files = {item.file for item in (*spans, *run.signatures)} | {script}
    files |= {work.file for program in run.programs for work in program.profile.work}
    # A file with nothing to show is listed too, since that may clear its earlier markers.
    files |= project.loaded_files()
    mine = (file for file in files if file and project.owner(str(project.root / file)) == "user")
    return replace(run, sources={file: project.text(file) for file in sorted(mine)})


def _places(finding: Finding) -> tuple[Finding | Related | Frame, ...]:
    return finding, *finding.related, *finding.stack


def unchecked(span: Span, gaps: list[str], watcher: "Watcher | None") -> list[Finding]:
    failures = [f"{what} failed ({why})" for what, why in guard.failures.items()]
    return [
        *(
            Finding("unchecked", "warning", span, text)
            for text in (*gaps, *(watcher.gaps if watcher else ()), *failures)
        ),
        *(Finding("unchecked", "info", span, text) for text in _notices(watcher)),
    ]


def _notices(watcher: "Watcher | None") -> list[str]:
    if watcher is None:
        return []
    failures = watcher.samples.failures
    notices = [f"`{name}` has no statistics: {why}" for name, why in failures.items()]
    notices += [
        f"`{name}` may have a NaN that no result shows: {why}"
        for name, why in watcher.sinks.skipped.items()
    ]
    if reason := watcher.samples.skipped:
        notices.append(
            f"the last calls have no statistics, and their gradients' sizes are unchecked: {reason}"
        )
    if count := watcher.faults.presumed_benign:
        notices.append(
            f"{count} non-finite results were taken for masks, "
            "as earlier ones from the same places were"
        )
    return notices
