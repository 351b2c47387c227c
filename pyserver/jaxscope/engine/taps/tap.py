"""What a tap stands for."""

from dataclasses import dataclass, field

from jaxscope.engine.jax_internals.core import NameStackEntry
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
    leaves: int
    trace_number: int
    call: int | None
    """In eager code, which call of the outermost function this is."""
    differentiated: bool
    activation: int
    """Shared by the bindings of one execution of a function's body."""
    serial: int
    trace: int
    """That of `InLayer`."""
    stack: tuple[NameStackEntry, ...]
    """The named scopes and the layers around it, in that trace."""
    is_differentiated_argument: bool
    """Whether it is a parameter of the very function that is being differentiated."""


@dataclass(eq=False)
class Tap:
    """One array of a binding."""

    binding: Binding = field(repr=False)
    path: str
    keys: tuple[str, ...]
    """The path, as a layer's label spells it."""
    type: str
    size: int
    is_inexact: bool
    position: int
    is_essential: bool
    """Observed even if nothing uses it, as the `t` that a solver passes to a vector field is."""
    has_tangent: bool = False
    """Whether the differentiation under way had reached it, when it was traced."""
    repeat: "Repeat | None" = field(default=None, repr=False)
    """On the first position of an array that is returned in several."""

    @property
    def name(self) -> str:
        """As in `params['w']`."""
        return self.binding.variable.site.name + self.path


@dataclass(eq=False)
class Repeat:
    """An array that a function returns in several positions."""

    positions: list[tuple[Tap, ...]]
    """For each, the taps whose gradient is to come from that position alone."""
    notes: dict[Variable, str | None]
    """Those that their variables had before they were said to share the array."""

    def withdraw_notes(self) -> None:
        """The positions could be told apart after all."""
        for variable, note in self.notes.items():
            variable.note = note
