"""What is asked of the process that makes a captured call again, and what comes of it."""

from dataclasses import dataclass, field
from typing import Literal

from jaxscope.model.findings import Span
from jaxscope.model.runs import Run

Verdict = Literal["gone", "remains", "unknown"]


@dataclass(frozen=True)
class ReplayRequest:
    capture: str
    """Absolute, like the other paths here."""
    root: str
    texts: dict[str, str] = field(default_factory=dict)
    """Text to use in place of what is on disk, by path."""
    stale: tuple[str, ...] | None = None
    """The names to compute from the source, even if they were captured. None works them out."""
    is_control: bool = False
    """Whether the source is the one that ran, so that those names must come out as captured."""
    is_watched: bool = True
    """If not, it gives no findings, and takes half the time."""
    any_version: bool = False
    """Whether to try a capture that another JAX made."""
    is_for_statistics: bool = False
    """Whether they are what is wanted, however long they take."""
    compared_with: str | None = None
    """As `jaxscope compare --with` takes it. The call is then made both ways, and not watched."""
    other_texts: dict[str, str] = field(default_factory=dict)
    """Those of a revision."""


@dataclass(frozen=True)
class ReplayResult:
    """The result of one request."""

    run: Run
    failure: str | None = None
    """Why it did not run to its end."""
    failed_at: Span | None = None
    ran: tuple[Span, ...] = ()
    """The starts of the statements that ran, with columns in bytes."""
    recomputed: tuple[str, ...] = ()
    """The names that were computed from the source."""
    kept: tuple[str, ...] = ()
    """The stale names that could not be, and in a control those that came out differently."""
    classes: tuple[str, ...] = ()
    """The user's classes whose instances came from the capture."""
    doubts: tuple[str, ...] = ()
    """Ways in which the call may differ from the one that the program would now make."""
    setbacks: tuple[str, ...] = ()
    """Why names of `kept` could not be computed."""
    nans: int = 0
    """Among its results."""
    infs: int = 0
    has_statistics: bool = True


@dataclass(frozen=True)
class Replay:
    verdict: Verdict
    message: str
    run: Run
    """The report. With an `unknown` verdict, its one finding is `unchecked`."""
    notes: tuple[str, ...] = ()
