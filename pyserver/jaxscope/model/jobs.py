"""One run from the parts that the processes of a `jax.distributed` job recorded."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxscope.model.findings import SEVERITIES, Finding, Moment, Related, Span
from jaxscope.model.runs import Part, Run

_Told = tuple[int, Finding]
"""A finding, and the process that has it."""


def merge_parts(runs: Sequence[Run]) -> Run:
    parts = sorted(((run.part, run) for run in runs if run.part), key=lambda p: p[0].process)
    if not parts:
        return runs[0]
    told = _in_order(parts)
    # The process that saw the origin has the numbers and the capture that go with it.
    lead = next((run for part, run in parts if told and part.process == told[0][0]), parts[0][1])
    return replace(
        lead,
        status="finished" if all(run.status == "finished" for run in runs) else "running",
        findings=(*_merge_findings(told), *_missing([part for part, _ in parts], lead)),
        sources={file: text for run in (*runs, lead) for file, text in run.sources.items()},
    )


def awaits_origin(run: Run) -> bool:
    """Whether a process that is still running may yet say where another's NaN came from."""
    return run.status == "running" and any(map(_has_unknown_origin, run.findings))


def _has_unknown_origin(finding: Finding) -> bool:
    return finding.code == "nan" and finding.operation is None


def _in_order(parts: list[tuple[Part, Run]]) -> list[_Told]:
    ranked = [
        ((SEVERITIES.index(finding.severity), _has_unknown_origin(finding), rank), part, finding)
        for part, run in parts
        for rank, finding in enumerate(run.findings)
    ]
    return [(part.process, f) for _, part, f in sorted(ranked, key=lambda entry: entry[0])]


def _merge_findings(told: list[_Told]) -> list[Finding]:
    origins = [(p, f) for p, f in told if f.severity == "error" and f.operation]
    alike: dict[object, list[_Told]] = {}
    echoes: dict[object, dict[Span, list[int]]] = {}
    for process, finding in told:
        if origin := _origin_of(process, finding, origins):
            echoes.setdefault(_key(origin), {}).setdefault(finding.span, []).append(process)
        else:
            alike.setdefault(_key(finding), []).append((process, finding))
    merged = []
    for key, group in alike.items():
        process, finding = min(group, key=lambda entry: _call(entry[1]))
        places, others = echoes.get(key, {}), {p for p, _ in group}
        # The processes have examined it together, and know whose shard it was born in.
        if finding.moment and finding.moment.process is not None:
            process, arrival = finding.moment.process, (finding.related or (finding,))[-1].span
            places = (
                {**places, arrival: sorted(others - {process})} if others - {process} else places
            )
            others = set()
        related = (
            Related(span, f"a NaN came out here in {_spell(processes)} too")
            for span, processes in places.items()
        )
        merged.append(
            replace(
                finding,
                moment=replace(finding.moment or Moment(), process=process),
                notes=(*finding.notes, _where(process, others - {process})),
                related=(*finding.related, *related),
            )
        )
    return merged


def _origin_of(process: int, finding: Finding, origins: list[_Told]) -> Finding | None:
    """A collective hands one process's NaN to the others, which cannot see where it came from."""
    if not finding.moment or not (_has_unknown_origin(finding) or finding.code == "unchecked"):
        return None
    elsewhere = [origin for source, origin in origins if source != process]
    in_function = [
        f for f in elsewhere if f.moment and f.moment.function == finding.moment.function
    ]
    if in_function:
        return next((origin for origin in in_function if _call(origin) <= _call(finding)), None)
    return next(iter(elsewhere), None)


def _key(finding: Finding) -> object:
    detail = finding.message if finding.code == "unchecked" else None
    return finding.code, finding.span.file, finding.span.line, detail


def _call(finding: Finding) -> int:
    return (finding.moment and finding.moment.call) or 0


def _where(first: int, others: set[int]) -> str:
    return f"found in process {first}" + (f", and in {_spell(others)}" if others else "")


def _missing(parts: list[Part], lead: Run) -> list[Finding]:
    absent = sorted(set(range(min(parts[0].processes, 100_000))) - {p.process for p in parts})
    message = (
        f"this store has no record of {_spell(absent)}. If the hosts share no folder, "
        "copy each one's `.jaxscope/` into one, and run `jaxscope report`"
    )
    span = Span(next(iter(lead.sources), ""), 1)
    return [Finding("unchecked", "info", span, message)] if absent else []


def _spell(processes: Iterable[int]) -> str:
    numbers = sorted(set(processes))
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"process{'es' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
