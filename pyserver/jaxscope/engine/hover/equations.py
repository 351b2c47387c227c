"""Every equation of a jaxpr, with its name stack, its pass and the user's lines behind it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxscope.engine.ir.op_names import nested
from jaxscope.engine.ir.places import Place, UserLines
from jaxscope.engine.ir.structure import Loop, Structure, structure
from jaxscope.engine.jax_internals import jaxprs, name_stacks
from jaxscope.engine.jax_internals.core import (
    Jaxpr,
    JaxprEqn,
    NameStackEntry,
)
from jaxscope.engine.jax_internals.name_stacks import Stack
from jaxscope.source.listings import Line

MAX_EQUATIONS = 300_000


@dataclass(eq=False, slots=True)
class Equation:
    eqn: JaxprEqn
    structure: Structure
    stack: str
    lines: tuple[Line, ...]
    """The user's, innermost first."""
    own_lines: tuple[Line, ...]
    """Those of `lines` that lie inside the jaxpr that holds it."""
    backward: bool
    differentiated: bool
    repeats: int
    """The product of the lengths of the loops around it."""
    bodies: list["AnnotatedJaxpr"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


@dataclass(eq=False)
class AnnotatedJaxpr:
    jaxpr: Jaxpr
    equations: list[Equation]

    def walk(self) -> Iterator[Equation]:
        for equation in self.equations:
            yield equation
            for body in equation.bodies:
                yield from body.walk()

    def bodies(self) -> Iterator["AnnotatedJaxpr"]:
        yield self
        for equation in self.walk():
            yield from equation.bodies


class _Around(NamedTuple):
    """What the equations of a nested jaxpr inherit."""

    lines: tuple[Line, ...]
    backward: bool
    differentiated: bool
    repeats: int

    @classmethod
    def of(cls, equation: Equation) -> "_Around":
        length = equation.structure.length if isinstance(equation.structure, Loop) else None
        repeats = equation.repeats * (1 if length is None else length)
        return cls(equation.lines, equation.backward, equation.differentiated, repeats)


class EquationReader:
    def __init__(self, users_file: Callable[[str], str | None]) -> None:
        """`users_file` spells a code object's file, or gives None if it is not the user's."""
        self._lines = UserLines(users_file)
        self._left = MAX_EQUATIONS

    @property
    def is_cut_short(self) -> bool:
        return self._left <= 0

    def read(
        self, jaxpr: Jaxpr, name: str, caller_stack: tuple[NameStackEntry, ...] = ()
    ) -> AnnotatedJaxpr:
        """A jitted function that is differentiated from outside has that in `caller_stack`."""
        backward = name_stacks.is_under("transpose", caller_stack)
        return self._body(jaxpr, name_stacks.root(name), _Around((), backward, False, 1))

    def _body(self, jaxpr: Jaxpr, start: Stack, around: _Around) -> AnnotatedJaxpr:
        body = AnnotatedJaxpr(jaxprs.opened(jaxpr)[0], [])
        spelt: dict[Hashable, tuple[Stack, str, bool, bool]] = {}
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
                    around.backward or name_stacks.is_under("transpose", entries),
                    around.differentiated or name_stacks.is_under("jvp", entries),
                )
            stack, text, backward, differentiated = spelt[key]
            own, kind = self._lines.of(Place.of(eqn.source_info)), structure(eqn)
            equation = Equation(
                eqn, kind, text, own + around.lines, own, backward, differentiated, around.repeats
            )
            for inner, inside in nested(eqn, kind, stack):
                equation.bodies.append(self._body(inner, inside, _Around.of(equation)))
            body.equations.append(equation)
        return body
