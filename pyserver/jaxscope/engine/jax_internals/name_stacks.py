"""Name stacks as JAX spells them in HLO's `op_name`, worked out from a jaxpr alone."""

from dataclasses import dataclass
from functools import cache

import jax
import jax.core
import numpy as np
from jax._src import source_info_util

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import (
    JaxprEqn,
    NameStackEntry,
)
from jaxscope.engine.jax_internals.marks import Mark, Scope, Transform


@dataclass(frozen=True)
class Stack:
    closed: str = ""
    """The part that is already text."""
    entries: tuple[NameStackEntry, ...] = ()
    """The rest, in which a transform still wraps the scope that comes next."""

    def __add__(self, entries: tuple[NameStackEntry, ...]) -> "Stack":
        return Stack(self.closed, self.entries + entries) if entries else self

    def __str__(self) -> str:
        rest = str(source_info_util.NameStack(self.entries))
        return "/".join(part for part in (self.closed, rest) if part)

    def within(self, *scopes: str) -> "Stack":
        return self + tuple(map(Scope, scopes))


@dataclass(frozen=True)
class _Dialect:
    root: tuple[str, ...]
    closed_call: tuple[str, ...]
    wraps_control_flow: bool
    """`jvp(cond)`, as against `jvp()/cond`."""


def root(name: str) -> Stack:
    return Stack().within(f"jit({name})", *_dialect().root)


def entries_of(eqn: JaxprEqn) -> tuple[NameStackEntry, ...]:
    return tuple(e for e in eqn.source_info.name_stack.stack if not isinstance(e, Mark))


def is_under(transform: str, entries: tuple[NameStackEntry, ...]) -> bool:
    return any(isinstance(e, Transform) and e.name == transform for e in entries)


def inside_call(stack: Stack, eqn: JaxprEqn, jitted: str | None = None) -> Stack:
    """`jitted` is the function's name, if it is a `jit`."""
    if jitted is not None:
        return stack.within(f"jit({jitted})")
    scopes = {
        "checkpoint": ("checkpoint",),
        "remat2": ("checkpoint",),
        "closed_call": _dialect().closed_call,
    }
    return _inside(stack, *scopes.get(eqn.primitive.name, ()))


def inside_branch(stack: Stack, index: int) -> Stack:
    return _inside(stack, "cond", f"branch_{index}_fun")


def inside_loop_test(stack: Stack) -> Stack:
    return _inside(stack, "while", "cond")


def inside_loop_body(stack: Stack, has_test: bool) -> Stack:
    """A loop with no test is lowered as one that has a test, and calls its body."""
    return _inside(stack, "while", "body", *(() if has_test else _dialect().closed_call))


def inside_map(stack: Stack, eqn: JaxprEqn) -> Stack:
    if "mesh" not in eqn.params:
        return _inside(stack, f"pmap({eqn.params.get('name', '')})")
    if _dialect().root:
        return _inside(stack, "jit(shmap_body)")
    is_split = any(size > 1 for size in jaxprs.manual_axes(eqn.params).values())
    return _inside(stack, "shard_map") if is_split else _inside(stack)


def _inside(stack: Stack, *scopes: str) -> Stack:
    return (stack if _dialect().wraps_control_flow else Stack(str(stack))).within(*scopes)


@cache
def _dialect() -> _Dialect:
    """The spelling has changed several times, so ask this JAX to lower an example."""

    def example(x: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(lambda carry, _: (jax.lax.sin(carry), None), x, length=2)
        return jax.lax.cond(x > 0, jax.lax.sin, jax.lax.cos, x)

    with jax.core.eval_context():
        traced = jax.jit(jax.grad(example)).trace(jax.ShapeDtypeStruct((), np.float32))
        text = traced.lower().as_text(debug_info=True)
    return _Dialect(
        root=("jit(main)",) if "/jit(main)/" in text else (),
        closed_call=("closed_call",)
        if "body/closed_call" in text and "jit(main)" not in text
        else (),
        wraps_control_flow="jvp(cond)" in text,
    )
