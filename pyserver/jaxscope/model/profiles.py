"""Time and memory as `jaxscope profile` measured them. Times are for one step."""

from dataclasses import dataclass, field
from typing import Literal

from jaxscope.model.findings import Span
from jaxscope.model.spelling import spell_bytes, spell_seconds

Use = Literal["argument", "result", "saved", "temporary"]
_USES: dict[Use, str] = {
    "argument": "an argument",
    "result": "a result",
    "saved": "saved for the backward pass",
    "temporary": "a temporary",
}
_LEAST_CHANGE, _LEAST_SHARE = 0.15, 0.02
"""Less than this share of a line's time, or that of the step's, may be noise."""


@dataclass(frozen=True)
class Holder:
    """Arrays of one type and use that are alive at the peak, on one device."""

    name: str | None
    """The variable that they are, or that their line computes."""
    type: str
    """For an argument that is a pytree, how many arrays it has."""
    use: Use
    bytes: int
    count: int = 1

    def spell(self) -> str:
        name, count = f"`{self.name}`, " * bool(self.name), f"{self.count:,} × " * (self.count > 1)
        return f"{name}{count}{self.type}, {spell_bytes(self.bytes)}, {_USES[self.use]}"


@dataclass(frozen=True)
class LineCost:
    file: str
    line: int
    seconds: float = 0.0
    """The sum of the next four. The user's functions that it calls have lines of their own."""
    peak_bytes: int = 0
    forward: float = 0.0
    backward: float = 0.0
    recomputed: float = 0.0
    waiting: float = 0.0
    """For so long the device had nothing to do, because of this line of Python."""
    blocks: bool = False
    """Whether most of that came of its waiting for an array."""
    shared: float = 0.0
    """The part of its time that is its share of fusions with other lines."""
    layers: dict[str, float] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    """The largest few."""
    seconds_before: float | None = None
    """In the program's last profile, if it has one."""

    def spell_parts(self) -> list[str]:
        why = "after it waits for an array" if self.blocks else "while Python runs it"
        parts = (self.forward, self.backward, self.recomputed, self.waiting)
        names = ("forward", "backward", "recomputed", f"idle {why}")
        return [f"{spell_seconds(s)} {n}" for s, n in zip(parts, names) if s > self.seconds / 200]

    def spell_advice(self) -> str:
        idle = f"the device stands idle for {spell_seconds(self.waiting)}"
        if self.blocks:
            return f"{idle}, as this line waits for an array. Wait a step later, or less often"
        return f"{idle}, while Python runs this line. Do its work ahead, or compile more of it"

    def spell_change(self, step_seconds: float) -> str | None:
        if self.seconds_before is None:
            return None
        change = self.seconds - self.seconds_before
        if abs(change) < max(_LEAST_CHANGE * self.seconds_before, _LEAST_SHARE * step_seconds):
            return None
        return f"{spell_seconds(abs(change))} {'slower' if change > 0 else 'faster'}"


@dataclass(frozen=True)
class Stack:
    """The time of one line under one name stack."""

    names: tuple[str, ...]
    file: str
    line: int
    seconds: float


@dataclass(frozen=True)
class Saving:
    """What a variant of the step needs less at its peak, as XLA compiled it."""

    span: Span
    change: str
    bytes: int

    def spell(self) -> str:
        return f"{self.change} would save {spell_bytes(self.bytes)}"

    def spell_briefly(self) -> str:
        return f"{self.change.split()[0].strip('`')} would save {spell_bytes(self.bytes)}"


@dataclass(frozen=True)
class Step:
    function: str
    """Empty if it runs op by op."""
    count: int
    """Of those that were measured."""
    seconds: float
    platform: str
    devices: int = 1
    peak_bytes: int = 0
    """XLA's own figure, for one device."""
    stacks: tuple[Stack, ...] = ()
    savings: tuple[Saving, ...] = ()
    notes: tuple[str, ...] = ()
    seconds_before: float | None = None
    hlo: str | None = None
    """Packed, with each instruction's time and bytes in a comment."""

    def spell(self) -> str:
        name = f"a step with `{self.function}`" if self.function else "a step"
        devices = f"{self.devices} devices" if self.devices > 1 else "one device"
        before = (
            f", and took {spell_seconds(self.seconds_before)} before" if self.seconds_before else ""
        )
        peak = f", with a peak of {spell_bytes(self.peak_bytes)}" * bool(self.peak_bytes)
        where = f"on {devices} ({self.platform})"
        return f"{name} takes {spell_seconds(self.seconds)} {where}{peak}{before}"
