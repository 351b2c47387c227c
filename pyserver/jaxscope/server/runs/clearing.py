"""When a later run clears an earlier one's marker: only if it could have had that finding too."""

from pathlib import PureWindowsPath

from jaxscope.model.findings import Finding
from jaxscope.model.merging import mistake_of
from jaxscope.model.runs import Run
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.edits import follow


def clears(later: StoredRun, earlier: StoredRun, finding: Finding) -> bool:
    new, old, span = later.run, earlier.run, finding.span
    if new.comparison or old.comparison:
        # A comparison speaks only until the next, or the next run, and never against a run.
        return bool(old.comparison) and earlier.paths[span.file] in later.files
    pass_ = finding.pass_ or "forward"
    is_same_program = _name(new) == _name(old)
    is_repeated = is_same_program and _arguments(new) == _arguments(old)
    file = later.files.get(earlier.paths[span.file])
    if file is None:
        # A finding in a file whose text was not kept lasts until its program runs again.
        is_covered = all(earlier.paths[name] in later.files for name in old.sources)
        return span.file not in old.sources and is_covered and new.is_complete and is_same_program
    then, now = old.sources.get(span.file), new.sources.get(file)
    found = follow(span, then, now) if then is not None and now is not None else None
    line = found.span.line if found else span.line
    if (file, line, pass_) in later.executed:
        return True
    kind, _, _, reason = mistake_of(finding)
    if any(mistake_of(other) == (kind, file, line, reason) for other in new.findings):
        return True
    # The same program has got further, or not as far: either way that is the error to mend.
    if kind == "trace-error" and is_repeated and any(f.code == kind for f in new.findings):
        return True
    if new.is_complete and is_repeated:
        return True
    # A run that was stopped by hand speaks for an edited line, unless it computed nothing.
    has_run = new.is_complete or (new.status == "finished" and new.calls and not new.has_crashed)
    # Eager code leaves no record by line, so there the program's name has to do.
    is_recorded = (span.file, span.line, pass_) in earlier.executed
    return bool(has_run and ((found and found.stale) or (is_same_program and not is_recorded)))


def _name(run: Run) -> list[str]:
    """The editor gives a script's whole path, and a terminal most often does not."""
    return [PureWindowsPath(word).name for word in run.program]


def _arguments(run: Run) -> tuple[str, ...]:
    return run.command[len(run.program) :]
