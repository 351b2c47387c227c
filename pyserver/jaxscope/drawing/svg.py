"""A graph's first view as an SVG file. The page's `draw.mjs` draws the same shapes."""

import itertools
import math
import textwrap
from dataclasses import dataclass
from html import escape

from jaxscope.drawing import captions, theme
from jaxscope.drawing.scene import CHARACTER, LINE, PADDING, PLOT, Link, Plot, Scene
from jaxscope.model.graph import Graph

_ROW_GAP = 36
_MARGIN = 16
_MIN_WIDTH = 620
_AMPLIFIERS = 5


@dataclass(frozen=True)
class _Drawn:
    width: float
    height: float
    markup: str


def to_svg(graph: Graph) -> str:
    scene = Scene(graph)
    body = _Painter(scene).whole(graph.focus)
    width = max(body.width, _MIN_WIDTH)
    header = _header(scene, int(width / CHARACTER))
    top = _MARGIN + header.height
    size = f'width="{width + 2 * _MARGIN:.0f}" height="{top + body.height + _MARGIN:.0f}"'
    view = f"0 0 {width + 2 * _MARGIN:.0f} {top + body.height + _MARGIN:.0f}"
    style = theme.spelt_out(theme.asset("picture.css") + ".page { fill: var(--page); }\n")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="{view}" role="img">\n'
        f"<title>The gradient graph of {_plain(graph.function)}</title>\n"
        f'<style>\n{style}</style>\n<rect class="page" {size}/>\n'
        f"{_moved(header.markup, _MARGIN, _MARGIN)}"
        f"{_moved(body.markup, _MARGIN + (width - body.width) / 2, top)}</svg>\n"
    )


class _Painter:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._opened = scene, scene.opened
        path = scene.graph.path
        self._hot = set(path.edges if path else ())
        self._birth = scene.box_of(path.node) if path and path.reason != "gradient" else None

    def whole(self, number: int) -> _Drawn:
        return (
            self._box(number, False) if self._scene.boxes[number].plot else self._contents(number)
        )

    def _contents(self, number: int) -> _Drawn:
        box = self._scene.boxes[number]
        hot = [link for link in box.links if not self._hot.isdisjoint(link.edges)]
        lit = {end for link in hot for end in (link.source, link.target)}
        drawn = [self._box(child, child in lit) for child in box.children]
        layout = self._scene.layout_of(number)
        heights = [0.0] * (max(layout.rows, default=0) + 1)
        for row, child in zip(layout.rows, drawn):
            heights[row] = max(heights[row], child.height)
        tops = [0.0, *itertools.accumulate(height + _ROW_GAP for height in heights)]
        fed = {link.target for link in box.links if not link.is_carried}
        spots = {
            child: (x, tops[row] + (0 if child in fed else heights[row] - one.height), one, row)
            for child, x, row, one in zip(box.children, layout.centres, layout.rows, drawn)
        }
        width, wires, labels = layout.width, [], []
        for link, lanes in zip((x for x in box.links if not x.is_carried), layout.lanes):
            x, y, one, row = spots[link.source]
            points = [(x, y + one.height), (x, tops[row] + heights[row])]
            for crossed, lane in enumerate(lanes, row + 1):
                points += [(lane, tops[crossed]), (lane, tops[crossed] + heights[crossed])]
            x, y, one, _ = spots[link.target]
            x0, y0 = points[-1]
            x1 = _arrival(x0, x, one.width)
            wires.append(_wire(link, _curve([*points, (x1, y)]), link in hot))
            labels.append(_label(link.looks[0][0], (x0 + x1) / 2, (y0 + y) / 2))
        for link in (link for link in box.links if link.is_carried):
            (x0, y0, one, _), (x1, y1, other, _) = spots[link.source], spots[link.target]
            start, end = f"{x0 + one.width / 2 - 8} {y0 + one.height}", x1 + other.width / 2 - 8
            way = f"M{start}v7H{width - 6}V{y1 - 7}H{end}v7"
            wires.append(_wire(link, way, link in hot))
        boxes = [_moved(one.markup, x - one.width / 2, y) for x, y, one, _ in spots.values()]
        return _Drawn(width, tops[-1] - _ROW_GAP, "".join([*wires, *boxes, *labels]))

    def _box(self, number: int, is_hot: bool) -> _Drawn:
        box = self._scene.boxes[number]
        width, head = box.size
        height, inside = head, ""
        classes = [box.kind, *["hot"] * is_hot, *["birth"] * (number == self._birth)]
        if number in self._opened:
            contents = self._contents(number)
            width = self._scene.width_of(number)
            height = round(head + contents.height + 2 * PADDING)
            inside = _moved(contents.markup, (width - contents.width) / 2, head + PADDING / 2)
            classes.append("open")
        mark = "" if not box.children else "▾ " if inside else "▸ "
        parts = [
            f'<rect class="frame" width="{width}" height="{height}" rx="5"/>',
            f'<text class="title" x="11" y="{LINE}">{mark}{_plain(box.title)}'
            f'<tspan class="dim"> {_plain(box.type)}</tspan></text>',
        ]
        if box.looks:
            (numbers, tone), y = box.looks[0], LINE * (2 + bool(box.code))
            parts += [
                f'<path class="stripe {tone}" d="M3.5 3V{head - 3}"/>',
                _text(box.code, 11, 2 * LINE, "dim"),
                _text(numbers, 11, y),
                _text(box.place, width - 8, y, "dim end"),
            ]
        if box.plot:
            parts.append(_moved(_plot(box.plot, box.size[0] - 22), 11, head - PLOT))
        return _Drawn(width, height, f'<g class="{" ".join(classes)}">{"".join(parts)}{inside}</g>')


