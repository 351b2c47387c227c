"""A graph's first view as an SVG file: its shapes, filled in, under a heading."""

import textwrap
from html import escape
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from jaxscope.drawing import captions, theme
from jaxscope.drawing.scene import Scene
from jaxscope.drawing.shapes import CHARACTER, LINE, Shape, Shapes, legend, moved
from jaxscope.model.graph import Graph

_MARGIN = 16
_MIN_WIDTH = 620
_AMPLIFIERS = 5


def to_svg(graph: Graph) -> str:
    scene = Scene(graph)
    body, body_width, body_height = _FirstView(scene).whole()
    width = max(body_width, _MIN_WIDTH)
    heading, heading_height = _heading(scene, int(width / CHARACTER))
    top = _MARGIN + heading_height
    across, down = round(width + 2 * _MARGIN), round(top + body_height + _MARGIN)
    size, view = f'width="{across}" height="{down}"', f"0 0 {across} {down}"
    style = theme.spelt_out(theme.asset("picture.css") + ".page { fill: var(--page); }\n")
    markup = ElementTree.tostring(body, encoding="unicode")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="{view}" role="img">\n'
        f"<title>The gradient graph of {escape(_printable(graph.function))}</title>\n"
        f'<style>\n{style}</style>\n<rect class="page" {size}/>\n'
        f"{moved(heading, _MARGIN, _MARGIN)}\n"
        f"{moved(markup, _MARGIN + (width - body_width) / 2, top)}\n</svg>\n"
    )


class _FirstView:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._shapes = scene, Shapes(scene)
        path = scene.graph.path
        self._hot = set(path.edges if path else ())
        self._birth = scene.box_of(path.node) if path and path.reason != "gradient" else None

    def whole(self) -> tuple[Element, int, int]:
        """With its width and its height. Only a loop keeps its frame, for the sake of its plot."""
        focus = self._scene.graph.focus
        element, shape = self._filled(focus, is_hot=False), self._shape(focus)
        if self._scene.boxes[focus].plot:
            return element, shape.width, shape.height
        assert shape.contents
        del element[-1].attrib["transform"]
        return element[-1], shape.contents.width, shape.contents.height

    def _shape(self, number: int) -> Shape:
        is_open = number in self._scene.opened
        return self._shapes.all[(self._shapes.opened if is_open else self._shapes.closed)(number)]

    def _filled(self, number: int, is_hot: bool) -> Element:
        box, shape = self._scene.boxes[number], self._shape(number)
        flags = {"hot": is_hot, "birth": number == self._birth, "open": shape.contents}
        element = ElementTree.fromstring(f"<g>{shape.markup}</g>")
        element.set("class", " ".join([box.kind, *filter(flags.get, flags)]))
        numbers, tone = box.looks[0] if box.looks else ("", "")
        caption = box.plot.caption if box.plot else ""
        texts = {"title": box.title, "type": box.type, "code": box.code, "place": box.place}
        _write(element, **texts, numbers=numbers, caption=caption)
        for stripe in element.findall("*[@class='stripe']"):
            stripe.set("class", f"stripe {tone}")
        if shape.contents:
            self._fill_contents(element[-1], number)
        return element

    def _fill_contents(self, contents: Element, number: int) -> None:
        box = self._scene.boxes[number]
        lit: set[int] = set()
        for part in contents.findall("*[@data-link]"):
            link, kind = box.links[int(part.attrib.pop("data-link"))], part.attrib["class"]
            label, tone = link.looks[0]
            if kind == "labels":
                _write(part, label=label)
            elif kind != "halo":
                part.set("class", f"{kind} {tone}")
            elif self._hot.isdisjoint(link.edges):
                contents.remove(part)
            else:
                del part.attrib["display"]
                lit |= {link.source, link.target}
        for slot, child in zip(contents.findall("*[@class='slot']"), box.children):
            slot.append(self._filled(child, child in lit))


def _write(element: Element, **texts: str) -> None:
    for blank in element.findall(".//*[@data-text]"):
        if blank.attrib["data-text"] in texts:
            blank.text = _printable(texts[blank.attrib.pop("data-text")])


def _heading(scene: Scene, columns: int) -> tuple[str, float]:
    """With its height."""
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
    lines = [
        f'<text class="{kind}" y="{LINE * row}">{escape(_printable(text))}</text>'
        for row, (text, kind) in enumerate(rows, 1)
    ]
    y = LINE * (len(rows) + 1.5)
    return "".join(lines) + moved(legend(scene.scale), 0, y - 12), y + LINE * 1.5


def _printable(text: str) -> str:
    return captions.shortened(text, 10_000)
