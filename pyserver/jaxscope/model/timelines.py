"""How a function's variables changed over its calls."""

from dataclasses import dataclass

from jaxscope.model.findings import Span


@dataclass(frozen=True)
class Series:
    """The values or the gradients of a variable, or of one array of a parameter."""

    span: Span
    name: str
    function: str
    type: str
    path: str = ""
    """Empty for the whole variable."""
    is_gradient: bool = False
    is_parameter: bool = False
    """Whether the variable is an argument of the function that was differentiated."""


@dataclass(frozen=True)
class Timeline:
    function: str
    """The outermost function, whose calls are the steps."""
    steps: tuple[int, ...]
    """The calls that were sampled, in order and from 1."""
    series: tuple[Series, ...]
    numbers: str
    """JSON, through zlib and then base64: for each series, a list with an entry for each step.

    An entry is `[nan, inf, norm, min, max, mean]`, or null where nothing was observed. It ends
    after `norm` for one array of a parameter, and after `inf` if no element is finite.
    """
