"""A graph as one HTML file, which works offline and is also the editor's view."""

import base64
import gzip
import hashlib
import json
import re
from html import escape

from jaxscope.drawing import captions, theme
from jaxscope.drawing.scene import Scene
from jaxscope.drawing.shapes import Shapes, legend
from jaxscope.model.graph import Graph, magnitude
from jaxscope.model.graph_routes import Routes

_MODULES = ("picture", "camera", "sidebar", "main")
_MAX_LISTED_INPUTS = 300
_MAX_PLAIN_CHARACTERS = 1_000_000


def to_html(graph: Graph) -> str:
    style = theme.variables() + theme.asset("picture.css") + theme.asset("viewer/page.css")
    modules = "\n".join(theme.asset(f"viewer/{name}.mjs") for name in _MODULES)
    # One inline script, in which the modules share a scope.
    script = re.sub(r"^import .*;\n|^export ", "", modules, flags=re.MULTILINE)
    scene = Scene(graph)
    data = json.dumps(_data(scene), separators=(",", ":"), allow_nan=False)
    if len(data) > _MAX_PLAIN_CHARACTERS:
        data = base64.b64encode(gzip.compress(data.encode(), 3, mtime=0)).decode()
    fields = {
        "policy": f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        "title": escape(captions.shortened(graph.function, 200)),
        "style": style,
        "legend": legend(scene.scale),
        "data": data.replace("<", "\\u003c"),
        "script": script,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: fields[match[1]], theme.asset("viewer/page.html"))


def _data(scene: Scene) -> dict[str, object]:
    graph, path = scene.graph, scene.graph.path
    routes = Routes(graph)
    followed = {*routes.onward, *(path.edges if path else ())}.union(*routes.detours.values())
    inputs = [node for node in graph.nodes if node.kind == "input" and node.grad]
    inputs.sort(key=lambda node: -magnitude(node.grad))
    shapes = Shapes(scene)
    boxes = [_box(scene, shapes, number, followed) for number in range(len(scene.boxes))]
    return {
        "function": graph.function,
        "root": graph.root,
        "notes": graph.notes,
        "isInvented": bool(graph.invented),
        "key": captions.KEY,
        "lines": graph.lines,
        "boxes": boxes,
        "shapes": [
            vars(each) | {"contents": each.contents and vars(each.contents)} for each in shapes.all
        ],
        "focus": graph.focus,
        "opened": sorted(scene.opened),
        "onward": {
            scene.box_of(node): [index, scene.box_of(graph.edges[index].target)]
            for node, index in enumerate(routes.onward)
            if index is not None
        },
        "detours": {scene.box_of(node): edges for node, edges in routes.detours.items()},
        "path": {
            "title": captions.path_title(graph),
            "edges": path.edges if path else [],
            "box": path and scene.box_of(path.node),
            "isFault": bool(path and path.reason != "gradient"),
        },
        "inputs": [
            [scene.box_of(n.id), f"{n.name or n.type}  {captions.numbers(None, n.grad, False)}"]
            for n in inputs[:_MAX_LISTED_INPUTS]
        ],
        "amplifiers": [
            [
                scene.box_of(item.node),
                captions.factor(item),
                item.gain is not None and item.gain <= 1,
            ]
            for item in graph.amplifiers
        ],
    }


def _box(scene: Scene, shapes: Shapes, number: int, followed: set[int | None]) -> dict[str, object]:
    box = scene.boxes[number]
    span = box.span
    data = {
        "kind": box.kind,
        "parent": box.parent,
        "span": [span.file, span.line, span.column, span.end_line, span.end_column],
        "title": box.title,
        "type": box.type,
        "code": box.code,
        "place": box.place,
        "about": box.about,
        "looks": box.looks,
        "closed": shapes.closed(number),
        "loop": box.loop,
        "plot": box.plot and {"caption": box.plot.caption, "stops": box.plot.stops},
        "standsFor": box.stands_for,
    }
    if box.children:
        data["opened"], data["children"] = shapes.opened(number), box.children
        data["links"] = [
            {
                "source": link.source,
                "target": link.target,
                "looks": link.looks,
                "edges": [index for index in link.edges if index in followed],
            }
            for link in box.links
        ]
    return {key: value for key, value in data.items() if value not in (None, "")}


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
