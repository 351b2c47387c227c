"""The timeline's request, and the command that picks a run and a step."""

from collections.abc import Awaitable, Callable, Sequence

from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope.model.outcomes import spell_ending, spell_gaps
from jaxscope.model.spelling import spell_count, spell_time
from jaxscope.server.history import plots
from jaxscope.server.lsp import messages
from jaxscope.server.lsp.documents import path_of
from jaxscope.server.runs.overlay import Overlay, Selection
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.server.state import State

SHOW_RUN = "jaxscope.showRun"

_LATEST = "The latest"


def register(
    server: LanguageServer,
    state: State,
    catch_up: Callable[[], Awaitable[None]],
    refresh: Callable[[], None],
) -> None:
    overlay = state.overlay

    def tell_client() -> None:
        if state.has_views:
            history = {"selected": _spell_selection(overlay), "crash": _spell_crash(overlay)}
            server.protocol.notify("jaxscope/history", history)

    overlay.on_change.append(tell_client)

    @server.feature("jaxscope/timeline")
    async def timeline(params: messages.Params) -> dict[str, object]:
        await catch_up()
        runs, uri = overlay.runs, getattr(params, "uri", None)
        path = path_of(uri) if isinstance(uri, str) else None
        of_the_file = path and runs.current.get(path.resolve())
        stored = runs.chosen or of_the_file or next(iter(runs.newest_first), None)
        if stored is None:
            return {"problem": "There is no run yet. Record one with Run with jaxscope."}
        return {
            "runs": [{"id": run.key, **_describe(run)} for run in runs.newest_first],
            "run": stored.key,
            "functions": [track.function for track in stored.tracks],
            "track": overlay.selection.track,
            "plot": plots.plot(overlay, stored),
        }

    @messages.command(server, SHOW_RUN)
    async def show_run(given: Sequence[object]) -> None:
        await catch_up()
        key, step, track = (*(given or [await _ask(server, overlay)]), None, None)[:3]
        track = 0 if track is None else track
        if not (step is None or type(step) is int) or type(track) is not int or track < 0:
            raise JsonRpcInvalidParams(
                "expected a run's id or null, a step, and a timeline's index"
            )
        if not (key is None or (isinstance(key, str) and overlay.runs.find(key))):
            raise JsonRpcInvalidParams(f"there is no run {key!r} in the store. Pick another")
        overlay.select(Selection(key, track, step))
        refresh()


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
        parts.append(f"step {sample[0].steps[sample[1]]:,}")
    return ", ".join(parts) or None
