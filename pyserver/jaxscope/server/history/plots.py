"""One timeline, as the editor's page draws it."""

from jaxscope.model.findings import Finding, Span
from jaxscope.model.spelling import spell_number
from jaxscope.model.timelines import Series
from jaxscope.model.tracks import Row, Track, has_broken
from jaxscope.model.values import Summary
from jaxscope.server.history import growth
from jaxscope.server.history.growth import Growth
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.stored_run import StoredRun

_MAX_LINES = 6
_NUMERIC_CODES = ("nan", "inf", "blowup", "vanish")
_CAVEAT = (
    f"A norm has started once it stays above {growth.ONSET} times its earlier level. "
    "The first to do so need not be the cause."
)


def plot(overlay: Overlay, stored: StoredRun) -> dict[str, object] | None:
    if (track := overlay.track(stored)) is None:
        return None
    finding, step = _finding_in(stored, track)
    is_fault = finding is not None and finding.severity == "error"
    grown = growth.find_growth(track, step if is_fault else None)
    listed = grown[:_MAX_LINES]
    sample = overlay.sample(stored)
    plotted = _plotted_at_first(track, listed)
    return {
        "steps": track.steps,
        "picked": sample and sample[1],
        "series": [
            {
                **_place(overlay, stored, series.span),
                "name": series.name + series.path,
                "function": series.function,
                "isGradient": series.is_gradient,
                "isShown": series in plotted,
                "samples": [summary and _sample(summary, row) for summary in row],
            }
            for series, row in track.rows
        ],
        "finding": finding
        and {**_place(overlay, stored, finding.span), "step": step, "text": finding.message},
        "growth": {
            "verdict": _verdict(grown),
            "caveat": _CAVEAT if grown else "",
            "lines": [{**_place(overlay, stored, g.series.span), **_onset(g)} for g in listed],
        },
    }


def _finding_in(stored: StoredRun, track: Track) -> tuple[Finding | None, int | None]:
    for finding in stored.run.findings:
        moment = finding.moment
        is_numeric = finding.code in _NUMERIC_CODES and finding.severity != "info"
        if is_numeric and moment and moment.call and moment.function == track.function:
            return finding, moment.call
    return None, None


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


def _sample(summary: Summary, row: Row) -> list[float | None]:
    numbers = summary.norm, summary.mean, summary.min, summary.max
    # The curve of the elements that are left would drop, as if it had recovered.
    is_broken = has_broken(summary, next(filter(None, row)))
    return [*([None] * 4 if is_broken else numbers), summary.nan, summary.inf]


def _place(overlay: Overlay, stored: StoredRun, span: Span) -> dict[str, object]:
    """`line` is where it is now, from 0, and `where` says where it was when it ran."""
    place = overlay.locate(stored, span)
    return {
        "where": _spell_line(span),
        "uri": place and place.document.uri,
        "line": place and place.span.line - 1,
    }
