"""The user's own names for the variables of a jaxpr."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from jaxscope.engine.hover.equations import AnnotatedJaxpr, Equation
from jaxscope.engine.hover.profiling import spell_aval
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.jax_internals import printing
from jaxscope.engine.jax_internals.core import (
    Var,
)
from jaxscope.source.functions import parse
from jaxscope.source.listings import Line
from jaxscope.source.traces import Variable

_ONE_VALUE = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Compare, ast.Subscript, ast.Attribute)
_KEYWORDS = ("let", "in", "lambda", "_")

_Assignment = tuple[int, tuple[str, ...]]
"""Its first line, and the names that it binds."""


def name_variables(
    top: AnnotatedJaxpr, inputs: Sequence[str], text_of: Callable[[str], str]
) -> dict[Var, str]:
    """A variable is left out unless it is the only thing that its statement can have bound."""
    names: dict[Var, str] = {}
    uses: Counter[str] = Counter()
    taken: set[str] = set()

    def give(variable: Var, name: str) -> None:
        # To `re`, the hat of `x̂` is no part of a word.
        name = (name if name.isidentifier() else re.sub(r"\W+", "_", name)).strip("_")
        if name and variable not in names and not printing.is_unused(variable):
            unique = name
            while unique in taken:
                uses[name] = max(uses[name], 1) + 1
                unique = f"{name}_{uses[name]}"
            taken.add(unique)
            names[variable] = unique

    for body in {id(body.jaxpr): body for body in top.bodies()}.values():
        # A nested jaxpr sees none of the variables around it, so it may use their names again.
        uses, taken = Counter(), set(_KEYWORDS)
        parameters = inputs if body is top else body.jaxpr.debug_info.arg_names or ()
        is_users = body is top or any(equation.own_lines for equation in body.equations)
        if is_users and len(parameters) == len(body.jaxpr.invars):
            for variable, name in zip(body.jaxpr.invars, parameters):
                give(variable, name or "")
        for variable, name, _ in _assigned(body, text_of):
            give(variable, name)
    return names


def typed_variables(top: AnnotatedJaxpr, text_of: Callable[[str], str]) -> tuple[Variable, ...]:
    """None under `vmap`, where the jaxpr's variable has an axis that the user's lacks."""
    types: dict[tuple[Line, str], set[str]] = {}
    for body in top.bodies():
        batched = {id(v) for e in body.equations if "vmap(" in e.stack for v in e.eqn.outvars}
        for variable, name, line in _assigned(body, text_of):
            if id(variable) not in batched:
                types.setdefault((line, name), set()).add(spell_aval(variable.aval))
    return tuple(
        Variable(*line, name, *kinds) for (line, name), kinds in types.items() if len(kinds) == 1
    )


def _assigned(
    body: AnnotatedJaxpr, text_of: Callable[[str], str]
) -> Iterator[tuple[Var, str, Line]]:
    forward = [equation for equation in body.equations if not equation.backward]
    last_use = {id(v): at for at, equation in enumerate(forward) for v in equation.eqn.invars}
    last_use |= {id(v): len(forward) for v in body.jaxpr.outvars}

    def statement(equation: Equation, depth: int) -> tuple[tuple[Line, ...], _Assignment | None]:
        if len(equation.own_lines) < depth:
            return (), None
        file, line = equation.own_lines[-depth]
        callers = equation.lines[len(equation.own_lines) - depth + 1 :]
        assignments = _assignments(text_of(file))
        # The body of a lambda is not the value of the assignment in which it is written.
        is_inside = any(
            f == file and assignments.get(n) == assignments.get(line) for f, n in callers
        )
        return callers, None if is_inside else assignments.get(line)

    # The outermost function's names come first, and so win.
    for depth in range(1, max((len(e.own_lines) for e in forward), default=0) + 1):
        end = 0
        for (_, assignment), run in itertools.groupby(forward, lambda e, d=depth: statement(e, d)):
            equations = list(run)
            end += len(equations)
            if assignment is None:
                continue
            made = [v for equation in equations for v in equation.eqn.outvars]
            escaping = [v for v in made if last_use.get(id(v), -1) >= end]
            targets, results = assignment[1], equations[-1].eqn.outvars
            line = equations[-1].own_lines[-depth][0], assignment[0]
            if len(targets) == len(escaping) == 1:
                yield escaping[0], targets[0], line
            elif _is_plain_scan(equations[-1]) and len(results) <= len(targets) == 2:
                yield from ((result, name, line) for result, name in zip(results, targets))


def _is_plain_scan(equation: Equation) -> bool:
    """Whether its results begin as `carry, ys` does, with one array for the carry."""
    loop = equation.structure
    is_scan = isinstance(loop, Loop) and loop.test is None and loop.carry == 1
    return is_scan and not equation.differentiated


@lru_cache(maxsize=32)
def _assignments(text: str) -> dict[int, _Assignment]:
    found: dict[int, _Assignment] = {}
    for node in ast.walk(parse(text).tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            names = tuple(part.id for part in parts if isinstance(part, ast.Name))
            if len(names) == len(parts) and isinstance(node.value, _ONE_VALUE):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                found |= dict.fromkeys(lines, (node.lineno, names))
    return found
