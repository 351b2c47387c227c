"""A jaxpr in the form that examination needs: flat, pure, and for a single device.

Calls are inlined. Only `scan`, `while` and `cond` keep bodies. Printing is gone, a callback's
result is unknown, shardings are dropped, and `shard_map` and `pmap` have become `vmap`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jaxscope.engine.ir.places import Place

OBSERVATION = "observation"
"""An op whose inputs add up to the value of its `tap`, or to the gradient if `is_gradient`."""
CALLBACK = "callback"
"""An op that cannot be run again."""


class CannotExamine(Exception):
    """The message completes "... could not be examined: "."""


@dataclass(eq=False, slots=True)
class Var:
    aval: Any
    op: "Op | None" = None
    outer: "Atom | None" = None
    """For a body's input, what the loop or branch was given."""
    carried: "tuple[Atom, int] | None" = None
    """For a loop's carry, what the body makes of it, and the number of the first iteration."""
    name: str | None = None


@dataclass(eq=False, slots=True)
class Const:
    aval: Any
    value: Any


Atom = Var | Const


@dataclass(eq=False, slots=True)
class Op:
    name: str
    primitive: Any
    params: Mapping[str, Any]
    inputs: list[Atom]
    outputs: list[Var]
    place: Place
    bodies: tuple["Program", ...] = ()
    context: Any = None

    @property
    def always_calls_back(self) -> bool:
        in_loop = self.name != "cond" and any(body.always_calls_back for body in self.bodies)
        return self.name == CALLBACK or in_loop


@dataclass(eq=False)
class Program:
    inputs: list[Var]
    ops: list[Op] = field(default_factory=list)
    outputs: list[Atom] = field(default_factory=list)
    compiled: dict[str, Any] = field(default_factory=dict)
    """Jitted forms of it, by purpose."""

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    @cached_property
    def always_calls_back(self) -> bool:
        return any(op.always_calls_back for op in self.ops)

    def without_callbacks(self) -> "Program":
        """The ops that can run with no callback. A loop fed with made-up values may never end."""
        unknown: set[Atom] = set()
        ops = []
        for op in self.ops:
            if op.always_calls_back or not unknown.isdisjoint(op.inputs):
                unknown.update(op.outputs)
            else:
                ops.append(op)
        return Program(self.inputs, ops)

    @cached_property
    def last_uses(self) -> dict[Op, list[Var]]:
        """The variables that are dead after each op."""
        last = {atom: op for op in self.ops for atom in (*op.outputs, *op.inputs)}
        kept = set(self.outputs)
        dead: dict[Op, list[Var]] = {}
        for atom, op in last.items():
            if isinstance(atom, Var) and atom not in kept:
                dead.setdefault(op, []).append(atom)
        return dead
