"""One timeline, as the editor's page draws it."""

from jaxscope.model.findings import Span
from jaxscope.model.spelling import spell_number
from jaxscope.model.timelines import MAX_LANES, Series
from jaxscope.model.tracks import Row, Track, has_broken
from jaxscope.model.values import Summary
from jaxscope.server.history import growth
from jaxscope.server.history.growth import Growth
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.stored_run import StoredRun

_MAX_LINES = 6
_CAVEAT = (
    f"A norm has started once it stays above {growth.ONSET} times its earlier level. "
    "The first to do so need not be the cause."
)


def plot(overlay: Overlay, stored: StoredRun) -> dict[str, object] | None:
    if (track := overlay.track(stored)) is None:
        return None
    finding, step = track.finding_among(stored.run.findings)
    is_fault = finding is not None and finding.severity == "error"
    grown = growth.find_growth(track, step if is_fault else None)
    listed = grown[:_MAX_LINES]
    sample = overlay.sample(stored)
    plotted, lane = _plotted_at_first(track, listed), overlay.lane(stored)

    def samples(series: Series, pooled: Row, lane: int | None) -> list[list[float | None] | None]:
        row = track.narrowed(series, pooled, overlay.layer, lane)
        first = next(filter(None, row), None)
        return [summary and first and _sample(summary, first) for summary in row]

    def lanes(series: Series) -> list[int]:
        return sorted({part.lane for part in track.parts_of(series) if part.lane is not None})

    return {
        "steps": track.steps,
        "unit": "iteration" if track.loop else "step",
        "lanes": min(track.lanes, MAX_LANES),
        "lane": lane,
        "picked": sample and sample[1],
        "series": [
            {
                **place_of(overlay, stored, series.span),
                "name": series.name + series.path,
                "layer": overlay.layer if track.has_layer(series, overlay.layer) else None,
                "function": series.function,
                "isGradient": series.is_gradient,
                "isShown": series in plotted,
                "samples": samples(series, row, lane),
                "lanes": [samples(series, row, n) for n in lanes(series) if lane is None],
            }
            for series, row in track.rows
        ],
        "finding": finding
        and {**place_of(overlay, stored, finding.span), "step": step, "text": finding.message},
        "growth": {
            "verdict": _verdict(grown),
            "caveat": _CAVEAT if grown else "",
            "lines": [{**place_of(overlay, stored, g.series.span), **_onset(g)} for g in listed],
        },
    }


def _plotted_at_first(track: Track, grown: list[Growth]) -> set[Series]:
    """Each parameter's gradient, the loss, and what grew."""
    every = [series for series, _ in track.rows]
    parameters = [series for series in every if series.is_parameter and series.is_gradient]
    pytrees = {series.span for series in parameters if series.path}
    functions = {series.function for series in parameters} or {track.function}
    return {
        *(series for series in parameters if series.path or series.span not in pytrees),
        *(s for s in every if s.name == "return" and s.function in functions and not s.is_gradient),
        *(item.series for item in grown),
    }


def _verdict(grown: list[Growth]) -> str:
    if not grown:
        return f"No sampled norm ends in a climb of {growth.TOTAL} times or more."
    tied = growth.tied_for_first(grown)
    first = tied[0]
    when = _spell_steps(min(item.after for item in tied), max(item.by for item in tied))
    if len(tied) > 1:
        names = [_spell_line(item.series.span) for item in tied]
        who = " and ".join(names) if len(names) == 2 else f"{len(names)} lines"
        return f"{who} started to grow {when}. The samples do not show which was first."
    line = _spell_line(first.series.span)
    return f"{line} started to grow first, {when}: {_spell(first.series)}."


def _onset(item: Growth) -> dict[str, object]:
    text = f"{_spell(item.series)} {_spell_steps(item.after, item.by)}"
    return {"step": item.by, "text": f"{text}, ×{spell_number(item.factor)} in all"}


def _spell(series: Series) -> str:
    name = f"`{series.name}{series.path}`"
    name = f"the result of `{series.function}`" if series.name == "return" else name
    return f"the gradient of {name}" if series.is_gradient else name


def _spell_line(span: Span) -> str:
    return f"{span.file}:{span.line}"


def _spell_steps(after: int, by: int) -> str:
    return f"at step {by:,}" if by == after + 1 else f"between steps {after:,} and {by:,}"


def _sample(summary: Summary, first: Summary) -> list[float | None]:
    numbers = summary.norm, summary.mean, summary.min, summary.max
    # The curve of the elements that are left would drop, as if it had recovered.
    is_broken = has_broken(summary, first)
    return [*([None] * 4 if is_broken else numbers), summary.nan, summary.inf]


def place_of(overlay: Overlay, stored: StoredRun, span: Span) -> dict[str, object]:
    """`line` is where it is now, from 0, and `where` says where it was when it ran."""
    place = overlay.locate(stored, span)
    return {
        "where": _spell_line(span),
        "uri": place and place.document.uri,
        "line": place and place.span.line - 1,
    }
