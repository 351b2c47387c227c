"""A graph as one HTML file, which works offline and is also the editor's view."""

import base64
import gzip
import hashlib
import json
import re
from html import escape
from typing import Any

from jaxscope.drawing import captions, theme
from jaxscope.drawing.scene import Scene
from jaxscope.model.graph import Graph, magnitude
from jaxscope.model.graph_routes import Routes

_MODULES = ("draw", "camera", "sidebar", "main")
_MAX_LISTED_INPUTS = 300
_MAX_PLAIN_CHARACTERS = 1_000_000


def to_html(graph: Graph) -> str:
    style = theme.variables() + theme.asset("picture.css") + theme.asset("viewer/page.css")
    modules = "\n".join(theme.asset(f"viewer/{name}.mjs") for name in _MODULES)
    # One inline script, in which the modules share a scope.
    script = re.sub(r"^import .*;\n|^export ", "", modules, flags=re.MULTILINE)
    data = json.dumps(_data(Scene(graph)), separators=(",", ":"), allow_nan=False)
    if len(data) > _MAX_PLAIN_CHARACTERS:
        data = base64.b64encode(gzip.compress(data.encode(), 3, mtime=0)).decode()
    fields = {
        "policy": f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        "title": escape(captions.shortened(graph.function, 200)),
        "style": style,
        "data": data.replace("<", "\\u003c"),
        "script": script,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: fields[match[1]], theme.asset("viewer/page.html"))


def _data(scene: Scene) -> dict[str, Any]:
    graph, path = scene.graph, scene.graph.path
    routes = Routes(graph)
    followed = {*routes.onward, *(path.edges if path else ())}.union(*routes.detours.values())
    inputs = [node for node in graph.nodes if node.kind == "input" and node.grad]
    inputs.sort(key=lambda node: -magnitude(node.grad))
    return {
        "function": graph.function,
        "root": graph.root,
        "notes": graph.notes,
        "isInvented": bool(graph.invented),
        "key": captions.KEY,
        "scale": [scene.scale.low, scene.scale.high, captions.LEVELS],
        "lines": graph.lines,
        "boxes": [_box(scene, number, followed) for number in range(len(scene.boxes))],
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


def _box(scene: Scene, number: int, followed: set[int | None]) -> dict[str, Any]:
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
        "size": box.size,
        "loop": box.loop,
        "plot": box.plot and vars(box.plot),
        "standsFor": box.stands_for,
    }
    if box.children:
        layout = scene.layout_of(number)
        lanes = iter(layout.lanes)
        data["width"] = layout.width
        widths = map(scene.width_of, box.children)
        data["children"] = list(zip(box.children, layout.rows, layout.centres, widths))
        data["links"] = [
            {
                "source": link.source,
                "target": link.target,
                "lanes": None if link.is_carried else next(lanes),
                "looks": link.looks,
                "edges": [index for index in link.edges if index in followed],
            }
            for link in box.links
        ]
    return {key: value for key, value in data.items() if value not in (None, "")}


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
