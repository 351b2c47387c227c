"""Every equation of a jaxpr, with its name stack, its pass and the user's lines behind it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxscope.engine.ir.places import Place, UserLines
from jaxscope.engine.jax_internals import jaxprs, name_stacks
from jaxscope.engine.jax_internals.name_stacks import Stack
from jaxscope.source.listings import Line

MAX_EQUATIONS = 300_000


@dataclass(eq=False, slots=True)
class Equation:
    eqn: Any
    stack: str
    lines: tuple[Line, ...]
    """The user's, innermost first."""
    own_lines: tuple[Line, ...]
    """Those of `lines` that lie inside the jaxpr that holds it."""
    backward: bool
    differentiated: bool
    repeats: int
    """The product of the lengths of the `scan`s around it."""
    bodies: list["Body"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


@dataclass(eq=False)
class Body:
    jaxpr: Any
    equations: list[Equation]

    def walk(self) -> Iterator[Equation]:
        for equation in self.equations:
            yield equation
            for body in equation.bodies:
                yield from body.walk()

    def bodies(self) -> Iterator["Body"]:
        yield self
        for equation in self.walk():
            yield from equation.bodies


class Reader:
    def __init__(self, users_file: Callable[[str], str | None]) -> None:
        """`users_file` spells a code object's file, or gives None if it is not the user's."""
        self._lines = UserLines(users_file)
        self._left = MAX_EQUATIONS

    @property
    def is_cut_short(self) -> bool:
        return self._left <= 0

    def read(self, jaxpr: Any, name: str, caller_stack: tuple[Any, ...] = ()) -> Body:
        """A jitted function that is differentiated from outside has that in `caller_stack`."""
        backward = name_stacks.is_under("transpose", caller_stack)
        caller = Equation(None, "", (), (), backward, False, 1)
        return self._body(jaxpr, name_stacks.root(name), caller, 1)

    def _body(self, jaxpr: Any, start: Stack, parent: Equation, repeats: int) -> Body:
        body = Body(jaxprs.opened(jaxpr)[0], [])
        spelt: dict[Any, tuple[Stack, str, bool, bool]] = {}
        for eqn in body.jaxpr.eqns:
            if self.is_cut_short:
                break
            self._left -= 1
            entries = name_stacks.entries_of(eqn)
            # A scope and a transform of one name compare equal.
            if (key := (entries, tuple(map(type, entries)))) not in spelt:
                spelt[key] = (
                    start + entries,
                    str(start + entries),
                    parent.backward or name_stacks.is_under("transpose", entries),
                    parent.differentiated or name_stacks.is_under("jvp", entries),
                )
            stack, text, backward, differentiated = spelt[key]
            own = self._lines.of(Place.of(eqn.source_info))
            equation = Equation(
                eqn, text, own + parent.lines, own, backward, differentiated, repeats
            )
            for nested, inside in name_stacks.bodies(eqn, stack):
                length = eqn.params["length"] if equation.name == "scan" else 1
                equation.bodies.append(self._body(nested, inside, equation, repeats * length))
            body.equations.append(equation)
        return body
