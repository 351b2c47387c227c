"""Arguments for a trace: pytrees whose `ShapeDtypeStruct` leaves are traced, and the rest not."""

import sys
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxscope.engine import objects
from jaxscope.engine.hover.deferred import Deferred
from jaxscope.engine.loading.descriptions import axes_of
from jaxscope.engine.taps.layers import spell_keys
from jaxscope.model.spelling import spell_container, spell_type

_MAX_ITEMS = 4
_MAX_CHARACTERS = 80


def is_traced(leaf: object) -> TypeGuard[jax.ShapeDtypeStruct]:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def array(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract(value: object, scalars: tuple[type, ...] = (float, complex)) -> Any:
    """Replace arrays, and Python numbers of the types in `scalars`, by their types."""

    def replace(leaf: Any) -> object:
        if type(leaf) in scalars:
            return jax.ShapeDtypeStruct((), jnp.result_type(leaf), weak_type=type(leaf) is not bool)
        if isinstance(leaf, jax.Array):
            weak = getattr(leaf, "weak_type", False)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=weak)
        if isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind in "biufc":
            return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        return leaf

    return jax.tree.map(replace, value)


def arrays_by_path(value: object) -> list[tuple[str, jax.ShapeDtypeStruct]]:
    """A module's weights, as in `blocks[0].kernel`. It need not be a pytree."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Module):
        value = nnx.to_pure_dict(nnx.state(value, nnx.Not(nnx.RngState)))
    elif jax.tree_util.all_leaves([value]) and not isinstance(value, jax.Array):
        value = objects.attributes(value)
    leaves = jax.tree_util.tree_leaves_with_path(abstract(value, ()))
    found = (("".join(spell_keys(path)).removeprefix("."), leaf) for path, leaf in leaves)
    return [(path, leaf) for path, leaf in found if is_traced(leaf)]


def spell_argument(name: str, value: object) -> str:
    is_typed = any(map(is_traced, jax.tree.leaves(value)))
    return f"{name}{': ' if is_typed else '='}{spell(value)}"


def spell(value: object) -> str:
    """As `--args` takes it, while that is short."""
    if is_traced(value):
        return spell_type(str(value.dtype), _sharded_sizes(value))
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)[:_MAX_CHARACTERS]
    if (text := _spell_container(value)) and len(text) <= _MAX_CHARACTERS:
        return text
    title = value.title if type(value) is Deferred else type(value).__name__
    if any(map(is_traced, jax.tree.leaves(value))):
        return title if type(value) is Deferred else spell_container(value)
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else f"{title}(…)"


def _sharded_sizes(leaf: jax.ShapeDtypeStruct) -> list[str]:
    """`8@data` for a dimension that is split along that axis of the mesh, as JAX prints it."""
    axes = axes_of(getattr(leaf.sharding, "spec", ()))
    axes += [[]] * (leaf.ndim - len(axes))
    marks = [f"@({','.join(a)})" if len(a) > 1 else "".join(f"@{n}" for n in a) for a in axes]
    return [f"{size}{mark}" for size, mark in zip(leaf.shape, marks)]


def _spell_container(value: object) -> str | None:
    if not isinstance(value, dict | list | tuple) or len(value) > _MAX_ITEMS:
        return None
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spell(item)}" for key, item in value.items()) + "}"
    if fields := objects.tuple_fields(type(value)):
        items = ", ".join(f"{field}={spell(item)}" for field, item in zip(fields, value))
        return f"{type(value).__name__}({items})"
    items = ", ".join(map(spell, value))
    return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
