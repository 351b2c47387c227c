"""Places in traced code where a run may stop, and the decision when it gets there."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

import numpy as np
from jax.typing import ArrayLike

from jaxscope.debugger.runtime import (
    callers,
    conditions,
    console,
    editor_breakpoints,
    expressions,
    gradients,
    lanes,
    stepping,
)
from jaxscope.debugger.runtime.arrival import StackOptions, StopContext
from jaxscope.debugger.runtime.editor_breakpoints import Breakpoint
from jaxscope.debugger.runtime.frames import Frame, RecordedFrame
from jaxscope.debugger.runtime.gradients import Layout
from jaxscope.debugger.runtime.lanes import Lane
from jaxscope.debugger.runtime.recording import Recording
from jaxscope.debugger.runtime.view import View
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.stops import stop_primitive
from jaxscope.engine.stops.gradient_stops import GradientProbe
from jaxscope.engine.stops.stop_primitive import Role, Route, Trigger, Visit, VmapAxes


@dataclasses.dataclass(eq=False)
class Point:
    """A statement, or a call of `jax.debug.breakpoint`, as it was traced."""

    recorded: list[RecordedFrame]
    depth: int
    lines: Sequence[int] | None
    """The statement's. None for `jax.debug.breakpoint`, which always stops."""
    stack_options: StackOptions = dataclasses.field(default_factory=StackOptions)
    gradients: Mapping[str, Layout] | None = None
    """In the backward pass, with operands' positions for keys."""
    compiled: Breakpoint | None = None
    """The breakpoint whose condition is the first operand."""
    running_top: FrameType | None = None
    """Under an eager `grad` or `vmap`, the recorded frames are still running at the stop."""

    @property
    def has_condition(self) -> bool:
        return self.compiled is not None

    @property
    def is_breakpoint(self) -> bool:
        return self.lines is None or bool(self._breakpoints())

    def stage(
        self, operands: Sequence[ArrayLike], mapped: VmapAxes = (), ordered: bool = False
    ) -> None:
        found = self._breakpoints()
        # Operands that already have lanes are not what the condition was written for.
        if len(found) == 1 and found[0].condition and not mapped:
            verdict = conditions.trace(found[0], self._top_frame(operands))
            if verdict is not None:
                self.compiled, operands = found[0], [verdict, *operands]
        try:
            stop_primitive.stage(self, operands, lanes=mapped, ordered=ordered)
        finally:
            self.running_top = None

    def trigger(self, route: Route, visit: Visit | None) -> Trigger:
        if self.lines is None or (self._ends_step(route, visit) if visit else stepping.may_enter):
            return Trigger.ALWAYS
        found = self._breakpoints()
        if not found:
            return Trigger.NEVER
        return Trigger.IF_CONDITION if found == [self.compiled] else Trigger.ALWAYS

    def reach(self, visit: Visit) -> None:
        top = self.recorded[0]
        with warning_on_failure(f"skipped the breakpoint at {top.code.co_filename}:{top.line}"):
            if (
                console.editor_is_connected()
                and self.trigger(visit.route, visit) is not Trigger.NEVER
            ):
                context = StopContext.of(visit, self.running_top)
                if not context.is_evaluating():
                    context.run(lambda: self._decide(visit, context))

    def _breakpoints(self) -> list[Breakpoint]:
        code = self.recorded[0].code
        placed = editor_breakpoints.in_file(code.co_filename)
        found = (placed[line] for line in self.lines or () if line in placed)
        return [each for each in found if each.applies(code, self.gradients is not None)]

    def _position(self, route: Route, visit: Visit) -> stepping.Position:
        context = StopContext.of(visit, self.running_top)
        depth = self.depth + context.depth(route)
        return stepping.Position(context.thread, visit.partition, depth, self.recorded[0].code)

    def _ends_step(self, route: Route, visit: Visit) -> bool:
        pending = stepping.pending
        return pending is not None and pending.ends_at(self._position(route, visit))

    def _top_frame(self, arrays: Sequence[object]) -> Frame:
        frame = self.recorded[0].rebuild(arrays)
        if self.gradients is not None:
            frame.show_gradients(gradients.assemble(self.gradients, arrays.__getitem__))
        return frame

    def _decide(self, visit: Visit, context: StopContext) -> None:
        live = lanes.running(visit)
        running = lanes.listed(live)

        def arrays_in(lane: Lane) -> Sequence[object]:
            return lanes.LaneArrays(visit, lane, start=self.has_condition)

        def namespace(lane: Lane) -> editor_breakpoints.Namespace:
            return expressions.namespace_of(self._top_frame(arrays_in(lane)))

        hits = {b: self._hit(b, visit, live, namespace) for b in self._breakpoints()}
        stopping = running if self.lines is None else next(filter(None, hits.values()), [])
        pending, reason = stepping.pending, "breakpoint"
        if not stopping and pending and self._ends_step(visit.route, visit):
            # A step follows its lane, past the branches that only others take.
            has_same_lanes = len(pending.lane) == live.ndim
            if not has_same_lanes or pending.lane in running:
                stopping, reason = running, "step"
        if not stopping:
            return

        def frames_in(lane: Lane) -> list[Frame]:
            arrays = arrays_in(lane)
            own = [self._top_frame(arrays), *(f.rebuild(arrays) for f in self.recorded[1:])]
            return [*own, *callers.frames_of(visit, lane, self.stack_options.filter_frames)]

        view = View(frames_in, context.facts(self.gradients is not None), stopping, running)
        if pending and pending.lane != view.lane and pending.lane in stopping:
            view.choose(pending.lane)
        ids = [each.id for each, hit in hits.items() if hit]
        position = self._position(visit.route, visit)
        context.stop(view, self.stack_options, position, reason, ids)

    def _hit(
        self,
        breakpoint_: Breakpoint,
        visit: Visit,
        live: np.ndarray,
        namespace: Callable[[Lane], editor_breakpoints.Namespace],
    ) -> list[Lane]:
        """The lanes that stop at this breakpoint."""
        if breakpoint_ is self.compiled:
            held = lanes.listed(live & lanes.by_lane(visit.arrays[0], visit.route.lanes, 0))
        elif breakpoint_.condition:
            held = [lane for lane in lanes.listed(live) if breakpoint_.holds(namespace(lane))]
        else:
            held = lanes.listed(live)
        if not held or not breakpoint_.count_hit(functools.partial(namespace, held[0])):
            return []
        if not breakpoint_.log_expression:
            return held
        for lane in held:
            breakpoint_.log(namespace(lane), f"lane {lanes.spell(lane)}: " if lane else "")
        return []


