"""Making a held call again, for its results or only for their counts of NaNs and infinities."""

import contextlib
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import (
    CannotExamine,
    Const,
    Op,
    Program,
    is_inexact,
    is_key,
    is_small,
)
from jaxscope.engine.ir.runner import Runner, count, place, shard_bytes
from jaxscope.engine.jax_internals import isolation, jaxprs
from jaxscope.engine.jax_internals.core import AbstractValue
from jaxscope.engine.watch.arrays import HostShards, copy_on_device, to_host
from jaxscope.engine.watch.jaxpr_facts import type_of
from jaxscope.engine.watch.records import Call, Function, Slot, Value

Counts = list[tuple[int, int]]


def precision_of(function: Function) -> contextlib.AbstractContextManager[object]:
    """The program may have switched `jax_enable_x64` since the call."""
    return isolation.double_precision(function.is_double_precision)


def typed(value: Value, aval: AbstractValue) -> Value:
    """A held argument as the jaxpr takes it."""
    if not isinstance(value, jax.Array | HostShards):
        value = np.asarray(value) if is_key(aval) else np.asarray(value, type_of(aval)[1])
    return value if type(value) is HostShards else jaxprs.as_argument(value, aval)


def off_device(value: Value, aval: AbstractValue) -> Value:
    if (host := to_host(jaxprs.buffers(value)[0])) is None:
        raise CannotExamine("an argument was donated before it could be copied")
    return typed(host, aval)


def off_devices(call: Call, values: Sequence[Value]) -> list[Value]:
    with precision_of(call.function):
        return [off_device(*pair) for pair in zip(values, call.function.in_avals)]


def sharding_for(call: Call, position: int, runner: Runner) -> jax.sharding.Sharding:
    shardings = call.executable.shardings
    return runner.sharding_like(shardings[position] if position < len(shardings) else None)


def bytes_to_place(call: Call, values: Sequence[Value], runner: Runner) -> int:
    hosts = ((i, x) for i, x in enumerate(values) if not isinstance(x, jax.Array))
    return sum(shard_bytes(x, sharding_for(call, position, runner)) for position, x in hosts)


def on_device(
    call: Call, position: int, value: Value, runner: Runner, is_copy: bool = False
) -> Value:
    """An argument where the program had it. On the CPU, only a copy has memory of its own."""
    aval, (buffer,) = call.function.in_avals[position], jaxprs.buffers(value)
    if type(buffer) is HostShards:
        return jaxprs.as_argument(buffer.on_device(), aval)
    if runner.mesh is None and is_small(buffer) and not is_copy:
        return value if not call.executable.is_spread else off_device(value, aval)
    if isinstance(buffer, jax.Array) and (runner.mesh or not call.executable.is_spread):
        return value
    sharding = sharding_for(call, position, runner)
    return jaxprs.as_argument(place(to_host(buffer), sharding, is_copy), aval)


def placed(call: Call, values: Sequence[Value], runner: Runner) -> list[Value]:
    runner.permit(bytes_to_place(call, values, runner))
    return [on_device(call, position, x, runner) for position, x in enumerate(values)]


def move_to_devices(call: Call, runner: Runner) -> None:
    """For good, and an array at a time, so that the snapshot is never there twice."""
    slots = {
        i: x
        for i, x in enumerate(call.inputs)
        if type(x) is Slot and not is_small(call.function.in_avals[i])
    }
    slots = {i: slot for i, slot in slots.items() if isinstance(slot.value, np.ndarray)}
    runner.permit(
        sum(shard_bytes(slot.value, sharding_for(call, i, runner)) for i, slot in slots.items())
    )
    for position, slot in slots.items():
        sharding = sharding_for(call, position, runner)
        slot.value = jax.block_until_ready(place(slot.value, sharding))


def results(call: Call, values: Sequence[Value], runner: Runner, spare: set[int]) -> list[Value]:
    """None for each that needs a callback. The arguments at `spare` positions may be destroyed."""
    executable, function = call.executable, call.function
    if executable.rerun is None or (executable.is_spread and not runner.mesh):
        return _rewritten(function.program, values, runner, spare.intersection(function.donated))
    copied = [position for position in function.donated if position not in spare]
    size = sum(
        shard_bytes(jaxprs.buffers(values[i])[0], sharding_for(call, i, runner)) for i in copied
    )
    runner.permit(size + executable.scratch_bytes, function.name)
    arguments = list(values)
    for position in copied:
        (buffer,) = jaxprs.buffers(values[position])
        copy = copy_on_device([buffer])[0] if isinstance(buffer, jax.Array) else buffer.copy()
        arguments[position] = jaxprs.as_argument(copy, function.in_avals[position])
    return jax.block_until_ready(list(executable.rerun(*arguments)))


def counts(
    call: Call, values: Sequence[Value], runner: Runner, markers: frozenset[Op] | None = None
) -> Counts | None:
    """With no memory for the results. None if a callback is needed.

    With `markers`, it is a trial in which those ops are given 1 for each NaN in their constants.
    """
    program = call.function.program
    if program.always_calls_back:
        return None

    def counting(*arguments: jax.Array) -> tuple[object, object, None]:
        rule = None if markers is None else _WithoutMarkers(markers)
        outputs, has_called_back = rewrite.evaluate_checked(program, arguments, runner.mesh, rule)
        found = [count(jnp.asarray(y)) if is_inexact(y) else [0, 0] for y in outputs]
        return (), (jnp.array(found), has_called_back), None

    key = "counts", markers
    found, has_called_back = runner.launch(program.compiled, key, counting, *values)[1]
    return None if has_called_back else [(int(nans), int(infs)) for nans, infs in found]


class _WithoutMarkers(rewrite.NotingCallbacks):
    max_iterations = rewrite.TRIAL_ITERATIONS

    def __init__(self, markers: frozenset[Op]) -> None:
        self._markers = markers

    def operands(self, op: Op, inputs: list[jax.Array]) -> list[jax.Array]:
        if op not in self._markers:
            return inputs
        return [
            jnp.where(jnp.isnan(x), 1, x) if type(atom) is Const and is_inexact(atom.aval) else x
            for atom, x in zip(op.inputs, inputs)
        ]


def without_nans(value: Value, runner: Runner, cache: dict[Hashable, object]) -> Value:
    if not isinstance(value, jax.Array):
        return np.where(np.isnan(value), 1, value).astype(value.dtype)
    key = "without NaNs", value.shape, value.dtype, value.sharding
    return runner.launch(cache, key, lambda x: (jnp.where(jnp.isnan(x), 1, x), (), None), value)[0]


def _rewritten(
    program: Program, values: Sequence[Value], runner: Runner, spare: set[int]
) -> list[Value]:
    known = program.without_callbacks()

    def running(*arguments: jax.Array) -> tuple[object, object, None]:
        return (*rewrite.evaluate_checked(known, arguments, runner.mesh), None)

    donated = sorted(position for position in spare if not is_small(values[position]))
    outputs, has_called_back, _ = runner.launch(
        program.compiled, ("results", *donated), running, *values, donated=donated
    )
    found = {} if has_called_back else dict(zip(known.outputs, outputs))
    return [found.get(atom) for atom in program.outputs]
