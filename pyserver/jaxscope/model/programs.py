"""What a traced or compiled function does, line by line."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Work:
    """The equations that one line produces under one name stack."""

    file: str
    line: int
    stack: str
    """As in HLO's `op_name`, without the primitive."""
    backward: bool
    is_own: bool
    """False when the line only calls the user's code that produces them."""
    primitives: dict[str, int]
    types: tuple[str, ...]
    """The latest few result types."""
    flops: int
    bytes: int
    """Operands and results, as if nothing were fused."""
    is_partial: bool = False
    """Whether `flops` leaves out an op that has no count, as `sort` has none."""


@dataclass(frozen=True)
class Saved:
    """What a line keeps in memory from the forward pass for the backward pass."""

    file: str
    line: int
    is_own: bool
    bytes: int
    types: tuple[str, ...]


@dataclass(frozen=True)
class Flag:
    """Something costly that a line does without saying so."""

    file: str
    line: int
    label: str
    message: str


@dataclass(frozen=True)
class Profile:
    work: tuple[Work, ...] = ()
    saved: tuple[Saved, ...] = ()
    flags: tuple[Flag, ...] = ()
    equations: int = 0
    flops: int = 0
    bytes: int = 0
    caveats: tuple[str, ...] = ()
    """How the counts fall short."""


@dataclass(frozen=True)
class Layout:
    """The devices that a function ran on."""

    devices: int = 1
    mesh: dict[str, int] = field(default_factory=dict)
    explicit_axes: tuple[str, ...] = ()
    is_ambient: bool = False
    """Whether the program had set the mesh as the current one."""
    specs: dict[str, Any] = field(default_factory=dict)
    """For each sharded argument, as in `params['w']`, the mesh axes of each dimension."""


@dataclass(frozen=True)
class Program:
    """One function as a run compiled it."""

    name: str
    file: str | None = None
    line: int | None = None
    """Where it is defined, with its decorators, if that is in the user's code."""
    is_gradient: bool = False
    """True of `jit(grad(f))`, which bears the name of `f`, and not of a step that calls `grad`."""
    platform: str = "cpu"
    layout: Layout = field(default_factory=Layout)
    profile: Profile = field(default_factory=Profile)
    hlo: str | None = None
    """Optimised HLO, through zlib and then base64. None if it was too large to keep."""
