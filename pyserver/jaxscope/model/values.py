"""Statistics of the user's variables."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jaxscope.model.findings import Span
from jaxscope.model.spelling import spell_types

Role = Literal["variable", "parameter", "return"]

MAX_INSTANCES = 256


@dataclass(frozen=True)
class Summary:
    """An array in six numbers, pooled over loop iterations and `vmap` lanes.

    The first four cover the finite elements, and are None when there are none. Complex elements
    count by their magnitude.
    """

    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    nan: int
    inf: int


@dataclass(frozen=True)
class Leaf:
    """One array of a pytree."""

    path: str
    """As in `['encoder']['w']`."""
    type: str
    value: Summary | None
    grad: Summary | None


@dataclass(frozen=True)
class Instance:
    """One of the times that a call computed a variable, as each layer does."""

    label: str
    """As in `blocks[2].attn`, or else a named scope or an index."""
    value: Summary | None
    grad: Summary | None
    type: str = ""


@dataclass(frozen=True)
class GradientStop:
    """Why a gradient is zero whatever the values, and the line that makes it so."""

    span: Span
    reason: str
    """As in "it stops at `round`"."""
    paths: tuple[str, ...] = ()
    """The leaves that it holds for. Empty if it holds for all."""

    def spell(self, place: str) -> str:
        more = f" and {len(self.paths) - 1:,} more" * (len(self.paths) > 1)
        subject = f" of `{self.paths[0]}`{more}" if self.paths else ""
        return f"The gradient{subject} is exactly 0: {self.reason}, on {place}."


@dataclass(frozen=True)
class Value:
    """A variable at the place where it is bound, or a returned expression."""

    span: Span
    """The name or the expression. A hint belongs at its end."""
    name: str
    """For a returned expression, `return`."""
    role: Role
    function: str
    type: str
    """As in `f32[64,10]`, or `dict[4]` for a pytree of four items."""
    value: Summary | None
    grad: Summary | None
    """None where nothing was differentiated with respect to it."""
    leaves: tuple[Leaf, ...] = ()
    """Empty for a bare array."""
    call: int | None = None
    """Which call of the outermost function gave the numbers, from 1."""
    note: str | None = None
    """Anything that a reader must know in order not to misread the numbers."""
    difference: float | None = None
    """In a comparison, the norm of the two sides' difference, as a share of the larger one's."""
    grad_difference: float | None = None
    instances: tuple[Instance, ...] = ()
    """In order of execution, if there are several. `value` and `grad` pool them."""
    stops: tuple[GradientStop, ...] = ()

    def extremes(self, count: int) -> tuple[Instance, ...]:
        """In order, so many of its instances from each end of their norms. A NaN is the highest."""

        def size(instance: Instance) -> tuple[bool, float]:
            summary = instance.grad if self.grad else instance.value
            return bool(summary and summary.nan), (summary and summary.norm) or 0.0

        ranked = sorted(self.instances, key=size)
        chosen = {each.label for each in (*ranked[:count], *ranked[-count:])}
        return tuple(each for each in self.instances if each.label in chosen)

    def in_layer(self, label: str) -> "Value | None":
        """As it was in that layer, or in the one that holds it. None if it has no such instance."""
        found = [each for each in self.instances if are_nested(each.label, label)]
        if not found:
            return None
        value, grad = pooled([i.value for i in found]), pooled([i.grad for i in found])
        kind = spell_types(each.type or self.type for each in found)
        return replace(self, type=kind, value=value, grad=grad, leaves=(), instances=tuple(found))


def layer_names(labels: Sequence[str]) -> list[str]:
    """Without the end that all share: `blocks[2]` for `blocks[2].attn`."""
    parts = [re.split(r"(?=[./])", label) for label in labels]
    while len(parts) > 1 and min(map(len, parts)) > 1 and len({each[-1] for each in parts}) == 1:
        parts = [each[:-1] for each in parts]
    return ["".join(each) for each in parts]


def are_nested(first: str, second: str) -> bool:
    """Whether one label names a part of what the other does."""
    outer, inner = sorted((first, second), key=len)
    return inner.startswith(outer) and inner[len(outer) : len(outer) + 1] in "./[ ,"


def pooled(summaries: list[Summary | None]) -> Summary | None:
    """Several have no mean, since their sizes are not kept."""
    known = [summary for summary in summaries if summary]
    if len(known) < 2:
        return known[0] if known else None
    norms = [s.norm for s in known if s.norm is not None]
    return Summary(
        min((s.min for s in known if s.min is not None), default=None),
        max((s.max for s in known if s.max is not None), default=None),
        None,
        math.hypot(*norms) if norms else None,
        sum(s.nan for s in known),
        sum(s.inf for s in known),
    )
