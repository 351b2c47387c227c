"""Arrays and pytrees as text. It uses NumPy only, so looking at a value compiles nothing."""

import dataclasses
import itertools
import math
import reprlib
import sys
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.model.spelling import spell_number, spell_type

_ELEMENTS_IN_LINE = 16
_ROWS = 100
_OUTLINE_ITEMS = 8
_OUTLINE_DEPTH = 3
_CHUNK = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A row of an array, or a run of rows that starts at `offset`."""

    data: np.ndarray
    offset: int = 0


Viewed = jax.Array | Part


def in_one_line(array: Viewed) -> str:
    """`f32[3] [1.0, 2.0, 3.0]`, or `f32[64,10] 3 NaN, min -1 max 2.5 mean 0.02`."""
    if _is_deleted(array):
        return f"{_type(array)} deleted or donated"
    data = data_of(array)
    if data.size <= _ELEMENTS_IN_LINE or _is_key(array):
        return f"{_type(array)} {' '.join(_elements(data, _ELEMENTS_IN_LINE).split())}"
    return f"{_type(array)} {_statistics(data)}"


def in_full(array: Viewed, abridged: bool) -> str:
    if _is_deleted(array) or data_of(array).size <= _ELEMENTS_IN_LINE:
        return in_one_line(array)
    elements = _elements(data_of(array), 1000 if abridged else sys.maxsize)
    return f"{in_one_line(array)}\n{elements}"


def children(array: Viewed) -> list[tuple[str, object, str | None]]:
    facts: list[tuple[str, object, str | None]] = []
    if not isinstance(array, Part):
        facts = [("shape", array.shape, ".shape"), ("dtype", str(array.dtype), ".dtype")]
    if _is_deleted(array) or (data := data_of(array)).ndim == 0:
        return facts
    offset = array.offset if isinstance(array, Part) else 0
    # A long axis opens as runs of rows, so that every element is a few clicks away.
    run = 1
    while len(data) > run * _ROWS:
        run *= _ROWS
    for start in range(0, len(data), run):
        end = min(start + run, len(data))
        if run > 1:
            name, part = f"[{offset + start}:{offset + end}]", Part(data[start:end], offset + start)
        else:
            name, part = f"[{offset + start}]", Part(data[start, ...])
        facts.append((name, part, None))
    return facts


def outline(container: object) -> str | None:
    """`{'w': f32[3,2], 'b': f32[2]}`, or None for a container that shows no array."""
    arrays: list[jax.Array] = []

    def spell(value: object, depth: int) -> str:
        if isinstance(value, jax.Array) and not isinstance(value, Tracer):
            arrays.append(value)
            return _type(value) if value.ndim else in_one_line(value)
        if not isinstance(value, dict | list | tuple):
            return reprlib.repr(value) if isinstance(value, str | int | float | None) else "…"
        if depth > _OUTLINE_DEPTH:
            return "…"
        if isinstance(value, dict):
            brackets, items = "{}", ((f"{reprlib.repr(k)}: ", v) for k, v in value.items())
        elif hasattr(value, "_fields"):
            fields = (f"{field}=" for field in value._fields)  # pyright: ignore[reportAttributeAccessIssue]
            brackets, items = (f"{type(value).__name__}(", ")"), zip(fields, value)
        else:
            brackets, items = "[]" if isinstance(value, list) else "()", (("", v) for v in value)
        texts = [key + spell(v, depth + 1) for key, v in itertools.islice(items, _OUTLINE_ITEMS)]
        return brackets[0] + ", ".join(texts + ["…"] * (len(value) > len(texts))) + brackets[1]

    text = spell(container, 0)
    return text if arrays else None


def module_in_one_line(module: object) -> str | None:
    """`Linear: 2 arrays, 9 elements, 1 NaN`, or None if it holds no array, or a tracer."""
    leaves = [leaf for leaf in jax.tree.leaves(module) if isinstance(leaf, jax.Array)]
    if not leaves or any(isinstance(x, Tracer) or x.is_deleted() for x in leaves):
        return None
    name = type(module).__name__
    if len(leaves) == 1:
        return f"{name}: {in_one_line(leaves[0])}"
    floats = (data_of(x) for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact))
    nans = sum(int(np.count_nonzero(np.isnan(data))) for data in floats)
    size = f"{name}: {len(leaves)} arrays, {sum(x.size for x in leaves)} elements"
    return f"{size}, {nans} NaN" if nans else size


def _type(array: Viewed) -> str:
    shaped = array.data if isinstance(array, Part) else array
    return spell_type(str(shaped.dtype), shaped.shape)


def _is_key(array: Viewed | np.ndarray | np.generic) -> TypeGuard[jax.Array]:
    return not isinstance(array, Part) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_deleted(array: Viewed) -> bool:
    return not isinstance(array, Part) and array.is_deleted()


def data_of(array: Viewed | np.ndarray | np.generic) -> np.ndarray:
    if isinstance(array, Part):
        return array.data
    # Looking at a NaN is not the program reading it.
    with isolation.ours():
        return np.asarray(jax.random.key_data(array) if _is_key(array) else array)


def _elements(data: np.ndarray, threshold: int) -> str:
    # `str` gives the shortest digits that identify a number, whatever the print options are.
    return np.array2string(data, separator=", ", threshold=threshold, formatter={"all": str})


def _statistics(data: np.ndarray) -> str:
    """Of the finite elements, a chunk at a time, so that a huge array needs no huge copy."""
    if data.dtype == bool:
        return f"{np.count_nonzero(data)} of {data.size} true"
    flat = data.reshape(-1)
    is_complex = np.iscomplexobj(data)
    low, high, total, nans, finite = math.inf, -math.inf, 0.0, 0, 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            chunk = np.abs(chunk) if is_complex else chunk
            chunk = chunk if chunk.dtype == np.float32 else chunk.astype(np.float64)
            if not np.isfinite(chunk).all():
                nans += np.count_nonzero(np.isnan(chunk))
                chunk = chunk[np.isfinite(chunk)]
            if chunk.size:
                low, high = min(low, chunk.min()), max(high, chunk.max())
                total, finite = total + chunk.sum(dtype=np.float64), finite + chunk.size
    texts = []
    if finite:
        numbers = {"min": low, "max": high, "mean": total / finite}
        text = " ".join(f"{name} {spell_number(float(n), 4)}" for name, n in numbers.items())
        texts.append(f"magnitude {text}" if is_complex else text)
    counts = {"NaN": nans, "inf": flat.size - finite - nans}
    # These come first, where a narrow Variables view does not cut them off.
    return ", ".join([f"{count} {name}" for name, count in counts.items() if count] + texts)
