"""JAX's own printing of a jaxpr, with our variable names, and the equation on each line."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import core, pretty_printer

from jaxscope.engine.jax_internals import jaxprs, patches
from jaxscope.engine.jax_internals.core import Atom, Jaxpr, JaxprEqn, Var

_WIDTH = 80


def is_unused(variable: Atom) -> bool:
    return isinstance(variable, core.DropVar)


def print_jaxpr(jaxpr: Jaxpr, names: Mapping[Var, str]) -> tuple[str, list[list[JaxprEqn]]]:
    """The text, and the equations on each of its lines. Not for use on two threads."""
    taken = set(names.values())

    def naming(make_context: Callable[..., Any]) -> Callable[..., object]:
        def context(*args: object) -> object:
            made = make_context(*args)
            known, fresh = made.var_names, made.var_names.default_factory
            known.default_factory = lambda: next(n for n in iter(fresh, "") if n not in taken)
            known.update(names)
            made.suggest_same_var_names = lambda *_: None
            return made

        return context

    with (
        patches.PRINT_CONTEXT.applied(naming),
        patches.PRINT_EQUATION.applied(lambda _: _print_equation),
        patches.PRINT_EQUATIONS.applied(lambda _: _print_equations),
    ):
        document = core.pp_toplevel_jaxpr(jaxprs.opened(jaxpr)[0])
    regions: list[list[tuple[int, int, JaxprEqn]]] = []
    text = document.format(_WIDTH, use_color=False, source_map=regions)
    return text, [[eqn for _, _, eqn in line] for line in regions]


def _print_equation(eqn: JaxprEqn, *args: Any) -> pretty_printer.Doc:
    rule = core.pp_eqn_rules.get(eqn.primitive, core._pp_eqn)
    return pretty_printer.source_map(rule(eqn, *args), eqn)


def _print_equations(eqns: Sequence[JaxprEqn], *args: object) -> pretty_printer.Doc:
    """One to a line, however short, so that each line has one source."""
    never_fits = pretty_printer.brk(" " * _WIDTH)
    return pretty_printer.join(never_fits, [_print_equation(eqn, *args) for eqn in eqns])
