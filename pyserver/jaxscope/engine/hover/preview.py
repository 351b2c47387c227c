"""The start of a jaxpr, short enough for a hover: one line for each equation."""

import enum
import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from jax.sharding import Sharding

from jaxscope.engine.hover.equations import AnnotatedJaxpr, Equation
from jaxscope.engine.hover.profiling import spell_aval
from jaxscope.engine.ir.program import shaped
from jaxscope.engine.jax_internals import printing
from jaxscope.engine.jax_internals.core import (
    Atom,
    Literal,
    ShapedArray,
    Var,
)

MAX_LINES = 16
_MAX_VARIABLES = 5
_MAX_PARAMETER_CHARACTERS = 60
_MAX_INNER_SETTINGS = 4
_ONLY_RESHAPE = ("broadcast_in_dim", "squeeze", "iota")
_BOOKKEEPING = re.compile(
    r"\w*jaxpr\w*|branches|\w*(shardings|layouts|thunk|_fun|_tree|_trees|_kvs|mesh)|bwd|callback"
    r"|donated_invars|inline|keep_unused|linear|symbolic_zeros|prevent_cse|differentiated|policy"
    r"|(\w+_n|num_)consts|num_carry|ft_\w+|new_dtype|weak_type|new_sizes|shape|dtype"
)
"""These say how JAX keeps its books, or what the result's type says too."""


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
        shown = " ".join(f"{key}={text}" for key, text in _parameters(equation))
        operands = self._atoms(eqn.invars, " ")
        # What is inside `relu` or `softmax` would crowd out the user's own code.
        if not any(inner.own_lines for body in equation.bodies for inner in body.walk()):
            shown = " ".join(filter(None, [shown, _summary(equation)]))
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


def _parameters(equation: Equation) -> Iterator[tuple[str, str]]:
    """All that bear on what it computes, but for those that are switched off."""
    params = equation.eqn.params
    if equation.name.startswith("custom_") and equation.bodies:
        yield "name", equation.bodies[0].jaxpr.debug_info.func_name
    for key, value in params.items():
        if value is None or value is False or _BOOKKEEPING.fullmatch(key):
            continue
        is_result = (
            key == "preferred_element_type" and value == shaped(equation.eqn.outvars[0]).dtype
        )
        is_nothing = (key == "unroll" and value == 1) or (isinstance(value, tuple) and not value)
        if not (is_result or is_nothing or isinstance(value, Sharding)):
            text = _spell_parameter(value)
            yield (
                key,
                text[:_MAX_PARAMETER_CHARACTERS] + "…" * (len(text) > _MAX_PARAMETER_CHARACTERS),
            )


def _summary(equation: Equation) -> str:
    """Of a body that is folded away: the settings in it, which its static arguments became."""
    inside = (each for body in equation.bodies for each in body.walk())
    pairs = (
        pair for each in inside if each.name not in _ONLY_RESHAPE for pair in _parameters(each)
    )
    settings = list(dict.fromkeys(f"{key}={text}" for key, text in pairs if key != "name"))
    return " ".join([*settings[:_MAX_INNER_SETTINGS], "…"]) if equation.bodies else ""


def _spell_parameter(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spell_parameter, value))}{',' * (len(value) == 1)})"
    return " ".join(str(getattr(value, "__name__", value)).split())
