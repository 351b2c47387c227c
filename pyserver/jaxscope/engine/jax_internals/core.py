"""JAX's own types, under the names that JAX gives them."""

from typing import TYPE_CHECKING

from jax._src import core
from jax._src.core import (
    AbstractValue,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    ShapedArray,
    Tracer,
    Var,
)
from jax._src.source_info_util import NameStack, SourceInfo, Traceback

# From 0.11 or so a jaxpr carries its own constants.
if TYPE_CHECKING:
    ClosedJaxpr = Jaxpr
else:
    ClosedJaxpr = getattr(core, "ClosedJaxpr", Jaxpr)

__all__ = [
    "AbstractValue",
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "NameStack",
    "Primitive",
    "ShapedArray",
    "SourceInfo",
    "Traceback",
    "Tracer",
    "Var",
]
