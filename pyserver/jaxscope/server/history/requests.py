"""The requests of the timeline and the model view, and the commands that pick what they show."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from subprocess import DEVNULL, PIPE
from types import NoneType

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope import workers
from jaxscope.model.outcomes import spell_ending, spell_gaps
from jaxscope.model.spelling import spell_count, spell_time
from jaxscope.model.tracks import Track
from jaxscope.server.history import model_view, plots
from jaxscope.server.lsp import messages
from jaxscope.server.lsp.documents import path_of
from jaxscope.server.lsp.progress import progress
from jaxscope.server.runs.overlay import Overlay, Selection
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.server.runs.values import SHOW_LAYER
from jaxscope.server.state import State

SHOW_RUN, COMPUTE = "jaxscope.showRun", "jaxscope.computeStatistics"

_LATEST = "The latest"
_NO_RUN = "There is no run yet. Record one with Run with jaxscope."
_NO_LAYERS = "No run has computed a variable more than once in a call, as layers do."


def register(
    server: LanguageServer,
    state: State,
    catch_up: Callable[[], Awaitable[None]],
    read_store: Callable[[], Awaitable[None]],
    refresh: Callable[[], None],
) -> None:
    overlay = state.overlay

    def tell_client() -> None:
        if state.has_views:
            history = {
                "selected": _spell_selection(overlay),
                "layer": overlay.layer,
                "crash": _spell_crash(overlay),
                "latest": next((stored.key for stored in overlay.runs.newest_first), None),
            }
            server.protocol.notify("jaxscope/history", history)

    overlay.on_change.append(tell_client)

    async def run_for(params: messages.Params) -> StoredRun | None:
        await catch_up()
        runs, uri = overlay.runs, getattr(params, "uri", None)
        path = path_of(uri) if isinstance(uri, str) else None
        of_the_file = path and runs.current.get(path.resolve())
        return runs.chosen or of_the_file or next(iter(runs.newest_first), None)

    @server.feature("jaxscope/timeline")
    async def timeline(params: messages.Params) -> dict[str, object]:
        if (stored := await run_for(params)) is None:
            return {"problem": _NO_RUN}
        return {
            "runs": [{"id": run.key, **_describe(run)} for run in overlay.runs.newest_first],
            "deferred": list(stored.run.deferred),
            "run": stored.key,
            "functions": list(map(_spell_track, stored.tracks)),
            "track": overlay.selection.track,
            "plot": plots.plot(overlay, stored),
        }

    @server.feature("jaxscope/model")
    async def model(params: messages.Params) -> dict[str, object]:
        if (stored := await run_for(params)) is None:
            return {"problem": _NO_RUN}
        toggled, heat = getattr(params, "toggled", None), getattr(params, "heat", None)
        paths = set(map(str, toggled)) if isinstance(toggled, list) else set[str]()
        view = model_view.view(overlay, stored, paths, heat if isinstance(heat, str) else None)
        return {"run": stored.key, "deferred": list(stored.run.deferred), "model": view}

    @server.feature("jaxscope/layers")
    async def layers(params: messages.Params) -> dict[str, object]:
        stored = await run_for(params)
        return {"layers": stored.layers} if stored and stored.layers else {"problem": _NO_LAYERS}

    @messages.command(server, SHOW_LAYER)
    async def show_layer(given: Sequence[object]) -> None:
        stored = await run_for(None)
        if not given:
            choices = [None, *(stored.layers if stored else ())]
            picked = await messages.pick(server, "Which layer?", [c or "All" for c in choices])
            given = [overlay.layer if picked is None else choices[picked]]
        if not (given[0] is None or isinstance(given[0], str)):
            raise JsonRpcInvalidParams("expected a layer's label, or null for all of them")
        overlay.select_layer(given[0] or None)
        refresh()

    @messages.command(server, COMPUTE)
    async def compute(given: Sequence[object]) -> None:
        await catch_up()
        key = given[0] if given else None
        runs = overlay.runs
        stored = runs.find(key) if isinstance(key, str) else next(iter(runs.newest_first), None)
        if stored is None:
            raise JsonRpcInvalidParams(f"there is no run {key!r} in the store. Pick another")
        if state.tracer is None:
            problem = "a saved call holds code, so it needs a trusted workspace."
        else:
            python = state.tracer.interpreter_for(stored.root / (stored.run.script or ""))
            async with progress(server, "Computing statistics", is_wanted=True):
                problem = await _compute(stored, python)
                await read_store()
        if problem:
            messages.show(server, types.MessageType.Warning, messages.inert(f"jaxscope: {problem}"))

    @messages.command(server, SHOW_RUN)
    async def show_run(given: Sequence[object]) -> None:
        await catch_up()
        key, step, track, lane = (*(given or [await _ask(server, overlay)]), *[None] * 3)[:4]
        track = 0 if track is None else track
        if not {type(step), type(lane)} <= {int, NoneType} or type(track) is not int or track < 0:
            raise JsonRpcInvalidParams(
                "expected a run's id or null, a step, a timeline's index, and a lane"
            )
        if not (key is None or (isinstance(key, str) and overlay.runs.find(key))):
            raise JsonRpcInvalidParams(f"there is no run {key!r} in the store. Pick another")
        overlay.select(Selection(key, track, step, lane))  # type: ignore
        refresh()


async def _compute(stored: StoredRun, python: str) -> str:
    """The worker adds them to the stored run. Returns what went wrong."""
    command = workers.command("replay.deferred:serve", stored.root, stored.key, python=python)
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE, cwd=stored.root
        )
    except OSError as error:
        return f"cannot start {python}: {error.strerror}. Select another interpreter."
    try:
        return (await process.communicate())[1].decode(errors="replace").strip().rpartition("\n")[2]
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()


def _spell_track(track: Track) -> str:
    call = f", call {track.loop.call:,}" if track.loop and track.loop.call else ""
    return (
        f"{track.function}, a loop in {track.loop.function}{call}" if track.loop else track.function
    )


async def _ask(server: LanguageServer, overlay: Overlay) -> str | None:
    runs = overlay.runs.newest_first
    titles = [f"{n}: {', '.join(_describe(stored).values())}" for n, stored in enumerate(runs, 1)]
    picked = await messages.pick(server, "Which run?", [_LATEST, *titles])
    keys = [None, *(stored.key for stored in runs)]
    return overlay.selection.run if picked is None else keys[picked]


def _describe(stored: StoredRun) -> dict[str, str]:
    run = stored.run
    counts = [
        spell_count(count, severity)
        for severity in ("error", "warning")
        if (count := sum(finding.severity == severity for finding in run.findings))
    ]
    ending = "unfinished" if run.status == "running" else spell_ending(run)
    if not counts and not (ending and run.status == "finished"):
        counts = ["no findings"]
    gaps = "not all checked" if spell_gaps(run) else None
    return {
        "command": " ".join(run.command) or "a run",
        "started": spell_time(run.started),
        "outcome": ", ".join(filter(None, [*counts, ending, gaps])),
    }


def _spell_crash(overlay: Overlay) -> str | None:
    """Of the latest run, which may have left no marker to show for it."""
    crashed = (stored.run for stored in overlay.runs.newest_first[:1] if stored.run.has_crashed)
    return next((f"The last run {spell_ending(run)}" for run in crashed), None)


def _spell_selection(overlay: Overlay) -> str | None:
    """None when the editor shows what it would with nothing selected."""
    if (stored := overlay.runs.chosen) is None:
        return None
    parts = []
    if stored is not overlay.runs.newest_first[0]:
        parts.append(f"run of {spell_time(stored.run.started)}")
    if sample := overlay.sample(stored):
        parts.append(f"{'iteration' if sample[0].loop else 'step'} {sample[0].steps[sample[1]]:,}")
        parts += [] if overlay.lane(stored) is None else [f"lane {overlay.lane(stored)}"]
    return ", ".join(parts) or None
