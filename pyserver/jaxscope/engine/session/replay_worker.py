"""The process that makes a captured call once, watched as any program is."""

import importlib.util
import json
import os
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path

from jaxscope.engine.session.session import Session
from jaxscope.model.codec import decode, encode
from jaxscope.model.replays import ReplayRequest, ReplayResult
from jaxscope.model.runs import Run

_A_DAY = 86_400.0


class _ReplaySession(Session):
    """It silences nothing, since a fault that is hidden is not gone."""

    is_replay = True

    def __init__(self, request: ReplayRequest) -> None:
        super().__init__(Path(request.root), ())
        self._settings = replace(self._settings, ignore=())
        if request.is_for_statistics:
            self._settings = replace(self._settings, examine_seconds=_A_DAY)
        read = self.project.text

        def text(file: str) -> str:
            found = request.texts.get(os.path.realpath(os.path.join(request.root, file))) or read(
                file
            )
            return re.sub(r"(jaxscope:\s*)ignore", r"\1IGNORE", found)

        self.project.text = text
        self.leave_store_alone()


def serve(request_file: str, result_file: str) -> None:
    request = decode(ReplayRequest, json.loads(Path(request_file).read_bytes()))
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(result_file, "w", encoding="ascii") as result:
        json.dump(encode(replay_call(request)), result)


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def replay_call(request: ReplayRequest) -> ReplayResult:
    """Once in a process, since JAX can be hooked only once."""
    if importlib.util.find_spec("jax") is None:
        return ReplayResult(Run(""), f"jax is missing from {sys.executable}. Install it there")
    if request.compared_with:
        from jaxscope.engine.compare.comparison import compare_call

        return compare_call(request)
    session = _ReplaySession(request)
    if request.is_watched:
        session.start()
    from jaxscope.engine.session.replay_call import make_call

    if request.is_watched and session.watcher is None:
        return ReplayResult(Run(""), "JAX cannot be watched here. Run `jaxscope doctor`")
    return make_call(request, session)


def call_here(request: ReplayRequest) -> None:
    """Make the call and no more, for a debugger that is watching this process."""
    if Session.current:
        # A run of its own would take the place of the one that has the capture.
        Session.current.leave_store_alone()
    from jaxscope.engine.capture.restoring import Restorer

    with Restorer(request).restored() as call:
        print(call.function(*call.args, **call.kwargs))
