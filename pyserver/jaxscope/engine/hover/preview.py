"""The start of a jaxpr, short enough for a hover: one line for each equation."""

import itertools
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from jaxscope.engine.hover.equations import AnnotatedJaxpr, Equation
from jaxscope.engine.hover.profiling import spell_aval
from jaxscope.engine.jax_internals import printing
from jaxscope.engine.jax_internals.core import (
    Atom,
    Literal,
    ShapedArray,
    Var,
)

MAX_LINES = 16
_MAX_VARIABLES = 5
_MAX_PARAMETER_CHARACTERS = 24
_TELLING_PARAMETERS = ("name", "length", "axes", "axis", "y", "permutation", "dimension")


def preview(top: AnnotatedJaxpr, names: Mapping[Var, str]) -> str:
    lines = list(itertools.islice(_Printer(names).body(top, ""), MAX_LINES + 1))
    return "\n".join(lines if len(lines) <= MAX_LINES else [*lines[: MAX_LINES - 1], "    …"])


class _Printer:
    def __init__(self, names: Mapping[Var, str]) -> None:
        taken = set(names.values())
        letters = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
        fresh = (name for group in letters for name in map("".join, group) if name not in taken)
        self._names: dict[Var, str] = defaultdict(lambda: next(fresh), names)

    def body(self, body: AnnotatedJaxpr, indent: str) -> Iterator[str]:
        constants, inputs = (self._binders(v) for v in (body.jaxpr.constvars, body.jaxpr.invars))
        yield f"{indent}{{ lambda {constants}; {inputs}. let"
        for equation in body.equations:
            yield from self._equation(equation, indent + "    ")
        results = self._atoms(body.jaxpr.outvars, ", ")
        yield f"{indent}  in ({results}{',' * (len(body.jaxpr.outvars) == 1)}) }}"

    def _equation(self, equation: Equation, indent: str) -> Iterator[str]:
        eqn = equation.eqn
        head = f"{indent}{self._binders(eqn.outvars)}{' = ' * bool(eqn.outvars)}{equation.name}"
        shown = " ".join(
            f"{key}={text}"
            for key in _TELLING_PARAMETERS
            if key in eqn.params and len(text := str(eqn.params[key])) <= _MAX_PARAMETER_CHARACTERS
        )
        operands = self._atoms(eqn.invars, " ")
        # What is inside `relu` or `softmax` would crowd out the user's own code.
        if not any(inner.own_lines for body in equation.bodies for inner in body.walk()):
            yield f"{head}{f'[{shown}]' * bool(shown)} {operands}".rstrip()
            return
        yield f"{head}[{shown}"
        for body in equation.bodies:
            yield from self.body(body, indent + "  ")
        yield f"{indent}] {operands}"

    def _binders(self, variables: Sequence[Var]) -> str:
        shown = [f"{self._atom(v)}:{spell_aval(v.aval)}" for v in variables[:_MAX_VARIABLES]]
        return " ".join(shown + ["…"] * (len(variables) > _MAX_VARIABLES))

    def _atoms(self, atoms: Sequence[Atom], joint: str) -> str:
        shown = [self._atom(atom) for atom in atoms[:_MAX_VARIABLES]]
        return joint.join(shown + ["…"] * (len(atoms) > _MAX_VARIABLES))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Literal):
            aval = cast(ShapedArray, atom.aval)
            return "[…]" if aval.shape else f"{aval.dtype.type(atom.val)!s}"
        return "_" if printing.is_unused(atom) else self._names[atom]