@dataclasses.dataclass(eq=False)
class BackwardPoint:
    """A statement that becomes a `Point` if a gradient ever flows back through it."""

    recorded: list[RecordedFrame]
    depth: int
    lines: Sequence[int]
    layouts: Mapping[str, Layout]
    """Each key is a probe, and the position of the operand that it is on."""
    arity: int

    @classmethod
    def stage(
        cls, recording: Recording, lines: Sequence[int], layouts: Mapping[str, Layout]
    ) -> None:
        point = cls(recording.frames, recording.depth, lines, layouts, len(recording.tracers))
        stop_primitive.stage(point, recording.tracers, Role.AWAIT_DERIVATIVE)

    def stage_backward(
        self,
        values: Sequence[ArrayLike],
        mapped: VmapAxes,
        gradient_of: Callable[[GradientProbe], ArrayLike | None],
    ) -> None:
        with warning_on_failure("skipped a breakpoint in the backward pass"):
            operands, sources = list(values), list(range(self.arity))

            def add(key: tuple[GradientProbe, int] | None) -> int | None:
                if key is None:
                    return None
                cotangent = gradient_of(key[0])
                if cotangent is None or np.shape(cotangent) != np.shape(values[key[1]]):
                    return None
                operands.append(cotangent)
                sources.append(key[1])
                return len(operands) - 1

            layouts = {
                name: Layout(layout.structure, [add(key) for key in layout.keys])
                for name, layout in self.layouts.items()
            }
            # A gradient has its lanes where its value has.
            mapped = tuple((size, tuple(axes[i] for i in sources)) for size, axes in mapped)
            Point(self.recorded, self.depth, self.lines, gradients=layouts).stage(operands, mapped)
