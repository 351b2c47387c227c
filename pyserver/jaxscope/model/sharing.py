"""What of a run may go into a file that is passed on: no argument, and little source."""

from dataclasses import replace

from jaxscope.model.runs import Run
from jaxscope.model.store import run_to_json

_FOR_THE_EDITOR = ("signatures", "programs", "compiled", "timelines")


def report_json(run: Run) -> str:
    shared = replace(run, command=run.program, sources=_lines_of_findings(run))
    return run_to_json(shared, without=_FOR_THE_EDITOR)


def _lines_of_findings(run: Run) -> dict[str, str]:
    """The lines before them are left empty, so that each keeps its number."""
    wanted: dict[str, list[range]] = {}
    for finding in run.findings:
        span = finding.span
        # An `unchecked` without a column is about the whole run.
        if span.file in run.sources and (span.column is not None or finding.code != "unchecked"):
            lines = range(span.line, (span.end_line or span.line) + 1)
            wanted.setdefault(span.file, []).append(lines)
    return {
        file: "\n".join(
            line * any(number in lines for lines in ranges)
            for number, line in enumerate(run.sources[file].split("\n"), 1)
        ).rstrip("\n")
        for file, ranges in wanted.items()
    }
