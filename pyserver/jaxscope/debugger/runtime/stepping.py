"""A step that ends at a point in traced code, or else in the Python caller."""

import dataclasses
import threading
from types import CodeType

from jaxscope.debugger.runtime.lanes import Lane
from jaxscope.debugger.runtime.stopping import Step


@dataclasses.dataclass(frozen=True)
class Position:
    thread: threading.Thread
    """That of the Python caller."""
    partition: int | None
    depth: int
    code: CodeType


@dataclasses.dataclass(frozen=True)
class PendingStep:
    step: Step
    start: Position
    lane: Lane
    is_from_python: bool = False

    def ends_at(self, here: Position) -> bool:
        start = self.start
        on_other_device = None not in (here.partition, start.partition) and (
            here.partition != start.partition
        )
        if here.thread is not start.thread or on_other_device:
            return False
        if self.step is Step.INTO or here.depth < start.depth:
            return True
        return self.step is Step.OVER and (here.depth, here.code) == (start.depth, start.code)


pending: PendingStep | None = None
may_enter = False
"""Whether all that is compiled must be ready for a step from plain Python."""
is_back = False
"""Whether the step or the `continue` that the editor is about to ask for goes back in time."""


def cancel() -> None:
    global pending
    pending = None
