"""What went wrong, and where."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
Pass = Literal["forward", "backward", "tangent"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Span:
    """A stretch of source.

    `file` has forward slashes, and is relative to the project's root when it lies inside it.
    Lines count from 1. Columns count characters from 0, exclude the end, and are None when only
    the line is known.
    """

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None


@dataclass(frozen=True)
class Related:
    """Another place in the story of a finding."""

    span: Span
    message: str


@dataclass(frozen=True)
class Frame:
    """One of the user's calls on the way to a finding."""

    span: Span
    function: str
    """The one in which this line stands, or `<module>`."""


@dataclass(frozen=True)
class Moment:
    """When in the run, and where in the data, a fault was born. Only `call` counts from 1."""

    function: str | None = None
    call: int | None = None
    iterations: tuple[int, ...] = ()
    """One for each enclosing compiled loop, outermost first."""
    lanes: tuple[int, ...] = ()
    """One for each enclosing `vmap`, outermost first."""
    shard: int | None = None
    index: tuple[int, ...] | None = None
    output: str | None = None
    """The pytree path of an output that the fault reached."""
    process: int | None = None
    """Under `jax.distributed`."""
    layer: str | None = None
    """The part of the model, as in `blocks[2].attn`."""
    loops: tuple[str | None, ...] = ()
    """For each of `iterations`, the function that is the loop's body, if it is the user's."""


@dataclass(frozen=True)
class Edit:
    span: Span
    text: str


@dataclass(frozen=True)
class Fix:
    """A rewrite of the source that ran. It cures the fault and keeps healthy values."""

    title: str
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Finding:
    """One mistake. All text is plain, with `backticks` around code."""

    code: str
    severity: Severity
    span: Span
    message: str
    pass_: Pass | None = None
    operation: str | None = None
    label: str | None = None
    """A few words to put beside the carets."""
    notes: tuple[str, ...] = ()
    """Facts, the moment among them."""
    help: str | None = None
    """What to do next."""
    cause: str | None = None
    """A usual cause, which has the page `docs/causes/<cause>.md`."""
    fix: Fix | None = None
    moment: Moment | None = None
    related: tuple[Related, ...] = ()
    count: int = 1
    pending: bool = False
    """Its origin was still being looked for. Only a run that has not finished has such a one."""
    stack: tuple[Frame, ...] = ()
    """The user's calls that led to its line, outermost first. The last is that line itself."""

    @property
    def file(self) -> str:
        return self.span.file

    @property
    def line(self) -> int:
        return self.span.line


def is_at_least(finding: Finding, level: Severity | None) -> bool:
    return level is not None and SEVERITIES.index(finding.severity) <= SEVERITIES.index(level)
