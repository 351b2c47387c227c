"""Numbering each equation before it is lowered, so that an instruction leads back to it.

HLO's own frames cannot: a function such as `jnp.where` is lowered once, with its first caller's
line, and layers that a Python loop repeats have the same frames.
"""

import re
import weakref
from functools import partial
from typing import NamedTuple

from jaxscope.engine import guard
from jaxscope.engine.ir import rebuild
from jaxscope.engine.ir.places import InLoop, Place
from jaxscope.engine.ir.structure import Kernel, Leaf, Loop, Opaque, structure
from jaxscope.engine.jax_internals import jaxpr_hooks, jaxprs, profiling
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn, SourceInfo

_NUMBER = re.compile(r"eqn~(\d+)")


class _Numbered(NamedTuple):
    source: SourceInfo
    loop: InLoop | None


class Equations:
    def __init__(self) -> None:
        self._listed: list[_Numbered] = []
        self._places: dict[tuple[str, ...], Place] = {}
        self._numbered: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        jaxpr_hooks.before_lowering(self._number_if_possible)

    def _number_if_possible(self, jaxpr: Jaxpr) -> Jaxpr:
        with guard.guarded("numbering equations"):
            return self._number(jaxpr)
        return jaxpr

    def _number(self, jaxpr: Jaxpr) -> Jaxpr:
        """Always the same object, so that JAX lowers a shared function once, as it would have."""
        if jaxpr not in self._numbered:
            body = jaxprs.opened(jaxpr)[0]
            eqns = list(map(self._number_equation, body.eqns))
            self._numbered[jaxpr] = jaxprs.with_body(jaxpr, eqns, body.outvars)
        return self._numbered[jaxpr]

    def _number_equation(self, eqn: JaxprEqn) -> JaxprEqn:
        kind = structure(eqn)
        if not isinstance(kind, Leaf | Kernel | Opaque):
            eqn = rebuild.map_jaxprs(eqn, self._number)
        loop = InLoop(length=kind.length, reverse=kind.reverse) if isinstance(kind, Loop) else None
        self._listed.append(_Numbered(eqn.source_info, loop))
        return profiling.named(eqn, f"eqn~{len(self._listed) - 1}")

    def place_of(self, op_name: str) -> Place | None:
        """XLA joins the names of instructions that it has merged."""
        return self._place(tuple(_NUMBER.findall(op_name.partition(";")[0])))

    def _place(self, numbers: tuple[str, ...]) -> Place | None:
        if numbers and numbers not in self._places:
            source, loop = self._listed[int(numbers[-1])]
            self._places[numbers] = Place.of(source, self._place(numbers[:-1]))
            self._places[numbers].loop = loop
        return self._places.get(numbers)


without_numbers = partial(re.compile(r"/eqn~\d+|eqn~\d+/?").sub, "")
