"""Where a gradient that is exactly zero became so: the last op that was still given one."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import Flow, maker
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import Atom, Op, Program, is_inexact
from jaxscope.engine.ir.runner import Runner


def is_gate(op: Op) -> bool:
    """Whether it lets a cotangent through only where some test holds, as `relu` and `clip` do."""
    derivative_of = phase_of(op.place.full_stack, op.name).derivative_of
    return op.name == "select_n" or derivative_of in ("max", "min", "clamp")


def find(
    program: Program,
    gradients: Sequence[Op],
    loop: Op | None,
    since: int,
    arguments: Sequence[Any],
    runner: Runner,
) -> list[dict[Op, Atom]]:
    """For each of these observations, the ops that are given a cotangent, which is named, and give
    zeros. If the steps are the iterations of `loop`, that holds of all from `since` on."""
    flow, within = Flow.of(program), [loop] if loop else []
    ends = [x for op in gradients for x in op.inputs]
    on_the_way = flow.backward(ends, lambda op, _: _is_backward(op), within)
    ops = tuple(dict.fromkeys(op for op in map(maker, on_the_way) if op and _is_backward(op)))
    runnable = program.without_callbacks()

    def measuring(since: Any, *values: Any) -> Any:
        rule = _NonZero(ops, loop, since)
        return (), rewrite.rewrite(runnable, values, rule, runner.mesh)[1], None

    key, start = (_NonZero, ops), np.int32(since)
    found = runner.launch(
        program.compiled, key, measuring, start, *arguments, is_brief=program.is_brief
    )[1]
    live = {ops[key] for key, is_live in found.items() if is_live}
    dead = set(ops) - live

    def is_live(atom: Atom) -> bool:
        return not live.isdisjoint(map(maker, flow.backward([atom], lambda *_: False, within)))

    def stops(gradient: Op) -> dict[Op, Atom]:
        zeros = map(maker, flow.backward(gradient.inputs, lambda op, _: op in dead, within))
        return {op: x for op in zeros if op and op in dead for x in op.inputs if is_live(x)}

    return list(map(stops, gradients))


def _is_backward(op: Op) -> bool:
    has_floats = not op.bodies and any(is_inexact(y.aval) for y in op.outputs)
    return has_floats and phase_of(op.place.full_stack, op.name).pass_ == "backward"


class _NonZero(rewrite.Rule):
    def __init__(self, ops: Sequence[Op], loop: Op | None, since: Any) -> None:
        self._keys = {op: key for key, op in enumerate(ops)}
        self._loop, self._since, self._counts = loop, since, True

    def keys(self, program: Program) -> list[int]:
        return [self._keys[op] for op in program.walk() if op in self._keys]

    def counts(self, loop: Op) -> bool:
        return loop is self._loop

    def begin_iteration(self, loop: Op, number: jax.Array) -> None:
        self._counts = number >= self._since

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if op not in self._keys:
            return {}
        flags = (jnp.any(y != 0) for y in outputs if is_inexact(y))
        return {self._keys[op]: reduce(jnp.logical_or, flags) & self._counts}

    def blank(self, key: int) -> Any:
        return jnp.array(False)

    def merge(self, first: Any, second: Any) -> Any:
        return first | second
