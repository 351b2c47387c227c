"""Puts gradients in the shape of the variables that they belong to."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxscope.engine.jax_internals import refs
from jaxscope.engine.jax_internals.core import PyTreeDef, Tracer


class Gradients(dict[str, object]):
    """What the user knows as `grads`."""

    def __missing__(self, name: str) -> object:
        raise KeyError(f"{name} has no gradient here; these have: {', '.join(self) or 'none'}")


@dataclasses.dataclass(frozen=True)
class Layout:
    structure: PyTreeDef
    keys: list[Any]
    """For each leaf, what its gradient will be found by, or None."""


def tracers_in(value: object) -> tuple[list[Tracer | None], PyTreeDef]:
    """A pytree's leaves, with None for all but tracers of inexact arrays, and its structure."""
    try:
        leaves, structure = jax.tree_util.tree_flatten(value)
    except Exception:  # keys that cannot be sorted, or an object that is half built
        return [], jax.tree.structure(None)
    return [leaf if _can_have_gradient(leaf) else None for leaf in leaves], structure


def layout_of(value: object, key_of: Callable[[Tracer], object]) -> Layout | None:
    leaves, structure = tracers_in(value)
    keys = [None if leaf is None else key_of(leaf) for leaf in leaves]
    return Layout(structure, keys) if any(key is not None for key in keys) else None


def assemble(layouts: Mapping[str, Layout], find: Callable[[Any], object]) -> Gradients:
    """A leaf that is not differentiated is None, and a variable with no other kind is left out."""
    gradients = Gradients()
    for name, layout in layouts.items():
        leaves = [None if key is None else find(key) for key in layout.keys]
        if any(leaf is not None for leaf in leaves):
            try:
                gradients[name] = layout.structure.unflatten(leaves)
            except Exception:  # a pytree's `unflatten` is the user's code
                gradients[name] = leaves
    return gradients


def _can_have_gradient(leaf: Any) -> bool:
    return (
        issubclass(type(leaf), Tracer)
        and not refs.is_mutable_array(leaf)
        and hasattr(leaf.aval, "dtype")
        and jax.numpy.issubdtype(leaf.aval.dtype, jax.numpy.inexact)
    )
