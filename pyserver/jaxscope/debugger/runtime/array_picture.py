"""An array as a heat map and a histogram, in a few hundred kilobytes whatever its size."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxscope.debugger.runtime import array_text
from jaxscope.debugger.runtime.view import Text
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.model.spelling import spell_type

_MAX_SIDE = 128
_BINS = 48
_CHUNK = 1 << 20
_MAX_BINNED = 1 << 20


def as_json(value: Any, index: Sequence[int]) -> Text:
    """The last two axes are drawn, and `index` picks along the others."""
    data = _on_host(value)
    leading = data.shape[:-2]
    padded = [*index, *[0] * len(leading)]
    index = [min(max(int(i), 0), size - 1) for i, size in zip(padded, leading)]
    plane = np.atleast_2d(data[(*index, ...)])
    with np.errstate(all="ignore"):
        picture = _picture(plane)
    about = {"type": spell_type(str(value.dtype), value.shape), "shape": data.shape, "index": index}
    about["isMagnitude"] = np.iscomplexobj(data)
    return Text(json.dumps({**about, **picture}, allow_nan=False))


def _on_host(value: object) -> np.ndarray:
    if isinstance(value, Tracer):
        raise TypeError("This is a tracer, which has no values yet.")
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"Only arrays can be viewed, and this is a {type(value).__name__}.")
    data = array_text.data_of(value)
    if not (data.dtype == bool or jax.numpy.issubdtype(data.dtype, np.number)):
        raise TypeError(f"An array of {data.dtype} cannot be drawn.")
    if not data.size:
        raise ValueError("This array is empty.")
    return data


def _picture(plane: np.ndarray) -> dict[str, object]:
    """Each cell stands for a block, by its most telling element, so that no NaN can hide."""
    block = [math.ceil(side / _MAX_SIDE) for side in plane.shape]
    shape = [math.ceil(side / step) for side, step in zip(plane.shape, block)]
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    marks = np.zeros(shape, np.int8)
    nans = infs = 0
    total = 0.0
    for row, start, chunk in _chunks(plane, block):
        starts = np.arange(0, chunk.shape[1], block[1]) if chunk.shape[1] > block[1] else [0]
        cells = row, slice(start // block[1], start // block[1] + len(starts))
        lows, highs = chunk.min(axis=0), chunk.max(axis=0)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            is_nan, is_inf = np.isnan(chunk), np.isinf(chunk)
            nans, infs = nans + np.count_nonzero(is_nan), infs + np.count_nonzero(is_inf)
            worst = np.maximum(is_inf.any(axis=0), 2 * is_nan.any(axis=0))
            marks[cells] = np.maximum(marks[cells], np.maximum.reduceat(worst, starts))
            chunk = np.where(is_inf, np.nan, chunk)
            lows, highs = np.fmin.reduce(chunk, axis=0), np.fmax.reduce(chunk, axis=0)
            chunk = np.where(is_nan | is_inf, 0, chunk)
        low[cells] = np.fmin(low[cells], np.fmin.reduceat(lows, starts))
        high[cells] = np.fmax(high[cells], np.fmax.reduceat(highs, starts))
        total += float(chunk.sum(dtype=np.float64))
    finite = plane.size - nans - infs
    extremes = np.where(-low > high, low, high)
    pairs = zip(extremes.ravel().tolist(), marks.ravel().tolist())
    mean = total / finite if finite else math.nan
    return {
        **{"rows": shape[0], "columns": shape[1], "block": block},
        "cells": [(float(f"{value:.7g}"), "inf", "nan")[mark] for value, mark in pairs],
        **{"count": plane.size, "nan": int(nans), "inf": int(infs)},
        "min": float(low.min()) if finite else None,
        "max": float(high.max()) if finite else None,
        "mean": mean if math.isfinite(mean) else None,
        **_histogram(plane, float(low.min()), float(high.max())),
    }


def _chunks(plane: np.ndarray, block: list[int]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Small pieces, each within one row of cells, with that row and their first column."""
    width = max(_CHUNK // block[1], 1) * block[1]
    height = max(_CHUNK // min(width, plane.shape[1]), 1)
    for row, top in enumerate(range(0, plane.shape[0], block[0])):
        band = plane[top : top + block[0]]
        for y in range(0, len(band), height):
            for x in range(0, band.shape[1], width):
                yield row, x, _real(band[y : y + height, x : x + width])


def _real(data: np.ndarray) -> np.ndarray:
    data = np.abs(data) if np.iscomplexobj(data) else data
    return data if data.dtype in (np.float32, np.float64) else data.astype(np.float64)


def _histogram(plane: np.ndarray, low: float, high: float) -> dict[str, object]:
    if plane.size > _MAX_BINNED:
        # At random, because a stride can fall in step with the array's own pattern.
        positions = np.sort(np.random.default_rng(0).integers(plane.size, size=_MAX_BINNED))
        plane = plane[np.divmod(positions, plane.shape[1])]
    values = _real(plane).astype(np.float64)
    values = values[np.isfinite(values)]
    # Halves, since the whole range of float64 is not finite.
    fractions = (values / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    bins = np.minimum((fractions * _BINS).astype(int), _BINS - 1)
    return {"histogram": np.bincount(bins, minlength=_BINS).tolist(), "binned": plane.size}
