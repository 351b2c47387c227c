"""A timeline's parameters as a tree of modules, each with the numbers of all that it holds."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property

from jaxscope.model.findings import Span
from jaxscope.model.tracks import Parameter, Track

Numbers = list[list[float | None]]
"""As `Parameter.rows`."""


@dataclass(eq=False)
class Node:
    name: str
    path: str
    parameter: Parameter | None = None
    children: list["Node"] = field(default_factory=list)

    @cached_property
    def size(self) -> int:
        if self.parameter is None:
            return sum(child.size for child in self.children)
        return math.prod(map(int, re.findall(r"\d+", self.parameter.type.partition("[")[2])))

    @property
    def span(self) -> Span:
        return self.parameter.span if self.parameter else self.children[0].span

    @cached_property
    def rows(self) -> Numbers:
        if self.parameter:
            return self.parameter.rows
        sizes = [child.size for child in self.children]
        steps = zip(*(zip(*child.rows) for child in self.children))
        return list(map(list, zip(*(_together(list(step), sizes) for step in steps))))

    def walk(self) -> list["Node"]:
        return [self, *(node for child in self.children for node in child.walk())]


def tree_of(track: Track) -> list[Node]:
    # NNX keeps each array in a variable's `value`.
    listed = [(p.keys[:-1] if p.keys[-1] == ".value" else p.keys, p) for p in track.parameters]
    return _nodes(listed, "")


def layers_of(roots: list[Node]) -> list[Node]:
    """The longest row of numbered siblings, or else the arrays themselves."""
    nodes = [node for root in roots for node in root.walk()]
    rows: dict[tuple[Node, str], list[Node]] = {}
    for parent in nodes:
        for child in parent.children:
            if re.search(r"\d", name := child.name):
                rows.setdefault((parent, re.split(r"\d", name)[0]), []).append(child)
    longest = max(rows.values(), key=len, default=[])
    return longest if len(longest) > 1 else [node for node in nodes if node.parameter]


def _nodes(listed: list[tuple[tuple[str, ...], Parameter]], path: str) -> list[Node]:
    groups: dict[str, list[tuple[tuple[str, ...], Parameter]]] = {}
    for keys, parameter in listed:
        groups.setdefault(keys[0], []).append((keys[1:], parameter))
    nodes = []
    for key in sorted(groups, key=_natural):
        inner = [pair for pair in groups[key] if pair[0]]
        node = Node(key.removeprefix("."), path + key, None if inner else groups[key][0][1])
        node.children = _nodes(inner, node.path)
        if len(node.children) == 1:
            # A level with one child would only cost a click.
            (only,) = node.children
            node = Node(
                only.path[len(path) :].removeprefix("."), only.path, only.parameter, only.children
            )
        nodes.append(node)
    return nodes


def _natural(key: str) -> list[tuple[int, str]]:
    """`Block_2` comes before `Block_10`."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"(\d+)", key)]


def _together(parts: list[tuple[float | None, ...]], sizes: list[int]) -> list[float | None]:
    norms, gradients, ratios, *shares = zip(*parts)
    updated = [(n, r) for n, r in zip(norms, ratios) if n is not None and r is not None]
    weights = math.hypot(*(norm for norm, _ in updated))
    ratio = math.hypot(*(n * r for n, r in updated)) / weights if 0 < weights < math.inf else None
    return [_norm(norms), _norm(gradients), ratio, *(_share(each, sizes) for each in shares)]


def _norm(norms: tuple[float | None, ...]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.hypot(*known) if known else None


def _share(shares: tuple[float | None, ...], sizes: list[int]) -> float | None:
    known = [(share, size) for share, size in zip(shares, sizes) if share is not None and size]
    return sum(s * n for s, n in known) / sum(n for _, n in known) if known else None
