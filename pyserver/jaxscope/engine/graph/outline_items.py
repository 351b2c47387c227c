"""A graph's nodes, groups and edges while they can still be moved, and have no numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxscope.engine.ir.program import Atom, Op
from jaxscope.model.findings import Span
from jaxscope.model.graph import GroupKind, NodeKind


@dataclass(eq=False)
class OutlineNode:
    key: Atom | Op
    """Under which it is measured."""
    kind: NodeKind
    span: Span
    type: str
    text: str
    name: str | None = None
    op: Op | None = None
    stack: str = ""
    parent: "OutlineGroup | None" = None
    is_output: bool = False


@dataclass(eq=False)
class OutlineGroup:
    kind: GroupKind
    span: Span
    name: str | None = None
    title: str | None = None
    is_focus: bool = False
    is_statement: bool = False
    op: Op | None = None
    """For a loop or a branch."""
    children: list["OutlineGroup | OutlineNode"] = field(default_factory=list)
    parent: "OutlineGroup | None" = None

    def descendants(self) -> Iterator["OutlineGroup | OutlineNode"]:
        for child in self.children:
            yield child
            if isinstance(child, OutlineGroup):
                yield from child.descendants()


@dataclass(frozen=True)
class OutlineEdge:
    source: Atom | Op
    target: OutlineNode
    operand: int
    is_identity: bool = False
    is_elementwise: bool = False
    is_carried: bool = False


def ancestors(item: OutlineGroup | OutlineNode) -> Iterator[OutlineGroup]:
    """Innermost first."""
    while item.parent:
        yield (item := item.parent)


def adopt(group: OutlineGroup) -> None:
    for child in group.children:
        child.parent = group
        if isinstance(child, OutlineGroup):
            adopt(child)