def _plot(plot: Plot, width: float) -> str:
    step, height = width / max(len(plot.heights) - 1, 1), PLOT - 22
    points = [(round(i * step, 1), share) for i, share in enumerate(plot.heights)]
    curve = " ".join(f"{x},{height * (1 - share):.1f}" for x, share in points if share is not None)
    gaps = "".join(f"M{x} 0v4" for x, share in points if share is None)
    return (
        f'<path class="axis" d="M0 0V{height}H{width}"/><polyline class="curve" points="{curve}"/>'
        + f'<path class="gap" d="{gaps}"/>' * bool(gaps)
        + _text(plot.caption, 0, PLOT - 8, "dim")
    )


def _header(scene: Scene, columns: int) -> _Drawn:
    graph = scene.graph
    ranked = [
        f"  {captions.factor(item)}  {(place := f'{item.span.file}:{item.span.line}')}"
        f"  {graph.lines.get(place, '')}"
        for item in graph.amplifiers[:_AMPLIFIERS]
    ]
    prose = [*graph.notes, f"Highlighted: {captions.path_title(graph)}.", captions.KEY]
    rows = [(f"The gradient graph of {graph.function}", "title")]
    rows += [(row, "dim") for text in prose for row in textwrap.wrap(text, columns)]
    rows += [("Lines that amplify most", "title")] * bool(ranked)
    rows += [(captions.shortened(row, columns), "") for row in ranked]
    parts = [_text(text, 0, LINE * row, kind) for row, (text, kind) in enumerate(rows, 1)]
    y = LINE * (len(rows) + 1.5)
    parts.append(_text(f"∇ 1e{scene.scale.low}", 54, y, "end"))
    parts += [f'<path class="m{i}" d="M{60 + 16 * i} {y - 4}h16"/>' for i in range(captions.LEVELS)]
    parts.append(_text(f"1e{scene.scale.high}", 66 + 16 * captions.LEVELS, y))
    return _Drawn(0, y + LINE * 1.5, "".join(parts))


def _arrival(start: float, centre: float, width: float) -> float:
    """Only a link from far away lands near a corner, so that neither links nor labels meet."""
    reach = max(width / 2 - 64, 0)
    nearest = min(max(start, centre - reach), centre + reach)
    return nearest + 48 * math.tanh((start - nearest) / 300)


def _curve(points: list[tuple[float, float]]) -> str:
    steps = (
        f"C{x0:g} {(y0 + y1) / 2:g} {x1:g} {(y0 + y1) / 2:g} {x1:g} {y1:g}"
        for (x0, y0), (x1, y1) in itertools.pairwise(points)
    )
    return f"M{points[0][0]:g} {points[0][1]:g}{''.join(steps)}"


def _wire(link: Link, way: str, is_hot: bool) -> str:
    classes = f"wire {link.looks[0][1]}{' carried' * link.is_carried}"
    return f'<path class="halo" d="{way}"/>' * is_hot + f'<path class="{classes}" d="{way}"/>\n'


def _label(text: str, x: float, y: float) -> str:
    width = len(text) * 6.1 + 6
    tag = f'<rect class="tag" x="{x - width / 2:g}" y="{y - 7:g}" width="{width:g}" height="13"/>'
    return tag + _text(text, x, y + 3, "label") if text else ""


def _text(text: str, x: float, y: float, classes: str = "") -> str:
    return f'<text class="{classes}" x="{x:g}" y="{y:g}">{_plain(text)}</text>' if text else ""


def _plain(text: str) -> str:
    return escape(captions.shortened(text, 10_000))


def _moved(markup: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:g} {y:g})">{markup}</g>\n'
