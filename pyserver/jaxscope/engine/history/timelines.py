"""Each function's statistics, step by step, in bounded space."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxscope.engine.gradients.gains import parameters_of
from jaxscope.engine.history.thinning import least_missed
from jaxscope.engine.taps.statistics import Observation, PartialSummary
from jaxscope.engine.taps.tap import Tap, Variable
from jaxscope.model.timelines import Series, Timeline
from jaxscope.source.listings import pack

MAX_STEPS = 96
LEAD_UP_STEPS = 48
"""So many steps before a fault are kept besides."""
_MIN_STEPS = 32
_MAX_ENTRIES = 20_000
"""A function with many variables keeps fewer steps, since the run's file is rewritten often."""
_MAX_LEAF_SERIES = 1000
_MAX_TRACKS = 12

Key = tuple[str, bool, object]
"""A function's name, whether it was differentiated, and what tells it from others of that name."""
_Column = tuple[Variable, str, bool]
"""With the path of a leaf, and whether this is its gradient."""


@dataclass
class _Point:
    serial: int
    entries: dict[int, str] = field(default_factory=dict)
    """By column, as JSON."""


@dataclass
class _Track:
    name: str
    columns: dict[_Column, int] = field(default_factory=dict)
    taps: list[Tap] = field(default_factory=list)
    """One for each column."""
    parameters: set[Variable] = field(default_factory=set)
    points: dict[int, _Point] = field(default_factory=dict)
    peak: tuple[float, int] = 0.0, 0
    """The largest gradient of a parameter, and its step. A spike must outlast the thinning."""
    packed: Timeline | None = None
    is_over: bool = False


class Timelines:
    def __init__(self) -> None:
        self._tracks: dict[Key, _Track] = {}
        self._lock = threading.RLock()
        self._eager: dict[tuple[Tap, bool], PartialSummary] = {}
        self._eager_serial = 0
        self.fault: int | None = None
        """The serial of the call that gave birth to the first fault."""

    def record(self, key: Key, step: int, serial: int, observations: Sequence[Observation]) -> None:
        """A forward call and its backward call each add to the same step."""
        with self._lock:
            track = self._track(key)
            track.packed = None
            for tap, tally in parameters_of(observations):
                track.parameters.add(tap.binding.variable)
                track.peak = max(track.peak, (tally.norm, step), key=lambda peak: peak[0])
            entries = track.points.setdefault(step, _Point(serial)).entries
            for column, (tap, tally) in _pool(observations, track.parameters).items():
                is_leaf = bool(column[1])
                if column not in track.columns:
                    if is_leaf and len(track.taps) >= _MAX_LEAF_SERIES:
                        continue
                    track.columns[column] = len(track.taps)
                    track.taps.append(tap)
                entries[track.columns[column]] = _spell(tally, is_leaf)
            self._thin(track)

    def note_eager(self, observation: Observation, serial: int) -> None:
        """Eager code gives its numbers one by one, and a gradient anew with each of its terms."""
        tap, is_gradient, tally = observation
        if tap.binding.call is not None:
            with self._lock:
                first = next(iter(self._eager), None)
                if first and first[0].binding.trace_number != tap.binding.trace_number:
                    self._record_eager()
                    self._eager = {}
                self._eager[tap, is_gradient], self._eager_serial = tally, serial

    def restart(self) -> None:
        """Steps count from 1 again. A timeline lasts until its function is next called."""
        with self._lock:
            self._record_eager()
            self._eager, self.fault = {}, None
            for track in self._tracks.values():
                track.is_over = True

    def listed(self) -> tuple[Timeline, ...]:
        """Training comes first: a function with gradients, and then one with more calls."""
        with self._lock:
            self._record_eager()
            tracks = [track for track in self._tracks.values() if len(track.points) > 1]
            tracks.sort(key=lambda track: (not track.parameters, -max(track.points)))
            for track in tracks:
                track.packed = track.packed or _pack(track)
            return tuple(track.packed for track in tracks if track.packed)

    def _record_eager(self) -> None:
        observations = [(*key, tally) for key, tally in self._eager.items() if tally]
        if observations:
            outermost = min((tap.binding for tap, *_ in observations), key=lambda b: b.activation)
            key = outermost.variable.site.function, outermost.differentiated, None
            self.record(key, outermost.call or 1, self._eager_serial, observations)

    def _track(self, key: Key) -> _Track:
        tracks = self._tracks
        if key not in tracks or tracks[key].is_over:
            tracks.pop(key, None)
            if len(tracks) >= _MAX_TRACKS:
                del tracks[
                    min(tracks, key=lambda k: (not tracks[k].is_over, len(tracks[k].points)))
                ]
            tracks[key] = _Track(key[0])
        return tracks[key]

    def _thin(self, track: _Track) -> None:
        """What follows a fault is thinned apart, or a long run of NaNs crowds out its cause."""
        limit = min(max(_MAX_ENTRIES // max(len(track.taps), 1), _MIN_STEPS), MAX_STEPS)
        steps = sorted(track.points)
        pools = [(steps, limit)]
        if self.fault is not None:
            after = [step for step in steps if track.points[step].serial >= self.fault]
            before = [step for step in steps if track.points[step].serial < self.fault]
            pools = [(before[:-LEAD_UP_STEPS], limit), (after, limit // 3)]
        for pool, size in pools:
            while len(pool) > size:
                step = least_missed(pool)
                if step == track.peak[1]:
                    step = least_missed([other for other in pool if other != step])
                pool.remove(step)
                del track.points[step]


def _pool(
    observations: Sequence[Observation], parameters: set[Variable]
) -> dict[_Column, tuple[Tap, PartialSummary]]:
    pooled: dict[_Column, tuple[Tap, PartialSummary]] = {}
    for tap, is_gradient, tally in observations:
        variable = tap.binding.variable
        for path in ("", tap.path) if tap.path and variable in parameters else ("",):
            first, so_far = pooled.get((variable, path, is_gradient), (tap, None))
            pooled[variable, path, is_gradient] = first, so_far + tally if so_far else tally
    return pooled


def _spell(tally: PartialSummary, is_leaf: bool) -> str:
    numbers = [tally.norm] if tally.finite else []
    if numbers and not is_leaf:
        numbers += [tally.min, tally.max, tally.sum / tally.finite]
    # Rounding must not carry a number past the largest float.
    spelt = [f"{n:.4g}" if math.isfinite(n * 1.001) else "null" for n in numbers]
    return f"[{','.join([str(tally.nan), str(tally.inf), *spelt])}]"


def _pack(track: _Track) -> Timeline:
    steps = sorted(track.points)
    series, rows = [], []
    for (variable, path, is_gradient), column in track.columns.items():
        site, tap = variable.site, track.taps[column]
        kind = tap.type if path else tap.binding.container or tap.type
        is_parameter = variable in track.parameters
        series.append(
            Series(site.span, site.name, site.function, kind, path, is_gradient, is_parameter)
        )
        rows.append(f"[{','.join(track.points[s].entries.get(column, 'null') for s in steps)}]")
    return Timeline(track.name, tuple(steps), tuple(series), pack(f"[{','.join(rows)}]"))
