"""Each function's statistics, step by step, in bounded space."""

import threading
from collections.abc import Hashable, Sequence

from jaxscope.engine.history.thinning import least_missed
from jaxscope.engine.history.tracks import Track
from jaxscope.engine.ir.places import loop_names
from jaxscope.engine.project import Project
from jaxscope.engine.taps.layout import LEAD_UP_STEPS, STEPS
from jaxscope.engine.taps.measurements import Measurement, Observation
from jaxscope.engine.taps.statistics import LoopHistory, Statistics
from jaxscope.engine.taps.summaries import PartialSummary
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.timelines import Loop, Timeline

_MIN_STEPS = 32
_MAX_SERIES_ENTRIES, _MAX_ENTRIES = 20_000, 200_000
"""A function with many variables keeps fewer steps, since the run's file is rewritten often."""
_MAX_TRACKS = 12

Key = tuple[str, bool, object]
"""A function's name, whether it was differentiated, and what tells it from others of that name."""


class Timelines:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._tracks: dict[Hashable, Track] = {}
        self._uneven: set[Key] = set()
        """The functions whose loops differ in length from call to call, so cannot be counted on."""
        self._lock = threading.RLock()
        self._eager: dict[tuple[Tap, bool], PartialSummary] = {}
        self._eager_serial = 0
        self.fault: int | None = None
        """The serial of the call that gave birth to the first fault."""
        self.fault_iteration: int | None = None
        """Of the outermost loop that it was born in."""

    def record(self, key: Key, call: int, serial: int, statistics: Statistics) -> None:
        """A forward call and its backward call each add to the same step."""
        with self._lock:
            for history in statistics.loops:
                if history.loop.is_training or call == 1:
                    self._record_loop(key, call, serial, history)
            is_uneven = key in self._uneven
            found = statistics.measurements if is_uneven else statistics.outside_training
            self._record_call(key, call, serial, found)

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
            self._eager, self.fault, self.fault_iteration = {}, None, None
            self._uneven = set()
            for track in self._tracks.values():
                track.is_over = True

    def listed(self, since: int = -1) -> tuple[Timeline, ...]:
        """Training comes first: a function with gradients, and then one with more steps.

        Only those that have a step after the call with the serial `since`.
        """
        with self._lock:
            self._record_eager()
            tracks = list(filter(self._is_worth_showing, self._tracks.values()))
            tracks = [t for t in tracks if any(p.when[0] > since for p in t.points.values())]
            tracks.sort(key=lambda t: (len(t.points) < 2, not t.parameters, -max(t.points)))
            return tuple(track.packed() for track in tracks)

    def _is_worth_showing(self, track: Track) -> bool:
        others = self._tracks.values()
        if len(track.points) < 2:
            has_loop = any(
                t.loop and t.loop.function == track.name and t.parameters for t in others
            )
            return bool(track.parameters) and not has_loop
        if track.loop is None or track.parameters:
            return True
        # If its function is called again, the loop is only a part of a step.
        calls = (
            step
            for t in others
            if (t.loop, t.name) == (None, track.loop.function)
            for step in t.points
        )
        return max(calls, default=1) == 1

    def _record_call(self, key: Key, call: int, serial: int, found: Sequence[Measurement]) -> None:
        if found:
            track = self._track(key, Track(key[0], self._project))
            track.record({call: (serial, 0)}, found)
            self._thin(track)

    def _record_loop(self, key: Key, call: int, serial: int, history: LoopHistory) -> None:
        step_loop, op = history.loop, history.loop.op
        if not (history.measurements and history.iterations):
            return
        name = loop_names(step_loop.first.place, self._project)[0] or key[0]
        own = key, name, step_loop.number
        known = self._tracks.get(own)
        earlier = known.loop if known and not known.is_over else None
        if earlier and earlier.length not in (None, op.length):
            self._uneven.add(key)
        is_counted = step_loop.is_training and op.length and key not in self._uneven
        loop = Loop(key[0], length=op.length) if is_counted else Loop(key[0], call=call)
        if known and earlier and earlier != loop:
            has_fault = any(point.when[0] == self.fault for point in known.points.values())
            is_kept = earlier.call and (has_fault or earlier.call > call)
            if is_kept and serial != self.fault:
                return
            known.is_over = True
        track = self._track(own, Track(name, self._project, loop, step_loop.lanes))
        steps = {loop.step_of(call, n) or 0: (serial, n) for n in history.iterations}
        track.record(steps, history.measurements)
        self._thin(track)

    def _record_eager(self) -> None:
        found = [Measurement.of_eager((*key, each)) for key, each in self._eager.items() if each]
        if found:
            outermost = min((each.tap.binding for each in found), key=lambda b: b.activation)
            key = outermost.variable.site.function, outermost.differentiated, None
            self._record_call(key, outermost.call or 1, self._eager_serial, found)

    def _track(self, key: Hashable, new: Track) -> Track:
        tracks = self._tracks
        if key not in tracks or tracks[key].is_over:
            tracks.pop(key, None)
            if len(tracks) >= _MAX_TRACKS:
                del tracks[
                    min(tracks, key=lambda k: (not tracks[k].is_over, len(tracks[k].points)))
                ]
            tracks[key] = new
        return tracks[key]

    def _thin(self, track: Track) -> None:
        """What follows a fault is thinned apart, or a long run of NaNs crowds out its cause."""
        room = min(_MAX_SERIES_ENTRIES // track.series, _MAX_ENTRIES // track.columns)
        limit = min(max(room, _MIN_STEPS), STEPS)
        steps = sorted(track.points)
        pools = [(steps, limit)]
        if self.fault is not None:
            fault = self.fault, (track.loop and self.fault_iteration) or 0
            after = [step for step in steps if track.points[step].when >= fault]
            before = [step for step in steps if track.points[step].when < fault]
            # Other lanes train on.
            pools = [(before[:-LEAD_UP_STEPS], limit), (after, limit if track.loop else limit // 3)]
        for pool, size in pools:
            while len(pool) > size:
                step = least_missed(pool)
                if step == track.peak[1]:
                    step = least_missed([other for other in pool if other != step])
                pool.remove(step)
                del track.points[step]
