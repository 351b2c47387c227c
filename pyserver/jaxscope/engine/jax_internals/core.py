"""JAX's own types, under the names that JAX gives them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
from jax._src import core, source_info_util
from jax._src.core import (
    AbstractValue,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    ShapedArray,
    Trace,
    Tracer,
    Var,
)
from jax._src.effects import Effect
from jax._src.linear_util import DebugInfo
from jax._src.source_info_util import NameStack, Scope, SourceInfo, Transform

if TYPE_CHECKING:
    from jaxlib._jax import Device, Traceback
    from jaxlib._jax.pytree import PyTreeDef

    ClosedJaxpr = Jaxpr
else:
    Device, Traceback, PyTreeDef = jax.Device, source_info_util.Traceback, jax.tree_util.PyTreeDef
    # From 0.11 or so a jaxpr carries its own constants.
    ClosedJaxpr = getattr(core, "ClosedJaxpr", Jaxpr)

Atom = Var | Literal
NameStackEntry = Scope | Transform
Params = Mapping[str, Any]
"""Those of an equation."""

__all__ = [
    "AbstractValue",
    "Atom",
    "ClosedJaxpr",
    "DebugInfo",
    "Device",
    "Effect",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "NameStack",
    "NameStackEntry",
    "Params",
    "Primitive",
    "PyTreeDef",
    "ShapedArray",
    "SourceInfo",
    "Trace",
    "Traceback",
    "Tracer",
    "Var",
]
