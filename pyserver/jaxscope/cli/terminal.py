"""A run's report, for a terminal or as a file. It must work with nothing installed but JAX."""

import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from jaxscope.model.cells import is_cell
from jaxscope.model.findings import Finding, Span
from jaxscope.model.outcomes import spell_ending, spell_gaps
from jaxscope.model.runs import Run
from jaxscope.model.sharing import report_json
from jaxscope.source.edits import follow
from jaxscope.source.text import read_source

_COLOURS = {"error": "1;31", "warning": "1;33", "info": "1;36", "margin": "1;34", "bold": "1"}
_PASSES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "tangent": "the tangent (forward-mode) pass",
}
_MAX_EXCERPT_LINES = 3
_MAX_CALLERS = 6


def print_run(run: Run, root: Path, stream: TextIO, points_to_values: bool = True) -> None:
    RunPrinter(root, points_to_values).print(run, stream)


class RunPrinter:
    """Prints a run's errors ahead of the rest of its report, and then not again."""

    def __init__(self, root: Path, points_to_values: bool = True) -> None:
        self._root, self.points_to_values = root, points_to_values
        self._printed: set[tuple[str, Span]] = set()

    def print_errors(self, run: Run, stream: TextIO) -> None:
        for finding in (finding for finding in run.findings if finding.severity == "error"):
            self._printed.add((finding.code, finding.span))
            print_text("\n" + finding_text(finding, run, self._root, has_colour(stream)), stream)

    def print(self, run: Run, stream: TextIO) -> None:
        rest = (f for f in run.findings if (f.code, f.span) not in self._printed)
        blocks = [finding_text(finding, run, self._root, has_colour(stream)) for finding in rest]
        text = "\n\n".join([*blocks, summary_text(run, self._root)])
        if run.values and stream.isatty() and self.points_to_values:
            text += "\nTo see them, run `jaxscope report --values`."
        print_text(("\n" if run.findings else "") + text, stream)


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_text(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def run_text(run: Run, root: Path, colour: bool = False) -> str:
    blocks = [finding_text(finding, run, root, colour) for finding in run.findings]
    return "\n\n".join([*blocks, summary_text(run, root)])


def finding_text(finding: Finding, run: Run, root: Path, colour: bool = False) -> str:
    return "\n".join(_Report(run, root, colour).finding(finding))


def summary_text(run: Run, root: Path) -> str:
    return _Report(run, root, False).summary()


def write_json(run: Run, path: Path) -> bool:
    return write_file(report_json(run), path)


def write_file(text: str, path: Path) -> bool:
    try:
        path.write_text(text + "\n", encoding="ascii")
    except OSError as error:
        print(
            f"jaxscope: error: cannot write {path}: {error.strerror}. "
            "Try `jaxscope report` with another path.",
            file=sys.stderr,
        )
        return False
    return True


class _Report:
    def __init__(self, run: Run, root: Path, colour: bool) -> None:
        self._run, self._root, self._colour = run, root, colour

    def finding(self, finding: Finding) -> Iterator[str]:
        width = len(str(finding.span.end_line or finding.span.line))
        margin = " " * width
        yield self._paint(f"{finding.severity}[{finding.code}]", finding.severity) + self._paint(
            f": {finding.message}", "bold"
        )
        if finding.span.file:
            yield self._paint(f"{margin}--> ", "margin") + self._place(finding.span)
        if finding.span.column is not None or finding.code != "unchecked":
            yield from self._excerpt(finding, width)
        facts = [f"in {_PASSES[finding.pass_]}"] if finding.pass_ else []
        facts += finding.notes
        facts += (
            [f"it happened in {finding.count} calls; this is the first"]
            if finding.count > 1
            else []
        )
        for fact in (*facts, *self._staleness(finding.span)):
            yield self._tagged("note", fact)
        for caller in self._callers(finding):
            yield self._tagged("from", caller)
        for related in finding.related:
            yield self._tagged("see", f"{self._place(related.span)}: {related.message}")
        if finding.help:
            yield self._tagged("help", finding.help)
        if finding.fix:
            yield self._tagged("fix", finding.fix.title[:1].lower() + finding.fix.title[1:])
            for edit in finding.fix.edits:
                yield from [f"  - {old}"] if (old := self._text(edit.span)) else []
                yield f"  + {printable(edit.text.strip())}"

    def _callers(self, finding: Finding) -> list[str]:
        """Innermost first."""
        callers = [
            self._place(Span(frame.span.file, frame.span.line))
            + ("" if frame.function == "<module>" else f" in `{frame.function}`")
            for frame in reversed(finding.stack[:-1])
        ]
        if len(callers) > _MAX_CALLERS:
            callers[_MAX_CALLERS - 3 : -2] = [f"{len(callers) - _MAX_CALLERS + 1} more calls"]
        return callers

    def _staleness(self, span: Span) -> Iterator[str]:
        then = self._run.sources.get(span.file)
        # A notebook's cell has no file.
        if not then or not span.file.endswith(".py"):
            return
        now = read_source(self._root / span.file)
        if now is None:
            yield "stale: this file is no longer there, or cannot be read"
        elif (found := follow(span, then, now)).stale:
            yield "stale: this line has changed since the run, and is shown as it was"
        elif found.span.line != span.line:
            yield f"this is now line {found.span.line}"

    def _tagged(self, tag: str, text: str) -> str:
        return self._paint(tag, "bold") + f": {printable(text)}"

    def summary(self) -> str:
        run, ending = self._run, spell_ending(self._run)
        if run.comparison:
            text = run.comparison
        elif run.status == "running":
            name = f" of {' '.join(run.program)}" if run.program else ""
            text = f"the run{name} is still going, or was killed, so its last calls are unchecked"
            text += f"; so far, {self._tally()}"
        elif run.jax is None and ending:
            text = f"the program {ending} before it imported JAX"
        elif run.jax is None:
            text = "the program did not import JAX"
            text += "" if run.findings else ", so there was nothing to watch"
        else:
            text = f"the program {ending}; until then, {self._tally()}" if ending else self._tally()
        if gaps := spell_gaps(run):
            text += f"; not everything was checked: {gaps}"
        return printable(f"jaxscope: {text}")

    def _tally(self) -> str:
        run = self._run
        counts = Counter(finding.severity for finding in run.findings)
        found = ", ".join(
            f"{n} {'notice' if kind == 'info' else kind}{'s' * (n > 1)}"
            for kind, n in counts.items()
        )
        text = f"{found or 'no findings'} in {run.calls:,} call{'s' * (run.calls != 1)}"
        if run.values:
            text += f", and statistics of {len(run.values):,} variable{'s' * (len(run.values) > 1)}"
        if run.part:
            text += f", in a job of {run.part.processes} processes"
        if run.children:
            text += f", with {run.children:,} child process{'es' * (run.children > 1)}"
        return text

    def _excerpt(self, finding: Finding, width: int) -> Iterator[str]:
        span = finding.span
        lines = self._run.sources.get(span.file, "").split("\n")
        last = span.end_line or span.line
        last = min(last if last - span.line < _MAX_EXCERPT_LINES else span.line, len(lines))
        for number in range(span.line, last + 1) if span.file in self._run.sources else ():
            line = lines[number - 1]
            start = (
                span.column
                if number == span.line and span.column is not None
                else len(line) - len(line.lstrip())
            )
            end = (
                span.end_column
                if number == span.end_line and span.end_column
                else len(line.rstrip())
            )
            carets = "^" * max(text_width(line[:end]) - text_width(line[:start]), 1)
            label = f" {finding.label}" if finding.label and number == last else ""
            yield self._paint(f"{number:>{width}} | ", "margin") + printable(line.expandtabs(4))
            yield (
                self._paint(f"{'':>{width}} | ", "margin")
                + " " * text_width(line[:start])
                + self._paint(carets + label, finding.severity)
            )

    def _text(self, span: Span) -> str:
        lines = self._run.sources.get(span.file, "").split("\n")[span.line - 1 : span.end_line]
        if lines:
            lines[-1] = lines[-1][: span.end_column]
            lines[0] = lines[0][span.column :]
        return printable(" ".join(line.strip() for line in lines))

    def _place(self, span: Span) -> str:
        path = Path(span.file) if is_cell(span.file) else self._root / span.file
        try:
            shown = str(path.relative_to(Path.cwd()))
        except (ValueError, OSError):
            shown = str(path)
        return (
            printable(shown)
            + f":{span.line}"
            + ("" if span.column is None else f":{span.column + 1}")
        )

    def _paint(self, text: str, style: str) -> str:
        return (
            f"\033[{_COLOURS[style]}m{printable(text)}\033[0m" if self._colour else printable(text)
        )


def printable(text: str) -> str:
    """A name or a source line must not be able to send the terminal commands."""
    return "".join(" " if unicodedata.category(c) == "Cc" else c for c in text)


def text_width(text: str) -> int:
    """In terminal cells."""
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text.expandtabs(4)
    )
