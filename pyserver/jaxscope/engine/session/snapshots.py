"""Filling in a `Run` from what has been seen so far."""

from dataclasses import replace

from jaxscope.engine import guard
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Frame, Related, Span
from jaxscope.model.runs import Run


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


def unchecked(span: Span, gaps: list[str], notices: list[str]) -> list[Finding]:
    failures = [f"{what} failed ({why})" for what, why in guard.failures.items()]
    return [
        *(Finding("unchecked", "warning", span, text) for text in (*gaps, *failures)),
        *(Finding("unchecked", "info", span, text) for text in notices),
    ]
