"""The operations that a stop becomes in XLA: a test, and a call to the host if it passes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax._src import callback, config, core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client  # pyright: ignore[reportPrivateImportUsage]
from jax._src.lib.mlir import ir  # pyright: ignore[reportPrivateImportUsage]
from jax._src.lib.mlir.dialects import hlo

from jaxscope.engine.stops.stop_primitive import Guard, Role, Route, Visit, Wish, effect_of, stop_p

_mlir: Any = mlir
_hlo: Any = hlo

compute_p: Any = core.Primitive("jaxscope_compute")
"""Book-keeping in `jnp`, whatever mesh is in force: `function` gives results of these `types`."""
compute_p.multiple_results = True
compute_p.def_abstract_eval(lambda *_, function, types: list(types))

host_p: Any = core.Primitive("jaxscope_host")
"""Takes the wishes and other operands to new wishes, by a `HostCall`."""
host_p.def_effectful_abstract_eval(lambda wishes, *_, call: (wishes, {effect_of(call.ordered)}))


@dataclasses.dataclass(frozen=True, eq=False)
class HostCall:
    run: Callable[[int | None, Sequence[np.ndarray]], np.ndarray]
    """From the partition and the operands, the wishes first."""
    ordered: bool = False
    gate: Callable[..., Any] | None = None
    """Whether to call at all, from the first `gate_arity` operands."""
    gate_arity: int = 0


def plain_type(shape: Sequence[int], dtype: Any) -> Any:
    return core.ShapedArray(tuple(shape), np.dtype(dtype))


def gate_of(slot: int, has_condition: bool) -> Callable[..., Any]:
    """Lanes are tested together here, and one by one on the host."""

    def gate(wishes: Any, *tests: Any) -> Any:
        passes = wishes[slot] != np.int8(Wish.NEVER)
        if has_condition:
            *tests, condition = tests  # type: ignore
            passes &= (wishes[slot] == np.int8(Wish.ALWAYS)) | jnp.any(condition)
        for mask in tests:
            passes &= jnp.any(mask)
        return passes

    return gate


def _compute(ctx: Any, *values: Any, function: Callable[..., Any], types: Sequence[Any]) -> Any:
    avals = [plain_type(aval.shape, aval.dtype) for aval in ctx.avals_in[: len(values)]]
    inner = ctx.replace(
        primitive=None,
        avals_in=avals,
        avals_out=list(types),
        tokens_in=_mlir.TokenSet(),
        tokens_out=None,
    )
    return _mlir.lower_fun(function, multiple_results=True)(inner, *values)


def _host(ctx: Any, wishes: Any, *values: Any, call: HostCall) -> list[Any]:
    if call.gate is None:
        return [_call_host(ctx, call, [wishes, *values])]
    gate, types = call.gate, [plain_type((), bool)]
    tests = [wishes, *values][: call.gate_arity]
    [passes] = _compute(ctx, *tests, function=lambda *x: [gate(*x)], types=types)
    choice = _hlo.IfOp([wishes.type], passes[0] if isinstance(passes, Sequence) else passes)
    with ir.InsertionPoint(choice.true_branch.blocks.append()):
        _hlo.return_([_call_host(ctx, call, [wishes, *values])])
    with ir.InsertionPoint(choice.false_branch.blocks.append()):
        _hlo.return_([wishes])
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

    effect = effect_of(call.ordered)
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


def _token_option(ordered: bool) -> dict[str, Any]:
    code = callback.emit_python_callback.__code__
    return {"returns_token": ordered} if "returns_token" in code.co_varnames else {}


def _partition(axes: Any) -> Any | None:
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return _hlo.partition_id()
    return _hlo.replica_id() if type(axes).__name__ == "ReplicaAxisContext" else None


def _lower_unrouted(
    ctx: Any, *values: Any, point: Any, role: Role, lanes: Any, ordered: bool
) -> list[Any]:
    """A stop that `stop_routing` did not reach knows neither its callers nor its iteration."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    route = Route(point, lanes, (), ())
    is_partly_manual = isinstance(axes, sharding_impls.SPMDAxisContext) and (
        set(axes.manual_axes) != set(axes.mesh.axis_names)
    )
    cannot_call = is_partly_manual or module.lowering_parameters.for_export
    is_stop = role is Role.STOP and not issubclass(type(point), Guard)
    if cannot_call or not is_stop or point.wish(route, None) is Wish.NEVER:
        if ordered:
            ctx.set_tokens_out(ctx.tokens_in)
        return []

    def run(partition: int | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
        point.reach(Visit(route, arrays[1:], (), (), partition, calls=()))
        return arrays[0]

    wishes = plain_type((1,), np.int8)
    inner = ctx.replace(avals_in=[wishes, *ctx.avals_in], avals_out=[wishes])
    _call_host(inner, HostCall(run, ordered), [_mlir.ir_constant(np.ones(1, np.int8)), *values])
    if ordered:
        ctx.set_tokens_out(inner.tokens_out)
    return []


def _register(primitive: Any, rule: Any) -> None:
    # A cached rule is lowered apart from its module, and would share one callback among its uses.
    has_cache = "cacheable" in _mlir.register_lowering.__code__.co_varnames
    _mlir.register_lowering(primitive, rule, **({"cacheable": False} if has_cache else {}))


_register(compute_p, _compute)
_register(host_p, _host)
_register(stop_p, _lower_unrouted)
