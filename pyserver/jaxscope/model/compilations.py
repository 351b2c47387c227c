"""How often a run called and compiled each of the user's functions."""

from dataclasses import dataclass

from jaxscope.model.findings import Span


@dataclass(frozen=True)
class Compiled:
    span: Span
    """The first line of its definition, with its decorators."""
    function: str
    calls: int
    compilations: int
    seconds: float
    """Spent tracing, lowering and compiling it."""
