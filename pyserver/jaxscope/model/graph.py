"""A call's reverse-mode graph: every primitive, its value, its gradient and its partials."""

import math
from dataclasses import dataclass, field
from typing import Literal

from jaxscope.model.findings import Related, Span
from jaxscope.model.values import Summary

NodeKind = Literal["input", "constant", "operation", "result", "carry", "slice"]
GroupKind = Literal["function", "statement", "scope", "call", "rule", "loop", "branch", "bundle"]
"""A `rule` is a function with a derivative of its own. The gradient passes through its last
operation alone, and the primitives before that have only values."""


@dataclass(frozen=True)
class Reading:
    """The numbers of one loop iteration. On an edge, `value` is the partial."""

    value: Summary | None
    grad: Summary | None


@dataclass(frozen=True)
class Node:
    """An array. A primitive with several results has a node, and so has each result."""

    id: int
    """Its position in `Graph.nodes`. Sources come first, but for a loop's carry."""
    kind: NodeKind
    span: Span
    name: str | None
    """The user's name for it."""
    primitive: str | None
    text: str
    """The operation with its literals, as in `div(·, 2)`."""
    type: str
    stack: str
    """The named scopes around it."""
    group: int
    value: Summary | None
    """None if it was never computed, as in a branch that was not taken."""
    grad: Summary | None
    """None if no cotangent reaches it."""
    is_output: bool = False
    is_birth: bool = False
    """Whether it made a NaN or an infinity out of finite operands."""
    iterations: tuple[Reading, ...] = ()
    """One for each of the `shown` iterations of the innermost loop around it."""
    stop: Related | None = None
    """If no cotangent reaches it though it is differentiated: why its gradient is exactly 0."""


@dataclass(frozen=True)
class Edge:
    """From an operand to what is made of it. The cotangent goes the other way."""

    source: int
    target: int
    operand: int
    kind: Literal["elementwise", "gain"]
    partial: Summary | None
    """For `gain`, one number: the norm of the cotangent that leaves over that of the one that
    enters, with its sign if both are scalars. None if no cotangent passes."""
    grad: Summary | None
    """The cotangent that it hands to the source."""
    is_carried: bool = False
    """From one iteration of a loop to the next."""
    is_birth: bool = False
    """Whether a finite cotangent entered, and a NaN or an infinity left."""
    spreads: bool = False
    """Whether a value that is not finite reached the target this way."""
    iterations: tuple[Reading, ...] = ()


@dataclass(frozen=True)
class Share:
    """The sum of the cotangents that a group hands to a node, where several edges do."""

    source: int
    group: int
    grad: Summary
    iterations: tuple[Reading, ...] = ()


@dataclass(frozen=True)
class LoopSummary:
    length: int
    norms: tuple[float | None, ...]
    """For each iteration, the norm of the carry's gradient as it begins. None if not finite."""
    shown: tuple[int, ...]
    """The iterations that the numbers of the body's nodes cover."""


@dataclass(frozen=True)
class Group:
    """Consecutive operations: one execution of a statement, a function, a scope or a loop."""

    id: int
    """Its position in `Graph.groups`. The first holds all, and parents come first."""
    parent: int | None
    kind: GroupKind
    span: Span
    name: str | None
    """The variables that it binds."""
    title: str | None
    """The function or the scope that it consists of."""
    loop: LoopSummary | None = None


@dataclass(frozen=True)
class Amplifier:
    """How much a line multiplies the gradient on its way back."""

    span: Span
    node: int
    gain: float | None
    """None where the gradient stops being finite."""
    passes: int = 1
    """How many executions of the line, one after another, the gain covers."""


@dataclass(frozen=True)
class HighlightedPath:
    reason: Literal["gradient", "forward", "backward"]
    """It adds most to its first node's gradient, or carries a NaN or an infinity in that pass."""
    edges: tuple[int, ...]
    """Positions in `Graph.edges`, towards the output."""
    node: int
    """The input that it explains, or the node at which the NaN or the infinity was born."""


@dataclass(frozen=True)
class Graph:
    function: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    groups: tuple[Group, ...]
    shares: tuple[Share, ...] = ()
    focus: int = 0
    """The group of the function that was asked for."""
    invented: tuple[str, ...] = ()
    """The arguments whose values were made up, and `cotangent` if that was."""
    notes: tuple[str, ...] = ()
    """Where the numbers come from, and whatever else a reader must know."""
    amplifiers: tuple[Amplifier, ...] = ()
    """Largest first."""
    path: HighlightedPath | None = None
    lines: dict[str, str] = field(default_factory=dict)
    """The text of each line that is named, by `file:line`."""
    root: str = ""
    """The folder to which files are relative."""
    version: int = 1


def magnitude(summary: Summary | None) -> float:
    """The norm, for ranking: infinite if any element is not finite, and 0 for nothing."""
    if summary is None:
        return 0.0
    return math.inf if summary.nan or summary.inf else summary.norm or 0.0


def single(number: float) -> Summary:
    if math.isfinite(number):
        return Summary(number, number, number, abs(number), 0, 0)
    return Summary(None, None, None, None, int(math.isnan(number)), int(math.isinf(number)))


def gain(leaving: Summary | None, entering: Summary | None, signed: bool) -> Summary | None:
    """None where it is undefined, as when nothing enters."""
    if leaving is None or entering is None or magnitude(entering) == math.inf:
        return None
    if magnitude(leaving) == math.inf:
        return single(math.nan if leaving.nan else math.inf)
    if not entering.norm:
        return None
    is_flipped = signed and (leaving.mean or 0) * (entering.mean or 0) < 0
    return single((-1 if is_flipped else 1) * (leaving.norm or 0.0) / entering.norm)
