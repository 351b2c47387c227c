"""What is drawn: a box for each node and each group, and in each group the links between its boxes.

A group's picture is complete by itself. What it takes from outside comes in by a port, so opening
one group changes nothing in another, and no view is ever larger than what the user has opened.
"""

import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxscope.drawing import captions
from jaxscope.model.findings import Related, Span
from jaxscope.model.graph import Edge, Graph, Group, Node, Share, gain, magnitude

_MAX_CHARACTERS = 36
_MAX_PORTS = 8
_MAX_PLOTTED = 240
_BOXES_AT_FIRST = 36

Look = tuple[str, str]
"""A caption and a tone."""


@dataclass
class Plot:
    heights: list[float | None]
    """From 0 to 1 on a log scale, with None where the gradient is not finite."""
    caption: str
    stops: list[tuple[float, str]]
    """For each measured iteration, how far along it is, and its caption."""


@dataclass(slots=True)
class Link:
    source: int
    target: int
    edges: list[int]
    is_carried: bool
    looks: list[Look] = field(default_factory=list)
    """Pooled, and then for each measured iteration."""


@dataclass(slots=True)
class Box:
    kind: str
    parent: int | None
    span: Span
    title: str
    type: str = ""
    code: str = ""
    place: str = ""
    about: str = ""
    looks: list[Look] = field(default_factory=list)
    loop: int | None = None
    """The innermost loop around it."""
    plot: Plot | None = None
    children: list[int] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    stands_for: int | None = None
    """For a port, the box outside."""


