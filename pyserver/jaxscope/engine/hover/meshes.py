"""A run's mesh and shardings as plain data, and again on the worker's emulated devices."""

import contextlib
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxscope.engine.loading.descriptions import axes_of
from jaxscope.model.programs import Layout


def layout_of(
    names: Sequence[str], shardings: Sequence[object], ambient: Mesh | AbstractMesh | None
) -> Layout:
    named = [(n, s) for n, s in zip(names, shardings) if isinstance(s, NamedSharding)]
    is_ambient = ambient is not None and not ambient.empty
    mesh = ambient if is_ambient else next((s.mesh for _, s in named if s.mesh.size > 1), None)
    if mesh is None or not all(isinstance(axis, str) for axis in mesh.axis_names):
        return Layout(jax.device_count())
    return Layout(
        jax.device_count(),
        dict(mesh.shape),
        tuple(a for a, kind in zip(mesh.axis_names, mesh.axis_types) if kind == AxisType.Explicit),
        is_ambient,
        {
            name: axes
            for name, sharding in named
            if sharding.mesh.shape == mesh.shape and any(axes := axes_of(sharding.spec))
        },
    )


def mesh_for(layout: Layout) -> Mesh | None:
    size = math.prod(layout.mesh.values())
    if not layout.mesh or size > jax.device_count():
        return None
    kinds = [AxisType.Explicit if a in layout.explicit_axes else AxisType.Auto for a in layout.mesh]
    devices = np.array(jax.devices()[:size]).reshape(tuple(layout.mesh.values()))
    return Mesh(devices, tuple(layout.mesh), axis_types=tuple(kinds))


def entered(layout: Layout) -> contextlib.AbstractContextManager[object]:
    if not layout.is_ambient or (mesh := mesh_for(layout)) is None:
        return contextlib.nullcontext()
    enter = getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh")  # noqa: B009
    return enter(mesh)


def sharded(leaf: object, axes: Sequence[Sequence[str]] | None, mesh: Mesh | None) -> object:
    """The leaf as it is, unless that sharding fits it."""
    if mesh is None or not axes or not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    fits = len(axes) <= leaf.ndim and all(
        set(names) <= set(mesh.shape) and size % math.prod(mesh.shape[n] for n in names) == 0
        for size, names in zip(leaf.shape, axes)
    )
    if not fits:
        return leaf
    spec = PartitionSpec(*(tuple(n) if len(n) > 1 else n[0] if n else None for n in axes))
    return leaf.update(sharding=NamedSharding(mesh, spec))


def with_shardings(name: str, value: object, layout: Layout) -> object:
    if not layout.specs:
        return value
    mesh = mesh_for(layout)
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: sharded(leaf, layout.specs.get(name + jax.tree_util.keystr(path)), mesh),
        value,
    )
