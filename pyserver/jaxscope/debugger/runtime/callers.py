"""The variables of the callers inside a compiled program.

JAX traces a function once and reuses it, so a stop cannot hold them. Instead, a statement whose
equations lead to a stop is followed by a note of its own frames, and `routing` hands that down.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType

from jaxscope.debugger.runtime import frames, lanes
from jaxscope.debugger.runtime.frames import Frame, RecordedFrame
from jaxscope.debugger.runtime.recording import record
from jaxscope.engine.jax_internals import jaxprs, trace_stack
from jaxscope.engine.jax_internals.core import Trace
from jaxscope.engine.stops import stop_primitive
from jaxscope.engine.stops.stop_primitive import Role, Visit, stop_p

_MAX_ARRAYS = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Caller:
    recorded: list[RecordedFrame]
    lines: Sequence[int]

    def made(self, sites: Sequence[tuple[CodeType, int]]) -> bool:
        return any(code is self.recorded[0].code and line in self.lines for code, line in sites)


@dataclasses.dataclass(frozen=True)
class Beginning:
    """Of a statement that JAX traces."""

    variables: Mapping[str, object]
    staging: Trace
    equations: int

    @classmethod
    def of(cls, frame: FrameType) -> "Beginning | None":
        staging = trace_stack.current_staging()
        return staging and cls(dict(frame.f_locals), staging, trace_stack.count_equations(staging))

    def note_if_it_stops(self, frame: FrameType, lines: Sequence[int]) -> None:
        """At the statement's end."""
        made = trace_stack.params_with_effects(self.staging, self.equations)
        inner = (eqn for params in made for j in jaxprs.in_params(params) for eqn in jaxprs.walk(j))
        if any(eqn.primitive is stop_p for eqn in inner):
            recording = record(frame, True, None, self.variables)
            if len(recording.tracers) <= _MAX_ARRAYS:
                caller = Caller(recording.frames, lines)
                stop_primitive.stage(caller, recording.tracers, Role.CALLER)


def frames_of(visit: Visit, lane: lanes.Lane, filter_frames: bool) -> list[Frame]:
    """Innermost first. One that left no note has its line, and no values."""
    noted = [(frame, each) for each in visit.callers for frame in each.route.point.recorded]  # pyright: ignore
    found = []
    for code, line in visit.route.call_sites:
        if not frames.is_shown(code, filter_frames):
            continue
        position = next((n for n, (frame, _) in enumerate(noted) if frame.code is code), None)
        if position is None:
            found.append(frames.call_site(code, line))
            continue
        (frame, own), noted = noted[position], noted[position + 1 :]
        # Its `vmap`s are the outermost of the stop's.
        arrays = lanes.LaneArrays(own, lane[: len(own.route.lanes)], 0)
        found.append(dataclasses.replace(frame, line=line).rebuild(arrays))
    return found
