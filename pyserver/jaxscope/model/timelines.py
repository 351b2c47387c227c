"""How a function's variables changed over its calls, or over a loop's iterations."""

from dataclasses import dataclass

from jaxscope.model.findings import Span

MAX_LANES = 16
"""So many have a history of their own."""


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
class Loop:
    """One whose iterations are the steps."""

    function: str
    """The compiled function that it is in."""
    call: int | None = None
    """If the steps are those of one call."""
    length: int | None = None
    """Otherwise they are counted on from call to call, so many in each."""

    def step_of(self, call: int, iteration: int) -> int | None:
        if self.length:
            return (call - 1) * self.length + iteration
        return iteration if call == self.call else None


@dataclass(frozen=True)
class Table:
    """Rows that are too many for JSON. Both fields are packed."""

    names: str
    """JSON, with a list for each row."""
    numbers: str
    """Little-endian float64, by row and then by step. NaN stands for a number that is missing."""


@dataclass(frozen=True)
class Timeline:
    function: str
    """The outermost function, whose calls are the steps, or else the body of `loop`."""
    steps: tuple[int, ...]
    """Those that were sampled, in order. Calls count from 1, and iterations from 0."""
    series: tuple[Series, ...]
    numbers: str
    """JSON, through zlib and then base64: for each series, a list with an entry for each step.

    An entry is `[nan, inf, norm, min, max, mean]`, or null where nothing was observed. It ends
    after `norm` for one array of a parameter, and after `inf` if no element is finite.
    """
    loop: Loop | None = None
    lanes: int = 0
    """Of the `vmap` around `loop`."""
    parts: Table | None = None
    """Series by instance and by lane. A name is `[index of the series, label, lane]`, in which
    either of the last two may be null, and a step has `nan, inf, norm, min, max, mean`."""
    parameters: Table | None = None
    """A name is `[keys, type, file, line]`, with the line that first uses the array. A step has its
    norm, its gradient's, its update's over its own, and the shares of zeros in it and in its
    gradient. A norm is infinite if the array is not finite."""
