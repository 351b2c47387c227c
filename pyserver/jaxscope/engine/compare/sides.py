"""One way to make the call: its numbers at each probe, and how far rounding may move them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxscope.engine.compare.probes import Probe, Probes
from jaxscope.engine.compare.recording import SLOTS, WHOLE, Disturbance, Recorder
from jaxscope.engine.ir.program import is_inexact
from jaxscope.engine.project import Project

# Each with the factor that makes its movement a tolerance. The larger one finds the thresholds
# that are a few roundings away.
_DISTURBANCES = ((Disturbance(1, 1), 8), (Disturbance(1, 2), 8), (Disturbance(32, 3), 2))
_OF_INTEGERS, _MAX_OF_INTEGERS = (Disturbance(1, 4, False), 8), 1000
_OWN_ROUNDINGS, _MAX_OWN_SHARE = 128, 0.05
"""Those of the ops themselves, as in a long sum, which no argument's rounding stands for."""
_ROUNDINGS_OF_UPDATE = 4
_SENSITIVE, _MARGIN_IF_SENSITIVE = 3e4, 30
"""Where errors have grown so much, a fresh one at each step may well outgrow a single one."""

FIRST_EXECUTIONS = [*range(16), *(round(16 * 1.5**n) for n in range(SLOTS - 16))]


class Seen(NamedTuple):
    """One execution of a probe."""

    numbers: np.ndarray
    iterations: tuple[int, ...]
    movement: np.ndarray | None
    """None if this side is not disturbed."""
    epsilon: float
    """0 for integers that are recorded whole."""
    floor: np.ndarray

    def excess(self, other: "Seen") -> np.ndarray:
        """For each element, its difference in tolerances. The steadier side sets them."""
        mine, theirs = self.numbers, other.numbers
        movements = [each.movement for each in (self, other) if each.movement is not None]
        movement = min(movements, key=lambda each: each.sum())
        is_sensitive = size_of(movement) > _SENSITIVE * self.epsilon * size_of(theirs) > 0
        margin = _MARGIN_IF_SENSITIVE if is_sensitive and self.epsilon < 1e-4 else 1
        tolerance = margin * movement + np.maximum(self.floor, other.floor)
        is_same = (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
        with np.errstate(all="ignore"):
            excess = np.nan_to_num(np.abs(mine - theirs) / tolerance, nan=np.inf, posinf=np.inf)
        return np.where(is_same, 0, excess)

    def agrees(self, other: "Seen") -> bool:
        return self.numbers.shape == other.numbers.shape and self.excess(other).max() <= 1

    def distance(self, other: "Seen") -> float:
        """As a share of the larger of the two."""
        with np.errstate(all="ignore"):
            size = max(size_of(self.numbers), size_of(other.numbers))
            return size_of(self.numbers - other.numbers) / size if size else 0.0


def size_of(numbers: np.ndarray) -> float:
    """The root mean square of those that are finite."""
    finite = np.abs(numbers[np.isfinite(numbers)])
    largest = finite.max(initial=0)
    return float(largest * np.sqrt(np.mean((finite / largest) ** 2))) if largest else 0.0


@dataclass(eq=False)
class Side:
    name: str
    """Completes "it is 3 ...", as in "in float64"."""
    project: Project
    probes: Probes
    recorder: Recorder
    is_disturbed: bool = True
    scale: float = 0.0
    """The size of the largest array that it recorded."""
    _seen: dict[Probe, dict[int, Seen]] = field(default_factory=lambda: defaultdict(dict))

    def seen(self, probe: Probe) -> dict[int, Seen]:
        """By the number of the execution."""
        return self._seen[probe.source]

    def record(self, wanted: Sequence[int]) -> None:
        sources = [probe for probe in self.probes.listed if probe.source is probe]
        usual = self.recorder.record(sources, wanted, Disturbance())
        ways = (*_DISTURBANCES, _OF_INTEGERS) if self.is_disturbed else ()
        moved = [self.recorder.record(sources, wanted, how) for how, _ in ways]
        self.scale = max(
            (size_of(row.numbers) for rows in usual.values() for row in rows.values()), default=0
        )
        for probe in filter(usual.__contains__, sources):
            for number, (numbers, iterations) in usual[probe].items():
                numbers = numbers.astype(float)
                others = [run.get(probe, {}).get(number) for run in moved]
                with np.errstate(all="ignore"):
                    movements = [
                        factor * np.nan_to_num(np.abs(row.numbers - numbers), posinf=0)
                        if row
                        else np.zeros_like(numbers)
                        for row, (_, factor) in zip(others, ways)
                    ]
                epsilon = self._epsilon(probe)
                movement = _movement(movements, epsilon * self.scale, is_spread=bool(epsilon))
                floor = self._floor(probe, number, numbers, epsilon)
                self._seen[probe][number] = Seen(numbers, iterations, movement, epsilon, floor)

    def _epsilon(self, probe: Probe) -> float:
        aval = probe.op.inputs[0].aval
        return self.probes.epsilon(probe) if is_inexact(aval) or aval.size > WHOLE else 0.0

    def _floor(self, probe: Probe, number: int, numbers: np.ndarray, epsilon: float) -> np.ndarray:
        steps = max(number + 1, 1 if probe.loops else self.probes.steps_before(probe))
        share = min(_OWN_ROUNDINGS * epsilon * math.sqrt(steps), _MAX_OWN_SHARE)
        floor = share * (np.nan_to_num(np.abs(numbers), posinf=0) + size_of(numbers))
        if probe.kind == "update":
            result = next(
                p for p in self.probes.listed if (p.kind, p.path) == ("result", probe.path)
            )
            weights = np.abs(self.seen(result)[0].numbers)
            floor += (
                _ROUNDINGS_OF_UPDATE * epsilon * np.nan_to_num(weights + size_of(weights), posinf=0)
            )
        return floor

    def whole(self, probe: Probe, execution: int) -> np.ndarray:
        rows = self.recorder.record([probe.source], [execution], Disturbance(), is_whole=True)
        return rows[probe.source][execution].numbers


def _movement(movements: list[np.ndarray], rounding: float, is_spread: bool) -> np.ndarray | None:
    """`rounding` is one of the largest array in the call."""
    if not movements:
        return None
    *others, of_integers = movements
    movement = np.max([*others, np.minimum(of_integers, _MAX_OF_INTEGERS * rounding)], 0)
    # An element may have moved little by chance.
    return np.maximum(movement, size_of(movement)) if is_spread else movement
