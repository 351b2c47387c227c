"""A run has reached a point: who is waiting for it, and the stop itself."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType

import jax

from jaxscope.debugger.runtime import frames, stepping, stopping
from jaxscope.debugger.runtime.view import View
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.jax_internals import isolation, marks
from jaxscope.engine.jax_internals.core import NameStackEntry
from jaxscope.engine.jax_internals.executions import Execution
from jaxscope.engine.stops.stop_primitive import Route, Visit
from jaxscope.engine.taps.labels import label_of


@dataclasses.dataclass(frozen=True)
class StackOptions:
    filter_frames: bool = True
    num_frames: int | None = None


@dataclasses.dataclass(frozen=True)
class StopContext:
    visit: Visit
    executions: Sequence[Execution]
    """The runs of the compiled program that this may be. Threads can run it at once."""
    running_top: FrameType | None

    @classmethod
    def of(cls, visit: Visit, running_top: FrameType | None) -> "StopContext":
        running = visit.executions or ()
        own = [each for each in running if each.thread is threading.current_thread()]
        return cls(visit, own[-1:] or running, running_top)

    @property
    def execution(self) -> Execution | None:
        return self.executions[0] if len(self.executions) == 1 else None

    @property
    def thread(self) -> threading.Thread:
        return self.execution.thread if self.execution else threading.current_thread()

    def is_evaluating(self) -> bool:
        tops = [call.frame for call in self.executions] or [sys._getframe()]
        return any(map(stopping.is_evaluating, tops))

    def run(self, work: Callable[[], None]) -> None:
        """The program's own checks, and our watching, are not meant for what the user types."""
        with isolation.ours(), isolation.on_cpu():
            work()

    def depth(self, route: Route) -> int:
        """How many of the user's frames lie below the recorded ones."""
        codes = [*(code for code, _ in route.call_sites), *(f.f_code for f in self._live())]
        return sum(frames.is_shown(code, filter_frames=True) for code in codes)

    def facts(self, is_backward: bool) -> dict[str, object]:
        visit, call, names = self.visit, self.execution, self._names()
        device = None
        if call and visit.partition is not None:
            device = call.devices[visit.partition % len(call.devices)]
        elif call:
            device = ", ".join(map(str, call.devices))
        elif visit.arrays and isinstance(visit.arrays[-1], jax.Array):
            device = ", ".join(sorted(map(str, visit.arrays[-1].devices())))
        return {
            "name stack": visit.route.op_name or marks.spell(names),
            "pass": "backward" if is_backward else phase_of(names, "").pass_,
            "layer": label_of(names).at(visit.iterations),
            "iteration": ", ".join(map(str, visit.iterations)),
            "device": device,
        }

    def stop(
        self,
        view: View,
        options: StackOptions,
        position: stepping.Position,
        reason: str,
        breakpoint_ids: list[int],
    ) -> None:
        frames.name_layers(view.frames, self._names(), self.visit.iterations)
        stack = [*view.frames, *frames.live(self._live(), options.filter_frames)]
        step = stopping.stop(frames.link(stack, options.num_frames), view, reason, breakpoint_ids)
        stepping.pending = stepping.PendingStep(step, position, view.lane) if step else None
        # If no later point ends the step, debugpy does. This stop also ends any earlier step.
        go_on = functools.partial(leave_traced_code, self._waiting()) if step else None
        if self.execution:
            self.execution.on_return = go_on
        elif go_on:
            go_on()

    def _names(self) -> tuple[NameStackEntry, ...]:
        return *(self.execution.name_stack if self.execution else ()), *self.visit.route.name_stack

    def _waiting(self) -> FrameType:
        return self.running_top or (self.execution.frame if self.execution else sys._getframe())

    def _live(self) -> list[FrameType]:
        live = list(frames.stack(self._waiting()))
        if self.running_top is None:
            return live
        return live[max(len(frames.under_transformations(live)), 1) :]


def leave_traced_code(waiting: FrameType) -> None:
    """Have debugpy stop on the next line of the plain Python that called into JAX."""
    with warning_on_failure("cannot step out of compiled code"):
        live = list(frames.stack(waiting))
        if outside := live[len(frames.under_transformations(live)) :]:
            stopping.continue_step(outside[0], stopping.Step.OVER)
