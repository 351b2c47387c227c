"""An outline and its measurements, as the model's plain data."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from jaxscope.engine.graph.measurements import Measurement, Measurements, is_faulty
from jaxscope.engine.graph.nan_paths import with_births_from_given
from jaxscope.engine.graph.outline import Outline
from jaxscope.engine.graph.outline_items import OutlineEdge, OutlineGroup, OutlineNode, ancestors
from jaxscope.engine.taps.summaries import PartialSummary
from jaxscope.model.findings import Related
from jaxscope.model.graph import Edge, Graph, Group, LoopSummary, Node, Reading, Share, gain
from jaxscope.model.values import Summary

_NOTHING = Measurement()


def assemble(
    function: str, outline: Outline, measurements: Measurements, stops: Mapping[Any, Related]
) -> Graph:
    """`stops` are by the node's key."""
    return _Assembler(outline, measurements, stops).graph(function)


class _Assembler:
    def __init__(
        self, outline: Outline, measurements: Measurements, stops: Mapping[Any, Related]
    ) -> None:
        self._outline, self._measurements, self._stops = outline, measurements, stops
        items = [outline.root, *outline.root.descendants()]
        self._nodes = {t: i for i, t in enumerate(x for x in items if isinstance(x, OutlineNode))}
        self._groups = {b: i for i, b in enumerate(x for x in items if isinstance(x, OutlineGroup))}
        self._shown: dict[OutlineGroup | None, tuple[int, ...]] = {None: ()}
        for group in self._groups:
            loop = measurements.loops.get(group.op) if group.op else None
            self._shown[group] = tuple(sorted(loop.shown)) if loop else self._shown[group.parent]

    def graph(self, function: str) -> Graph:
        graph = Graph(
            function,
            tuple(map(self._node, self._nodes)),
            tuple(filter(None, map(self._edge, self._outline.edges))),
            tuple(map(self._group, self._groups)),
            tuple(filter(None, map(self._share, self._measurements.by_key))),
        )
        turning = [i for node, i in self._nodes.items() if self._measured(node.key).turns_nan]
        graph = with_births_from_given(graph, turning)
        return replace(graph, focus=self._focus(graph))

    def _focus(self, graph: Graph) -> int:
        """Of several calls of the function, the one in which something was born."""
        births = (
            edge.target
            for edge in self._outline.edges
            if graph.nodes[self._nodes[edge.target]].is_birth
            or self._measured((edge.target.key, edge.operand)).is_birth
        )
        faulty = (group for node in births for group in ancestors(node))
        found = (group for group in (*faulty, *self._groups) if group.is_focus)
        return self._groups[next(found, self._outline.root)]

    def _measured(self, key: Hashable) -> Measurement:
        return self._measurements.by_key.get(key, _NOTHING)

    def _iterations(self, measured: Measurement, group: OutlineGroup | None) -> list[Measurement]:
        shown = self._shown[group] if measured.iterations else ()
        return [measured.iterations.get(index, _NOTHING) for index in shown]

    def _readings(self, measured: Measurement, group: OutlineGroup | None) -> tuple[Reading, ...]:
        each = self._iterations(measured, group)
        return tuple(Reading(_summary(one.value), _summary(one.grad)) for one in each)

    def _node(self, node: OutlineNode) -> Node:
        measured = self._measured(node.key)
        assert node.parent
        is_loop_result = node.kind == "result" and _is_at_border(node)
        return Node(
            self._nodes[node],
            node.kind,
            node.span,
            node.name,
            node.op and node.op.name,
            node.text,
            node.type,
            node.stack,
            self._groups[node.parent],
            _summary(measured.value),
            _summary(measured.grad),
            node.is_output,
            measured.is_birth,
            () if is_loop_result else self._readings(measured, node.parent),
            self._stops.get(node.key),
        )

    def _edge(self, edge: OutlineEdge) -> Edge | None:
        if (source := self._outline.node_of(edge.source)) is None:
            return None
        node = edge.target
        measured, target = self._measured((node.key, edge.operand)), self._measured(node.key)
        if self._measured(source.key).grad is None:
            # A loop has a cotangent for its first carry even when nothing asks for it.
            measured = replace(measured, grad=None, iterations={})
        is_elementwise = edge.is_identity or (edge.is_elementwise and measured.value is not None)
        is_scalar = source.type.endswith("[]") and node.type.endswith("[]")

        def reading(own: Measurement, entering: Measurement) -> Reading:
            leaving = _summary(own.grad)
            if edge.is_identity:
                return Reading(_ones(own.grad), leaving)
            if is_elementwise:
                return Reading(_summary(own.value), leaving)
            return Reading(gain(leaving, _summary(entering.grad), is_scalar), leaving)

        pooled = reading(measured, target)
        is_inner = not edge.is_identity or edge.is_carried or not _is_at_border(node)
        each = zip(self._iterations(measured, node.parent), self._iterations(target, node.parent))
        are_faulty = is_faulty(self._measured(source.key).value) and is_faulty(target.value)
        return Edge(
            self._nodes[source],
            self._nodes[node],
            edge.operand,
            "elementwise" if is_elementwise else "gain",
            pooled.value,
            pooled.grad,
            edge.is_carried,
            measured.is_birth,
            measured.spreads or (edge.is_identity and are_faulty),
            tuple(reading(*pair) for pair in each) if is_inner else (),
        )

    def _share(self, key: Hashable) -> Share | None:
        if not (isinstance(key, tuple) and isinstance(key[1], OutlineGroup)):
            return None
        source, group, measured = self._outline.node_of(key[0]), key[1], self._measured(key)
        grad = _summary(measured.grad)
        if source is None or grad is None or group in ancestors(source):
            return None
        readings = self._readings(measured, group.parent)
        return Share(self._nodes[source], self._groups[group], grad, readings)

    def _group(self, group: OutlineGroup) -> Group:
        measured, loop = self._measurements.loops.get(group.op) if group.op else None, None
        if measured:
            norms = [
                measured.norms.get(i, 0.0) for i in range(measured.length if measured.norms else 0)
            ]
            finite = tuple(norm if math.isfinite(norm) else None for norm in norms)
            loop = LoopSummary(measured.length, finite, self._shown[group])
        parent = None if group.parent is None else self._groups[group.parent]
        number = self._groups[group]
        return Group(number, parent, group.kind, group.span, group.name, group.title, loop)


def _is_at_border(node: OutlineNode) -> bool:
    """Whether a loop or a branch takes or gives its arrays by this node."""
    return node.parent is not None and node.op is node.parent.op


def _summary(tally: PartialSummary | None) -> Summary | None:
    return tally.summary() if tally else None


def _ones(like: PartialSummary | None) -> Summary | None:
    count = like.finite + like.nan + like.inf if like else 0
    return Summary(1.0, 1.0, 1.0, math.sqrt(count), 0, 0) if count else None
