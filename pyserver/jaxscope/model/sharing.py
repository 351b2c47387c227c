"""What of a run may go into a file that is passed on: no argument, and little source."""

import re
from dataclasses import replace

from jaxscope.model.findings import Finding
from jaxscope.model.runs import Run
from jaxscope.model.store import run_to_json

_QUOTED_CHARACTERS = 9
_FOR_THE_EDITOR = ("signatures", "programs", "compiled", "timelines", "deferred")


def report_json(run: Run) -> str:
    shared = replace(
        run, command=run.program, findings=shared_findings(run), sources=_lines_of_findings(run)
    )
    if run.step is None:
        return run_to_json(shared, without=(*_FOR_THE_EDITOR, "step", "lines"))
    shared = replace(shared, step=replace(run.step, hlo=None))
    return run_to_json(shared, without=tuple(f for f in _FOR_THE_EDITOR if f != "compiled"))


def shared_findings(run: Run) -> tuple[Finding, ...]:
    """A finding may quote a string that the program was given, as when it is a static argument."""
    words = (part for word in run.command[len(run.program) :] for part in (word, *word.split("=")))
    # A long one is quoted only in part.
    starts = (repr(word)[:_QUOTED_CHARACTERS] for word in words if word)
    quotes = "|".join(re.escape(s) + ("" if s[1:].endswith(s[0]) else "[^'`]*'?") for s in starts)

    def hidden(text: str) -> str:
        return re.sub(quotes, "'...'", text) if quotes else text

    return tuple(
        replace(
            finding,
            message=hidden(finding.message),
            label=finding.label and hidden(finding.label),
            notes=tuple(map(hidden, finding.notes)),
            help=finding.help and hidden(finding.help),
            related=tuple(replace(r, message=hidden(r.message)) for r in finding.related),
        )
        for finding in run.findings
    )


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
