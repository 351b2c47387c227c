"""One replay: the call against the source as it is now, and a control against the one that ran."""

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from jaxscope.model.captures import (
    CAPTURED_CODES,
    Capture,
    CaptureError,
    CaptureStore,
    read_capture,
)
from jaxscope.model.replays import Replay, ReplayRequest, ReplayResult
from jaxscope.model.store import Store, id_of
from jaxscope.replay import calls
from jaxscope.replay.verdicts import Comparison, cannot_tell
from jaxscope.source import changes, influence

_MAX_CONCURRENT_ELEMENTS = 2**25


def latest_capture(root: Path) -> Path:
    """That of the most important fault in the latest run that had one. Raises `CaptureError`."""
    store, captures = Store(root), CaptureStore(root)
    for parts in store.groups():
        run, _ = store.read_group(parts)
        faults = [f for f in run.findings if f.code in CAPTURED_CODES] if run else []
        faults = [fault for fault in faults if fault.severity != "info"]
        if run and faults:
            found = (captures.of_finding(run.id, fault) for fault in faults)
            readable = [path for path, _ in filter(None, found)]
            if paths := readable[:1] or captures.paths(run.id, "fault"):
                return paths[0]
            raise CaptureError(
                f"the fault at {faults[0].span.file}:{faults[0].span.line} has no capture: its "
                "origin is unknown, or its capture was pruned. Run the program again."
            )
    raise CaptureError(
        f"there is no captured call in {store.folder}. "
        "`jaxscope run SCRIPT` saves one when it finds a fault."
    )


def is_from_an_earlier_run(path: Path, root: Path) -> bool:
    return any(min(map(id_of, parts)) > path.name for parts in Store(root).groups()[:1])


def replay(path: Path, root: Path, texts: Mapping[str, str]) -> Replay:
    """`texts` stand in for files, by absolute path. Raises `CaptureError` if it is unreadable."""
    capture = read_capture(path)
    if not capture.findings:
        raise CaptureError(f"{path} holds a healthy call, so it has no fault to look for.")
    if capture.problem:
        return cannot_tell(capture, f"the call was not captured, as {capture.problem}")
    now = changes.current_texts(capture.sources, root, texts)
    try:
        edits = changes.compare(capture.sources, now)
    except SyntaxError as error:
        return cannot_tell(capture, changes.describe_syntax_error(error))
    stale = influence.stale_names(edits)
    request = ReplayRequest(str(path), str(root), dict(texts), tuple(sorted(stale)))
    if not edits.changes:
        return Comparison(capture, now, edits, _make_calls(capture, request)[0], None).decide()
    old = {os.path.realpath(root / file): text for file, text in capture.sources.items()}
    watched = replace(request, texts=old, is_control=True)
    is_quick = capture.findings[0].severity == "error"
    result, control = _make_calls(capture, request, replace(watched, is_watched=not is_quick))
    if unfaithful := set(control.kept) & set(result.recomputed):
        # Computing these alone does not give what the program had, so they come from the capture.
        (result,) = _make_calls(capture, replace(request, stale=tuple(stale - unfaithful)))
        result = replace(result, kept=(*result.kept, *unfaithful))
    if is_quick and Comparison(capture, now, edits, result, control).needs_findings_of_control():
        (control,) = _make_calls(capture, watched)
    return Comparison(capture, now, edits, result, control).decide()


def _make_calls(capture: Capture, *requests: ReplayRequest) -> list[ReplayResult]:
    """A TPU takes one process at a time, and a real model fills any device."""
    is_small = sum(math.prod(array.shape) for array in capture.arrays) <= _MAX_CONCURRENT_ELEMENTS
    if len(requests) > 1 and not (capture.platform == "cpu" and is_small):
        return [result for request in requests for result in _make_calls(capture, request)]
    with contextlib.ExitStack() as stack:
        waits = [stack.enter_context(calls.started(request, capture)) for request in requests]
        return [wait() for wait in waits]
