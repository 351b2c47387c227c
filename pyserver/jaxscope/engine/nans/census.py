"""Which results in a straight run of ops are not finite, and where that may have begun.

Each reduction takes as long to compile as several ops. So a first run counts NaNs and infinities
only where a chain of elementwise ops ends, and a second looks at each op of the few chains whose
counts their operands do not account for.
"""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir.program import (
    OBSERVATION,
    Atom,
    Op,
    Program,
    Var,
    is_inexact,
    is_small,
)
from jaxscope.engine.ir.rewrite import Readings, Rule, rewrite
from jaxscope.engine.ir.runner import Runner, count
from jaxscope.engine.nans import propagation

_KEPT_ARGUMENT_ELEMENTS = 4096
_FIRST_CHAINS = 4


class Contains(enum.IntFlag):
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
    ONE = enum.auto()
    """Just one element that is not finite."""
    NOTHING_FINITE = enum.auto()


Census = dict[Atom, Contains]
"""It leaves out what is finite."""


class Unfused(Rule):
    """Keeps XLA from fusing small ops. Fused, they round differently in each program made of them,
    and each reading compiles the whole chain before it again."""

    def __init__(self, is_fused: bool = False) -> None:
        self._is_fused = is_fused

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if self._is_fused or op.name in propagation.MOVES:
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


class CensusRun:
    def __init__(
        self, piece: Program, arguments: Sequence[Any], runner: Runner, is_fused: bool
    ) -> None:
        self._piece, self._arguments, self._runner, self._is_fused = (
            piece,
            arguments,
            runner,
            is_fused,
        )
        self._counts: dict[Atom, tuple[int, int]] = {}
        if "chains" not in piece.compiled:
            piece.compiled["chains"] = _chains(piece)
        self._chains: dict[Op, list[Op]] = piece.compiled["chains"]

    def count(
        self, tainted: Sequence[Atom], kept: Sequence[bool]
    ) -> tuple[list[Any], dict[Op, Any]]:
        """The first run. It gives the `kept` results, and the functions' small arguments."""
        piece = self._piece
        ends = [var for op in self._chains for var in op.outputs if is_inexact(var.aval)]
        observations = list(filter(is_kept_argument, piece.ops))

        def counting(*arguments: Any) -> Any:
            seen = [op.inputs[0] for op in observations]
            whole = Program(piece.inputs, piece.ops, [*piece.outputs, *ends, *seen])
            outputs, _ = rewrite(whole, arguments, Unfused(self._is_fused), self._runner.mesh)
            values = dict(zip(whole.outputs, outputs))
            results = [values[var] for var, is_kept in zip(piece.outputs, kept) if is_kept]
            return results, ([_count(values[var]) for var in ends], [values[x] for x in seen]), None

        key = "census", tuple(kept), self._is_fused
        results, (counts, seen), _ = self._runner.launch(
            piece.compiled, key, counting, *self._arguments
        )
        self._counts = {var: (int(nans), int(infs)) for var, (nans, infs) in zip(ends, counts)}
        values: dict[Atom, Any] = dict(zip(piece.inputs, self._arguments))
        self._counts |= dict(zip(tainted, self._runner.count([values[x] for x in tainted])))
        return results, dict(zip(observations, seen))

    def census(self, wants_masked: bool, pass_of: Callable[[Op], int]) -> Census:
        """Of what can reach an output, unless it `wants_masked` too. This may take a second run."""
        census = self._judge({})
        live = live_ops(self._piece, census, list(census) if wants_masked else self._piece.outputs)
        # A birth may hide in the very element that was NaN before, as that of `0 / 0` in a
        # derivative does. It matters only where a pass first meets something non-finite.
        met: Counter[int] = Counter()
        ends = []
        for end in filter(live.__contains__, self._chains):
            met[pass_of(end)] += (is_chain := end.name in propagation.ELEMENTWISE)
            if (is_chain and met[pass_of(end)] <= _FIRST_CHAINS) or self._is_suspect(end, census):
                ends.append(end)
        if not (ops := tuple(op for end in ends for op in self._chains[end])):
            return census

        def flagging(*arguments: Any) -> Any:
            rule = _Flagging(set(ops), self._is_fused)
            rewrite(self._piece, arguments, rule, self._runner.mesh)
            return (), rule.flags, rule.meanings

        key = "flags", ops, self._is_fused
        _, flags, meanings = self._runner.launch(
            self._piece.compiled, key, flagging, *self._arguments
        )
        exact: Census = {}
        for (var, meaning), flag in zip(meanings, flags):
            exact[var] = exact.get(var, Contains(0)) | (meaning if flag else Contains(0))
        return self._judge(exact)

    def _judge(self, exact: Census) -> Census:
        census: Census = {x: has for x in self._piece.inputs if (has := self._counted(x))}
        for op in self._piece.ops:
            before = Contains(0)
            for x in op.inputs:
                before |= census.get(x, Contains(0)) & (Contains.NAN | Contains.INF)
            for var in filter(lambda var: is_inexact(var.aval), op.outputs):
                has = exact.get(var, self._counted(var) if var in self._counts else before)
                if var not in exact and op.name not in propagation.ELEMENTWISE:
                    has |= _news(has, before, op)
                if has:
                    census[var] = has | self._extent(var)
        return census

    def _counted(self, atom: Atom) -> Contains:
        nans, infs = self._counts.get(atom, (0, 0))
        return (Contains.NAN if nans else Contains(0)) | (Contains.INF if infs else Contains(0))

    def _extent(self, atom: Atom) -> Contains:
        spoilt = sum(self._counts.get(atom, ()))
        is_whole = spoilt == math.prod(atom.aval.shape)
        return Contains.ONE if spoilt == 1 else Contains.NOTHING_FINITE if is_whole else Contains(0)

    def _is_suspect(self, end: Op, census: Census) -> bool:
        if end.name == "select_n":
            return len(end.inputs) == 3 and all(case in census for case in end.inputs[1:])
        if end.name not in propagation.ELEMENTWISE:
            return False
        # A NaN in an operand is one in the result, so with no more of them none is new.
        size, most = math.prod(end.outputs[0].aval.shape), [0, 0]
        for x in (x for op in self._chains[end] for x in op.inputs):
            while (
                x not in self._counts
                and isinstance(x, Var)
                and x.op
                and x.op.name in propagation.KEEPS_ALL
            ):
                x = x.op.inputs[0]
            copies = size // (math.prod(x.aval.shape) or 1)
            most = [max(n, copies * own) for n, own in zip(most, self._counts.get(x, (0, 0)))]
        nans, infs = self._counts[end.outputs[0]]
        return nans != most[0] or infs not in (0, most[1])


