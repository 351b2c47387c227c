"""While JAX traces the user's functions, puts a point before each statement that may stop.

A call that is running cannot be changed, so the statements that a step might reach get theirs in
advance: all of a function that has a breakpoint, and whatever is traced after it.
"""

import dataclasses
import threading
from collections.abc import Sequence
from types import CodeType, FrameType

from jaxscope.debugger.runtime import breakpoints, editor_breakpoints, gradients, stepping, stopping
from jaxscope.debugger.runtime.arrival import leave_traced_code
from jaxscope.debugger.runtime.callers import Beginning
from jaxscope.debugger.runtime.options import options
from jaxscope.debugger.runtime.points import BackwardPoint, Point
from jaxscope.debugger.runtime.recording import Recording, record
from jaxscope.debugger.runtime.statement_marks import StatementMarker
from jaxscope.debugger.runtime.statements import Lines, StatementLines
from jaxscope.engine import guard
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.jax_internals import trace_stack
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.project import Project
from jaxscope.engine.stops.gradient_stops import GradientProbe
from jaxscope.engine.taps import frame_events, tapping

# For one compiled program. Past these, only a statement that has a breakpoint gets a point.
_MAX_POINTS = 300
_MAX_OPERANDS = 20_000

_STAGING = "a breakpoint in traced code was skipped"


def install(project: Project) -> None:
    frame_events.share_with(_Debugger(project))


@dataclasses.dataclass
class _Debugger:
    project: Project

    def around(self, follower: frame_events.Follower) -> frame_events.Follower:
        ours = _Follower(self.project, follower)
        editor_breakpoints.is_staged = ours.is_staged
        return ours

    def set_trace(self, function: frame_events.TraceFunction | None) -> None:
        stopping.set_trace(function)


@dataclasses.dataclass
class _Budget:
    """Shared by all that is traced for one compiled program."""

    version: int
    has_breakpoint: bool = False
    points: int = 0
    operands: int = 0

    def allows_steps(self) -> bool:
        return self.has_breakpoint and self.points < _MAX_POINTS and self.operands < _MAX_OPERANDS


@dataclasses.dataclass
class _Activation:
    """One execution of a function's body under a transformation."""

    code: CodeType
    statements: dict[int, Lines]
    budget: _Budget | None
    """None in eager code, which decides at each statement as it runs."""
    marker: StatementMarker | None = None
    probes: dict[int, tuple[Tracer, GradientProbe]] | None = None
    """By tracer, if a breakpoint here wants the backward pass."""
    lines: Lines = range(0)
    is_tapped: bool = False
    beginning: Beginning | None = None


class _Stack(threading.local):
    def __init__(self) -> None:
        self.activations: list[_Activation] = []


