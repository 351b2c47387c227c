"""A layered layout of one group's children.

The package installs without node and its pages work offline, which rules out ELK and dagre. No
group has more than a few dozen children, so a small version of Sugiyama's method does.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

_GAP = 18
_LANE = 30
"""The width kept for an edge that passes a row."""
_SWEEPS = 4


@dataclass(frozen=True)
class Layout:
    width: int
    rows: list[int]
    centres: list[int]
    lanes: list[list[int]]
    """For each link, where it crosses each row between its ends."""


@functools.lru_cache(maxsize=4096)
def lay_out(widths: tuple[int, ...], links: tuple[tuple[int, int], ...]) -> Layout:
    """Each link goes from an earlier item to a later one."""
    count = len(widths)
    rows, sizes = _rows(count, links), list(map(float, widths))
    crossings: dict[tuple[int, int], int] = {}
    pairs: set[tuple[int, int]] = set()
    chains = []
    for source, target in links:
        # The links from one source share their way down.
        chain = []
        for row in range(rows[source] + 1, rows[target]):
            if (source, row) not in crossings:
                crossings[source, row] = len(sizes)
                sizes.append(_LANE)
                rows.append(row)
            chain.append(crossings[source, row])
        chains.append(chain)
        pairs.update(zip([source, *chain], [*chain, target]))
    above: list[list[int]] = [[] for _ in sizes]
    below: list[list[int]] = [[] for _ in sizes]
    for upper, lower in sorted(pairs):
        below[upper].append(lower)
        above[lower].append(upper)
    # Weights and lanes give way, so that the main line of the computation stays straight.
    weights = [1.0 if i >= count else 20.0 if above[i] else 0.5 for i in range(len(sizes))]
    layers: list[list[int]] = [[] for _ in range(max(rows, default=0) + 1)]
    for item, row in enumerate(rows):
        layers[row].append(item)
    x = [0.0] * len(sizes)
    if any(len(layer) > 1 for layer in layers):
        _arrange(layers, above, below, sizes, weights, x)
    left = min((centre - size / 2 for centre, size in zip(x, sizes)), default=0)
    right = max((centre + size / 2 for centre, size in zip(x, sizes)), default=0)
    centres = [round(centre - left) for centre in x]
    lanes = [[centres[item] for item in chain] for chain in chains]
    return Layout(round(right - left), rows[:count], centres[:count], lanes)


def _rows(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """Each item lies just above its first use."""
    rows = [0] * count
    uses: list[list[int]] = [[] for _ in rows]
    for source, target in sorted(links):
        rows[target] = max(rows[target], rows[source] + 1)
        uses[source].append(target)
    for item in reversed(range(count)):
        if uses[item]:
            rows[item] = min(rows[use] for use in uses[item]) - 1
    return rows


def _arrange(
    layers: list[list[int]],
    above: list[list[int]],
    below: list[list[int]],
    sizes: list[float],
    weights: list[float],
    x: list[float],
) -> None:
    def pull(item: int, others: list[int]) -> float:
        total = sum(weights[other] for other in others)
        return sum(x[other] * weights[other] for other in others) / total if others else x[item]

    for sweep in range(2 * _SWEEPS):
        is_down = sweep % 2 == 1
        first, second = (above, below) if is_down else (below, above)
        for layer in layers if is_down else layers[::-1]:
            wanted = {item: pull(item, first[item] or second[item]) for item in layer}
            if sweep < _SWEEPS:
                layer[:] = _ordered(layer, wanted, weights)
            placed = spread_apart([(wanted[i], sizes[i], weights[i]) for i in layer])
            for item, centre in zip(layer, placed):
                x[item] = centre


def _ordered(layer: list[int], wanted: dict[int, float], weights: list[float]) -> list[int]:
    """Of those that want one place, the heaviest gets it, and the rest go to either side."""
    ordered: list[int] = []
    by_place = sorted(layer, key=lambda item: round(wanted[item]))
    for _, run in itertools.groupby(by_place, lambda item: round(wanted[item])):
        rivals = list(run)
        if weights[heaviest := max(rivals, key=weights.__getitem__)] > 1:
            rivals.remove(heaviest)
            rivals.insert(len(rivals) // 2, heaviest)
        ordered += rivals
    return ordered


def spread_apart(items: list[tuple[float, float, float]]) -> list[float]:
    """The centres nearest to those wanted that keep the order and do not overlap."""
    offsets, edge = [], 0.0
    blocks: list[tuple[float, float, int]] = []
    for wanted, size, weight in items:
        offsets.append(edge + size / 2)
        edge += size + _GAP
        shift, members = wanted - offsets[-1], 1
        while blocks and blocks[-1][0] > shift:
            other, other_weight, others = blocks.pop()
            shift = (shift * weight + other * other_weight) / (weight + other_weight)
            weight, members = weight + other_weight, members + others
        blocks.append((shift, weight, members))
    shifts = (shift for shift, _, members in blocks for _ in range(members))
    return [offset + shift for offset, shift in zip(offsets, shifts)]