class Scene:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.scale = graph, captions.Scale(graph)
        self._shares: dict[tuple[int, int], list[Share]] = {}
        for share in graph.shares:
            self._shares.setdefault((share.source, share.group), []).append(share)
        self.boxes: list[Box] = []
        """The groups, then the nodes, then the ports."""
        self._chains: list[list[int]] = []
        for group in graph.groups:
            around = [] if group.parent is None else self._chains[group.parent]
            self._chains.append([*around, group.id])
            self._add(self._group_box(group))
        for node in graph.nodes:
            self._add(self._node_box(node))
            chain = [*self._chains[node.group], self.box_of(node.id)]
            for outer, inner in zip(chain[-2::-1], chain[::-1]):
                if self.boxes[outer].children[-1:] == [inner]:
                    break
                self.boxes[outer].children.append(inner)
        self._results: list[dict[int, Node]] = [{} for _ in graph.groups]
        self._connect()
        for group in graph.groups:
            self._describe(group)
        self.opened = self._opened_at_first()

    def box_of(self, node: int) -> int:
        return len(self.graph.groups) + node

    def _opened_at_first(self) -> set[int]:
        """Down to the user's variables, as far as one screen allows, and down to a NaN's birth."""
        focus, path = self.graph.focus, self.graph.path
        opened, pending = {focus}, [focus]
        count = len(self.boxes[focus].children)
        for box in (self.boxes[number] for number in pending):
            alike: dict[tuple[str, int], list[int]] = {}
            for child in filter(self._holds_variables, box.children):
                span = self.boxes[child].span
                alike.setdefault((span.file, span.line), []).append(child)
            for twins in alike.values():
                more = sum(len(self.boxes[twin].children) for twin in twins)
                if count + more <= _BOXES_AT_FIRST or count <= 3:
                    count += more
                    opened.update(twins)
                    pending += twins
        if path and path.reason != "gradient":
            opened.update(self._chains[self.graph.nodes[path.node].group])
        return opened

    def _holds_variables(self, number: int) -> bool:
        box = self.boxes[number]
        if box.kind == "statement":
            return any(map(self._holds_variables, box.children))
        inner = (self.boxes[child] for child in box.children)
        return box.kind in ("function", "loop", "branch") or (
            box.kind == "scope" and any(child.children for child in inner)
        )

    def _add(self, box: Box) -> int:
        if box.parent is not None:
            parent = self.boxes[box.parent]
            box.loop = box.parent if parent.kind == "loop" else parent.loop
        self.boxes.append(box)
        return len(self.boxes) - 1

    def _group_box(self, group: Group) -> Box:
        title = group.name or group.title or (group.kind if group.id else self.graph.function)
        if group.name and group.title and group.name == "return":
            title = group.title
        code = self.graph.lines.get(f"{group.span.file}:{group.span.line}", "")
        code = re.sub(r"^(return |[\w, ()]+ = )", "", code) if group.name else ""
        if group.kind == "bundle" or (group.name and not (group.title or "()").endswith("()")):
            code = group.title or ""
        if group.loop:
            code = f"{group.title}, {group.loop.length:,} iterations"
        code = "" if code == title else code
        box = Box(group.kind, group.parent, group.span, _short(title), code=_short(code))
        box.place, box.plot = self._place(group.span), _plot(group)
        return box

    def _node_box(self, node: Node) -> Box:
        name = node.name or node.text
        box = Box(node.kind, node.group, node.span, _tail(name), _short(node.type))
        if node.kind not in ("input", "constant"):
            box.code = _short(node.text) if node.name else ""
        box.place = self._place(node.span)
        box.looks = self._looks([node], len(node.iterations))
        facts = [name] * (name != box.title) + [f"scope: {node.stack}"] * bool(node.stack)
        box.about = "\n".join([*facts, self._in_full(box, [node])])
        return box

    def _in_full(self, box: Box, nodes: list[Node]) -> str:
        value, grad = (captions.pooled(getattr(n, k) for n in nodes) for k in _FIELDS)
        around = () if box.parent is None else self._chains[box.parent]
        is_bypassed = grad is None and any(self.boxes[group].kind == "rule" for group in around)
        gradient = "none here, as the function has its own rule" if is_bypassed else None
        if stop := _stop(nodes):
            gradient = f"exactly 0: {stop.message} ({stop.span.file}:{stop.span.line})"
        return f"value: {captions.in_full(value)}\ngradient: {gradient or captions.in_full(grad)}"

    def _place(self, span: Span) -> str:
        """The function's own file goes without saying."""
        if span.file == self.graph.groups[0].span.file:
            return f":{span.line}" * bool(span.file)
        return f"{captions.shortened(posixpath.basename(span.file), 14)}:{span.line}"

    def _describe(self, group: Group) -> None:
        box, results = self.boxes[group.id], list(self._results[group.id].values())
        reached = [node for node in results if node.grad] or results
        if reached:
            box.type = _short(reached[0].type) if len(reached) == 1 else ""
            box.looks = self._looks(reached, self._measured(box.loop, reached))
            box.about = self._in_full(box, reached)
        else:
            box.looks = [("unused", "none")]
        for link in box.links:
            link.looks = self._link_looks(link)
        repeats: dict[tuple[Span, str], list[Box]] = {}
        for child in (self.boxes[number] for number in box.children):
            if child.code and child.kind not in ("bundle", "carry", "slice", "result"):
                repeats.setdefault((child.span, child.title + child.code), []).append(child)
        for passes in (passes for passes in repeats.values() if len(passes) > 1):
            for number, child in enumerate(passes):
                child.place = f"#{number} {child.place}"

    def _measured(self, loop: int | None, items: Sequence[Node | Edge | Share]) -> int:
        """How many iterations of `loop` all of them have numbers for."""
        shown = None if loop is None else self.graph.groups[loop].loop
        count = len(shown.shown) if shown else 0
        return count if all(len(item.iterations) == count for item in items) else 0

    def _looks(self, nodes: list[Node], count: int) -> list[Look]:
        is_scalar = len(nodes) == 1 and nodes[0].type.endswith("[]")
        looks = []
        for readings in [nodes, *([n.iterations[i] for n in nodes] for i in range(count))]:
            value, grad = (captions.pooled(getattr(r, k) for r in readings) for k in _FIELDS)
            tone = "faulty" if magnitude(value) == math.inf and value and value.nan else None
            text = captions.numbers(value, grad, is_scalar)
            if value and (stop := _stop(nodes)):
                is_own = stop.span == nodes[0].span and nodes[0].kind == "input"
                text += "  ∇ 0, " + ("unused" if is_own else f"stops at {self._place(stop.span)}")
            looks.append((text, tone or self.scale.tone(grad)))
        return looks

    def _link_looks(self, link: Link) -> list[Look]:
        nodes, target = self.graph.nodes, self.boxes[link.target]
        edges = [self.graph.edges[index] for index in link.edges]
        terms: list[Edge | Share] = []
        by_source: dict[int, list[Edge]] = {}
        for edge in edges:
            by_source.setdefault(edge.source, []).append(edge)
        for source, some in by_source.items():
            terms += self._shares.get((source, link.target)) or [e for e in some if e.grad]
        results = self._results[link.target].values() if target.children else ()
        results = [node for node in results if node.grad]
        is_signed = len(terms) == len(results) == 1 and results[0].type.endswith("[]")
        is_signed = is_signed and nodes[terms[0].source].type.endswith("[]")
        looks = []
        for i in range(-1, self._measured(target.loop, [*terms, *results]) if terms else 0):
            readings = [term if i < 0 else term.iterations[i] for term in terms]
            leaving = captions.pooled(reading.grad for reading in readings)
            # A rule's partials are known, as one node takes its whole gradient.
            if target.children and target.kind != "rule":
                entering = (node.grad if i < 0 else node.iterations[i].grad for node in results)
                text = captions.partial(gain(leaving, captions.pooled(entering), is_signed), False)
            else:
                own = [edge for edge in edges if edge.grad]
                partials = [e.partial if i < 0 else e.iterations[i].value for e in own]
                texts = [
                    captions.partial(p, e.kind == "elementwise") for p, e in zip(partials, own)
                ]
                is_twice = len(by_source) == 1 and len(texts) == 2
                text = ", ".join(texts) if is_twice or len(texts) == 1 else ""
            looks.append((text, self.scale.tone(leaving)))
        return looks

    def _connect(self) -> None:
        nodes = self.graph.nodes
        wanted: list[dict[tuple[int, int, bool], list[int]]] = [{} for _ in self.graph.groups]
        for node in (node for node in nodes if node.is_output):
            for group in self._chains[node.group]:
                self._results[group][node.id] = node
        for index, edge in enumerate(self.graph.edges):
            source, target = (
                [*self._chains[nodes[end].group], self.box_of(end)]
                for end in (edge.source, edge.target)
            )
            shared = sum(mine == theirs for mine, theirs in zip(source[:-1], target[:-1]))
            for group in source[shared:-1]:
                self._results[group][edge.source] = nodes[edge.source]
            for depth in range(shared, len(target)):
                start = source[depth] if depth == shared else source[-1]
                key = start, target[depth], edge.is_carried
                wanted[target[depth - 1]].setdefault(key, []).append(index)
        for group, pairs in enumerate(wanted):
            self._link(group, pairs)

    def _link(self, group: int, pairs: dict[tuple[int, int, bool], list[int]]) -> None:
        box = self.boxes[group]
        outside = list(dict.fromkeys(s for s, _, _ in pairs if self.boxes[s].parent != group))
        ports: dict[int, int] = {}
        for position, source in enumerate(outside):
            if len(outside) > _MAX_PORTS and position >= _MAX_PORTS:
                ports[source] = ports[outside[_MAX_PORTS - 1]]
                self.boxes[ports[source]].title = f"{len(outside) - _MAX_PORTS + 1} more"
                continue
            origin = self.boxes[source]
            port = Box("port", group, origin.span, origin.title, stands_for=source)
            ports[source] = self._add(port)
        box.children[:0] = dict.fromkeys(ports.values())
        links: dict[tuple[int, int, bool], Link] = {}
        for (source, target, is_carried), edges in pairs.items():
            key = ports.get(source, source), target, is_carried
            links.setdefault(key, Link(key[0], target, [], is_carried)).edges += edges
        box.links = [link for link in links.values() if link.source != link.target]