class _Follower:
    def __init__(self, project: Project, tapper: frame_events.Follower) -> None:
        self._project, self._tapper = project, tapper
        self._statements = StatementLines(project)
        self._stack = _Stack()
        self._follows_libraries = not stopping.is_just_my_code()

    def is_staged(self, frame: FrameType) -> bool:
        if options.stop_at_trace_time or not self._stack.activations:
            return False
        top, code = self._stack.activations[-1], frame.f_code
        # A comprehension has a frame of its own, and belongs to the statement around it.
        is_inside = code.co_filename == top.code.co_filename and frame.f_lineno in top.lines
        return code is top.code or is_inside

    def wants(self, filename: str) -> bool:
        owner = self._project.owner(filename)
        return owner == "user" or (owner == "library" and self._follows_libraries)

    def enter(self, frame: FrameType) -> bool:
        if not trace_stack.is_tracing() or guard.thread.ours:
            return False
        activation = None
        with warning_on_failure(_STAGING):
            activation = self._activate(frame)
        if activation is None:
            return False
        if not self._stack.activations and stepping.pending and stepping.pending.is_from_python:
            # Or debugpy would end the step here, among tracers.
            leave_traced_code(frame)
        self._stack.activations.append(activation)
        activation.is_tapped = self._tapper.wants(frame.f_code.co_filename) and self._tapper.enter(
            frame
        )
        return True

    def line(self, frame: FrameType, line: int) -> None:
        activation = self._stack.activations[-1]
        if activation.is_tapped:
            self._tapper.line(frame, line)
        if line not in activation.lines:
            with warning_on_failure(_STAGING):
                ended, activation.lines = (
                    activation.lines,
                    activation.statements.get(line) or range(line, line + 1),
                )
                self._end_statement(activation, frame, ended)
                self._begin_statement(activation, frame)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        activation = self._stack.activations[-1]
        with warning_on_failure(_STAGING):
            if returned:
                self._end_statement(activation, frame, activation.lines)
                _detach_probes(activation, result)
        if activation.is_tapped:
            self._tapper.leave(frame, returned, result)
        self._stack.activations.pop()
        if activation.marker:
            activation.marker.end()
        budget = activation.budget
        if budget and budget.version != editor_breakpoints.version and not self._budget():
            editor_breakpoints.trace_again_soon()

    def _budget(self) -> _Budget | None:
        return next((a.budget for a in reversed(self._stack.activations) if a.budget), None)

    def _activate(self, frame: FrameType) -> _Activation | None:
        code, staging = frame.f_code, trace_stack.current_staging()
        statements = self._statements.of(code)
        # A Pallas kernel, say, goes to an interpreter that has no rule for a stop.
        if statements is None or (staging and not tapping.keeps_taps(staging)):
            return None
        placed = editor_breakpoints.in_file(code.co_filename)
        own = [each for line, each in placed.items() if line in statements]
        if own and not breakpoints.can_stage():
            options.stop_at_trace_time, own = True, []
        budget = (self._budget() or _Budget(editor_breakpoints.version)) if staging else None
        if budget:
            file = editor_breakpoints.canonical(code.co_filename)
            editor_breakpoints.traced_lines.setdefault(file, set()).update(statements)
            budget.has_breakpoint |= (
                bool(own) or "breakpoint" in code.co_names or stepping.may_enter
            )
        is_users = self._tapper.wants(code.co_filename)
        if not (is_users or own):
            return None
        return _Activation(
            code,
            statements,
            budget,
            marker=StatementMarker(frame) if options.nan and is_users else None,
            probes={} if any(each.applies(code, backward=True) for each in own) else None,
        )

    def _begin_statement(self, activation: _Activation, frame: FrameType) -> None:
        if activation.marker:
            activation.marker.begin_statement(frame)
        budget = activation.budget
        may_step_here = budget.allows_steps() if budget else stepping.pending is not None
        line = _breakpoint_line(activation.code, activation.lines)
        if (line or may_step_here) and breakpoints.can_stage():
            recording = _record(activation, frame, line or activation.lines[0])
            point = Point(recording.frames, recording.depth, activation.lines)
            point.running_top = None if recording.is_staged else frame
            point.stage(recording.tracers)
        activation.beginning = Beginning.of(frame) if budget else None

    def _end_statement(self, activation: _Activation, frame: FrameType, lines: Lines) -> None:
        if beginning := activation.beginning:
            activation.beginning = None
            beginning.note_if_it_stops(frame, lines)
        if activation.marker:
            activation.marker.end_statement(frame)
        probes = activation.probes
        if probes is None:
            return
        variables = dict(frame.f_locals)
        for value in variables.values():
            for tracer in gradients.tracers_in(value)[0]:
                if tracer is not None and id(tracer) not in probes and tapping.is_tappable(tracer):
                    probes[id(tracer)] = tracer, GradientProbe(tracer)
        line = _breakpoint_line(activation.code, lines)
        if not lines or not (line or not activation.budget or activation.budget.allows_steps()):
            return
        recording = _record(activation, frame, line or lines[0])
        positions = {id(tracer): n for n, tracer in enumerate(recording.tracers)}

        def key_of(tracer: Tracer) -> tuple[GradientProbe, int] | None:
            key = id(tracer)
            return (probes[key][1], positions[key]) if key in probes and key in positions else None

        layouts = {name: gradients.layout_of(value, key_of) for name, value in variables.items()}
        BackwardPoint.stage(
            recording, lines, {n: layout for n, layout in layouts.items() if layout}
        )


def _breakpoint_line(code: CodeType, lines: Sequence[int]) -> int | None:
    placed = editor_breakpoints.in_file(code.co_filename)
    return next((line for line in lines if line in placed), None) if placed else None


def _record(activation: _Activation, frame: FrameType, line: int) -> Recording:
    recording = record(frame, filter_frames=True, num_frames=None)
    recording.frames[0] = dataclasses.replace(recording.frames[0], line=line)
    if activation.budget:
        activation.budget.points += 1
        activation.budget.operands += len(recording.tracers)
    return recording


def _detach_probes(activation: _Activation, result: object) -> None:
    if activation.probes:
        # What is returned goes on being used, by the caller.
        returned = {id(tracer) for tracer in gradients.tracers_in(result)[0]}
        for key, (_, probe) in activation.probes.items():
            if key not in returned:
                probe.detach()
