"""An outline and a sweep's measurements, as the model's plain data."""

import math
from collections.abc import Hashable
from dataclasses import replace

from jaxscope.engine.graph.births import with_births_from_given
from jaxscope.engine.graph.drafts import EdgeDraft, GroupDraft, NodeDraft, ancestors
from jaxscope.engine.graph.outline import Outline
from jaxscope.engine.graph.records import Record, is_faulty
from jaxscope.engine.graph.sweep import Sweep
from jaxscope.engine.taps.statistics import Tally
from jaxscope.model.graph import Edge, Graph, Group, Loop, Node, Reading, Share, gain
from jaxscope.model.values import Summary

_NOTHING = Record()


def assemble(function: str, outline: Outline, sweep: Sweep) -> Graph:
    return _Assembler(outline, sweep).graph(function)


class _Assembler:
    def __init__(self, outline: Outline, sweep: Sweep) -> None:
        self._outline, self._sweep = outline, sweep
        items = [outline.root, *outline.root.descendants()]
        self._nodes = {t: i for i, t in enumerate(x for x in items if isinstance(x, NodeDraft))}
        self._groups = {b: i for i, b in enumerate(x for x in items if isinstance(x, GroupDraft))}
        self._shown: dict[GroupDraft | None, tuple[int, ...]] = {None: ()}
        for group in self._groups:
            loop = sweep.loops.get(group.op) if group.op else None
            self._shown[group] = tuple(sorted(loop.shown)) if loop else self._shown[group.parent]

    def graph(self, function: str) -> Graph:
        graph = Graph(
            function,
            tuple(map(self._node, self._nodes)),
            tuple(filter(None, map(self._edge, self._outline.edges))),
            tuple(map(self._group, self._groups)),
            tuple(filter(None, map(self._share, self._sweep.records))),
        )
        turning = [i for node, i in self._nodes.items() if self._record(node.key).turns_nan]
        graph = with_births_from_given(graph, turning)
        return replace(graph, focus=self._focus(graph))

    def _focus(self, graph: Graph) -> int:
        """Of several calls of the function, the one in which something was born."""
        births = (
            draft.target
            for draft in self._outline.edges
            if graph.nodes[self._nodes[draft.target]].is_birth
            or self._record((draft.target.key, draft.operand)).is_birth
        )
        faulty = (group for node in births for group in ancestors(node))
        found = (group for group in (*faulty, *self._groups) if group.is_focus)
        return self._groups[next(found, self._outline.root)]

    def _record(self, key: Hashable) -> Record:
        return self._sweep.records.get(key, _NOTHING)

    def _iterations(self, record: Record, group: GroupDraft | None) -> list[Record]:
        shown = self._shown[group] if record.iterations else ()
        return [record.iterations.get(index, _NOTHING) for index in shown]

    def _readings(self, record: Record, group: GroupDraft | None) -> tuple[Reading, ...]:
        each = self._iterations(record, group)
        return tuple(Reading(_summary(one.value), _summary(one.grad)) for one in each)

    def _node(self, node: NodeDraft) -> Node:
        record = self._record(node.key)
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
            _summary(record.value),
            _summary(record.grad),
            node.is_output,
            record.is_birth,
            () if is_loop_result else self._readings(record, node.parent),
        )

    def _edge(self, draft: EdgeDraft) -> Edge | None:
        if (source := self._outline.node_of(draft.source)) is None:
            return None
        node = draft.target
        record, target = self._record((node.key, draft.operand)), self._record(node.key)
        if self._record(source.key).grad is None:
            # A loop has a cotangent for its first carry even when nothing asks for it.
            record = replace(record, grad=None, iterations={})
        is_elementwise = draft.is_identity or (draft.is_elementwise and record.value is not None)
        is_scalar = source.type.endswith("[]") and node.type.endswith("[]")

        def reading(edge: Record, entering: Record) -> Reading:
            leaving = _summary(edge.grad)
            if draft.is_identity:
                return Reading(_ones(edge.grad), leaving)
            if is_elementwise:
                return Reading(_summary(edge.value), leaving)
            return Reading(gain(leaving, _summary(entering.grad), is_scalar), leaving)

        pooled = reading(record, target)
        is_inner = not draft.is_identity or draft.is_carried or not _is_at_border(node)
        each = zip(self._iterations(record, node.parent), self._iterations(target, node.parent))
        are_faulty = is_faulty(self._record(source.key).value) and is_faulty(target.value)
        return Edge(
            self._nodes[source],
            self._nodes[node],
            draft.operand,
            "elementwise" if is_elementwise else "gain",
            pooled.value,
            pooled.grad,
            draft.is_carried,
            record.is_birth,
            record.spreads or (draft.is_identity and are_faulty),
            tuple(reading(*pair) for pair in each) if is_inner else (),
        )

    def _share(self, key: Hashable) -> Share | None:
        if not (isinstance(key, tuple) and isinstance(key[1], GroupDraft)):
            return None
        source, group, record = self._outline.node_of(key[0]), key[1], self._record(key)
        grad = _summary(record.grad)
        if source is None or grad is None or group in ancestors(source):
            return None
        readings = self._readings(record, group.parent)
        return Share(self._nodes[source], self._groups[group], grad, readings)

    def _group(self, group: GroupDraft) -> Group:
        record, loop = self._sweep.loops.get(group.op) if group.op else None, None
        if record:
            norms = [record.norms.get(i, 0.0) for i in range(record.length if record.norms else 0)]
            finite = tuple(norm if math.isfinite(norm) else None for norm in norms)
            loop = Loop(record.length, finite, self._shown[group])
        parent = None if group.parent is None else self._groups[group.parent]
        number = self._groups[group]
        return Group(number, parent, group.kind, group.span, group.name, group.title, loop)


def _is_at_border(node: NodeDraft) -> bool:
    """Whether a loop or a branch takes or gives its arrays by this node."""
    return node.parent is not None and node.op is node.parent.op


def _summary(tally: Tally | None) -> Summary | None:
    return tally.summary() if tally else None


def _ones(like: Tally | None) -> Summary | None:
    count = like.finite + like.nan + like.inf if like else 0
    return Summary(1.0, 1.0, 1.0, math.sqrt(count), 0, 0) if count else None
