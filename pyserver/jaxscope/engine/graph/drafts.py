"""A graph's nodes, groups and edges while they can still be moved, and have no numbers."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from jaxscope.engine.ir.program import Op
from jaxscope.model.findings import Span
from jaxscope.model.graph import GroupKind, NodeKind


@dataclass(eq=False)
class NodeDraft:
    key: Hashable
    """Under which the sweep records it."""
    kind: NodeKind
    span: Span
    type: str
    text: str
    name: str | None = None
    op: Op | None = None
    stack: str = ""
    parent: "GroupDraft | None" = None
    is_output: bool = False


@dataclass(eq=False)
class GroupDraft:
    kind: GroupKind
    span: Span
    name: str | None = None
    title: str | None = None
    is_focus: bool = False
    is_statement: bool = False
    op: Op | None = None
    """For a loop or a branch."""
    children: list["GroupDraft | NodeDraft"] = field(default_factory=list)
    parent: "GroupDraft | None" = None

    def descendants(self) -> Iterator["GroupDraft | NodeDraft"]:
        for child in self.children:
            yield child
            if isinstance(child, GroupDraft):
                yield from child.descendants()


@dataclass(frozen=True)
class EdgeDraft:
    source: Hashable
    target: NodeDraft
    operand: int
    is_identity: bool = False
    is_elementwise: bool = False
    is_carried: bool = False


def ancestors(item: GroupDraft | NodeDraft) -> Iterator[GroupDraft]:
    """Innermost first."""
    while item.parent:
        yield (item := item.parent)


def adopt(group: GroupDraft) -> None:
    for child in group.children:
        child.parent = group
        if isinstance(child, GroupDraft):
            adopt(child)
