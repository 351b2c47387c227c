"""A variable's statistics as an inlay hint and a table."""

from lsprotocol import types

from jaxscope.model.spelling import spell_number
from jaxscope.model.values import Summary, Value
from jaxscope.server.lsp import markdown
from jaxscope.server.runs.overlay import Overlay, PlacedSpan
from jaxscope.server.runs.sparklines import sparklines

MAX_HINT_CHARACTERS = 43
"""VS Code cuts a longer hint, and would cut off the gradient."""
SHOW_TIMELINE = "jaxscope.showTimeline"
_MAX_LEAVES = 100


def hint(value: Value, place: PlacedSpan, history: str | None, with_mean: bool) -> types.InlayHint:
    return types.InlayHint(
        position=place.document.range(place.span).end,
        label=_label(value, with_mean),
        tooltip=markdown.markup(statistics(value, history)),
        padding_left=True,
    )


def _label(value: Value, with_mean: bool) -> str:
    numbers = ""
    if value.value and (mean := _headline(value.value, value.value.mean)):
        numbers += f" μ {mean}" if with_mean else f" {mean}" * _is_faulty(value.value)
    if value.grad and (norm := _headline(value.grad, value.grad.norm)):
        numbers += f" ∇ {norm}"
    room = MAX_HINT_CHARACTERS - len(numbers)
    return (value.type if len(value.type) <= room else value.type[: room - 2] + "…]") + numbers


def history(overlay: Overlay, value: Value, place: PlacedSpan, with_link: bool) -> str | None:
    track = overlay.track_of(value, place.document)
    if not (drawn := track and sparklines(track, value)):
        return None
    link = markdown.command("Timeline", SHOW_TIMELINE, place.document.uri)
    return f"{drawn} · {link}" if with_link else drawn


def statistics(value: Value, history: str | None = None) -> str:
    name = "returned value" if value.role == "return" else markdown.code(value.name)
    heading = f"{name} {markdown.code(value.type)} in {markdown.code(value.function)}"
    heading += f", call {value.call:,}" if value.call is not None else ""
    rows = _rows("value", "gradient", value.value, value.grad)
    # When there are too many, the leaves at fault must be among those shown.
    leaves = sorted(
        value.leaves, key=lambda leaf: not any(map(_is_faulty, (leaf.value, leaf.grad)))
    )
    for leaf in leaves[:_MAX_LEAVES]:
        path = markdown.code(leaf.path)
        rows += _rows(f"{path} {markdown.code(leaf.type)}", f"∇ {path}", leaf.value, leaf.grad)
    hidden = len(leaves) - _MAX_LEAVES
    is_faulty = _is_faulty(value.value) or _is_faulty(value.grad)
    return markdown.markup(
        heading,
        history,
        markdown.table(["", "min", "max", "mean", "norm", "NaN", "inf"], rows) if rows else None,
        markdown.lines(
            f"{hidden:,} more leaves are not shown." if hidden > 0 else None,
            "Min, max, mean and norm cover the finite elements." if is_faulty else None,
            value.note and markdown.prose(value.note),
        ),
    ).value


def _headline(summary: Summary, number: float | None) -> str | None:
    if _is_faulty(summary):
        return "⚠ NaN" if summary.nan else "⚠ inf"
    return None if number is None else spell_number(number)


def _is_faulty(summary: Summary | None) -> bool:
    return summary is not None and bool(summary.nan or summary.inf)


def _rows(
    value_title: str, grad_title: str, value: Summary | None, grad: Summary | None
) -> list[list[str]]:
    return [
        [
            title,
            *("–" if n is None else spell_number(n, 4) for n in (s.min, s.max, s.mean, s.norm)),
            *(f"**{count:,}**" if count else "0" for count in (s.nan, s.inf)),
        ]
        for title, s in ((value_title, value), (grad_title, grad))
        if s is not None
    ]
