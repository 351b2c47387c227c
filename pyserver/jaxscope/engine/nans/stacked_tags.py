"""The tags of what a `scan` takes a slice at a time, and of what it stacks."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxscope.engine.ir.program import Op, is_small, on_host
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.nans.origins import (
    NO_TAG,
    Birth,
    Origins,
    Tagged,
    Tags,
    first_of_each_trail,
    same_trail,
)


def fitted(runner: Runner, value: Any, tags: Tags | None) -> Tagged:
    """Give `value` the origins of one that was like it."""
    if tags is None:
        return Tagged(value)
    if is_small(value):
        return Tagged(value, Tags.of(tags.on(runner.fetch(value))))
    return Tagged(value, tags.of_kinds(*runner.count([value])[0]))


def take(runner: Runner, scan: Op, xs: Sequence[Tagged], index: int) -> list[Tagged]:
    choices = [x.tags.each if x.tags and isinstance(x.tags.each, jax.Array) else None for x in xs]
    values = [x.value for x in xs], choices
    if not xs:
        return []
    if (
        runner.mesh is None
        and all(is_small(x.value) for x in xs)
        and not any(c is not None for c in choices)
    ):
        slices = [on_host(x.value)[index, ...] for x in xs]
    else:

        def at(index: Any, *groups: Any) -> Any:
            one = lambda x: x if x is None else lax.dynamic_index_in_dim(x, index, keepdims=False)  # noqa: E731
            return [list(map(one, group)) for group in groups], (), None

        key = "take", tuple(choice is None for choice in choices)
        slices, choices = runner.launch(
            scan.bodies[0].compiled, key, at, np.int32(index), *values, is_brief=True
        )[0]
    return [
        fitted(runner, value, x.tags and _slice_of(x.tags, index, choice, runner))
        for x, value, choice in zip(xs, slices, choices)
    ]


def _slice_of(tags: Tags, index: int, choice: Any, runner: Runner) -> Tags | None:
    if tags.slices:
        return next((own for span, own in tags.slices if index in span), None)
    if choice is not None and is_small(choice):
        return Tags(tags.firsts, np.array(tags.choices)[runner.fetch(choice)])
    if isinstance(tags.each, np.ndarray):
        return Tags(tags.firsts, tags.each[index, ...])
    return Tags(tags.firsts, choice, tags.choices)


def stack(runner: Runner, value: Any, slices: Sequence[tuple[range, Tags]]) -> Tagged:
    if not slices:
        return Tagged(value)
    if is_small(value):
        host, each = runner.fetch(value), np.full(value.shape, NO_TAG)
        for span, tags in slices:
            each[span.start : span.stop] = tags.on(host[span.start : span.stop])
        return Tagged(value, Tags.of(each))
    # An op that takes it whole sees one trail for each slice.
    each = np.full((len(value),) + (1,) * (value.ndim - 1), NO_TAG)
    for span, tags in slices:
        each[span.start : span.stop] = tags.firsts[0]
    firsts = first_of_each_trail(np.array([tag for _, tags in slices for tag in tags.firsts]))
    is_plain = len(firsts) == 1
    return fitted(runner, value, Tags(tuple(firsts), None if is_plain else each, (), tuple(slices)))


def first_indices(origins: Origins, xs: Sequence[Tagged], is_reversed: bool) -> set[int]:
    """Where the loop first meets each birth among what it scans."""
    met: dict[Birth, list[int]] = {}
    for tags in (x.tags for x in xs if x.tags):
        for span, own in tags.slices or _rows(tags):
            for birth in origins.births([own]):
                met.setdefault(birth, []).extend((span[0], span[-1]))
    return {(max if is_reversed else min)(indices) for indices in met.values()}


def _rows(tags: Tags) -> list[tuple[range, Tags]]:
    if not isinstance(tags.each, np.ndarray) or len(tags.firsts) < 2:
        return []
    rows = (np.nonzero(same_trail(tags.each, tag))[0] for tag in tags.firsts)
    return [
        (range(at[0], at[-1] + 1), Tags((tag,))) for tag, at in zip(tags.firsts, rows) if at.size
    ]
