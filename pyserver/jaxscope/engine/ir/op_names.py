"""The name stack of an equation inside others, as HLO's `op_name` spells it."""

from collections.abc import Iterator

from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.structure import Branch, Call, Loop, Map, Opaque, Structure
from jaxscope.engine.jax_internals import jaxprs, name_stacks
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn
from jaxscope.engine.jax_internals.marks import Mark
from jaxscope.engine.jax_internals.name_stacks import Stack


def nested(eqn: JaxprEqn, kind: Structure, stack: Stack) -> Iterator[tuple[Jaxpr, Stack]]:
    """The jaxprs that running `eqn` runs, each with the stack that its equations start from."""
    match kind:
        case Call():
            yield kind.jaxpr, name_stacks.inside_call(stack, eqn, kind.name)
        case Branch():
            for index, branch in enumerate(kind.jaxprs):
                yield branch, name_stacks.inside_branch(stack, index)
        case Loop():
            if kind.test is not None:
                yield kind.test, name_stacks.inside_loop_test(stack)
            yield kind.body, name_stacks.inside_loop_body(stack, kind.test is not None)
        case Map():
            yield kind.jaxpr, name_stacks.inside_map(stack, eqn)
        case Opaque():
            # It cannot be run in parts, but its equations still have lines and costs.
            for jaxpr in list(filter(jaxprs.is_jaxpr, eqn.params.values()))[:1]:
                yield jaxpr, name_stacks.inside_call(stack, eqn)


def of_place(place: Place, function: str) -> str:
    """In the compiled function of that name."""
    stack = name_stacks.root(function)
    for each in reversed(list(place.outwards())):
        stack += tuple(entry for entry in each.stack if not isinstance(entry, Mark))
        stack = each.enter(stack) if each.enter and each is not place else stack
    return str(stack)
