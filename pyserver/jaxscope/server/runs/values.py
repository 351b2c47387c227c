"""A variable's statistics as an inlay hint and a table."""

from collections.abc import Iterator

from lsprotocol import types

from jaxscope.model.bars import depth_bars
from jaxscope.model.spelling import spell_number
from jaxscope.model.values import Summary, Value, layer_names
from jaxscope.server.lsp import markdown
from jaxscope.server.runs.overlay import Overlay, ShownValue
from jaxscope.server.runs.sparklines import sparklines

MAX_HINT_CHARACTERS = 43
"""VS Code cuts a longer hint, and would cut off the gradient."""
SHOW_TIMELINE, SHOW_LAYER = "jaxscope.showTimeline", "jaxscope.showLayer"
_MAX_LEAVES, _MAX_INSTANCES = 100, 32
_BARS_IN_HINT, _BARS_IN_HOVER = 12, 64
_OUTDATED = "A line that this depends on has been edited since. Run the program again."


def hints(
    overlay: Overlay, recorded: list[ShownValue], is_full: bool, with_links: bool
) -> Iterator[types.InlayHint]:
    """Unless they are to be full, they leave out what the code and the other hints have said."""
    types_said: dict[tuple[str, object], str] = {}
    for shown in (each for each in recorded if is_full or _is_worth_a_hint(each, recorded)):
        value = shown.in_layer or shown.value
        numbers, is_outdated = _numbers(overlay, shown, is_full)
        keys = (value.function, value.name), (value.function, value.span.line)
        is_said = not is_full and any(types_said.get(key) == value.type for key in keys)
        types_said |= dict.fromkeys(keys, value.type)
        room = max(MAX_HINT_CHARACTERS - len(numbers), 8)
        kind = value.type if len(value.type) <= room else value.type[: room - 2] + "…]"
        if label := numbers.lstrip() if is_said else kind + numbers:
            yield types.InlayHint(
                position=shown.place.document.range(shown.place.span).end,
                label=label,
                tooltip=markdown.markup(statistics(overlay, shown, with_links)),
                padding_left=True,
                data={"outdated": is_outdated},
            )


def _numbers(overlay: Overlay, shown: ShownValue, is_full: bool) -> tuple[str, bool]:
    """And whether an edit has outdated them, in which case they are in brackets."""
    value, numbers, is_outdated = shown.in_layer or shown.value, "", shown.is_outdated
    if value.value and (mean := _headline(value.value, value.value.mean)):
        numbers += f" μ {mean}" if is_full else f" {mean}" * _is_alarming(shown)
    if value.grad and (norm := _headline(value.grad, value.grad.norm)):
        numbers += f" ∇ {norm}"
        # The others' norm would hide it.
        if value.grad.norm and (count := sum(len(stop.paths) for stop in value.stops)):
            numbers += f", ∇ 0 in {count} of {len(value.leaves)} leaves" * bool(value.leaves)
        is_outdated |= shown.is_gradient_outdated
    for mark, share in (("Δ", value.difference), ("Δ∇", value.grad_difference)):
        numbers += f" {mark} {spell_number(share)}" if share else ""
    if shown.in_layer and numbers:
        numbers += f" in {overlay.layer}"
    elif value.instances and numbers:
        is_gradient = value.grad is not None and not (value.value and value.value.nan)
        numbers += f" {depth_bars(value.instances, is_gradient, _BARS_IN_HINT)}"
    return f" ({numbers[1:]})" if is_outdated and numbers else numbers, is_outdated


def _is_worth_a_hint(shown: ShownValue, others: list[ShownValue]) -> bool:
    value, place = shown.value, shown.place
    if value.role == "return":
        start, end = place.document.ends(place.span)
        text = place.document.line(start[0])[start[1] : end[1]]
        if any((o.value.function, o.value.name) == (value.function, text) for o in others):
            return False
    if value.name == "self":
        return False
    if _is_alarming(shown) or _is_faulty(value.grad) or value.difference or value.grad_difference:
        return True
    is_pytree = not value.type.endswith("]") or value.type.startswith(("dict", "list", "tuple"))
    # The lens has an argument's type, and its caller has its numbers in each layer.
    if is_pytree or value.role == "parameter":
        return value.grad is not None and not value.instances
    return value.grad is not None or not value.function.endswith("<lambda>")


def _is_alarming(shown: ShownValue) -> bool:
    """In a run with no error, an infinity is a mask."""
    summary = (shown.in_layer or shown.value).value
    return summary is not None and bool(summary.nan or (summary.inf and shown.has_run_an_error))


