"""What the editor is shown at a stop in traced code, beyond debugpy's own scopes."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence

from jaxscope.debugger.runtime import lanes
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.debugger.runtime.lanes import Lane

_LISTED_LANES = 100


class Text:
    """Shown as it is, with no quotes and no children."""

    __slots__ = ("_text",)

    def __init__(self, text: object) -> None:
        self._text = str(text)

    def __repr__(self) -> str:
        return self._text


@dataclasses.dataclass(frozen=True, repr=False)
class Rows:
    """A row that opens, to show rows that are made only then."""

    summary: str
    children: Callable[[], dict[str, object]]
    expression: str | None = None
    """How the user would write a child, with `{}` for its name."""

    def __repr__(self) -> str:
        return self.summary


class View:
    def __init__(
        self,
        frames_in: Callable[[Lane], list[Frame]],
        facts: dict[str, object],
        stopping: Sequence[Lane] = ((),),
        running: Sequence[Lane] = ((),),
    ) -> None:
        """`stopping` are the lanes that caused the stop, and `running` all that can be chosen."""
        self._frames_in, self._facts = frames_in, facts
        self._stopping, self._running = stopping, running
        self.can_step_back = False
        self.lane = stopping[0]
        self.frames = frames_in(self.lane)

    def scopes(self) -> list[str]:
        return ["Gradients", "JAX"] if self.frames[0].gradients is not None else ["JAX"]

    def choose(self, lane: Lane) -> None:
        if lane not in self._running:
            first, last = lanes.spell(self._running[0]), lanes.spell(self._running[-1])
            raise ValueError(f"No such lane runs this line. The first is {first}, the last {last}.")
        self.lane = lane
        for frame, other in zip(self.frames, self._frames_in(lane)):
            frame.f_locals, frame.gradients = other.f_locals, other.gradients

    def facts(self) -> dict[str, object]:
        rows: dict[str, object] = {name: Text(fact) for name, fact in self._facts.items() if fact}
        if self.lane:
            rows["lane"] = Text(lanes.spell(self.lane))
            summary = f"{len(self._stopping)} of {len(self._running)} stop here"
            rows["lanes"] = Rows(summary, self._lane_rows)
        return rows

    def _lane_rows(self) -> dict[str, object]:
        return {
            f"[{lanes.spell(lane)}]": Rows("", functools.partial(self._variables_in, lane))
            for lane in self._stopping[:_LISTED_LANES]
        }

    def _variables_in(self, lane: Lane) -> dict[str, object]:
        return dict(self._frames_in(lane)[0].f_locals)


class _Current(threading.local):
    """debugpy evaluates on the thread that is stopped."""

    view: View


current = _Current()


def scope(name: str) -> Rows:
    view = current.view
    if name == "JAX":
        return Rows("", view.facts)
    top = view.frames[0]
    expression = "grads[{!r}]" if top.f_locals.get("grads") is top.gradients else None
    return Rows("", lambda: dict(top.gradients or {}), expression)


def choose_lane(text: str) -> Text:
    current.view.choose(tuple(int(index) for index in re.findall(r"-?\d+", text)))
    return Text(lanes.spell(current.view.lane))
