"""What a tap stands for."""

from dataclasses import dataclass, field

from jaxscope.source.sites import Site


@dataclass(eq=False)
class Variable:
    """A site, and what is known of it across the whole run."""

    site: Site
    note: str | None = None


@dataclass(eq=False)
class Binding:
    """One time that tracing passed a site."""

    variable: Variable
    container: str | None
    """The pytree's type, as in `dict[4]`, or None for a bare array."""
    trace_number: int
    call: int | None
    """In eager code, which call of the outermost function this is."""
    differentiated: bool
    activation: int
    """Shared by the bindings of one execution of a function's body."""


@dataclass(eq=False)
class Tap:
    """One array of a binding."""

    binding: Binding = field(repr=False)
    path: str
    type: str
    position: int
    is_essential: bool
    """Observed even if nothing uses it, as the `t` that a solver passes to a vector field is."""
