"""One run from the records of a program and of its child processes."""

from collections.abc import Sequence
from dataclasses import replace

from jaxscope.model.findings import SEVERITIES, Finding, Span
from jaxscope.model.jobs import merge_parts
from jaxscope.model.merging import merge_runs, mistake_of
from jaxscope.model.runs import Run


def merge_family(runs: Sequence[Run]) -> Run | None:
    """None if only children are left."""
    parents, children = [r for r in runs if not r.parent], [r for r in runs if r.parent]
    return with_children(merge_parts(parents), children) if parents else None


def with_children(whole: Run, children: Sequence[Run]) -> Run:
    if not children:
        return whole
    jobs: dict[str, list[Run]] = {}
    for child in sorted(children, key=lambda child: child.id):
        jobs.setdefault(child.part.job if child.part else child.id, []).append(child)
    accounts = [merge_parts(parts) for parts in jobs.values()]
    findings = (*_merge_findings(whole, accounts), *_unfinished(whole, children))
    for account in accounts:
        timelines = whole.timelines or account.timelines
        whole = replace(merge_runs(whole, account), timelines=timelines)
    return replace(
        whole,
        findings=tuple(sorted(findings, key=_gravity)),
        children=sum(bool(child.jax) for child in children),
    )


def _gravity(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _merge_findings(parent: Run, children: list[Run]) -> list[Finding]:
    alike: dict[object, list[tuple[Run, Finding]]] = {}
    for run in (parent, *children):
        for finding in run.findings:
            alike.setdefault(mistake_of(finding), []).append((run, finding))
    merged = []
    for group in alike.values():
        finding = min((finding for _, finding in group), key=_gravity)
        if finding.code != "unchecked":
            finding = replace(finding, count=sum(finding.count for _, finding in group))
        # A record without a version of JAX only says that a child was not watched.
        if count := len({run.id for run, _ in group if run is not parent and run.jax}):
            note = f"{'also ' * (group[0][0] is parent)}found in {_spell(count)}"
            finding = replace(finding, notes=(*finding.notes, note))
        merged.append(finding)
    return merged


def _unfinished(parent: Run, children: Sequence[Run]) -> list[Finding]:
    count = sum(child.status == "running" for child in children)
    if not count or parent.status == "running":
        return []
    message = (
        f"the last calls of {_spell(count)} are unchecked: "
        f"{'it was' if count == 1 else 'they were'} killed, or still running"
    )
    advice = "let children end by themselves or by SIGTERM, and wait for them"
    return [Finding("unchecked", "warning", Span(parent.script or "", 1), message, help=advice)]


def _spell(count: int) -> str:
    return "a child process" if count == 1 else f"{count:,} child processes"
