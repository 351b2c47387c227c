"""A call that takes mutable arrays, as a pure one that is donated their contents."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.interpreters import pxla

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.aliases import alias
from jaxscope.engine.jax_internals.core import AbstractValue, Jaxpr, Tracer

_contents: dict[int, tuple[weakref.ref[jax.Array], jax.Array]] = {}
"""By the identity of a ref's buffer, which JAX changes in place: an array for what it holds now."""


def is_ref(aval: AbstractValue) -> bool:
    return hasattr(aval, "inner_aval")


def is_mutable_array(value: object) -> bool:
    """Or a tracer of one."""
    if isinstance(value, Tracer):
        return is_ref(value.aval)
    kind = type(value)
    return kind.__module__.startswith("jax") and kind.__name__ in (
        "Ref",
        "ArrayRef",
        "MutableArray",
    )


def purified(jaxpr: Jaxpr) -> tuple[Jaxpr, list[object], list[int]]:
    """The pure jaxpr, the closed-over refs that it takes last, and the positions of all refs.

    It returns their new contents after its own results.
    """
    info = jaxprs.opened(jaxpr)[0].debug_info
    with source_info_util.reset_name_stack():
        hoisted, closed_over = pxla._move_mutable_consts(jaxpr)
    invars = jaxprs.opened(hoisted)[0].invars
    positions = [position for position, var in enumerate(invars) if is_ref(var.aval)]
    pure = jaxprs.discharged(hoisted)
    own = info.arg_names or [""] * (len(invars) - len(closed_over))
    names = (*own, *["<closed-over ref>"] * len(closed_over))
    count = len(jaxprs.opened(jaxpr)[0].outvars)
    results = info.result_paths if isinstance(info.result_paths, tuple) else [""] * count
    paths = (*results, *(names[position] for position in positions))
    body = jaxprs.opened(pure)[0]
    info = info._replace(arg_names=names, result_paths=paths)
    return jaxprs.with_body(pure, body.eqns, body.outvars, info), list(closed_over), positions


def buffer_of(ref: Any) -> jax.Array:
    return getattr(ref, "_refs", ref)._buf


def contents_of(buffer: jax.Array) -> jax.Array | None:
    """None unless a watched call was the last to change it."""
    _, array = _contents.get(id(buffer), (None, None))
    return None if array is None or array.is_deleted() else array


def renew(buffers: Sequence[jax.Array]) -> list[jax.Array]:
    """New arrays for what these hold now."""
    for buffer in buffers:
        key = id(buffer)
        _contents[key] = weakref.ref(buffer, lambda _, k=key: _contents.pop(k, None)), alias(buffer)
    return [_contents[id(buffer)][1] for buffer in buffers]
