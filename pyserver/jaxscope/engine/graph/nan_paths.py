"""Blaming the op that a run's report blames, where no single step shows which that is."""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import replace

from jaxscope.engine.nans import propagation
from jaxscope.model.graph import Graph, HighlightedPath, Node
from jaxscope.model.graph_routes import Routes

_ONLY_MOVE = {*propagation.MOVES, "convert_element_type", "copy", "stop_gradient"}


def with_births_from_given(graph: Graph, turning: Collection[int]) -> Graph:
    """A given infinity is blamed where it turns into NaN, and a given NaN where it is first used.

    `turning` has the nodes that made a NaN out of operands that had none.
    """
    reaches: dict[int, list[int]] = defaultdict(list)
    for edge in (edge for edge in graph.edges if edge.spreads):
        reaches[edge.source].append(edge.target)
    explained: set[int] = set()

    def explain_from(birth: int) -> None:
        pending = [birth]
        while pending:
            if (node := pending.pop()) not in explained:
                explained.add(node)
                pending += reaches[node]

    nodes = list(graph.nodes)
    for node in (node for node in nodes if node.is_birth):
        explain_from(node.id)
    using = [node.id for node in nodes if _has_nan(node) and _computes(node)]
    for index in (*sorted(turning), *using):
        if index not in explained:
            nodes[index] = replace(nodes[index], is_birth=True)
            explain_from(index)
    return replace(graph, nodes=tuple(nodes))


def main_path(graph: Graph, routes: Routes) -> HighlightedPath | None:
    """A partial that is not finite because a value was not, is blamed on that value's birth."""
    path = routes.main_path()
    if not path or path.reason != "backward" or graph.nodes[path.node].is_birth:
        return path
    for only_nans in (True, False):
        if route := _to_birth(graph, path.node, only_nans):
            edges = tuple(dict.fromkeys([*route, *path.edges]))
            return HighlightedPath("forward", edges, graph.edges[route[0]].source)
    return path


def _to_birth(graph: Graph, start: int, only_nans: bool) -> list[int]:
    """The fewest edges from a birth to an operand of `start`, whose own value may be finite."""
    operands: dict[int, list[int]] = defaultdict(list)
    for index, edge in enumerate(graph.edges):
        value = graph.nodes[edge.source].value
        is_wanted = value and (value.nan or (value.inf and not only_nans))
        if is_wanted and (edge.spreads or edge.target == start):
            operands[edge.target].append(index)
    onward: dict[int, int] = {}
    pending = deque([start])
    while pending and not graph.nodes[pending[0]].is_birth:
        for index in operands[pending.popleft()]:
            if (source := graph.edges[index].source) not in onward and source != start:
                onward[source] = index
                pending.append(source)
    route, node = [], pending[0] if pending else start
    while node != start:
        route.append(onward[node])
        node = graph.edges[onward[node]].target
    return route


def _has_nan(node: Node) -> bool:
    return bool(node.value and node.value.nan)


def _computes(node: Node) -> bool:
    return node.kind == "operation" and node.primitive not in _ONLY_MOVE
