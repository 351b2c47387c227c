"""`jaxscope/heat` and `jaxscope/flameGraph`."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import PurePosixPath
from typing import TypedDict

from pygls.lsp.server import LanguageServer

from jaxscope.model.findings import Span
from jaxscope.model.profiles import Stack
from jaxscope.model.spelling import spell_seconds
from jaxscope.server.lsp import messages
from jaxscope.server.profiles import lines
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.server.state import State
from jaxscope.source.edits import follow

_NO_PROFILE = "There is no profile yet. Open a program, and click Profile with jaxscope."


class Box(TypedDict):
    name: str
    value: float
    time: str
    kind: str
    where: str
    uri: str | None
    line: int | None
    children: list["Box"]


def register(server: LanguageServer, state: State, catch_up: Callable[[], Awaitable[None]]) -> None:
    @server.feature("jaxscope/heat")
    async def heat(params: messages.Params) -> dict[str, object]:
        await catch_up()
        document = state.documents.open.get(str(getattr(params, "uri", "")))
        measured = lines.shown(state.overlay.runs, document) if document else {}
        return {
            "lines": [{"line": line - 1, "share": each.share} for line, each in measured.items()]
        }

    @server.feature("jaxscope/flameGraph")
    async def flame_graph(params: messages.Params) -> dict[str, object]:
        await catch_up()
        stored = next(iter(state.overlay.runs.profiles), None)
        if stored is None or (step := stored.run.step) is None or not step.stacks:
            return {"problem": _NO_PROFILE}
        root = _box(state, stored, "one step", step.stacks, 0, "forward")
        return {"heading": [step.spell(), *step.notes], "root": root}


def _box(
    state: State, stored: StoredRun, name: str, stacks: Sequence[Stack], depth: int, kind: str
) -> Box:
    """It leads to its slowest line. A line is a box too, inside its scope."""
    groups: dict[str, list[Stack]] = {}
    by_line: dict[tuple[str, int], float] = {}
    for stack in stacks:
        names = (*stack.names, f"{PurePosixPath(stack.file).name}:{stack.line}")
        by_line[stack.file, stack.line] = by_line.get((stack.file, stack.line), 0) + stack.seconds
        if depth < len(names):
            groups.setdefault(names[depth], []).append(stack)
    file, line = max(by_line, key=by_line.__getitem__)
    document, seconds = state.documents.at(stored.paths[file]), sum(by_line.values())
    now = (
        document and follow(Span(file, line), stored.run.sources.get(file, ""), document.text).span
    )
    kind = _kind_of(name) or kind
    return {
        "name": name,
        "value": seconds,
        "time": spell_seconds(seconds),
        "kind": kind,
        "where": f"{file}:{now.line if now else line}",
        "uri": document and document.uri,
        "line": now and now.line - 1,
        "children": [_box(state, stored, n, own, depth + 1, kind) for n, own in groups.items()],
    }


def _kind_of(scope: str) -> str | None:
    if scope == "rematted_computation":
        return "recomputed"
    return "backward" if "transpose(" in scope else "idle" if scope == "idle" else None
