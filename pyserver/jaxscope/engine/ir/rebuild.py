"""Giving an equation changed bodies, and leaving all else about it as it is.

This is for changes to the program itself, which must keep its effects, its shardings and its
numbers. `rewrite()` makes another program, with the calls inlined and the effects dropped.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jaxscope.engine.ir.structure import Branch, Call, Loop, Map, structure
from jaxscope.engine.jax_internals import building, jaxprs
from jaxscope.engine.jax_internals.building import like
from jaxscope.engine.jax_internals.core import Atom, Jaxpr, JaxprEqn, Var

T = TypeVar("T")


def map_jaxprs(eqn: JaxprEqn, change: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Each jaxpr among its parameters keeps its types. Returns `eqn` itself if none changes."""

    def visit(value: object) -> object:
        if jaxprs.is_jaxpr(value):
            return change(value)
        if isinstance(value, tuple) and value and jaxprs.is_jaxpr(value[0]):
            items = [visit(item) for item in value]
            if any(new is not old for new, old in zip(items, value)):
                return getattr(type(value), "_make", tuple)(items)
        return value

    params = eqn.params
    changed = {key: new for key, value in params.items() if (new := visit(value)) is not value}
    return eqn.replace(params={**params, **changed}) if changed else eqn


class Extension(NamedTuple):
    """One body of an equation, with the inputs that it gains."""

    body: Jaxpr
    branch: int
    """Its position among the branches, or 0."""
    constants: list[Var]
    state: list[Var]


Edit = Callable[[Extension], tuple[Sequence[JaxprEqn], Sequence[Atom]]]
"""Gives the body's new equations, and the state at their end."""


def can_extend(eqn: JaxprEqn) -> bool:
    match structure(eqn):
        case Call(_, operands):
            return operands == tuple(range(len(eqn.invars)))
        case Map():
            # What is added is replicated, and JAX cannot say that of an automatic axis.
            return jaxprs.is_fully_manual(eqn.params)
        case found:
            return isinstance(found, Branch | Loop)


def extend(
    eqn: JaxprEqn, constants: Sequence[Atom], state: Sequence[Atom], edit: Edit
) -> tuple[JaxprEqn, list[Var]]:
    """Pass more values into the bodies of an equation that `can_extend`.

    A loop carries `state` from each iteration to the next, and its test stays as it is. Returns the
    new equation, and those of its results that are the state.
    """
    final = [*map(like, state)]

    def extension(jaxpr: Jaxpr, branch: int = 0) -> Extension:
        body, _ = jaxprs.opened(jaxpr)
        return Extension(body, branch, [*map(like, constants)], [*map(like, state)])

    def appended(jaxpr: Jaxpr, branch: int = 0) -> Jaxpr:
        body, _, own_constants, own_state = inner = extension(jaxpr, branch)
        eqns, after = edit(inner)
        invars = [*body.invars, *own_constants, *own_state]
        return building.with_signature(jaxpr, invars, eqns, [*body.outvars, *after])

    match structure(eqn):
        case Loop() as loop:
            return _extend_loop(eqn, loop, [*constants, *state], final, extension(loop.body), edit)
        case Branch(branches):
            # One jaxpr may be several of the branches.
            new = iter([appended(jaxpr, index) for index, jaxpr in enumerate(branches)])
            params = map_jaxprs(eqn, lambda old: next(new) if old in branches else old).params
        case Call(jaxpr) | Map(jaxpr):
            params = map_jaxprs(eqn, lambda old: appended(old) if old is jaxpr else old).params
            params = building.widened_call(params, len(constants) + len(state), len(state))
        case _:
            raise ValueError(f"`{eqn.primitive.name}` has no bodies to extend")
    invars, outvars = [*eqn.invars, *constants, *state], [*eqn.outvars, *final]
    return eqn.replace(invars=invars, outvars=outvars, params=params), final


def _extend_loop(
    eqn: JaxprEqn, loop: Loop, added: list[Atom], final: list[Var], inner: Extension, edit: Edit
) -> tuple[JaxprEqn, list[Var]]:
    """The table says how to read a loop and not how to write it, so it becomes one of JAX's own.

    What is added goes between its constants and its carry.
    """
    eqns, after = edit(inner)
    invars = _insert(inner.body.invars, loop.consts, [*inner.constants, *inner.state])
    body = building.with_signature(loop.body, invars, eqns, [*after, *inner.body.outvars])
    operands = _insert(eqn.invars, loop.test_consts + loop.consts, added)
    eqn = eqn.replace(invars=operands, outvars=[*final, *eqn.outvars])
    consts, carry = loop.consts + len(inner.constants), loop.carry + len(final)
    if loop.test is None:
        return building.as_scan(eqn, body, consts, carry, loop.length, loop.reverse), final
    test, _ = jaxprs.opened(loop.test)
    invars = _insert(test.invars, loop.test_consts, [*map(like, final)])
    test = building.with_signature(loop.test, invars, test.eqns, test.outvars)
    return building.as_while(eqn, test, body, loop.test_consts, consts), final


def _insert(items: Sequence[T], position: int, added: Sequence[T]) -> list[T]:
    return [*items[:position], *added, *items[position:]]
