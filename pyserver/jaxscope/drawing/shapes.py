"""The one drawing of a graph: SVG for each box, closed and open, with blanks for its text.

`svg.py` fills these in for a file, and the page's `picture.mjs` for whatever the user opens. An
open box has a slot for each child, of the size that the child has in the first view. Boxes that
look alike share a shape, so a graph of any size has few.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxscope.drawing import captions
from jaxscope.drawing.layout import lay_out, spread_apart
from jaxscope.drawing.scene import Box, Scene

CHARACTER = 6.7
LINE = 15
_PLOT = 74
_PADDING = 14
_LABEL_WIDTH = 78
_ROW_GAP = 36
_WAY_BACK = 24

_Point = tuple[float, float]
_Size = tuple[int, int]


class Slot(NamedTuple):
    x: float
    y: float
    width: int
    height: int
    row: int
    is_at_top: bool
    """Of its row. A box that nothing leads to is at the bottom."""

    @property
    def centre(self) -> float:
        return self.x + self.width / 2


@dataclass(frozen=True)
class Contents:
    """Where the `contents` element of an open box lies, and what lies where in it."""

    x: float
    y: float
    width: int
    height: int
    rows: list[tuple[int, int]]
    """The top and the bottom of each."""
    slots: list[Slot]


@dataclass(frozen=True)
class Shape:
    markup: str
    """It holds no text of the user's. `data-text` names a blank, and `data-link` says which of the
    box's links an element belongs to."""
    width: int
    height: int
    contents: Contents | None = None


class _Head(NamedTuple):
    """All that decides how a closed box looks."""

    width: int
    height: int
    is_group: bool
    lines: int
    plot: tuple[float | None, ...] | None


class _Link(NamedTuple):
    source: int
    target: int
    is_carried: bool


