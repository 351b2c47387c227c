"""What the forward and the backward pass measure, and the keys under which the outline finds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxscope.engine.ir.program import Atom, Op
from jaxscope.engine.taps.summaries import PartialSummary

INITIAL, CARRIED = 0, 1
"""The two operands of a carry."""


@dataclass(slots=True)
class Measurement:
    """Of a node, an edge, or a group's share. On an edge, `value` is the elementwise partial."""

    value: PartialSummary | None = None
    grad: PartialSummary | None = None
    is_birth: bool = False
    turns_nan: bool = False
    """Whether it made a NaN out of operands that had none, though they may have been infinite."""
    spreads: bool = False
    iterations: dict[int, "Measurement"] = field(default_factory=dict)

    def add(self, value: PartialSummary | None, grad: PartialSummary | None) -> None:
        self.value, self.grad = _pool(self.value, value), _pool(self.grad, grad)


@dataclass
class LoopMeasurement:
    norms: dict[int, float] = field(default_factory=dict)
    shown: set[int] = field(default_factory=set)
    length: int = 0


class Measurements:
    def __init__(self) -> None:
        self.by_key: dict[Hashable, Measurement] = {}
        """A node's key is its `node_key`, an edge's is its target's with the operand's position,
        and a share's is its atom with the group."""
        self.loops: dict[Op, LoopMeasurement] = {}
        self.iteration: int | None = None
        """Of the innermost loop that is being measured."""

    def add(
        self, key: Hashable, value: PartialSummary | None = None, grad: PartialSummary | None = None
    ) -> Measurement:
        pooled = self.by_key.get(key) or self.by_key.setdefault(key, Measurement())
        pooled.add(value, grad)
        if self.iteration is not None:
            pooled.iterations.setdefault(self.iteration, Measurement()).add(value, grad)
        return pooled


def node_key(op: Op) -> Atom | Op:
    return op.outputs[0] if len(op.outputs) == 1 else op


def is_faulty(tally: PartialSummary | None) -> bool:
    return bool(tally and (tally.nan or tally.inf))


def _pool(first: PartialSummary | None, second: PartialSummary | None) -> PartialSummary | None:
    return second if first is None else first if second is None else first + second
