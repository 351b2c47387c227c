"""Reading and rebuilding jaxprs, whose classes and parameters change between JAX versions."""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax._src import config, core, source_info_util, tree_util
from jax._src.state import discharge

from jaxscope.engine.jax_internals.core import (
    Atom,
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Params,
    Primitive,
)

Literal = core.Literal
_ClosedJaxpr: Any = ClosedJaxpr


def is_jaxpr(value: object) -> TypeGuard[Jaxpr]:
    return isinstance(value, Jaxpr | _ClosedJaxpr)


def holds_jaxpr(eqn: JaxprEqn) -> bool:
    return any(True for _ in core.jaxprs_in_params(eqn.params))


def opened(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """The jaxpr proper, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_body(
    jaxpr: Jaxpr,
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom],
    debug_info: DebugInfo | None = None,
) -> Jaxpr:
    body, consts = opened(jaxpr)
    rebuilt = body.replace(eqns=eqns, outvars=outvars, debug_info=debug_info or body.debug_info)
    return rebuilt if body is jaxpr else _ClosedJaxpr(rebuilt, consts)


def twin(jaxpr: Jaxpr) -> Jaxpr:
    """An equal jaxpr. JAX's caches are keyed weakly on the original, which we must let die."""
    return copy.copy(jaxpr)


def nested(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Every jaxpr among its parameters, without its constants, whether or not it is run."""
    return core.jaxprs_in_params(eqn.params)


def in_params(params: Params) -> Iterator[Jaxpr]:
    return core.jaxprs_in_params(params)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """It must be an array."""
    return getattr(atom.aval, "shape")  # noqa: B009


def walk(jaxpr: Jaxpr, skip: str = "") -> Iterator[Any]:
    """Every equation, but for those inside the primitive `skip`. A shared jaxpr comes once."""
    pending, seen = [opened(jaxpr)[0]], set()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in core.jaxprs_in_params(eqn.params) if eqn.primitive.name != skip else ():
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def constants(jaxpr: Jaxpr) -> Iterator[Any]:
    yield from opened(jaxpr)[1]
    for eqn in walk(jaxpr):
        for value in eqn.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if is_jaxpr(inner):
                    yield from opened(inner)[1]


def unwrapped(constant: Any) -> Any:
    """Some versions of JAX wrap a NumPy array that they have given a type."""
    is_wrapped = type(constant).__name__ in ("TypedNdArray", "LiteralArray")
    return constant.val if is_wrapped else constant


def bind(primitive: Primitive, arguments: Sequence[Any], params: Params) -> list[Any]:
    prepared = primitive.get_bind_params(params)
    functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
    result = primitive.bind(*functions, *arguments, **keywords)
    return list(result) if primitive.multiple_results else [result]


def random_stream(eqn_context: Any) -> contextlib.AbstractContextManager[object]:
    """The one setting of an equation's context that changes its result."""
    partitionable = getattr(eqn_context, "threefry_partitionable", None)
    if hasattr(eqn_context, "configs"):
        settings = zip(getattr(config, "jaxpr_eqn_ctx_names")(), eqn_context.configs)  # noqa: B009
        partitionable = next((v for name, v in settings if "threefry_partitionable" in name), None)
    if not isinstance(partitionable, bool):
        return contextlib.nullcontext()
    return jax.threefry_partitionable(partitionable)


def scan_arity(params: Params) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def solve_of(params: Params, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr that a `custom_linear_solve` runs, and its operands."""
    lengths = params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own = operands[start : start + lengths.solve]
    return params["jaxprs"].solve, [*own, *operands[sum(lengths) :]]


def manual_axes(params: Params) -> dict[Hashable, int]:
    """The mesh axes that a `shard_map` splits, with their sizes."""
    chosen = params.get("newly_manual_axes", params.get("manual_axes"))
    return {name: size for name, size in params["mesh"].shape.items() if name in chosen}


def is_fully_manual(params: Params) -> bool:
    """Whether it is a `shard_map` that splits every axis of its mesh."""
    return "mesh" in params and len(manual_axes(params)) == len(params["mesh"].shape)


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """The same computation with values in place of the mutable arrays that it makes."""
    makes_refs = any(getattr(eqn.primitive, "ref_primitive", False) for eqn in walk(jaxpr))
    return discharged(jaxpr) if makes_refs else jaxpr


def discharged(jaxpr: Jaxpr) -> Jaxpr:
    discharge_state: Any = discharge.discharge_state
    with source_info_util.reset_name_stack():
        if jax.__version_info__ >= (0, 10):
            return discharge_state(jaxpr)
        return _ClosedJaxpr(*discharge_state(*opened(jaxpr)))


def buffers(tree: object) -> list[Any]:
    """A pytree's leaves as the dispatcher sees them: a PRNG key is its integers."""
    return tree_util.dispatch_registry.flatten(tree)[0]


def as_argument(buffer: Any, aval: Any) -> Any:
    """Undo `buffers` for one leaf."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) and buffer.dtype != aval.dtype:
        return jax.random.wrap_key_data(buffer, impl=aval.dtype._impl)
    return buffer