def _news(has: Contains, before: Contains, op: Op) -> Contains:
    """Which elements met is not known, so only a kind that no operand had is taken to be new."""
    news = Contains.NEW_INF if Contains.INF in has and Contains.INF not in before else Contains(0)
    if Contains.NAN in has and Contains.NAN not in before:
        news |= (
            Contains.NAN_FROM_INF
            if before and op.name not in propagation.MOVES
            else Contains.NEW_NAN
        )
    return news


def _chains(piece: Program) -> dict[Op, list[Op]]:
    """By each op whose results are counted, the ops that this speaks for."""
    users: dict[Atom, set[Op | None]] = defaultdict(set, {x: {None} for x in piece.outputs})
    ends: dict[Op | None, Op | None] = {None: None}
    for op in reversed(piece.ops):
        if not any(is_inexact(var.aval) for var in op.outputs):
            continue
        later = {ends[user] if user and _is_link(user) else None for user in users[op.outputs[0]]}
        end = later.pop() if len(later) == 1 and _is_link(op) else None
        ends[op] = end or (None if op.name in propagation.KEEPS_ALL else op)
        for x in op.inputs:
            users[x].add(op)
    chains: dict[Op, list[Op]] = {}
    for op in piece.ops:
        if end := ends.get(op):
            chains.setdefault(end, []).append(op)
    return chains


def _is_link(op: Op) -> bool:
    return op.name in propagation.ELEMENTWISE or op.name in propagation.KEEPS_ALL


_count = jax.jit(count)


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
    has = census.get(op.outputs[0], Contains(0))
    if op.name != "select_n" or not has & (Contains.FIRST_CASE | Contains.SECOND_CASE):
        return op.inputs
    return [
        x
        for x, case in zip(op.inputs[1:], (Contains.FIRST_CASE, Contains.SECOND_CASE))
        if case in has
    ]


class _Flagging(Unfused):
    def __init__(self, ops: set[Op], is_fused: bool) -> None:
        super().__init__(is_fused)
        self._ops = ops
        self.flags: list[Any] = []
        self.meanings: list[tuple[Atom, Contains]] = []

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings:
        if op in self._ops and op.name not in propagation.KEEPS_ALL:
            masks = _masks(op, inputs, y := outputs[0])
            starts, axes = [np.False_] * len(masks), tuple(range(y.ndim))
            self.flags += lax.reduce(list(masks.values()), starts, _either, axes)
            self.meanings += [(op.outputs[0], meaning) for meaning in masks]
        return {}


def _either(first: list[Any], second: list[Any]) -> list[Any]:
    return [lax.bitwise_or(*pair) for pair in zip(first, second)]


def _masks(op: Op, inputs: list[Any], y: Any) -> dict[Contains, Any]:
    nan = jnp.isnan(y)
    inf = jnp.isinf(y) & ~nan if jnp.iscomplexobj(y) else jnp.isinf(y)
    masks = {Contains.NAN: nan, Contains.INF: inf}
    if op.name == "select_n":
        second = jnp.asarray(inputs[0], bool)
        masks |= {
            Contains.FIRST_CASE: (nan | inf) & ~second,
            Contains.SECOND_CASE: (nan | inf) & second,
        }
    else:
        was_finite, had_nan = np.True_, np.False_
        for x in filter(is_inexact, inputs):
            was_finite, had_nan = jnp.isfinite(x) & was_finite, jnp.isnan(x) | had_nan
        masks |= {Contains.NEW_NAN: nan & was_finite, Contains.NEW_INF: inf & was_finite}
        masks[Contains.NAN_FROM_INF] = nan & ~(was_finite | had_nan)
    return masks
