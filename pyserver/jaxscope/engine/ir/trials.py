"""Whether what an op did matters: run the call again with that altered, and compare the results."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.program import Op, Program, is_float, is_key, is_small, shape_dtype
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.ir.structure import Loop

_ROUNDINGS, _MAX_TOLERANCE = 100, 0.03


class Alteration(Protocol):
    """Both methods are traced."""

    @property
    def least_change(self) -> float | None:
        """The share by which a result must move, beyond a few roundings. None if any bit counts."""
        ...

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        """A few numbers. The first is 0 if nothing happened."""
        ...

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        """Other results where something happened, unless `shift` is 0."""
        ...


class Hit(NamedTuple):
    """The first time in a call that something happened at an op."""

    facts: list[Any]
    iterations: tuple[int, ...]


class Trial:
    def __init__(
        self,
        program: Program,
        ops: Sequence[Op],
        alteration: Alteration,
        arguments: Sequence[Any],
        runner: Runner,
    ) -> None:
        self._program, self._ops, self._alteration = program, tuple(ops), alteration
        self._arguments, self._runner = arguments, runner
        self._runnable = program.without_callbacks()
        self._usual, found = self._run((), 0)
        self._is_steady: list[bool] | None = None
        self.hits = {
            ops[key]: Hit([x.item() for x in facts], tuple(map(int, iterations)))
            for key, (facts, iterations) in sorted(found.items())
            if facts[0]
        }

    @property
    def has_unknown_results(self) -> bool:
        """They go to the host, or depend on it, and it is not run again."""
        return len(self._runnable.outputs) < len(self._program.outputs) or not self._program.outputs

    def matter(self, ops: Collection[Op], shifts: Sequence[int]) -> bool:
        # Some kernels add in no fixed order.
        self._is_steady = self._is_steady or [not each for each in self._changes((), 0)]
        return any(np.any(np.logical_and(self._is_steady, self._changes(ops, s))) for s in shifts)

    def _changes(self, ops: Collection[Op], shift: int) -> list[bool]:
        outputs = zip(self._runnable.outputs, self._usual, self._run(ops, shift)[0])
        least = self._alteration.least_change or 0
        return [_differ(atom.aval.dtype, least, *pair) for atom, *pair in outputs]

    def _run(self, ops: Collection[Op], shift: int) -> tuple[list[np.ndarray], dict[int, Any]]:
        digest = _checksum if self._alteration.least_change is None else _sketch

        def altering(shifts: Any, *values: Any) -> Any:
            rule = _Altering(Flow.of(self._program), self._ops, self._alteration, shifts)
            outputs, hits = rewrite.rewrite(self._runnable, values, rule, self._runner.mesh)
            return (), ([digest(jnp.asarray(y)) for y in outputs], hits), None

        shifts = np.array([shift * (op in ops) for op in self._ops], np.int32)
        key, is_brief = (Trial, type(self._alteration), self._ops), self._program.is_brief
        return self._runner.launch(
            self._program.compiled, key, altering, shifts, *self._arguments, is_brief=is_brief
        )[1]


class _Altering(rewrite.Clocked):
    max_iterations = rewrite.TRIAL_ITERATIONS

    def __init__(self, flow: Flow, ops: Sequence[Op], alteration: Alteration, shifts: Any) -> None:
        self._ops, self._alteration, self._shifts = ops, alteration, shifts
        self._loops = {
            op: [each for each in flow.around[op] if isinstance(each.structure, Loop)] for op in ops
        }
        super().__init__(ops, itertools.chain(*self._loops.values()))

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if op not in self._keys:
            return outputs
        return self._alteration.altered(op, inputs, outputs, self._shifts[self._keys[op]])

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if op not in self._keys:
            return {}
        numbers = [jnp.int32(self._numbers[loop]) for loop in self._loops[op]]
        return {self._keys[op]: (self._alteration.facts(op, inputs, outputs), numbers)}

    def blank(self, key: int) -> Any:
        op = self._ops[key]
        types = ([shape_dtype(x.aval) for x in atoms] for atoms in (op.inputs, op.outputs))
        facts = jax.eval_shape(lambda *arrays: self._alteration.facts(op, *arrays), *types)
        return [jnp.zeros((), x.dtype) for x in facts], [jnp.int32(0) for _ in self._loops[op]]

    def merge(self, first: Any, second: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(first[0][0] != 0, a, b), first, second)


def shifted(y: Any, shift: Any) -> Any:
    if is_key(y):
        return y
    return y ^ (shift != 0) if y.dtype == bool else y + shift.astype(y.dtype)


def _differ(dtype: Any, least: float, usual: np.ndarray, other: np.ndarray) -> bool:
    if usual.dtype == np.uint32:
        return bool(usual != other)
    # What is not finite says only that the shift was too large for a mask that multiplies.
    is_finite = np.isfinite(usual) & np.isfinite(other)
    usual, other = usual[is_finite].astype(float), other[is_finite].astype(float)
    tolerance = max(min(_ROUNDINGS * float(jnp.finfo(dtype).eps), _MAX_TOLERANCE), least)
    sizes = np.abs(usual) + np.abs(usual).sum() / max(usual.size, 1)
    return bool((np.abs(other - usual) > tolerance * sizes).any())


def _sketch(y: Any) -> Any:
    """Floats, in an array that is small."""
    if not is_float(y):
        return _checksum(y)
    y = y.astype(jnp.promote_types(y.dtype, np.float32))
    while not is_small(y) and y.ndim > 1:
        y = y.sum(int(np.argmin(y.shape)))
    return y if is_small(y) else _checksum(y)


def _checksum(y: Any) -> Any:
    """Of its bits and their positions. All NaNs count alike, and both zeros."""
    if y.dtype == jax.dtypes.float0:
        return np.uint32(0)
    y = jax.random.key_data(y) if is_key(y) else jnp.abs(y) if jnp.iscomplexobj(y) else y
    if is_float(y):
        y = jnp.where(jnp.isnan(y), 0.5, jnp.where(y == 0, 0, y))
        y = lax.bitcast_convert_type(y.astype(np.float32), np.uint32)
    weights = np.uint32(1)
    for axis in range(y.ndim):
        stride = np.uint32(2 * math.prod(y.shape[axis + 1 :]) % 2**32)
        weights = weights + stride * lax.broadcasted_iota(np.uint32, y.shape, axis)
    return jnp.sum(y.astype(np.uint32) * weights, dtype=np.uint32)
