"""What a sweep measures, and the keys under which the outline finds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxscope.engine.ir.program import (
    Op,
)
from jaxscope.engine.taps.statistics import Tally

INITIAL, CARRIED = 0, 1
"""The two operands of a carry."""


@dataclass(slots=True)
class Record:
    """What was measured at a node, on an edge, or of a group's share. On an edge, `value` is the
    elementwise partial."""

    value: Tally | None = None
    grad: Tally | None = None
    is_birth: bool = False
    turns_nan: bool = False
    """Whether it made a NaN out of operands that had none, though they may have been infinite."""
    spreads: bool = False
    iterations: dict[int, "Record"] = field(default_factory=dict)

    def add(self, value: Tally | None, grad: Tally | None) -> None:
        self.value, self.grad = _pool(self.value, value), _pool(self.grad, grad)


@dataclass
class LoopRecord:
    norms: dict[int, float] = field(default_factory=dict)
    shown: set[int] = field(default_factory=set)
    length: int = 0


def node_key(op: Op) -> Hashable:
    return op.outputs[0] if len(op.outputs) == 1 else op


def is_faulty(tally: Tally | None) -> bool:
    return bool(tally and (tally.nan or tally.inf))


def _pool(first: Tally | None, second: Tally | None) -> Tally | None:
    return second if first is None else first if second is None else first + second
