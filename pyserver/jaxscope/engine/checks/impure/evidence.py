"""What one trace was seen to do. It holds none of the trace's values."""

import ast
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxscope.engine.checks.impure.clocks import Binding
from jaxscope.engine.checks.impure.locations import Location
from jaxscope.engine.checks.impure.state import Snapshot
from jaxscope.engine.checks.impure.statements import ParsedFile
from jaxscope.model.findings import Frame, Span

Kind = Literal[
    "clock",
    "calendar",
    "entropy",
    "hash",
    "set",
    "generator",
    "iterator",
    "counter",
    "container",
    "store",
    "tracer",
    "print",
    "unknown",
]
Aspect = Literal["contents", "shape", "identity"]
"""What was used of a value. Of an object whose method was called, only its identity: the method
has reads of its own."""


@dataclass(eq=False)
class Suspect:
    """A place where Python state may have entered a trace, or have been changed by it."""

    kind: Kind
    span: Span
    subject: str
    """The code that it is about, as in `time.time()` or `self.step`."""
    flows: bool = False
    """Whether a traced value was seen to depend on it."""
    is_evident: bool = True
    """Whether it is a fault by its looks, where no second trace can tell."""
    in_loop: bool = False
    """Whether it is in the body of a compiled loop."""
    others: list[Span] = field(default_factory=list)
    """More lines that change the same thing."""
    iterated: tuple[ParsedFile, ast.expr, dict[str, Any]] | None = None
    """For a set: its expression, and the globals that it is evaluated in."""
    stack: tuple[Frame, ...] = ()
    """The user's calls inside the trace, outermost first, up to its own function."""

    @property
    def key(self) -> tuple[Kind, Span]:
        return self.kind, self.span


@dataclass(eq=False)
class Read:
    """A value from outside that the trace used, and that may change afterwards."""

    location: Location
    span: Span
    subject: str
    file: ParsedFile
    seen: Snapshot
    spelling: str | None
    """The value, if it is short."""
    aspect: Aspect
    flows: bool = False
    stack: tuple[Frame, ...] = ()
    """As a suspect's."""


@dataclass(eq=False)
class Evidence:
    function: str
    definition: Span
    suspects: list[Suspect] = field(default_factory=list)
    values: list[tuple[Span, Snapshot]] = field(default_factory=list)
    """What statements that call something have bound, in order, unless it was traced."""
    clocks: list[Binding] = field(default_factory=list)
