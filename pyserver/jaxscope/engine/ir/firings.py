"""How often one call of a program fires each of its callbacks that have results."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxscope.engine.ir.structure import Branch, Loop, Map, structure
from jaxscope.engine.jax_internals import callbacks, jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn


class Firing(NamedTuple):
    eqn: JaxprEqn
    times: int | None
    """None unless it is the same in each call."""
    is_in_branch: bool
    is_unordered: bool
    """In a loop's test, or on each device, it has no place in one order of events."""


def firings(jaxpr: Jaxpr) -> Iterator[Firing]:
    return _firings(jaxpr, 1, is_in_branch=False, is_unordered=False)


def _firings(
    jaxpr: Jaxpr, times: int | None, is_in_branch: bool, is_unordered: bool
) -> Iterator[Firing]:
    for eqn in jaxprs.opened(jaxpr)[0].eqns:
        if eqn.primitive.name in callbacks.WITH_RESULTS and eqn.outvars:
            yield Firing(eqn, times, is_in_branch, is_unordered)
        for body in jaxprs.nested(eqn):
            match structure(eqn):
                case Branch():
                    yield from _firings(body, None, True, is_unordered)
                case Loop(test=test, length=length):
                    is_test = test is not None and body is jaxprs.opened(test)[0]
                    count = None if times is None or length is None else times * length
                    yield from _firings(body, count, is_in_branch, is_unordered or is_test)
                case found:
                    is_mapped = isinstance(found, Map)
                    yield from _firings(body, times, is_in_branch, is_unordered or is_mapped)
