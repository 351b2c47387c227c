"""A jaxpr in the form that examination needs: flat and pure.

Calls are inlined. Only loops and branches keep bodies. Printing is gone, a callback's
result is unknown, and `shard_map` and `pmap` have become a `vmap` whose axis is sharded.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.structure import Branch, Leaf, Loop, Structure
from jaxscope.engine.jax_internals import core

OBSERVATION = "observation"
"""An op whose inputs add up to the value of its `tap`, or to the gradient if `is_gradient`."""
CALLBACK = "callback"
"""An op that cannot be run again."""
STAND_IN = "jaxscope "
"""A `jit` whose name begins so stays one op, which is named by the rest."""
WITNESS = "witness"
"""A stand-in that hands on a non-finite element of any operand, and computes nothing with it."""
EMPTY = ("empty", "empty2")
"""Ops that allocate memory and leave it as it was."""
CONSTRAINT = "sharding_constraint"
"""An identity, whose result has the `sharding` when the program runs on several devices."""


LONG_LOOP = 64
SMALL_ELEMENTS = 2**16
"""An array up to this size may be brought to the host whole."""


Array = jax.Array | np.ndarray
"""On a device, on the host, or traced."""


class Typed(Protocol):
    """An array, or its type."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


def is_small(typed: Any) -> bool:
    return math.prod(typed.shape) <= SMALL_ELEMENTS


def is_inexact(typed: Any) -> bool:
    dtype = typed.dtype
    if dtype not in _inexact:
        _inexact[dtype] = jnp.issubdtype(dtype, np.inexact)
    return _inexact[dtype]


_inexact: dict[Any, bool] = {}


def is_float(typed: Any) -> bool:
    return jnp.issubdtype(typed.dtype, np.floating)


def is_integer(typed: Any) -> bool:
    return hasattr(typed, "dtype") and jnp.issubdtype(typed.dtype, np.integer)


def is_key(typed: Any) -> bool:
    return jnp.issubdtype(typed.dtype, jax.dtypes.prng_key)


def shaped(atom: core.Var | core.Literal) -> core.ShapedArray:
    """The type of a jaxpr's atom that is known to be an array, and no token."""
    return cast(core.ShapedArray, atom.aval)


def shape_dtype(typed: Any) -> jax.ShapeDtypeStruct:
    """With no sharding, and no weak type."""
    return jax.ShapeDtypeStruct(typed.shape, typed.dtype)


def on_host(value: Any) -> Any:
    """NumPy has no type for a random key."""
    return value if is_key(value) else np.asarray(value)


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
    structure: Structure = field(default_factory=Leaf)
    compiled: dict[Any, Any] = field(default_factory=dict, init=False)
    """What has been made of it, if it is run on its own."""
    is_stand_in: bool = False

    @property
    def is_while(self) -> bool:
        """Whether it is a loop that a test ends. Its bodies are that test, and then the body."""
        return isinstance(self.structure, Loop) and self.structure.test is not None

    @property
    def length(self) -> int:
        """Of a loop that runs so many times. 0 for any other op."""
        return (isinstance(self.structure, Loop) and self.structure.length) or 0

    @property
    def always_calls_back(self) -> bool:
        is_sure = not isinstance(self.structure, Branch)
        in_loop = is_sure and any(body.always_calls_back for body in self.bodies)
        return (self.name == CALLBACK and bool(self.outputs)) or in_loop


@dataclass(eq=False)
class Program:
    inputs: list[Var]
    ops: list[Op] = field(default_factory=list)
    outputs: list[Atom] = field(default_factory=list)
    compiled: dict[Any, Any] = field(default_factory=dict)
    """What has been made of it, by purpose."""

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    def with_branches(self) -> Iterator[Op]:
        """Its ops, with those of its branches but not of its loops."""
        for op in self.ops:
            yield op
            for body in () if isinstance(op.structure, Loop) else op.bodies:
                yield from body.with_branches()

    @cached_property
    def always_calls_back(self) -> bool:
        return any(op.always_calls_back for op in self.ops)

    @cached_property
    def has_while(self) -> bool:
        return any(op.is_while for op in self.walk())

    @cached_property
    def is_small(self) -> bool:
        return all(is_small(x.aval) for op in self.walk() for x in (*op.inputs, *op.outputs))

    @cached_property
    def has_long_loop(self) -> bool:
        return any(op.length > LONG_LOOP for op in self.walk())

    @property
    def is_brief(self) -> bool:
        """Whether compiling it is all of the cost, if it has no `while_loop` that runs long."""
        return self.is_small and not self.has_long_loop

    def without_callbacks(self) -> "Program":
        """The ops that can run with no callback. A loop fed with made-up values may never end."""
        unknown: set[Atom] = set()
        ops = []
        for op in self.ops:
            if op.always_calls_back or not unknown.isdisjoint(op.inputs):
                unknown.update(op.outputs)
            else:
                ops.append(op)
        return Program(self.inputs, ops, [atom for atom in self.outputs if atom not in unknown])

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
