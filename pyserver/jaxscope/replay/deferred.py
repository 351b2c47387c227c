"""Computing the statistics that a run had no time for, from the calls that it saved."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from jaxscope.model.captures import CaptureError, read_capture
from jaxscope.model.outcomes import no_statistics
from jaxscope.model.replays import ReplayRequest
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError, group_of, id_of
from jaxscope.model.timelines import Timeline
from jaxscope.replay import calls


def serve(root: str, run: str) -> None:
    """For the editor. Its problems go to standard error."""
    store = Store(Path(root))
    for parts in store.groups():
        if any(run in (id_of(path), group_of(path)) for path in parts):
            print(*complete_stored(store, parts), sep="\n", end="", file=sys.stderr)


def complete_stored(store: Store, parts: list[Path]) -> list[str]:
    """Adds them to the files of one run. Returns what went wrong."""
    problems = []
    for path in parts:
        try:
            run = store.read(path)
            if run.deferred and run.status != "finished":
                problems.append("the run is still going, or was killed, so nothing was computed")
            elif run.deferred:
                whole, failures = completed(run, store)
                problems += failures
                store.write(whole)
        except StoreError as error:
            problems.append(str(error))
    return problems


def completed(run: Run, store: Store) -> tuple[Run, list[str]]:
    """And why any function still has none."""
    problems = []
    for function, name in run.deferred.items():
        try:
            run = _with_call(run, function, store.captures_folder / Path(name).name, store.root)
        except CaptureError as error:
            problems.append(f"cannot compute the statistics of `{function}`: {error}")
    return run, problems


def _with_call(run: Run, function: str, path: Path, root: Path) -> Run:
    capture = read_capture(path)
    # The numbers must be those of the source that ran, whatever has been edited since.
    texts = {os.path.realpath(root / file): text for file, text in capture.sources.items()}
    request = ReplayRequest(str(path), str(root), texts, stale=(), is_for_statistics=True)
    with calls.started(request, capture) as wait:
        result = wait()
    notice = no_statistics(function)
    gaps = (f.message for f in result.run.findings if f.message.startswith(notice))
    if reason := result.failure or next(gaps, None):
        raise CaptureError(
            f"{reason}. Raise `examine-seconds` in [tool.jaxscope], and run the program again."
        )
    number = capture.number or 1
    found = (replace(value, call=number) for value in result.run.values)
    values = {(value.span, value.name): value for value in (*run.values, *found)}
    timelines = (*(_in_call(each, number) for each in result.run.timelines), *run.timelines)
    return replace(
        run,
        findings=tuple(f for f in run.findings if not f.message.startswith(notice)),
        values=tuple(sorted(values.values(), key=lambda v: (v.span.file, v.span.line))),
        timelines=tuple(sorted(timelines, key=lambda each: len(each.steps) < 2)),
        sources={**capture.sources, **run.sources},
        deferred={name: saved for name, saved in run.deferred.items() if name != function},
    )


def _in_call(timeline: Timeline, number: int) -> Timeline:
    """The process that made the call again took it for the first."""
    if (loop := timeline.loop) is None:
        return replace(timeline, steps=tuple(step + number - 1 for step in timeline.steps))
    loop = replace(loop, call=loop.call and number)
    steps = tuple(loop.step_of(number, step) or 0 for step in timeline.steps)
    return replace(timeline, steps=steps, loop=loop)
