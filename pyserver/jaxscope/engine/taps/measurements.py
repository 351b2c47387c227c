"""What a call's statistics say of each variable, and of each time that it was computed."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxscope.engine.ir.places import Place
from jaxscope.engine.taps import labels, summaries
from jaxscope.engine.taps.layers import Keys
from jaxscope.engine.taps.summaries import PartialSummary, Rows
from jaxscope.engine.taps.tap import Tap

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


class OfParameter(NamedTuple):
    """What is measured besides, of an array that was differentiated."""

    used_at: Place | None
    stacked_in: Keys | None
    layers: Rows
    """The axis before the last is that of the stack, or has one row."""
    updates: Rows | None
    """The same, for what the step added to it."""


@dataclass(frozen=True)
class Measurement:
    """One tap's numbers, at one place in a program."""

    tap: Tap
    is_gradient: bool
    total: Rows
    """Over all of its instances, even those that were not measured apart. In a `LoopHistory` it has
    an axis for the steps, and one that has all lanes together and then, if they differ, each."""
    instances: Sequence[Instance]
    rows: Rows
    """The axis before the last is that of `instances`. Any before that are `total`'s."""
    is_thinned: bool = False
    """Whether a loop had more iterations than `instances`."""
    parameter: OfParameter | None = None

    @classmethod
    def of_eager(cls, observation: Observation) -> "Measurement":
        tap, is_gradient, summary = observation
        binding, row = tap.binding, np.array(summary, np.float64)
        label, scopes = labels.label_of(binding.stack), labels.scopes_of(binding.stack)
        only = Instance((binding, (), 0), (), (binding.serial,), label.at(()), scopes, label.passes)
        return cls(tap, is_gradient, row, [only], row[None])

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
    totals = np.broadcast_arrays(*(each.total for each in weights(measurements)))
    return summaries.pool(np.stack(totals), (0,))


def by_instance(measurements: Sequence[Measurement]) -> Labelled | None:
    """Of one variable, with a pytree's leaves pooled. None if it was computed only once."""
    found: dict[Hashable, tuple[Instance, Tap]] = {}
    measured = sorted(weights(measurements), key=lambda each: each.is_gradient)
    for each in measured:
        for instance in each.instances:
            if instance.execution[-1] is not None:
                found.setdefault(instance.key, (instance, each.tap))
    # JAX moves what does not change out of a loop, where it has no iteration.
    looped = {instance.execution for instance, _ in found.values() if instance.iterations}
    listed = [
        pair for pair in found.values() if pair[0].iterations or pair[0].execution not in looped
    ]
    if len(listed) < 2:
        return None
    listed.sort(key=lambda pair: pair[0].order)
    positions: dict[Hashable, list[int]] = defaultdict(list)
    for position, (instance, _) in enumerate(listed):
        for key in {instance.key, (instance.execution, ())}:
            positions[key].append(position)
    rows = {
        kind: _gather(alike, positions, len(listed))
        for kind in (False, True)
        if (alike := [each for each in measured if each.is_gradient == kind])
    }
    # A branch may not be taken, and a `while_loop` may end early.
    seen = sum(summaries.counts(each).reshape(-1, len(listed)).sum(0) for each in rows.values())
    kept = np.flatnonzero(seen)
    if len(kept) < 2:
        return None
    instances, taps = zip(*(listed[position] for position in kept))
    return Labelled(
        _distinct(instances),
        [tap.binding.container or tap.type for tap in taps],
        {kind: each[..., kept, :] for kind, each in rows.items()},
        len({instance.layer for instance in instances}) > 1 or not instances[0].iterations,
    )


def _gather(
    measurements: Sequence[Measurement], positions: dict[Hashable, list[int]], count: int
) -> Rows:
    leading = np.broadcast_shapes(*(each.total.shape[:-1] for each in measurements))
    parts, targets = [], []
    for each in measurements:
        pairs = [(n, p) for n, i in enumerate(each.instances) for p in positions.get(i.key, ())]
        part = each.rows[..., [n for n, _ in pairs], :]
        parts.append(np.broadcast_to(part, (*leading, *part.shape[-2:])))
        targets += [position for _, position in pairs]
    return summaries.pool_into(np.concatenate(parts, -2), targets, count)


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
    return f"{name}[{spelt}]" if name and spelt else name or spelt


def _unnamed(number: int, counts: Counter[str]) -> str:
    """A bare number would pass for a loop's index, where others have one."""
    return str(number) if len(counts) == 1 else f"#{number}"