def statistics(overlay: Overlay, shown: ShownValue, with_links: bool) -> str:
    value, whole = shown.in_layer or shown.value, shown.value
    name = "returned value" if value.role == "return" else markdown.code(value.name)
    heading = f"{name} {markdown.code(value.type)} in {markdown.code(value.function)}"
    heading += f", {markdown.prose(shown.when)}" if shown.when else ""
    if shown.in_layer:
        heading += f", in {markdown.code(overlay.layer or '')}"
    elif whole.instances:
        heading += f", pooled over {len(whole.instances)} instances"
    pooled = ", pooled" * bool(value.instances[1:])
    rows = _rows(f"value{pooled}", f"gradient{pooled}", value.value, value.grad)
    # When there are too many, the leaves at fault must be among those shown.
    leaves = sorted(
        value.leaves, key=lambda leaf: not any(map(_is_faulty, (leaf.value, leaf.grad)))
    )
    for leaf in [] if whole.instances else leaves[:_MAX_LEAVES]:
        path = markdown.code(leaf.path)
        rows += _rows(f"{path} {markdown.code(leaf.type)}", f"∇ {path}", leaf.value, leaf.grad)
    hidden = 0 if whole.instances else len(leaves) - _MAX_LEAVES
    is_faulty = _is_faulty(value.value) or _is_faulty(value.grad)
    is_outdated = shown.is_outdated or (shown.is_gradient_outdated and value.grad)
    by_instance = _instances(overlay, whole, with_links) if whole.instances else []
    # A hover is short, and what was asked for comes first.
    first, last = ([], by_instance) if shown.in_layer else (by_instance, [])
    return markdown.markup(
        heading,
        _OUTDATED if is_outdated else None,
        markdown.lines(*_stops(overlay, shown), *_differences(value)),
        *first,
        _history(overlay, shown, with_links),
        markdown.table(["", "min", "max", "mean", "norm", "NaN", "inf"], rows) if rows else None,
        *last,
        markdown.lines(
            f"{hidden:,} more leaves are not shown." if hidden > 0 else None,
            "Min, max, mean and norm cover the finite elements." if is_faulty else None,
            value.note and markdown.prose(value.note),
        ),
    ).value


def _stops(overlay: Overlay, shown: ShownValue) -> Iterator[str]:
    here = shown.place.document
    stored = overlay.runs.current.get(here.path)
    for stop in shown.value.stops:
        if stored and (place := overlay.locate(stored, stop.span)):
            there, line = place.document, place.span.line
            where = f"line {line}" + f" of {there.path.name}" * (there.path != here.path)
            if there.path.suffix == ".ipynb":
                where = f"`{there.line(line).strip()}`"  # Its lines are numbered by cell.
            yield markdown.prose(stop.spell(where))


def _differences(value: Value) -> Iterator[str]:
    for what, share in (("value", value.difference), ("gradient", value.grad_difference)):
        if share:
            yield f"In the comparison, its {what} differs by {spell_number(share)} of its size."


def _history(overlay: Overlay, shown: ShownValue, with_link: bool) -> str | None:
    document = shown.place.document
    track, lane = (
        overlay.track_of(shown.value, document),
        overlay.lane(overlay.runs.current.get(document.path)),
    )
    if not (drawn := track and sparklines(track, shown.value, overlay.layer, lane)):
        return None
    link = markdown.command("Timeline", SHOW_TIMELINE, document.uri)
    return f"{drawn} · {link}" if with_link else drawn


def _instances(overlay: Overlay, value: Value, with_links: bool) -> list[str | None]:
    every = value.instances
    names = dict(zip((each.label for each in every), layer_names([i.label for i in every])))
    picked = value.in_layer(overlay.layer) if overlay.layer else None
    listed = every if len(every) <= _MAX_INSTANCES else value.extremes(_MAX_INSTANCES // 4)
    has_types = any(each.type not in ("", value.type) for each in every)
    rows = []
    for each in listed:
        label = markdown.escape(each.label)
        label = markdown.command(each.label, SHOW_LAYER, names[each.label]) if with_links else label
        label = f"**{label}**" if picked and each in picked.instances else label
        s = each.value or Summary(None, None, None, None, 0, 0)
        numbers = *map(_spell, (s.min, s.max, s.mean)), _norm(each.value), _norm(each.grad)
        rows.append([f"{label} {markdown.code(each.type)}" if has_types else label, *numbers])
    chart = depth_bars(every, value.grad is not None, _BARS_IN_HOVER)
    line = f"{markdown.code(chart)} {'gradient' if value.grad else 'norm'}, first to last"
    if len(listed) < len(every):
        line += ". These are the lowest and the highest"
    if with_links and picked:
        line += f" · {markdown.command('All layers', SHOW_LAYER, None)}"
    return [line, markdown.table(["", "min", "max", "mean", "norm", "∇ norm"], rows)]


def _norm(summary: Summary | None) -> str:
    if summary and _is_faulty(summary):
        kind = "**NaN**" if summary.nan else "inf"
        return kind if summary.norm is None else f"{_spell(summary.norm)}, {kind}"
    return _spell(summary and summary.norm)


def _spell(number: float | None) -> str:
    return "–" if number is None else spell_number(number, 4)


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
            *map(_spell, (s.min, s.max, s.mean, s.norm)),
            *(f"**{count:,}**" if count else "0" for count in (s.nan, s.inf)),
        ]
        for title, s in ((value_title, value), (grad_title, grad))
        if s is not None
    ]
