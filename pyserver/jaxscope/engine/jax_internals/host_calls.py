"""Operations for a program that is about to be lowered: a call to the host, if a test passes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, config, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client  # pyright: ignore[reportPrivateImportUsage]
from jax._src.lib.mlir import ir  # pyright: ignore[reportPrivateImportUsage]
from jax._src.lib.mlir.dialects import hlo
from jax.typing import DTypeLike

from jaxscope.engine.jax_internals.core import AbstractValue, Params, Primitive, ShapedArray
from jaxscope.engine.jax_internals.effect_primitives import debug_effect

_mlir: Any = mlir
_hlo: Any = hlo

compute_p = Primitive("jaxscope_compute")
"""Book-keeping in `jnp`, whatever mesh is in force: `function` gives results of these `types`."""
compute_p.multiple_results = True
compute_p.def_abstract_eval(lambda *_, function, types: list(types))

host_p = Primitive("jaxscope_host")
"""Takes a state and other operands to a new state, by a `HostCall`."""
host_p.def_effectful_abstract_eval(lambda state, *_, call: (state, {debug_effect(call.ordered)}))


@dataclasses.dataclass(frozen=True, eq=False)
class HostCall:
    run: Callable[[int | None, Sequence[np.ndarray]], np.ndarray]
    """From the partition and the operands, the state first."""
    ordered: bool = False
    gate: Callable[..., jax.Array] | None = None
    """Whether to call at all, from the first `gate_arity` operands."""
    gate_arity: int = 0


def plain_type(shape: Sequence[int], dtype: DTypeLike) -> ShapedArray:
    return ShapedArray(tuple(shape), np.dtype(dtype))


def _compute(
    ctx: Any, *values: Any, function: Callable[..., Any], types: Sequence[AbstractValue]
) -> Any:
    avals = [plain_type(aval.shape, aval.dtype) for aval in ctx.avals_in[: len(values)]]
    inner = ctx.replace(
        primitive=None,
        avals_in=avals,
        avals_out=list(types),
        tokens_in=_mlir.TokenSet(),
        tokens_out=None,
    )
    return _mlir.lower_fun(function, multiple_results=True)(inner, *values)


def _host(ctx: Any, state: Any, *values: Any, call: HostCall) -> list[Any]:
    if call.gate is None:
        return [_call_host(ctx, call, [state, *values])]
    gate, types = call.gate, [plain_type((), bool)]
    tests = [state, *values][: call.gate_arity]
    [passes] = _compute(ctx, *tests, function=lambda *x: [gate(*x)], types=types)
    choice = _hlo.IfOp([state.type], passes[0] if isinstance(passes, Sequence) else passes)
    with ir.InsertionPoint(choice.true_branch.blocks.append()):
        _hlo.return_([_call_host(ctx, call, [state, *values])])
    with ir.InsertionPoint(choice.false_branch.blocks.append()):
        _hlo.return_([state])
    return list(choice.results)


def _call_host(ctx: Any, call: HostCall, values: list[Any]) -> Any:
    axes = ctx.module_context.axis_context
    avals = list(ctx.avals_in)
    partition = _partition(axes)
    if getattr(axes, "num_devices", 1) > 1 and not config.use_shardy_partitioner.value:
        # The old partitioner logs an error for each sharded operand that it has to gather itself.
        whole = xla_client.HloSharding.replicate().to_proto()
        values = [_mlir.wrap_with_sharding_op(ctx, *pair, whole) for pair in zip(values, avals)]
    if partition is not None:
        values, avals = [*values, partition], [*avals, plain_type((), np.uint32)]

    def run(*arrays: Any) -> tuple[np.ndarray]:
        if partition is None:
            return (call.run(None, arrays),)
        return (call.run(int(arrays[-1]), arrays[:-1]),)

    effect = debug_effect(call.ordered)
    results, token, _ = callback.emit_python_callback(
        ctx.replace(avals_in=avals),
        run,
        ctx.tokens_in.get(effect) if call.ordered else None,
        values,
        avals,
        ctx.avals_out,
        has_side_effect=True,
        **_token_option(call.ordered),
        sharding=callback._callback_op_sharding(axes, None, ctx.avals_out),
    )
    if call.ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(_mlir.TokenSet({effect: token})))
    return results[0]


def _token_option(ordered: bool) -> dict[str, bool]:
    code = callback.emit_python_callback.__code__
    return {"returns_token": ordered} if "returns_token" in code.co_varnames else {}


def _partition(axes: object) -> object | None:
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return _hlo.partition_id()
    return _hlo.replica_id() if type(axes).__name__ == "ReplicaAxisContext" else None


Report = Callable[[int | None, Sequence[np.ndarray]], None]
"""It is given the partition and the operands."""


def lower_to_call(primitive: Primitive, report_of: Callable[[Params], Report | None]) -> None:
    """Have an `EffectPrimitive` call the host, if it can, and if there is something to report."""

    def lower(ctx: Any, *values: object, **params: Any) -> list[object]:
        ordered = params["ordered"]
        report = report_of(params) if _can_call_host(ctx.module_context) else None
        if report is None:
            if ordered:
                ctx.set_tokens_out(ctx.tokens_in)
            return []

        def run(partition: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
            report(partition, arrays[1:])
            return arrays[0]

        state = plain_type((1,), np.int8)
        inner = ctx.replace(avals_in=[state, *ctx.avals_in], avals_out=[state])
        _call_host(inner, HostCall(run, ordered), [_mlir.ir_constant(np.ones(1, np.int8)), *values])
        if ordered:
            ctx.set_tokens_out(inner.tokens_out)
        return []

    _register(primitive, lower)


def _can_call_host(module: mlir.ModuleContext) -> bool:
    axes = module.axis_context
    is_partly_manual = isinstance(axes, sharding_impls.SPMDAxisContext) and (
        set(axes.manual_axes) != set(axes.mesh.axis_names)
    )
    return not (is_partly_manual or module.lowering_parameters.for_export)


def _register(primitive: Primitive, rule: Callable[..., object]) -> None:
    # A cached rule is lowered apart from its module, and would share one callback among its uses.
    has_cache = "cacheable" in _mlir.register_lowering.__code__.co_varnames
    _mlir.register_lowering(primitive, rule, **({"cacheable": False} if has_cache else {}))


_register(compute_p, _compute)
_register(host_p, _host)