_FIELDS = ("value", "grad")


def _stop(nodes: list[Node]) -> Related | None:
    return nodes[0].stop if all(node.stop for node in nodes) else None


def _plot(group: Group) -> Plot | None:
    if (loop := group.loop) is None or not loop.shown:
        return None
    logs = [
        None if norm is None else math.log10(norm) if norm else -math.inf for norm in loop.norms
    ]
    finite = [log for log in logs if log is not None and log > -math.inf]
    low, high = min(finite, default=0), max(finite, default=0)
    step = math.ceil(len(logs) / _MAX_PLOTTED) or 1
    heights: list[float | None] = []
    for some in (logs[start : start + step] for start in range(0, len(logs), step)):
        known = [log for log in some if log is not None]
        share = max(max(known, default=low) - low, 0) / max(high - low, 1)
        heights.append(round(share, 3) if len(known) == len(some) else None)

    def norm(index: int) -> str:
        return captions.norm(loop.norms[index]) if loop.norms else "none"

    last = loop.length - 1
    stops = [(round(i / max(last, 1), 4), f"iteration {i:,}: ∇ {norm(i)}") for i in loop.shown]
    return Plot(heights, f"∇ {norm(0)} at 0, {norm(last)} at {last:,}", stops)


def _short(text: str) -> str:
    return captions.shortened(text, _MAX_CHARACTERS)


def _tail(name: str) -> str:
    """The end of a pytree's path says most."""
    return captions.shortened(name[::-1], _MAX_CHARACTERS - 8)[::-1]
