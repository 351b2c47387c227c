"""Which results in a straight run of ops are not finite, and where that may have begun."""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir.program import (
    OBSERVATION,
    Atom,
    Op,
    Program,
    is_inexact,
    is_small,
)
from jaxscope.engine.ir.rewrite import Readings, Rule, rewrite
from jaxscope.engine.ir.running import Runner
from jaxscope.engine.nans import flow

_KEPT_ARGUMENT_ELEMENTS = 4096


class Has(enum.IntFlag):
    """What an array has."""

    NAN = enum.auto()
    INF = enum.auto()
    NEW_NAN = enum.auto()
    """From operands that were finite."""
    NEW_INF = enum.auto()
    NAN_FROM_INF = enum.auto()
    FIRST_CASE = enum.auto()
    """A `select_n` of two cases chose a non-finite element from the first."""
    SECOND_CASE = enum.auto()


Census = dict[Atom, Has]
"""It leaves out what is finite."""


class Unfused(Rule):
    """Keeps XLA from fusing small ops. Fused, they round differently in each program made of them,
    and each reading compiles the whole chain before it again."""

    def __init__(self, is_fused: bool = False) -> None:
        self._is_fused = is_fused

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if self._is_fused or op.name in flow.MOVES:
            return outputs
        return [
            lax.optimization_barrier(y) if is_inexact(y) and is_small(y) else y for y in outputs
        ]


def is_kept_argument(op: Op) -> bool:
    """Whether it observes a function's argument that a finding may spell out."""
    if op.name != OBSERVATION or op.params["is_gradient"]:
        return False
    is_parameter = op.params["tap"].binding.variable.site.role == "parameter"
    return is_parameter and np.prod(op.inputs[0].aval.shape) <= _KEPT_ARGUMENT_ELEMENTS


def take(
    piece: Program,
    arguments: Sequence[Any],
    given: Census,
    runner: Runner,
    kept: Sequence[bool],
    is_fused: bool,
) -> tuple[list[Any], Census, dict[Op, Any]]:
    """The results that are `kept`, the census, and the functions' small arguments."""

    def counting(*values: Any) -> Any:
        rule = _Counting(piece, is_fused)
        outputs, readings = rewrite(piece, values, rule, runner.mesh)
        results = [y for y, is_kept in zip(outputs, kept) if is_kept]
        flags = jnp.concatenate([jnp.zeros(0, bool), *(jnp.stack(f) for f in rule.flags)])
        return results, (flags, readings), rule.meanings

    key = "census", tuple(kept), is_fused
    results, (flags, seen), meanings = runner.launch(piece.compiled, key, counting, *arguments)
    measured: Census = {}
    for (var, meaning), flag in zip(meanings, flags):
        measured[var] = measured.get(var, Has(0)) | (meaning if flag else Has(0))
    census = dict(given)
    for op in piece.ops:
        for var in filter(lambda var: is_inexact(var.aval), op.outputs):
            if has := _judge(op, measured.get(var), [census.get(x, Has(0)) for x in op.inputs]):
                census[var] = has
    return results, census, {piece.ops[position]: value for position, value in seen.items()}


def _judge(op: Op, measured: Has | None, operands: list[Has]) -> Has:
    before = Has(0)
    for has in operands:
        before |= has & (Has.NAN | Has.INF)
    if measured is None:
        return before
    if op.name in flow.ELEMENTWISE:
        return measured
    # Which elements met is not known, so only a kind that no operand had is taken to be new.
    if Has.NAN in measured and Has.NAN not in before:
        measured |= Has.NAN_FROM_INF if before and op.name not in flow.MOVES else Has.NEW_NAN
    if Has.INF in measured and Has.INF not in before:
        measured |= Has.NEW_INF
    return measured


def live_ops(piece: Program, census: Census, wanted: Sequence[Atom]) -> set[Op]:
    """Those through which something non-finite can reach what is `wanted`."""
    atoms, live = {atom for atom in wanted if atom in census}, set()
    for op in reversed(piece.ops):
        if not atoms.isdisjoint(op.outputs):
            live.add(op)
            atoms.update(atom for atom in sources(op, census) if atom in census)
    return live


def sources(op: Op, census: Census) -> list[Atom]:
    """The operands from which its results may have taken something non-finite."""
    has = census.get(op.outputs[0], Has(0))
    if op.name != "select_n" or not has & (Has.FIRST_CASE | Has.SECOND_CASE):
        return op.inputs
    return [x for x, case in zip(op.inputs[1:], (Has.FIRST_CASE, Has.SECOND_CASE)) if case in has]


class _Counting(Unfused):
    def __init__(self, piece: Program, is_fused: bool) -> None:
        super().__init__(is_fused)
        self._positions = {op: position for position, op in enumerate(piece.ops)}
        self.flags: list[Any] = []
        self.meanings: list[tuple[Atom, Has]] = []

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings:
        if is_kept_argument(op):
            return {self._positions[op]: inputs[0]}
        for var, y in zip(op.outputs, outputs) if op.name not in flow.KEEPS_ALL else ():
            if is_inexact(y):
                masks = _masks(op, inputs, y)
                either = lambda a, b: [p | q for p, q in zip(a, b)]  # noqa: E731
                starts, axes = [np.False_] * len(masks), tuple(range(y.ndim))
                self.flags.append(lax.reduce(list(masks.values()), starts, either, axes))
                self.meanings += [(var, meaning) for meaning in masks]
        return {}


def _masks(op: Op, inputs: list[Any], y: Any) -> dict[Has, Any]:
    nan = jnp.isnan(y)
    inf = jnp.isinf(y) & ~nan if jnp.iscomplexobj(y) else jnp.isinf(y)
    masks = {Has.NAN: nan, Has.INF: inf}
    if op.name == "select_n" and len(inputs) == 3:
        second = jnp.asarray(inputs[0], bool)
        masks |= {Has.FIRST_CASE: (nan | inf) & ~second, Has.SECOND_CASE: (nan | inf) & second}
    elif op.name in flow.ELEMENTWISE:
        was_finite, had_nan = np.True_, np.False_
        for x in filter(is_inexact, inputs):
            was_finite, had_nan = jnp.isfinite(x) & was_finite, jnp.isnan(x) | had_nan
        masks |= {Has.NEW_NAN: nan & was_finite, Has.NEW_INF: inf & was_finite}
        masks[Has.NAN_FROM_INF] = nan & ~(was_finite | had_nan)
    return masks
