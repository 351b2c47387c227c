"""Everything that one run of a program recorded."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jaxscope.model.compilations import Compiled
from jaxscope.model.findings import Finding
from jaxscope.model.profiles import LineCost, Step
from jaxscope.model.programs import Program
from jaxscope.model.timelines import Timeline
from jaxscope.model.values import Value

_STOPS = ("--stop-on", "KeyboardInterrupt", "SIGTERM")


@dataclass(frozen=True)
class Signature:
    """The arguments with which a run traced one of the user's functions."""

    file: str
    line: int
    """The line of `def` or `lambda`."""
    function: str
    """The qualified name, without `<locals>`."""
    arguments: dict[str, Any]
    """By name, for its parameters and what it captures, as
    `jaxscope.engine.loading.descriptions.describe` spells them."""


@dataclass(frozen=True)
class Part:
    """Which process of a `jax.distributed` job a run is."""

    job: str
    """The id of one of the job's runs."""
    process: int
    processes: int


@dataclass(frozen=True)
class Run:
    id: str
    """Sorts by starting time."""
    command: tuple[str, ...] = ()
    started: float = 0.0
    """Seconds since the epoch."""
    status: Literal["running", "finished"] = "running"
    """A run that was killed stays `running`."""
    jax: str | None = None
    """JAX's version, or None if the program never imported it."""
    calls: int = 0
    """How many compiled calls and eager operations were watched."""
    findings: tuple[Finding, ...] = ()
    """Most important first."""
    values: tuple[Value, ...] = ()
    signatures: tuple[Signature, ...] = ()
    sources: dict[str, str] = field(default_factory=dict)
    """The text, as it ran and with `\\n` line ends, of each of the user's files named above."""
    programs: tuple[Program, ...] = ()
    """The functions that it compiled, in order."""
    compiled: tuple[Compiled, ...] = ()
    timelines: tuple[Timeline, ...] = ()
    part: Part | None = None
    script: str | None = None
    """The file that was run, spelt as in a `Span`."""
    ended_by: str | None = None
    """An exception's class, a signal's name, or `status N`, unless the program ran to its end."""
    parent: str | None = None
    """In a child process's record, the id of the run that it belongs to."""
    children: int = 0
    """How many child processes' records have been merged into this."""
    deferred: dict[str, str] = field(default_factory=dict)
    """By function, the capture of a call whose statistics there was no time for."""
    comparison: str | None = None
    """If this is no run of a program but `jaxscope compare`, what came of it, in a sentence."""
    step: Step | None = None
    """Only `jaxscope profile` has this, and `lines`."""
    lines: tuple[LineCost, ...] = ()
    """The slowest first."""

    @property
    def program(self) -> tuple[str, ...]:
        """The command without its arguments."""
        return self.command[: 2 if self.command[:1] == ("-m",) else 1]

    @property
    def has_crashed(self) -> bool:
        """As against being stopped, or choosing its exit status."""
        ended_by = self.ended_by or "status 0"
        return not ended_by.startswith("status ") and ended_by not in _STOPS

    @property
    def is_complete(self) -> bool:
        return self.status == "finished" and self.ended_by is None
