"""The latest dry run of a file, which serves all of its functions until a file changes."""

import os
from dataclasses import replace

from jaxscope.engine.hover.dry_run.runtime import Call, FunctionKey, Outcome, dry_run
from jaxscope.engine.loading import frames
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.traces import Answer, Request

_latest: tuple[object, Outcome] | None = None


def refusals(request: Request) -> Answer:
    global _latest
    outcome = dry_run(request, None, has_devices=request.layout.devices > 1)
    _latest = _version(request, outcome), outcome
    called = (
        line for (line, column), call in outcome.calls.items() if call.is_whole and not column
    )
    return Answer(findings=tuple(outcome.findings), called=tuple(called), files=outcome.files)


def call_of(key: FunctionKey, request: Request, workspace: Workspace) -> Call | None:
    """Only for a hover are meshes made, since this machine's may not be the program's."""
    found = None
    if _latest and _latest[0] == _version(request, _latest[1]):
        frames.sliced_files.update(_latest[1].files)
        found = _latest[1].calls.get(key)
        uses_devices = any(
            word in workspace.text_of(request.file) for word in ("mesh", "Mesh", "device")
        )
        if (found and found.is_whole) or not uses_devices:
            return found
    with workspace.set_aside():
        return dry_run(replace(request, recorded=()), key, has_devices=True).calls.get(key) or found


def _version(request: Request, outcome: Outcome) -> object:
    times = [os.path.getmtime(file) if os.path.exists(file) else None for file in outcome.files]
    return request.file, request.texts, times
