"""Taking apart, and putting together again, what pickle cannot handle as it is."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src import config, mesh
from jax._src.lax import lax
from jax.sharding import Mesh

_JITTED: Any = type(jax.jit(abs))
Device: Any = jax.Device


def parts_of_jit(value: Any) -> tuple[Any, tuple[int, ...], tuple[str, ...]] | None:
    """The function, `static_argnums` and `static_argnames`, if `value` came from `jax.jit`."""
    if type(value) is not _JITTED:
        return None
    info = value._jit_info
    return value._fun, info.static_argnums, info.static_argnames


def weakly_typed(array: jax.Array) -> Any:
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def current_meshes() -> tuple[Mesh | None, Mesh | None]:
    """That of `jax.set_mesh`, and that of `with mesh:`. Either may be None."""
    new, old = mesh.get_concrete_mesh(), mesh.thread_resources.env.physical_mesh
    return None if new is None or new.empty else new, None if old.empty else old


def using_mesh(chosen: Mesh) -> contextlib.AbstractContextManager[object]:
    return (getattr(jax.sharding, "use_mesh", None) or jax.sharding.set_mesh)(chosen)


@contextlib.contextmanager
def using_meshes(new: Mesh | None, old: Mesh | None) -> Iterator[None]:
    """As `current_meshes` gave them."""
    with using_mesh(new) if new else contextlib.nullcontext(), old or contextlib.nullcontext():
        yield


@contextlib.contextmanager
def using_options(options: Mapping[str, object]) -> Iterator[None]:
    """On this thread only. They are named as for `jax.config.update`."""
    with contextlib.ExitStack() as stack:
        for name, value in options.items():
            stack.enter_context(getattr(config, name.removeprefix("jax_"))(value))
        yield
