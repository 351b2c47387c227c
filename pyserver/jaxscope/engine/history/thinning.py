"""Keeping a bounded number of samples of a run whose length is unknown."""

import math
from collections.abc import Sequence


def least_missed(steps: Sequence[int]) -> int:
    """Which of these ordered steps to drop. The ends stay, and steps near them stay closer."""
    if len(steps) < 3:
        return steps[0]

    def loss(i: int) -> float:
        distance = min(steps[-1] - steps[i], 4 * (steps[i] - steps[0]))
        return (steps[i + 1] - steps[i - 1]) / math.sqrt(distance)

    return steps[min(range(1, len(steps) - 1), key=loss)]


def coarse_to_fine(count: int) -> list[int]:
    """The indices below `count`, in an order of which any beginning is evenly spread."""
    return sorted(range(count), key=lambda i: -((count - i) & (i - count)))
