"""The ways that a cotangent takes through a graph, and the lines that multiply it on them."""

import math
from collections import deque
from collections.abc import Callable, Iterator

from jaxscope.model.findings import Span
from jaxscope.model.graph import Amplifier, Edge, Graph, HighlightedPath, Node, magnitude

_MAX_AMPLIFIERS = 20
_LARGEST_EXPONENT = 700.0
_NO_CHANGE = 0.01

_Line = tuple[str, int]
_Total = tuple[float, float, int]
"""The logarithm of a gain, the same before the current pass, and the passes that changed it."""


class Routes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses: list[list[int]] = [[] for _ in graph.nodes]
        self._operands: list[list[int]] = [[] for _ in graph.nodes]
        for index, edge in enumerate(graph.edges):
            self._uses[edge.source].append(index)
            self._operands[edge.target].append(index)
        self.onward = [self._largest_use(node) for node in graph.nodes]
        """For each node, the edge that adds most to its gradient, but for a loop's way back."""
        self._cycles = {
            index: self._cycle(edge)
            for index, edge in enumerate(graph.edges)
            if edge.is_carried and edge.grad
        }
        self.detours = {
            back.source: [index, *cycle]
            for index, cycle in self._cycles.items()
            if self._is_largest(back := graph.edges[index])
        }
        """For a node that has most of its gradient from later iterations, the edges round them."""

    def from_node(self, node: int) -> list[int]:
        """To the output, by the largest term of each gradient on the way."""
        edges, seen = [], set()
        while node not in seen and (index := self.onward[node]) is not None:
            seen.add(node)
            edges.append(index)
            node = self._graph.edges[index].target
        return list(dict.fromkeys([*edges, *(i for n in seen for i in self.detours.get(n, ()))]))

    def main_path(self) -> HighlightedPath | None:
        """That of a NaN or an infinity, or else that of the input with the largest gradient."""
        nodes, edges = self._graph.nodes, self._graph.edges
        for output in (n for n in nodes if n.is_output and magnitude(n.value) == math.inf):
            for only_nans in (True, False) if output.value and output.value.nan else (False,):
                if path := self._to_forward_birth(output, only_nans):
                    return path
        inputs = [node for node in nodes if node.kind == "input" and node.grad]
        if not inputs:
            return None
        start = max(inputs, key=lambda node: magnitude(node.grad))
        if magnitude(start.grad) == math.inf:
            route = self._search(
                start.id,
                lambda node: ((i, edges[i].target) for i in self._uses[node] if _faulty(edges[i])),
                lambda index, _: edges[index].is_birth,
            )
            if route:
                birth = edges[route[-1]].target
                return HighlightedPath("backward", (*route, *self.from_node(birth)), birth)
        return HighlightedPath("gradient", tuple(self.from_node(start.id)), start.id)

    def amplifiers(self) -> tuple[Amplifier, ...]:
        best: dict[_Line, tuple[float, int, int]] = {}
        for line, log_gain, node, passes in self._along_paths():
            if line not in best or log_gain > best[line][0]:
                best[line] = log_gain, node, max(passes, 1)
        for line, log_gain, node, passes in self._around_loops():
            # A line that only ever shrinks the gradient is better told by its total.
            if line not in best or log_gain > best[line][0] or best[line][0] <= 0:
                best[line] = log_gain, node, passes
        nodes = self._graph.nodes
        for edge in self._graph.edges:
            target = nodes[edge.target]
            # Downstream of a NaN in the forward pass, any partial may be one too.
            is_cause = target.is_birth or magnitude(target.value) < math.inf
            if edge.is_birth and is_cause:
                best[_line(target)] = math.inf, edge.target, 1
        ranked = sorted(best.items(), key=lambda item: -item[1][0])[:_MAX_AMPLIFIERS]
        return tuple(
            Amplifier(Span(*line), node, None if log == math.inf else _exp(log), passes)
            for line, (log, node, passes) in ranked
        )

    def _largest_use(self, node: Node) -> int | None:
        edges = self._graph.edges
        uses = [index for index in self._uses[node.id] if edges[index].grad]
        return max(
            uses, key=lambda i: (not edges[i].is_carried, magnitude(edges[i].grad)), default=None
        )

    def _is_largest(self, edge: Edge) -> bool:
        others = (self._graph.edges[index] for index in self._uses[edge.source])
        return all(magnitude(edge.grad) >= magnitude(other.grad) for other in others)

    def _to_forward_birth(self, output: Node, only_nans: bool) -> HighlightedPath | None:
        """A NaN is traced through NaNs if it can be, since an infinity may be a mere mask."""
        nodes, edges = self._graph.nodes, self._graph.edges

        def is_wanted(node: Node) -> bool:
            return bool(node.value and (node.value.nan or not only_nans))

        def is_origin(node: Node) -> bool:
            return node.is_birth or node.kind == "input"

        if is_origin(output):
            return HighlightedPath("forward", (), output.id)
        route = self._search(
            output.id,
            lambda node: (
                (index, edges[index].source)
                for index in self._operands[node]
                if edges[index].spreads and is_wanted(nodes[edges[index].source])
            ),
            lambda _, node: is_origin(nodes[node]),
        )
        return (
            HighlightedPath("forward", tuple(route[::-1]), edges[route[-1]].source)
            if route
            else None
        )

    def _search(
        self,
        start: int,
        steps: Callable[[int], Iterator[tuple[int, int]]],
        is_goal: Callable[[int, int], bool],
    ) -> list[int]:
        """The fewest edges to a goal. `steps` gives a node's edges, each with its other end."""
        came_by: dict[int, tuple[int, int] | None] = {start: None}
        pending = deque([start])
        while pending:
            node = pending.popleft()
            for index, other in steps(node):
                if is_goal(index, other):
                    route = [index]
                    while (step := came_by[node]) is not None:
                        route.append(step[0])
                        node = step[1]
                    return route[::-1]
                if other not in came_by:
                    came_by[other] = index, node
                    pending.append(other)
        return []

    def _log_gain(self, edge: Edge, iteration: int | None = None) -> float | None:
        """A line that uses an array twice answers for both terms of its gradient."""
        nodes, edges = self._graph.nodes, self._graph.edges
        source, target = nodes[edge.source], nodes[edge.target]
        uses = self._uses[source.id]
        is_whole = len(uses) <= 8 and len(source.iterations) == len(target.iterations)
        is_whole = is_whole and all(
            (_line(nodes[edges[i].target]), nodes[edges[i].target].group)
            == (_line(target), target.group)
            or _line(source) == _line(nodes[edges[i].target])
            for i in uses
        )
        ends = (source if is_whole else edge), target
        if iteration is not None and not all(end.iterations for end in ends):
            return None
        leaving, entering = (
            magnitude(end.grad if iteration is None else end.iterations[iteration].grad)
            for end in ends
        )
        if 0 < leaving < math.inf and 0 < entering < math.inf:
            return math.log(leaving) - math.log(entering)
        return None

    def _along_paths(self) -> Iterator[tuple[_Line, float, int, int]]:
        """What each line has multiplied the cotangent by, on the way from the output to a node."""
        nodes, edges = self._graph.nodes, self._graph.edges
        behind: dict[int, list[Edge]] = {}
        largest = {id(edges[index]) for index in self.onward if index is not None}
        for edge in edges:
            if id(edge) in largest or (edge.grad and not edge.is_carried):
                behind.setdefault(edge.target, []).append(edge)
        totals: dict[_Line, _Total] = {}
        pending: list[Edge | tuple[_Line, _Total]] = [
            edge
            for node in nodes
            if self.onward[node.id] is None
            for edge in behind.get(node.id, ())
        ]
        while pending:
            edge = pending.pop()
            if isinstance(edge, tuple):
                totals[edge[0]] = edge[1]
                continue
            source, target = nodes[edge.source], nodes[edge.target]
            line = _line(target)
            total, earlier, passes = before = totals.get(line, (0.0, 0.0, 0))
            pending.append((line, before))
            if target.kind == "operation" and (log_gain := self._log_gain(edge)) is not None:
                total += log_gain
                if _line(source) != line or source.name or source.kind != "operation":
                    earlier, passes = total, passes + (abs(total - earlier) > _NO_CHANGE)
                    yield line, total, target.id, passes
                totals[line] = total, earlier, passes
            # A lesser use of an array counts for its own line, and leads no further.
            pending += behind.get(source.id, ()) if id(edge) in largest else ()

    def _around_loops(self) -> Iterator[tuple[_Line, float, int, int]]:
        """What each line has multiplied a carry's cotangent by, over all of a loop."""
        nodes, edges = self._graph.nodes, self._graph.edges
        for back, indices in self._cycles.items():
            loop = self._graph.groups[nodes[edges[back].target].group].loop
            cycle = [edges[index] for index in indices]
            if loop is None or not loop.shown:
                continue
            logs: dict[_Line, float] = {}
            lasts: dict[_Line, int] = {}
            for edge in (edge for edge in cycle if nodes[edge.target].kind == "operation"):
                each = [self._log_gain(edge, i) for i in range(len(edge.iterations))]
                known = [log for log in each if log is not None]
                line = _line(nodes[edge.target])
                # An iteration that was not measured is taken to be like those that were.
                logs[line] = logs.get(line, 0) + sum(known) * loop.length / len(loop.shown)
                lasts[line] = edge.target
            yield from ((line, logs[line], node, loop.length) for line, node in lasts.items())

    def _cycle(self, back: Edge) -> list[int]:
        """From a carry to what the body makes of it, by the largest terms that lead there."""
        edges = self._graph.edges
        leading, pending = {back.source}, [back.source]
        while pending:
            for edge in (edges[index] for index in self._operands[pending.pop()]):
                if (
                    edge.source >= back.target
                    and edge.source not in leading
                    and not edge.is_carried
                ):
                    leading.add(edge.source)
                    pending.append(edge.source)
        cycle, node = [], back.target
        while node in leading and node != back.source:
            uses = (i for i in self._uses[node] if edges[i].target in leading)
            onward = (i for i in uses if not edges[i].is_carried)
            cycle.append(max(onward, key=lambda i: magnitude(edges[i].grad)))
            node = edges[cycle[-1]].target
        return cycle


def _line(node: Node) -> _Line:
    return node.span.file, node.span.line


def _faulty(edge: Edge) -> bool:
    return magnitude(edge.grad) == math.inf


def _exp(log: float) -> float:
    return math.exp(min(max(log, -_LARGEST_EXPONENT), _LARGEST_EXPONENT))
