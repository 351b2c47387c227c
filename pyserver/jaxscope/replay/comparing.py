"""One comparison: choosing the saved call, and having a process make it both ways."""

import time
from dataclasses import replace
from pathlib import Path

from jaxscope.model.captures import Capture, CaptureError, CaptureStore, read_capture
from jaxscope.model.replays import ReplayRequest
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, id_of, new_run_id
from jaxscope.replay import calls, revisions
from jaxscope.source.settings import read_settings
from jaxscope.source.silencing import is_silenced

WAYS = ("float64", "eager", "one-device")


def saved_call(root: Path, function: tuple[str, str] | None) -> tuple[Path, Capture]:
    """Of the latest run. `function` is a file and a qualified name. Raises `CaptureError`."""
    store = Store(root)
    latest = next(iter(store.groups()), [])
    start = min(map(id_of, latest), default="~")
    # The tests of a suite save their calls under ids of their own, which come after its own.
    found = [
        (path, read_capture(path)) for path in CaptureStore(root).paths() if path.name >= start
    ]
    file, name = function or ("", "")
    short = name.rpartition(".")[2]
    if function:
        found = [
            (p, c)
            for p, c in found
            if name in c.functions.get(file, ()) or (c.problem and c.name == short)
        ]
    if not found:
        what = f"no call that reaches `{name}`" if function else "no call"
        raise CaptureError(
            f"the latest run in {store.folder} saved {what}. `jaxscope run SCRIPT` saves one of "
            "each function of yours that is compiled or differentiated."
            if latest
            else f"there is no saved call in {store.folder}. Run `jaxscope run SCRIPT` first."
        )
    path, capture = max(found, key=lambda pair: _rank(pair[1], short))
    if capture.problem:
        raise CaptureError(f"{capture.title} was not saved, as {capture.problem}.")
    return path, capture


def _rank(capture: Capture, name: str) -> tuple[object, ...]:
    """A fault's call is the one that a user would ask about, unless another took far longer."""
    seconds = capture.seconds * (100 if capture.findings else 1)
    return capture.name == name, seconds, not capture.problem, capture.number or 0


def compare(root: Path, other: str, function: tuple[str, str] | None) -> Run:
    """Raises `CaptureError`."""
    path, capture = saved_call(root, function)
    texts = {} if other in WAYS else revisions.texts_at(other, capture.sources, root)
    request = ReplayRequest(str(path), str(root), compared_with=other, other_texts=texts)
    with calls.started(request, capture) as wait:
        result = wait()
    if result.failure:
        raise CaptureError(f"cannot compare {capture.title}: {result.failure.rstrip('.')}.")
    run, ignored = result.run, read_settings(root)[0].ignore
    findings = tuple(
        f
        for f in run.findings
        if f.code not in ignored and not is_silenced(run.sources.get(f.file, ""), f.span, f.code)
    )
    silenced = len(run.findings) - len(findings)
    return replace(
        run,
        id=new_run_id(),
        command=(f"compare --with {other}",),
        started=time.time(),
        findings=findings,
        comparison=f"{run.comparison}{f' ({silenced} silenced)' * bool(silenced)}",
    )
