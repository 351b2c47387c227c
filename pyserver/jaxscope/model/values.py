"""Statistics of the user's variables."""

from dataclasses import dataclass
from typing import Literal

from jaxscope.model.findings import Span

Role = Literal["variable", "parameter", "return"]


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
class Value:
    """A variable at the place where it is bound, or a returned expression."""

    span: Span
    """The name or the expression. A hint belongs at its end."""
    name: str
    """For a returned expression, `return`."""
    role: Role
    function: str
    type: str
    """As in `f32[64,10]`, or `dict[4]` for a pytree of four arrays."""
    value: Summary | None
    grad: Summary | None
    """None where nothing was differentiated with respect to it."""
    leaves: tuple[Leaf, ...] = ()
    """Empty for a bare array."""
    call: int | None = None
    """Which call of the outermost function gave the numbers, from 1."""
    note: str | None = None
    """Anything that a reader must know in order not to misread the numbers."""
