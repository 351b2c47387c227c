"""One run of a program, with its arguments disturbed or not, that records its probes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.compare import float64
from jaxscope.engine.compare.probes import Probe
from jaxscope.engine.ir import rewrite, roundings
from jaxscope.engine.ir.program import Const, Op, Program, is_float, is_key, shape_dtype
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.jax_internals import isolation

WHOLE = 1024
"""An array of so many elements is recorded whole. A larger one is folded into as many sums."""
SLOTS = 48
"""So many of a probe's executions are recorded in one run, and its last."""

_NUDGE = 1 / 16
"""Of a rounding, before a cast to fewer digits. Some of its elements then round the other way."""
_MAX_DISTURBANCE = 1e-3
"""Many roundings of a 16-bit type would excuse any mistake."""

Way = Literal["compiled", "float64", "eager"]


class Disturbance(NamedTuple):
    roundings: float = 0.0
    seed: int = 0
    spares_integers: bool = True
    """A mask or a label was never rounded, and a comparison would notice."""


class Row(NamedTuple):
    numbers: np.ndarray
    iterations: tuple[int, ...]


Recorded = dict[Probe, dict[int, Row]]
"""By the number of the execution."""


@dataclass(eq=False)
class Recorder:
    program: Program
    arguments: Sequence[Any]
    runner: Runner
    way: Way
    first_shard_only: bool = False

    def record(
        self,
        probes: Sequence[Probe],
        wanted: Sequence[int],
        how: Disturbance,
        is_whole: bool = False,
    ) -> Recorded:
        """`wanted` are the executions to record, of a probe that has more."""
        digests = {p: partial(self._digest, p, None if is_whole else WHOLE) for p in probes}
        with isolation.ours(), self._precision():
            if self.way == "eager":
                rule = _EagerRecording(digests, wanted, how)
                rewrite.rewrite(self.program, rule.disturbed_all(self.arguments), rule)
                return rule.recorded()

            def recording(wanted: Any, how: Disturbance, *values: Any) -> Any:
                rule = _Recording(digests, wanted, how, self.way == "float64")
                given = rule.disturbed_all(values)
                return (), rewrite.rewrite(self.program, given, rule, self.runner.mesh)[1], None

            key, numbers = (self, is_whole, *probes), np.array(wanted, np.int32)
            typed = Disturbance(*(k(x) for k, x in zip((np.float32, np.int32, np.bool_), how)))  # type: ignore
            found = self.runner.launch(
                self.program.compiled, key, recording, numbers, typed, *self.arguments
            )[1]
        return {
            probes[key]: {
                int(clock[0]): Row(row, tuple(map(int, clock[1:])))
                for row, clock in zip(rows, clocks)
                if clock[0] >= 0
            }
            for key, (_, rows, clocks) in found.items()
        }

    def _precision(self) -> Any:
        return isolation.double_precision(self.way == "float64" or jax.config.jax_enable_x64)  # type: ignore

    def _digest(self, probe: Probe, length: int | None, *terms: Any) -> jax.Array:
        terms = tuple(jax.random.key_data(x) if is_key(x) else _as_stored(x) for x in terms)
        lanes = probe.op.params["lanes"]
        parts = [rewrite.lanes_first(jnp.asarray(x), own, jnp) for x, own in zip(terms, lanes)]
        x: Any = parts[0] - parts[1] if probe.kind == "update" else sum(parts[1:], parts[0])
        if self.first_shard_only and probe.is_on_each_device:
            x = x[(0,) * len(lanes[0])]
        if length is None:
            return x
        x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
        if not is_float(x):
            # So that float32 holds it exactly.
            x = lax.rem(x, np.asarray(2**23 - 15, x.dtype)) if x.dtype.itemsize > 2 else x
        x = roundings.widened(x)
        return roundings.fold(
            x if x.size <= length else jnp.nan_to_num(x, nan=3, posinf=5, neginf=-7), length
        )


def _as_stored(x: Any) -> Any:
    """XLA would skip a cast to a narrow type, if it saw the cast back."""
    if not is_float(x) or x.dtype.itemsize >= 4:
        return x
    kind = jnp.finfo(x.dtype)
    return lax.reduce_precision(roundings.widened(x), kind.nexp, kind.nmant)


class _Disturbing(rewrite.Rule):
    """Data is disturbed: arguments, arrays that were closed over, and casts to fewer digits."""

    def __init__(self, how: Disturbance, is_wide: bool) -> None:
        self._how, self._is_wide = how, is_wide
        self._salts: dict[object, int] = defaultdict(lambda: len(self._salts))

    def disturbed_all(self, values: Sequence[Any]) -> list[Any]:
        return [self._disturbed(x, x.dtype, position) for position, x in enumerate(values)]

    def constant(self, atom: Const) -> Any:
        if atom.aval.size > 1:
            return self._disturbed(atom.value, atom.aval.dtype, atom)
        return (
            float64.widened(np.asarray(atom.value))
            if self._is_wide and not is_key(atom.aval)
            else atom.value
        )

    def apply(self, op: Op, inputs: list[Any]) -> list[Any]:
        if self._is_wide:
            return float64.apply(op, inputs)
        if _narrows(op):
            # One rounding of the wider type would hardly ever show in the narrower.
            nudge = self._how._replace(roundings=jnp.sign(self._how.roundings) * _NUDGE)
            inputs = [_disturb(inputs[0], op.outputs[0].aval.dtype, nudge, self._salts[op])]
        return rewrite.apply(op, inputs)

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if not self._is_wide:
            return outputs
        if _narrows(op):
            return [self._disturbed(outputs[0], op.outputs[0].aval.dtype, op)]
        return list(map(float64.widened, outputs))

    def _disturbed(self, x: Any, dtype: Any, identity: object) -> Any:
        x = float64.widened(x) if self._is_wide else x
        if not jnp.issubdtype(dtype, np.floating):
            return x
        return _disturb(x, np.dtype(dtype), self._how, self._salts[identity])


