"""What a call's statistics say of each variable, and of each time that it was computed."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxscope.engine.ir.places import Place
from jaxscope.engine.taps import labels, summaries
from jaxscope.engine.taps.layers import Keys
from jaxscope.engine.taps.summaries import PartialSummary, Rows
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.findings import Related

Observation = tuple[Tap, bool, PartialSummary]
"""A tap, whether this is its gradient, and the numbers."""


class Instance(NamedTuple):
    """One time that a call computes a variable."""

    execution: tuple[Hashable, Hashable, int | None]
    """The binding, who called its trace, and which of their calls. A gradient has its value's."""
    iterations: tuple[int, ...]
    order: tuple[int, ...]
    layer: str
    scopes: str
    indices: tuple[int, ...]
    """In the loops, Python's and JAX's, that `layer` says nothing of."""

    @property
    def key(self) -> Hashable:
        return self.execution, self.iterations


class Instances(tuple[Instance, ...]):
    """Those of one place in a program, which are known by their identity."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore


class OfParameter(NamedTuple):
    """What is measured besides, of an array that was differentiated."""

    used_at: Place | None
    stacked_in: Keys | None
    layers: Rows
    """The axis before the last is that of the stack, or has one row."""
    updates: Rows | None
    """The same, for what the step added to it."""


class Measurement(NamedTuple):
    """One tap's numbers, at one place in a program."""

    tap: Tap
    is_gradient: bool
    total: Rows
    """Over all of its instances, even those that were not measured apart. In a `LoopHistory` it has
    an axis for the steps, and one that has all lanes together and then, if they differ, each."""
    instances: Instances
    rows: Rows
    """The axis before the last is that of `instances`. Any before that are `total`'s."""
    is_thinned: bool = False
    """Whether a loop had more iterations than `instances`."""
    parameter: OfParameter | None = None
    stop: Related | None = None
    """Of a gradient that was not measured, since the program shows that it is zero: why."""

    @classmethod
    def of_eager(cls, observation: Observation) -> "Measurement":
        tap, is_gradient, summary = observation
        binding, row = tap.binding, np.array(summary, np.float64)
        label, scopes = labels.label_of(binding.stack), labels.scopes_of(binding.stack)
        only = Instance((binding, (), 0), (), (binding.serial,), label.at(()), scopes, label.passes)
        return cls(tap, is_gradient, row, Instances([only]), row[None])

    @property
    def observation(self) -> Observation:
        return self.tap, self.is_gradient, PartialSummary.of_row(self.total)


class Labelled(NamedTuple):
    """A variable's instances, in order of execution."""

    labels: list[str]
    types: list[str]
    rows: dict[bool, Rows]
    """By whether they are gradients. The axis before the last is that of the instances."""
    are_layers: bool


def weights(measurements: Sequence[Measurement]) -> Sequence[Measurement]:
    """Of a pytree's leaves, those that count towards its whole: no counter, if it has floats."""
    return [each for each in measurements if each.tap.is_inexact] or measurements


def total_of(measurements: Sequence[Measurement]) -> Rows:
    totals = [each.total for each in weights(measurements)]
    if len(totals) == 1:
        return totals[0]
    return summaries.pool(np.array(_alike(totals, 1)), (0,))


def by_instance(measurements: Sequence[Measurement]) -> Labelled | None:
    """Of one variable, with a pytree's leaves pooled. None if it was computed only once."""
    measured = sorted(weights(measurements), key=lambda each: each.is_gradient)
    order = _order_of(tuple((each.tap, each.is_gradient, each.instances) for each in measured))
    count = len(order.listed)
    if count < 2:
        return None
    rows = {}
    for kind, (sources, targets) in order.moves.items():
        parts = _alike([each.rows for each in measured if each.is_gradient == kind], 2)
        rows[kind] = summaries.pool_into(np.concatenate(parts, -2)[..., sources, :], targets, count)
    # A branch may not be taken, and a `while_loop` may end early.
    seen = sum(summaries.counts(each).reshape(-1, count).sum(0) for each in rows.values())
    kept = np.flatnonzero(seen)
    if len(kept) < 2:
        return None
    labels, types, are_layers = order.described(tuple(kept.tolist()))
    return Labelled(labels, types, {k: each[..., kept, :] for k, each in rows.items()}, are_layers)


class _Order:
    """Where each measured instance goes among its variable's. Every sample has the same."""

    def __init__(self, measured: Sequence[tuple[Tap, bool, Instances]]) -> None:
        found: dict[Hashable, tuple[Instance, Tap]] = {}
        for tap, _, instances in measured:
            for instance in instances:
                if instance.execution[-1] is not None:
                    found.setdefault(instance.key, (instance, tap))
        # JAX moves what does not change out of a loop, where it has no iteration.
        looped = {instance.execution for instance, _ in found.values() if instance.iterations}
        listed = (
            (i, tap) for i, tap in found.values() if i.iterations or i.execution not in looped
        )
        self.listed = sorted(listed, key=lambda pair: pair[0].order)
        positions: dict[Hashable, list[int]] = defaultdict(list)
        for position, (instance, _) in enumerate(self.listed):
            for key in {instance.key, (instance.execution, ())}:
                positions[key].append(position)
        self.moves: dict[bool, tuple[list[int], list[int]]] = {}
        for kind in dict.fromkeys(kind for _, kind, _ in measured):
            every = (i for _, own, instances in measured if own == kind for i in instances)
            pairs = [(n, p) for n, i in enumerate(every) for p in positions.get(i.key, ())]
            self.moves[kind] = [n for n, _ in pairs], [position for _, position in pairs]
        self.described = lru_cache(maxsize=1)(self._describe)

    def _describe(self, kept: tuple[int, ...]) -> tuple[list[str], list[str], bool]:
        instances, taps = zip(*(self.listed[position] for position in kept))
        are_layers = len({each.layer for each in instances}) > 1 or not instances[0].iterations
        return _distinct(instances), [tap.binding.container or tap.type for tap in taps], are_layers


_order_of = lru_cache(maxsize=256)(_Order)


def _alike(arrays: list[Rows], own_axes: int) -> list[Rows]:
    """What is the same in all lanes has one row for them."""
    shapes = {each.shape[:-own_axes] for each in arrays}
    if len(shapes) == 1:
        return arrays
    leading = np.broadcast_shapes(*shapes)
    return [np.broadcast_to(each, (*leading, *each.shape[-own_axes:])) for each in arrays]


def _distinct(instances: Sequence[Instance]) -> list[str]:
    """The layer, else the named scope, and as much of an index as it takes to tell them apart."""
    names = [instance.layer for instance in instances]
    scopes = [instance.scopes for instance in instances]
    names = scopes if len(set(names)) == 1 < len(set(scopes)) else names
    alike: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for name, instance in zip(names, instances):
        alike[name].add(instance.indices)
    names = [
        _indexed(name, instance.indices) if len(alike[name]) > 1 else name
        for name, instance in zip(names, instances)
    ]
    counts, so_far = Counter(names), Counter[str]()
    for position, name in enumerate(list(names)):
        if counts[name] > 1 or not name:
            names[position] = f"{name} #{so_far[name]}" if name else _unnamed(so_far[name], counts)
            so_far[name] += 1
    return names


def _indexed(name: str, indices: Iterable[int]) -> str:
    spelt = ",".join(map(str, indices))
    return f"{name} #{spelt}" if name and spelt else name or spelt


def _unnamed(number: int, counts: Counter[str]) -> str:
    """A bare number would pass for a loop's index, where others have one."""
    return str(number) if len(counts) == 1 else f"#{number}"
