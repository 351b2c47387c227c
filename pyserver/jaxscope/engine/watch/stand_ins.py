"""Arrays that lie partly in other processes. Fetching the rest would take a collective, so copies
of this process's own shards stand in for it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.program import CannotExamine
from jaxscope.model.runs import Run

_NOTE = "each process examined its own shards, with copies of them standing in for the others'"
_MAX_BYTES = 2**31
_NUDGE = 2**-6

_was_used = False


class StoodIn(np.ndarray):
    """An array of the global shape, of which only `blocks` are real."""

    blocks: Sequence[tuple[int, np.ndarray]] = ()
    """Each with its place among all of the array's blocks, which is its shard's number."""
    places: Sequence[tuple[slice, ...]] = ()

    def filled_with(self, block: int, nudged: bool = False) -> np.ndarray:
        """With one of the real blocks in every place."""
        whole, data = np.empty(self.shape, self.dtype), self.blocks[block % len(self.blocks)][1]
        noise = np.random.default_rng(0)
        for number, place in enumerate(self.places):
            is_nudged = nudged and number and jnp.issubdtype(self.dtype, np.inexact)
            whole[place] = data * (1 - _NUDGE * noise.random(data.shape)) if is_nudged else data
        return whole


def is_covered(array: Any) -> bool:
    """Whether this process has a copy of every element."""
    return array.is_fully_addressable or len(_local_blocks(array)) == len(_places(array))


def on_host(array: Any) -> np.ndarray | None:
    """For an array that is not fully addressable. None if it would not fit."""
    global _was_used
    if array.nbytes > _MAX_BYTES and not is_covered(array):
        return None
    places, blocks = _places(array), _local_blocks(array)
    real = {number: np.array(data) for number, data in sorted(blocks.items())}
    whole = np.empty(array.shape, array.dtype)
    for (number, place), stand_in in zip(enumerate(places), itertools.cycle(real.values())):
        whole[place] = real.get(number, stand_in)
    if len(real) == len(places):
        return whole
    _was_used = True
    whole = whole.view(StoodIn)
    whole.blocks, whole.places = list(real.items()), places
    return whole


def narrow(
    values: list[Any], goes_wrong: Callable[[list[Any]], bool]
) -> tuple[list[Any], int | None]:
    """Arguments that hold only the local shard which makes a call go wrong, and its number.

    Copies can go wrong by being alike, as in a distance between rows, so they are tried nudged too.
    """
    partial = [value for value in values if isinstance(value, StoodIn) and value.blocks]
    if not partial:
        return values, None
    widest = max(partial, key=lambda value: len(value.blocks))
    is_artefact = False
    for block, (shard, _) in enumerate(widest.blocks):
        copies, nudged = (
            [x.filled_with(block, nudge) if any(x is p for p in partial) else x for x in values]
            for nudge in (False, True)
        )
        if goes_wrong(copies):
            if goes_wrong(nudged):
                return copies, shard
            is_artefact = True
    if is_artefact:
        raise CannotExamine("it seems to depend on shards that lie in other processes")
    return values, None


def labelled(run: Run) -> Run:
    """Numbers that rest on stand-ins must not pass for the whole job's."""
    if not _was_used:
        return run
    return replace(
        run,
        findings=tuple(replace(f, notes=(*f.notes, _NOTE)) if f.pass_ else f for f in run.findings),
        values=tuple(replace(v, note="; ".join(filter(None, (v.note, _NOTE)))) for v in run.values),
    )


def _places(array: Any) -> list[tuple[slice, ...]]:
    indices = array.sharding.devices_indices_map(array.shape).values()
    distinct = {_starts(index): index for index in indices}
    return [distinct[starts] for starts in sorted(distinct)]


def _local_blocks(array: Any) -> dict[int, Any]:
    numbers = {_starts(place): number for number, place in enumerate(_places(array))}
    return {numbers[_starts(shard.index)]: shard.data for shard in array.addressable_shards}


def _starts(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)
