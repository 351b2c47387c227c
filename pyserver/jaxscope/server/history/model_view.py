"""The answer to `jaxscope/model`: the open part of the module tree, and one heat map."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from jaxscope.model.findings import Span
from jaxscope.model.timelines import Series
from jaxscope.model.tracks import Row, Track, has_broken
from jaxscope.model.values import layer_names
from jaxscope.server.history import model_tree
from jaxscope.server.history.model_tree import Node
from jaxscope.server.history.plots import place_of
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.stored_run import StoredRun

_TITLES = ("norm", "gradient norm", "update / norm", "zeros", "gradient's zeros")
_FIRST_COLUMN = 1
_MAX_ROWS_OPEN_AT_FIRST = _MAX_ARRAYS_BY_NAME = 30


class _HeatRow(NamedTuple):
    label: str
    layer: str | None
    span: Span
    numbers: list[float | None]


def view(
    overlay: Overlay, stored: StoredRun, toggled: Collection[str], heat: str | None
) -> dict[str, object] | None:
    """`toggled` are the paths that the user has opened or closed."""
    chosen = overlay.track(stored)
    track = next((t for t in (chosen, *stored.all_tracks) if t and t.parameters), chosen)
    if track is None:
        return None
    roots, sample = _tree_of(track), overlay.sample(stored)
    maps = dict(_heat_maps(track, roots, stored, overlay.lane(stored)))
    heat = heat if heat in maps else next(iter(maps), None)
    rows = [
        {
            **place_of(overlay, stored, node.span),
            "path": node.path,
            "name": node.name,
            "depth": depth,
            "isOpen": is_open if node.children else None,
            "type": node.parameter and node.parameter.type,
            "size": node.size,
            "layer": _layer_of(node, stored),
            "numbers": list(map(_as_json, node.rows)),
        }
        for node, depth, is_open in _visible(roots, toggled, _open_at_first(roots))
    ]
    return {
        "run": stored.key,
        "track": stored.tracks.index(track) if track in stored.tracks else None,
        "function": track.function,
        "unit": track.unit,
        "steps": track.steps,
        "picked": sample[1] if sample and sample[0] is track else None,
        "telling": track.telling_sample(stored.run.findings),
        "layer": overlay.layer,
        "rows": rows,
        "heatMaps": list(maps),
        "heat": heat
        and {
            "title": heat,
            "isShare": heat.endswith("zeros"),
            "rows": [
                {
                    **place_of(overlay, stored, row.span),
                    "label": row.label,
                    "layer": row.layer,
                    "numbers": _as_json(row.numbers),
                }
                for row in maps[heat]()
            ],
        },
    }


@lru_cache(maxsize=2)
def _tree_of(track: Track) -> list[Node]:
    return model_tree.tree_of(track)


def _open_at_first(roots: list[Node]) -> set[str]:
    """As many whole levels as are easy to take in, and the first in any case."""
    opened, level, count = set[str](), roots, len(roots)
    while below := [child for node in level for child in node.children]:
        count += len(below)
        if opened and count > _MAX_ROWS_OPEN_AT_FIRST:
            break
        opened, level = opened | {node.path for node in level}, below
    return opened


def _visible(
    nodes: list[Node], toggled: Collection[str], at_first: set[str], depth: int = 0
) -> Iterator[tuple[Node, int, bool]]:
    for node in nodes:
        is_open = (node.path in at_first) != (node.path in toggled)
        yield node, depth, is_open
        if is_open:
            yield from _visible(node.children, toggled, at_first, depth + 1)


def _heat_maps(
    track: Track, roots: list[Node], stored: StoredRun, lane: int | None
) -> Iterator[tuple[str, Callable[[], list[_HeatRow]]]]:
    if len(layers := model_tree.layers_of(roots)) > 1:
        for column in dict.fromkeys((_FIRST_COLUMN, *range(len(_TITLES)))):
            yield f"parameters: {_TITLES[column]}", partial(_of_parameters, layers, column, stored)
        # One array may be all that is wrong with its layer.
        by_name: dict[str, list[Node]] = {}
        for layer in layers:
            for node in (node for node in layer.walk()[1:] if node.parameter):
                by_name.setdefault(node.path[len(layer.path) :].removeprefix("."), []).append(node)
        for name, nodes in list(by_name.items())[:_MAX_ARRAYS_BY_NAME]:
            for column in (1, 2) if len(nodes) > 1 else ():
                yield f"{name}: {_TITLES[column]}", partial(_of_parameters, nodes, column, stored)
    for series, _ in track.rows:
        if any(part.instance for part in track.parts_of(series)):
            what = "gradient norm" if series.is_gradient else "norm"
            title = f"{series.name} in {series.function}:{series.span.line}: {what}"
            yield title, partial(_of_variable, track, series, lane)


def _of_parameters(layers: list[Node], column: int, stored: StoredRun) -> list[_HeatRow]:
    named = ((node, _layer_of(node, stored)) for node in layers)
    return [_HeatRow(layer or n.path, layer, n.span, n.rows[column]) for n, layer in named]


def _of_variable(track: Track, series: Series, lane: int | None) -> list[_HeatRow]:
    parts = [part for part in track.in_lane(series, lane) if part.instance]
    labels = [part.instance or "" for part in parts]
    return [
        _HeatRow(label, layer, series.span, _norms(track.row_of(part)))
        for part, label, layer in zip(parts, labels, layer_names(labels))
    ]


def _norms(row: Row) -> list[float | None]:
    first = next(filter(None, row), None)
    return [
        s and first and (math.inf if s.norm is None or has_broken(s, first) else s.norm)
        for s in row
    ]


def _layer_of(node: Node, stored: StoredRun) -> str | None:
    """The innermost that holds it. A path has its variable's name before any label."""
    path = f".{node.path}."
    found = [
        layer
        for layer in stored.layers
        if any(f".{layer.replace('/', '.')}{end}" in path for end in ".[")
    ]
    return max(found, key=len, default=None)


def _as_json(numbers: list[float | None]) -> list[float | str | None]:
    return [n if n is None else float(f"{n:.4g}") if n < 1e308 else "not finite" for n in numbers]
