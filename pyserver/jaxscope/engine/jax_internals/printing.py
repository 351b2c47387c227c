"""JAX's own printing of a jaxpr, with our variable names, and the equation on each line."""

from collections.abc import Mapping
from typing import Any

from jax._src import core, pretty_printer

from jaxscope.engine.jax_internals import jaxprs

_WIDTH = 80


def is_unused(variable: Any) -> bool:
    return isinstance(variable, core.DropVar)


def print_jaxpr(jaxpr: Any, names: Mapping[Any, str]) -> tuple[str, list[list[Any]]]:
    """The text, and the equations on each of its lines. Not for use on two threads."""
    printer: Any = core
    make_context, print_equation = printer.JaxprPpContext, printer.pp_eqn
    taken = set(names.values())

    def context(*args: Any) -> Any:
        made = make_context(*args)
        fresh = made.var_names.default_factory
        made.var_names.default_factory = lambda: next(n for n in iter(fresh, "") if n not in taken)
        made.var_names.update(names)
        made.suggest_same_var_names = lambda *_: None
        return made

    def equation(eqn: Any, *args: Any) -> Any:
        rule = printer.pp_eqn_rules.get(eqn.primitive, printer._pp_eqn)
        return pretty_printer.source_map(rule(eqn, *args), eqn)

    printer.JaxprPpContext, printer.pp_eqn = context, equation
    print_equations = printer.pp_eqns
    # One equation to a line, however short, so that each line has one source.
    never_fits = pretty_printer.brk(" " * _WIDTH)
    printer.pp_eqns = lambda eqns, *args: pretty_printer.join(
        never_fits, [equation(eqn, *args) for eqn in eqns]
    )
    try:
        document = printer.pp_toplevel_jaxpr(jaxprs.opened(jaxpr)[0])
    finally:
        printer.JaxprPpContext, printer.pp_eqn = make_context, print_equation
        printer.pp_eqns = print_equations
    regions: list[list[tuple[int, int, Any]]] = []
    text = document.format(_WIDTH, use_color=False, source_map=regions)
    return text, [[eqn for _, _, eqn in line] for line in regions]
