"""Making groups readable: none with one child, and none with a hundred."""

import itertools
import re
from collections import Counter

from jaxscope.engine.graph.outline_items import OutlineGroup, OutlineNode

_MAX_CHILDREN = 30
MAX_INPUTS = 8


def simplified(group: OutlineGroup) -> OutlineGroup | OutlineNode:
    """A group with one child says nothing that the child cannot."""
    if group.kind == "loop":
        group.children = [inner for child in group.children for inner in _unwrapped(child, group)]
    group.children = [simplified(c) if isinstance(c, OutlineGroup) else c for c in group.children]
    group.children = [inner for child in group.children for inner in _around_loop(child)]
    is_lone_focus = group.is_focus and not any(isinstance(c, OutlineGroup) for c in group.children)
    if len(group.children) != 1 or group.op or is_lone_focus:
        group.children = _bundled(group.children)
        return group
    (child,) = group.children
    if group.name and not (group.name == "return" and child.name):
        child.name = group.name
    if isinstance(child, OutlineGroup):
        child.title = child.title if child.op else group.title or child.title
        child.span = group.span if group.is_statement and not child.op else child.span
        child.is_statement |= group.is_statement
        child.is_focus |= group.is_focus
    return child


def _unwrapped(
    child: OutlineGroup | OutlineNode, loop: OutlineGroup
) -> list[OutlineGroup | OutlineNode]:
    """The function that is a loop's body needs no box of its own."""
    others = (other for other in loop.children if other is not child)
    is_whole = all(isinstance(other, OutlineNode) and other.op is loop.op for other in others)
    if not (is_whole and isinstance(child, OutlineGroup) and child.kind == "function"):
        return [child]
    loop.is_focus |= child.is_focus
    return child.children


def _around_loop(child: OutlineGroup | OutlineNode) -> list[OutlineGroup | OutlineNode]:
    """Nor does the statement that starts a loop."""
    if not (isinstance(child, OutlineGroup) and child.kind == "statement") or child.is_focus:
        return [child]
    last = child.children[-1]
    if not (isinstance(last, OutlineGroup) and last.kind == "loop") or len(child.children) > 4:
        return [child]
    last.name = child.name
    return child.children


def _bundled(children: list[OutlineGroup | OutlineNode]) -> list[OutlineGroup | OutlineNode]:
    """A Python loop's passes become groups, and so do runs of what is still too many."""
    if len(children) > _MAX_CHILDREN:
        lines = [(child.span.file, child.span.line, child.name) for child in children]
        counts = Counter(line for line in lines if line[2])
        first, passes = counts.most_common(1)[0] if counts else (None, 0)
        starts = [index for index, line in enumerate(lines) if line == first]
        if 1 < passes < len(children) / 2:
            ends = [*starts[1:], min(2 * starts[-1] - starts[-2], len(children))]
            middle = [
                _bundle(_bundled(children[start:end]), f"pass {number}")
                for number, (start, end) in enumerate(zip(starts, ends))
            ]
            children = [*children[: starts[0]], *middle, *children[ends[-1] :]]
    covered = 1
    total = len(children)
    while len(children) > _MAX_CHILDREN:
        size = 10 if len(children) <= 10 * _MAX_CHILDREN else 20
        covered *= size
        children = [
            _bundle(children[i : i + size], f"steps {start}–{min(start + covered, total) - 1}")
            for i, start in zip(range(0, len(children), size), itertools.count(0, covered))
        ]
    return children


def _bundle(children: list[OutlineGroup | OutlineNode], title: str) -> OutlineGroup | OutlineNode:
    if len(children) == 1:
        return children[0]
    return OutlineGroup("bundle", children[-1].span, children[-1].name, title, children=children)


def bundled_inputs(nodes: list[OutlineNode]) -> list[OutlineGroup | OutlineNode]:
    if len(nodes) <= MAX_INPUTS:
        return list(nodes)
    by_variable: dict[str, list[OutlineGroup | OutlineNode]] = {}
    for node in nodes:
        by_variable.setdefault(re.split(r"[\[.]", node.name or node.kind)[0], []).append(node)
    return [
        OutlineGroup("bundle", some[0].span, name, f"{len(some)} arrays", children=_bundled(some))
        if len(some) > 1
        else some[0]
        for name, some in by_variable.items()
    ]
