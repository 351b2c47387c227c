"""Name stacks as JAX spells them in HLO's `op_name`, worked out from a jaxpr alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.core
import numpy as np
from jax._src import core, source_info_util

from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.marks import Mark, Scope, Transform


@dataclass(frozen=True)
class Stack:
    closed: str = ""
    """The part that is already text."""
    entries: tuple[Any, ...] = ()
    """The rest, in which a transform still wraps the scope that comes next."""

    def __add__(self, entries: tuple[Any, ...]) -> "Stack":
        return Stack(self.closed, self.entries + entries) if entries else self

    def __str__(self) -> str:
        rest = str(source_info_util.NameStack(self.entries))
        return "/".join(part for part in (self.closed, rest) if part)

    def within(self, *scopes: str) -> "Stack":
        return self + tuple(map(Scope, scopes))


@dataclass(frozen=True)
class _Dialect:
    root: tuple[str, ...]
    scan_body: tuple[str, ...]
    wraps_control_flow: bool
    """`jvp(cond)`, as against `jvp()/cond`."""


def root(name: str) -> Stack:
    return Stack().within(f"jit({name})", *_dialect().root)


def entries_of(eqn: Any) -> tuple[Any, ...]:
    return tuple(e for e in eqn.source_info.name_stack.stack if not isinstance(e, Mark))


def is_under(transform: str, entries: tuple[Any, ...]) -> bool:
    return any(isinstance(e, Transform) and e.name == transform for e in entries)


def bodies(eqn: Any, stack: Stack) -> Iterator[tuple[Any, Stack]]:
    """The jaxprs that running `eqn` runs, each with the stack that its equations start from."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", "pjit"):
        yield params["jaxpr"], stack.within(f"jit({params['name']})")
        return
    if name.startswith(("scatter", "reduce", "select_and", "pallas")):
        # Their jaxprs combine two elements, or are one kernel.
        return
    nested = list(core.jaxprs_in_params(params))
    if not nested:
        return
    if not _dialect().wraps_control_flow:
        stack = Stack(str(stack))
    if name == "scan":
        yield params["jaxpr"], stack.within("while", "body", *_dialect().scan_body)
    elif name == "while":
        yield params["cond_jaxpr"], stack.within("while", "cond")
        yield params["body_jaxpr"], stack.within("while", "body")
    elif name == "cond":
        for index, branch in enumerate(params["branches"]):
            yield branch, stack.within("cond", f"branch_{index}_fun")
    elif name in ("checkpoint", "remat", "remat2"):
        yield params["jaxpr"], stack.within("checkpoint")
    elif name == "xla_pmap":
        yield params["call_jaxpr"], stack.within(f"pmap({params['name']})")
    elif name == "shard_map":
        yield params["jaxpr"], _inside_shard_map(stack, params)
    elif name == "custom_linear_solve":
        yield params["jaxprs"].solve, stack
    elif name == "closed_call":
        yield nested[0], stack.within(*_dialect().scan_body)
    else:
        yield params.get("call_jaxpr", params.get("fun_jaxpr", nested[0])), stack


def _inside_shard_map(stack: Stack, params: dict[str, Any]) -> Stack:
    if _dialect().root:
        return stack.within("jit(shmap_body)")
    is_split = any(size > 1 for size in jaxprs.manual_axes(params).values())
    return stack.within("shard_map") if is_split else stack


@cache
def _dialect() -> _Dialect:
    """The spelling has changed several times, so ask this JAX to lower an example."""

    def example(x: Any) -> Any:
        x, _ = jax.lax.scan(lambda carry, _: (jax.lax.sin(carry), None), x, length=2)
        return jax.lax.cond(x > 0, jax.lax.sin, jax.lax.cos, x)

    with jax.core.eval_context():
        traced = jax.jit(jax.grad(example)).trace(jax.ShapeDtypeStruct((), np.float32))
        text = traced.lower().as_text(debug_info=True)
    return _Dialect(
        root=("jit(main)",) if "/jit(main)/" in text else (),
        scan_body=("closed_call",)
        if "body/closed_call" in text and "jit(main)" not in text
        else (),
        wraps_control_flow="jvp(cond)" in text,
    )
