"""One account of a program that was watched in pieces, as tests and cells are."""

from collections.abc import Iterable
from dataclasses import replace

from jaxscope.model.findings import SEVERITIES, Finding
from jaxscope.model.runs import Run
from jaxscope.model.values import Value


def mistake_of(finding: Finding) -> tuple[str, str, int, str]:
    """Equal for findings of one mistake."""
    kind = "nan" if finding.code == "inf" else finding.code
    reason = finding.message if kind == "unchecked" else ""
    return kind, finding.span.file, finding.span.line, reason


def merge_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The first of the gravest accounts of each mistake, with all of them counted."""
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)):
        first = merged.get(key := mistake_of(finding))
        # One without a place is about the process, and not about calls.
        repeats = finding.count if finding.span.file else 0
        merged[key] = replace(first, count=first.count + repeats) if first else finding
    return tuple(merged.values())


def merge_runs(whole: Run, part: Run) -> Run:
    """`whole`, with what `part` saw besides."""
    values = {(v.span, v.name): v for v in sorted((*whole.values, *part.values), key=_interest)}
    signatures = [s for s in part.signatures if s not in whole.signatures]
    compiled = {(program.name, program.file, program.line) for program in whole.programs}
    programs = [p for p in part.programs if (p.name, p.file, p.line) not in compiled]
    return replace(
        whole,
        jax=whole.jax or part.jax,
        calls=whole.calls + part.calls,
        children=whole.children + part.children,
        findings=merge_findings((*whole.findings, *part.findings)),
        values=tuple(sorted(values.values(), key=lambda v: (v.span.file, v.span.line))),
        signatures=(*whole.signatures, *signatures),
        deferred={**part.deferred, **whole.deferred},
        sources={**whole.sources, **part.sources},
        programs=(*whole.programs, *programs),
        compiled=tuple({c.span: c for c in (*part.compiled, *whole.compiled)}.values()),
    )


def _interest(value: Value) -> tuple[bool, bool]:
    summaries = (summary for summary in (value.value, value.grad) if summary)
    return any(summary.nan or summary.inf for summary in summaries), value.grad is not None