def _narrows(op: Op) -> bool:
    if op.name != "convert_element_type":
        return False
    old, new = op.inputs[0].aval, op.outputs[0].aval
    return is_float(old) and is_float(new) and new.dtype.itemsize < old.dtype.itemsize


@partial(jax.jit, static_argnums=1, inline=True)
def _disturb(x: jax.Array, dtype: np.dtype, how: Any, salt: Any) -> jax.Array:
    is_integer = (x == jnp.round(x)) & (jnp.abs(x) <= 2 ** (jnp.finfo(dtype).nmant // 2))
    epsilon = roundings.epsilon(dtype)
    size = jnp.minimum(how.roundings * epsilon, max(epsilon, _MAX_DISTURBANCE))
    size = jnp.where(is_integer & how.spares_integers, 0, size)
    wide = roundings.widened(x)
    change = wide * (size * roundings.signs(x.shape, how.seed * 65_537 + salt + 2))
    return jnp.where(jnp.isfinite(wide), wide + change, wide).astype(x.dtype)


Digests = dict[Probe, Callable[..., jax.Array]]


class _Recording(_Disturbing, rewrite.Clocked):
    """A reading is a count of executions, rows, and for each row its execution and iterations."""

    def __init__(self, digests: Digests, wanted: Any, how: Disturbance, is_wide: bool) -> None:
        _Disturbing.__init__(self, how, is_wide)
        self._digests, self._probes, self._wanted = digests, list(digests), wanted
        loops = (loop for probe in digests for loop in probe.loops)
        rewrite.Clocked.__init__(self, [probe.op for probe in digests], loops)

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if (key := self._keys.get(op)) is None:
            return {}
        probe = self._probes[key]
        clock = jnp.array([0, *(self._numbers[loop] for loop in probe.loops)], np.int32)
        return {key: (np.int32(1), self._digests[probe](*inputs)[None], clock[None])}

    def blank(self, key: int) -> Any:
        probe = self._probes[key]

        def digest(*terms: Any) -> jax.Array:
            return self._digests[probe](*(map(float64.widened, terms) if self._is_wide else terms))

        row = jax.eval_shape(digest, *(shape_dtype(x.aval) for x in probe.op.inputs))
        slots = min(probe.executions or math.inf, len(self._wanted) + 1)
        clocks = jnp.full((slots, len(probe.loops) + 1), -1, np.int32)
        return np.int32(0), jnp.zeros((slots, *row.shape), row.dtype), clocks

    def merge(self, first: Any, second: Any) -> Any:
        (count, rows, clocks), (_, row, clock) = first, second
        slot = count
        if len(rows) > len(self._wanted):
            is_it = self._wanted == count
            slot = jnp.where(is_it.any(), jnp.argmax(is_it), len(self._wanted))
        put = partial(lax.dynamic_update_slice_in_dim, start_index=slot.astype(np.int32), axis=0)
        return count + 1, put(rows, row.astype(rows.dtype)), put(clocks, clock.at[0, 0].set(count))


class _EagerRecording(_Disturbing, rewrite.EagerRule):
    def __init__(self, digests: Digests, wanted: Sequence[int], how: Disturbance) -> None:
        _Disturbing.__init__(self, how, is_wide=False)
        rewrite.EagerRule.__init__(self)
        self._digests, self._wanted = digests, set(wanted)
        self._probes = {probe.op: probe for probe in digests}
        self._counts: dict[Probe, int] = defaultdict(int)
        self._rows: Recorded = defaultdict(dict)
        self._last: dict[Probe, tuple[list[Any], tuple[int, ...]]] = {}

    def observe(self, op: Op, inputs: list[Any]) -> None:
        if probe := self._probes.get(op):
            self._last[probe] = inputs, tuple(self.iterations)
            self._counts[probe] += 1
            is_short = (probe.executions or math.inf) <= len(self._wanted)
            if is_short or self._counts[probe] - 1 in self._wanted:
                self._keep(probe)

    def _keep(self, probe: Probe) -> None:
        inputs, iterations = self._last.pop(probe)
        row = np.asarray(self._digests[probe](*inputs))
        self._rows[probe][self._counts[probe] - 1] = Row(row, iterations)

    def recorded(self) -> Recorded:
        for probe in list(self._last):
            self._keep(probe)
        return dict(self._rows)