class Shapes:
    """`closed` and `opened` give positions in `all`."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._heads: dict[int, _Head] = {}
        self._positions: dict[Hashable, int] = {}
        self.all: list[Shape] = []

    def closed(self, number: int) -> int:
        if (head := self._head(number)) not in self._positions:
            self._add(head, Shape(_frame(head, head.width, head.height), head.width, head.height))
        return self._positions[head]

    def opened(self, number: int) -> int:
        box = self._scene.boxes[number]
        position = {child: index for index, child in enumerate(box.children)}
        sizes = tuple(map(self._size_at_first, box.children))
        links = tuple(
            _Link(position[x.source], position[x.target], x.is_carried) for x in box.links
        )
        if (key := (self._head(number), sizes, links)) not in self._positions:
            self._add(key, _open_box(*key))
        return self._positions[key]

    def _add(self, key: Hashable, shape: Shape) -> None:
        self._positions[key] = len(self.all)
        self.all.append(shape)

    def _head(self, number: int) -> _Head:
        if number not in self._heads:
            self._heads[number] = _head_of(self._scene.boxes[number])
        return self._heads[number]

    def _size_at_first(self, number: int) -> _Size:
        is_open = number in self._scene.opened
        sized = self.all[self.opened(number)] if is_open else self._head(number)
        return sized.width, sized.height


def legend(scale: captions.Scale) -> str:
    """Of the colours and widths. It is one line high."""
    samples = (f'<path class="m{i}" d="M{60 + 16 * i} 8h16"/>' for i in range(captions.LEVELS))
    return (
        f'<text class="end" x="54" y="12">∇ 1e{scale.low}</text>{"".join(samples)}'
        f'<text x="{66 + 16 * captions.LEVELS}" y="12">1e{scale.high}</text>'
    )


def moved(markup: str, x: float, y: float, attributes: str = "") -> str:
    return f'<g {attributes} transform="translate({x:g} {y:g})">{markup}</g>'


def _head_of(box: Box) -> _Head:
    first = len(box.title) + len(box.type) + bool(box.type) + 3 * bool(box.children)
    if box.kind == "port":
        return _Head(round(first * CHARACTER) + 18, LINE + 6, False, 1, None)
    numbers = max((len(text) for text, _ in box.looks), default=0)
    characters = max(first, len(box.code), numbers + len(box.place) + 1, 36 * bool(box.plot))
    # In steps, so that a loop's passes look alike.
    width, lines = 20 * math.ceil(characters * CHARACTER / 20 + 1), 2 + bool(box.code)
    plot = tuple(box.plot.heights) if box.plot else None
    return _Head(width, LINE * lines + 8 + _PLOT * bool(box.plot), bool(box.children), lines, plot)


def _frame(head: _Head, width: int, height: int) -> str:
    toggle = f'<tspan class="toggle">{"▾" if height > head.height else "▸"} </tspan>'
    parts = [
        f'<rect class="frame" width="{width}" height="{height}" rx="5"/>',
        f'<text class="title" x="11" y="{LINE}">{toggle * head.is_group}'
        '<tspan data-text="title"/> <tspan class="dim" data-text="type"/></text>',
    ]
    if head.lines > 1:
        parts += [
            f'<path class="stripe" d="M3.5 3V{head.height - 3}"/>',
            _blank("code", 11, 2 * LINE, "dim") * (head.lines > 2),
            _blank("numbers", 11, head.lines * LINE, "numbers"),
            _blank("place", width - 8, head.lines * LINE, "dim end"),
        ]
    if head.plot is not None:
        parts.append(moved(_plot(head.plot, head.width - 22), 11, head.height - _PLOT))
    return "".join(parts)


def _plot(heights: Sequence[float | None], width: int) -> str:
    step, height = width / max(len(heights) - 1, 1), _PLOT - 34
    points = [(round(i * step, 1), share) for i, share in enumerate(heights)]
    curve = " ".join(f"{x},{height * (1 - share):.1f}" for x, share in points if share is not None)
    gaps = "".join(f"M{x} 0v4" for x, share in points if share is None)
    return (
        f'<path class="axis" d="M0 0V{height}H{width}"/><polyline class="curve" points="{curve}"/>'
        + f'<path class="gap" d="{gaps}"/>' * bool(gaps)
        + f'<path class="cursor" d="M0 0V{height}" display="none"/>'
        + f'<rect class="for-slider" y="{height + 2}" width="{width}" height="14" fill="none"/>'
        + _blank("caption", 0, _PLOT - 6, "dim caption")
    )


def _open_box(head: _Head, sizes: Sequence[_Size], links: Sequence[_Link]) -> Shape:
    forward = tuple(link[:2] for link in links if not link.is_carried)
    layout = lay_out(tuple(width for width, _ in sizes), forward)
    heights = [0] * (max(layout.rows, default=0) + 1)
    for row, (_, height) in zip(layout.rows, sizes):
        heights[row] = max(heights[row], height)
    tops = itertools.accumulate((height + _ROW_GAP for height in heights), initial=0)
    rows = [(top, top + height) for top, height in zip(tops, heights)]
    fed = {target for _, target in forward}
    slots = [
        Slot(x - w / 2, rows[row][0] if i in fed else rows[row][1] - h, w, h, row, i in fed)
        for i, (x, row, (w, h)) in enumerate(zip(layout.centres, layout.rows, sizes))
    ]
    across, down = layout.width + _WAY_BACK * (len(forward) < len(links)), rows[-1][1]
    wires, lanes = [], iter(layout.lanes)
    ends: dict[int, dict[int, list[_Point]]] = {}
    for number, link in enumerate(links):
        source, target = slots[link.source], slots[link.target]
        if link.is_carried:
            wires.append(_wire(number, _way_back(source, target, across - 6), "wire carried"))
        else:
            points = _way_down(source, target, next(lanes), rows)
            wires.append(_wire(number, _curve(points), "wire"))
            ends.setdefault(target.row, {})[number] = points[-2:]
    labels = [_label(*placed) for row in ends.values() for placed in _label_places(row)]
    boxes = [moved("", slot.x, slot.y, 'class="slot"') for slot in slots]
    width, height = max(head.width, across + 2 * _PADDING), head.height + down + 2 * _PADDING
    x, y = (width - across) / 2, head.height + _PADDING / 2
    inside = moved("".join([*wires, *boxes, *labels]), x, y, 'class="contents"')
    contents = Contents(x, y, across, down, rows, slots)
    return Shape(_frame(head, width, height) + inside, width, height, contents)


def _way_down(
    source: Slot, target: Slot, lanes: Sequence[float], rows: Sequence[tuple[int, int]]
) -> list[_Point]:
    """It passes each row between the two in a lane of its own."""
    points = [(source.centre, source.y + source.height), (source.centre, rows[source.row][1])]
    for lane, (top, bottom) in zip(lanes, rows[source.row + 1 :]):
        points += [(lane, top), (lane, bottom)]
    # Only a link from far away lands near a corner, so that neither links nor labels meet.
    start, reach = points[-1][0], max(target.width / 2 - 64, 0)
    nearest = min(max(start, target.centre - reach), target.centre + reach)
    return [*points, (round(nearest + 48 * math.tanh((start - nearest) / 300), 1), target.y)]


def _way_back(source: Slot, target: Slot, margin: float) -> str:
    x0, y0 = source.x + source.width - 8, source.y + source.height
    x1, y1 = target.x + target.width - 8, target.y
    points = [(x0, y0), (x0, y0 + 7), (margin, y0 + 7), (margin, y1 - 7), (x1, y1 - 7), (x1, y1)]
    return "M" + "L".join(f"{x:g},{y:g}" for x, y in points)


def _curve(points: Sequence[_Point]) -> str:
    steps = (
        f"C{x0:g},{(y0 + y1) / 2:g} {x1:g},{(y0 + y1) / 2:g} {x1:g},{y1:g}"
        for (x0, y0), (x1, y1) in itertools.pairwise(points)
    )
    return f"M{points[0][0]:g},{points[0][1]:g}{''.join(steps)}"


def _wire(number: int, way: str, classes: str) -> str:
    """The page can move a way whose points are all absolute, and written `x,y`."""
    return (
        f'<path class="halo" data-link="{number}" d="{way}" display="none"/>'
        f'<path class="{classes}" data-link="{number}" d="{way}"/>'
    )


def _label_places(wires: dict[int, list[_Point]]) -> Iterator[tuple[int, float, float]]:
    """For the wires that end on one row. If they are crowded, they take two lines in turn."""
    middles = sorted(((a[0] + b[0]) / 2, (a[1] + b[1]) / 2, n) for n, (a, b) in wires.items())
    is_crowded = any(b[0] - a[0] < _LABEL_WIDTH for a, b in itertools.pairwise(middles))
    lines = [(middles[::2], -7), (middles[1::2], 7)] if is_crowded else [(middles, 0)]
    for line, down in lines:
        across = spread_apart([(x, _LABEL_WIDTH - 18, 1.0) for x, _, _ in line])
        yield from ((n, round(x, 1), y + down) for x, (_, y, n) in zip(across, line))


def _label(number: int, x: float, y: float) -> str:
    """Twice: the first is thick, in the colour of the page, and hides the wire."""
    texts = _blank("label", 0, 3, "tag") + _blank("label", 0, 3, "label")
    return moved(texts, x, y, f'class="labels" data-link="{number}"')


def _blank(name: str, x: float, y: float, classes: str) -> str:
    return f'<text class="{classes}" x="{x:g}" y="{y:g}" data-text="{name}"/>'
