"""Telling JAX's own primitives from those that a library or the program defines."""

import sys

from jaxscope.engine.jax_internals.core import Primitive


def is_foreign(primitive: Primitive | None) -> bool:
    """A primitive does not record who made it, but each of JAX's is a global of a module."""
    modules = (m for name, m in list(sys.modules.items()) if name.startswith("jax.") and m)
    return not any(value is primitive for m in modules for value in list(vars(m).values()))
