"""`overflow`: An integer wraps, and its size matters afterwards."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.consequences import Consequences
from jaxscope.engine.history.examined import Examined
from jaxscope.engine.history.thinning import least_missed
from jaxscope.engine.ir import indexing, rewrite
from jaxscope.engine.ir.flow import MOVES, Flow, carries_data, maker
from jaxscope.engine.ir.program import Atom, Op, Program, is_inexact, is_integer, is_small
from jaxscope.engine.ir.trials import Hit, shifted
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Call, Sample

_ARITHMETIC = (
    *("add", "sub", "mul", "neg", "integer_pow", "square", "dot_general"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "reduce_window_sum", "scatter-add"),
)
_FUNCTIONS = (
    *(None, "add", "subtract", "multiply", "negative", "power", "square", "diff", "sum", "prod"),
    *("cumsum", "cumprod", "cumulative_sum", "cumulative_prod", "segment_sum", "reduce_window"),
    *("dot", "matmul", "einsum", "tensordot", "vdot", "inner", "outer"),
    *("astype", "asarray", "array"),
)
_WEIGHING = (
    *("lt", "le", "gt", "ge", "max", "min", "clamp", "div", "sort", "top_k"),
    *("argmax", "argmin", "reduce_max", "reduce_min", "cummax", "cummin"),
)
_MIXING = ("xor", "shift_left", "shift_right_logical", "shift_right_arithmetic")
_MIXING_FUNCTIONS = (None, "bitwise_xor", "left_shift", "right_shift", "bitwise_right_shift")
_SMALL_MULTIPLIER, _LARGE_MULTIPLIER = 31, 2**15
"""A hash multiplies by an odd number, of at least the first. Little else does by the second."""
_MAX_COUNTS, _SOON_CALLS = 64, 10**6
_NOT_KEPT = "the call that wrapped was not kept, so its number is reckoned from calls {} and {}"


class _Counter(NamedTuple):
    """An argument to which the function adds, and which it returns."""

    position: int
    op: Op
    increment: int | None


class Overflow(Check):
    urgency = 8

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._consequences = Consequences(
            self, "an integer wraps", _Unwrapped(), self._is_meant, _describe
        )
        self.restart()

    def restart(self) -> None:
        self._consequences.restart()
        self._counts: dict[_Counter, dict[int, tuple[int, int]]] = defaultdict(dict)
        """By a call's number, the least and the most that it was given."""

    def applies_to(self, op: Op) -> bool:
        return _may_wrap(op) and authors.is_asked_for(op, _FUNCTIONS, self.project)

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        return _has_wrapped(_true_value(op, inputs), outputs[0]).any()

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        self._consequences.follow_up(examined, readings)
        sample, number = examined.sample, examined.sample.info.number
        for counter in _counters(examined.program, readings) if number else ():
            if number and self._consequences.is_open(counter.op, examined.program):
                counts, value = self._counts[counter], sample.arguments[counter.position]
                counts[number] = _ends(examined.runner.fetch(value))
                self._compare(counter, counts, examined)
                if len(counts) > _MAX_COUNTS:
                    del counts[least_missed(sorted(counts))]

    def _compare(
        self, counter: _Counter, counts: dict[int, tuple[int, int]], examined: Examined
    ) -> None:
        """A counter wraps in one call only, which is seldom a sampled one."""
        kind, numbers, rate = jnp.iinfo(counter.op.outputs[0].aval.dtype), sorted(counts), None
        for first, second in itertools.pairwise(numbers):
            (low, high), (new_low, new_high), calls = counts[first], counts[second], second - first
            if rate := counter.increment or rate:
                reckoned = high + rate * calls
                is_exact = reckoned > kind.max and (reckoned - new_high) % 2**kind.bits == 0
                is_negative = new_low < 0 <= low and high + 4 * rate * calls > kind.max
                if is_exact or is_negative:
                    wraps = min(first + int((kind.max - high) // rate), second - 1)
                    return self._find_wrap(counter, (first, wraps, second), examined)
                if high + rate * _SOON_CALLS > kind.max:
                    examined.others.onsets.wanted.add(examined.sample.function.sites)
            rate = (new_high - high) / calls if new_high > high else rate

    def _find_wrap(
        self, counter: _Counter, numbers: tuple[int, int, int], examined: Examined
    ) -> None:
        (first, wraps, second), others, sample = numbers, examined.others, examined.sample
        low, high = self._counts[counter][first]

        def has_wrapped(call: Call) -> bool:
            now = _ends(examined.runner.fetch(others.onsets.arguments(call)[counter.position]))
            return now[0] < low or now[1] < high

        start, end = (wraps, wraps + 1) if counter.increment and low == high else (first, second)
        kept = others.onsets.between(sample.function, start - 1, end)
        kept = [call for call in kept if call.function is sample.function]
        for call in kept[: bisect.bisect_left(kept, True, 1, key=has_wrapped)][-1:]:
            exact = others.sample(call)
            for op, hit in self._consequences.that_matter(exact, [counter.op], others.limits()):
                return self._consequences.report(exact, op, hit, None)
        aval, arguments = counter.op.outputs[0].aval, list(sample.arguments)
        last = high + (wraps - first) * counter.increment if counter.increment else None
        value = jnp.iinfo(aval.dtype).max if last is None else last
        arguments[counter.position] = np.full(
            np.shape(arguments[counter.position]), value, aval.dtype
        )
        made_up = Sample(sample.call, replace(sample.info, number=wraps), arguments)
        for op, hit in self._consequences.that_matter(made_up, [counter.op], examined.limits):
            doubt = _NOT_KEPT.format(first, second)
            self._consequences.report(replace(made_up, arguments=[]), op, Hit(hit.facts, ()), doubt)

    def _is_meant(self, op: Op, program: Program) -> bool:
        flow = Flow.of(program)
        is_ours = authors.is_users_doing(op, op.inputs, flow, self.project)
        return not (is_ours and _size_matters(op, flow, self.project))


def _may_wrap(op: Op) -> bool:
    if op.name not in (*_ARITHMETIC, "convert_element_type") or not op.outputs[0].aval.size:
        return False
    old, new = op.inputs[0].aval, op.outputs[0].aval
    if not (is_integer(old) and is_integer(new)):
        return False
    if op.name in _ARITHMETIC:
        return not (op.name == "mul" and _is_word(new))
    before, after = jnp.iinfo(old.dtype), jnp.iinfo(new.dtype)
    is_narrower = before.min < after.min or before.max > after.max
    return is_narrower and (after.bits < 32 or after.bits < before.bits)


def _is_word(aval: Any) -> bool:
    """Whether it has a type that is chosen for its bits."""
    return aval.dtype in (np.uint32, np.uint64)


def _true_value(op: Op, inputs: list[Any]) -> jax.Array:
    floats = [
        x if op.name == "scatter-add" and position == 1 else jnp.asarray(x).astype(np.float32)
        for position, x in enumerate(inputs)
    ]
    if op.name == "scatter-add":
        operand, indices, updates = floats
        numbers = op.params["dimension_numbers"]
        return jax.lax.scatter_add(operand, indices, updates, numbers, mode=op.params["mode"])
    types = op.params.keys() & {"new_dtype", "preferred_element_type", "out_dtype"}
    params = {**op.params, **dict.fromkeys(types, np.dtype(np.float32))}
    return rewrite.apply(replace(op, params=params), floats)[0]


def _has_wrapped(true_value: jax.Array, result: Any) -> jax.Array:
    """It is then off by a multiple of its type's range, which no rounding comes near."""
    half_range = 2.0 ** (jnp.iinfo(result.dtype).bits - 1)
    return jnp.abs(true_value - result.astype(np.float32)) > half_range


def _size_matters(op: Op, flow: Flow, project: Project) -> bool:
    def keeps_size(user: Op, atom: Atom) -> bool:
        is_data = carries_data(user, atom) if user.name in MOVES else True
        is_exact = user.name in MOVES or user.name in (*_ARITHMETIC, "abs")
        return is_exact and is_data and is_integer(user.outputs[0].aval)

    def among_integers(user: Op, atom: Atom) -> bool:
        is_index = indexing.takes_indices(user) and atom in indexing.index_atoms(user)
        return not is_index and all(is_integer(x.aval) for x in (atom, *user.outputs))

    if _is_modular_difference(op, flow):
        return False
    reached = flow.forward(op.outputs, keeps_size)
    family = flow.forward(flow.backward(op.outputs, among_integers), among_integers)
    relatives = [each for each in map(maker, family) if each]
    if any(
        each.name in _MIXING and authors.is_asked_for(each, _MIXING_FUNCTIONS, project)
        for each in relatives
    ):
        return False
    factors = (flow.constant(x) for each in relatives if each.name == "mul" for x in each.inputs)
    multiplier = max((abs(n) for n in factors if n and n % 2 and n % 5), default=0)
    uses = list(flow.users_of(reached))
    if any(
        user.name in _WEIGHING or any(is_inexact(y.aval) for y in user.outputs)
        for user, atom in uses
        if user.name in (*_WEIGHING, "convert_element_type", "pow")
    ):
        is_generator = _is_word(op.outputs[0].aval) and any(x.name == "mul" for x in relatives)
        return multiplier < _LARGE_MULTIPLIER and not is_generator
    is_modular = any(
        user.name in ("rem", "and") or (user.name in MOVES and not carries_data(user, atom))
        for user, atom in uses
    )
    is_hash = is_modular or multiplier >= _SMALL_MULTIPLIER or _is_word(op.outputs[0].aval)
    return not is_hash and not flow.results.isdisjoint(reached)


def _is_modular_difference(op: Op, flow: Flow) -> bool:
    """Of two readings of a counter that rolls over, taken as signed."""
    dtype, users = op.outputs[0].aval.dtype, flow.users.get(op.outputs[0], ())
    signed = np.dtype(dtype.name.removeprefix("u"))
    is_cast = all(
        u.name == "convert_element_type" and u.outputs[0].aval.dtype == signed for u in users
    )
    made = maker(op.inputs[0])
    if op.name == "convert_element_type" and made and made.name == "sub":
        return _is_modular_difference(made, flow)
    return op.name == "sub" and dtype != signed and bool(users) and is_cast


def _counters(program: Program, ops: Iterable[Op]) -> list[_Counter]:
    if _Counter not in program.compiled:
        flow, found = Flow.of(program) if ops else None, []
        for op in (op for op in ops if op.name in ("add", "scatter-add")):
            assert flow
            given = filter(flow.backward(op.inputs, _moves).__contains__, program.inputs)
            result = op.outputs[0].aval
            given = [
                x for x in given if (x.aval.shape, x.aval.dtype) == (result.shape, result.dtype)
            ]
            is_returned = not flow.results.isdisjoint(flow.forward(op.outputs, _moves))
            steps = [n for n in map(flow.constant, op.inputs) if n and n > 0 and op.name == "add"]
            times = math.prod(each.length for each in flow.around[op])
            increment = steps[0] * times if steps and times else None
            for atom in given if is_returned and is_small(result) else ():
                found.append(_Counter(program.inputs.index(atom), op, increment))
        program.compiled[_Counter] = found
    return program.compiled[_Counter]


def _moves(op: Op, atom: Atom) -> bool:
    return op.name in ("convert_element_type", "select_n") and carries_data(op, atom)


def _ends(value: np.ndarray) -> tuple[int, int]:
    return int(value.min()), int(value.max())


def _describe(op: Op, hit: Hit, program: Program) -> dict[str, Any]:
    (count, rounded, wrapped), aval, flow = hit.facts, op.outputs[0].aval, Flow.of(program)
    span = 2 ** jnp.iinfo(aval.dtype).bits
    is_exact = abs(rounded) < span * 2**16
    true = (
        f"{wrapped + round((rounded - wrapped) / span) * span:,}" if is_exact else f"{rounded:.3g}"
    )
    name = flow.name_of(op.outputs)
    among = f", in {count:,} of {aval.size:,} elements" * (aval.size > 1)
    wider = "a float, or in int64 with `jax_enable_x64`" if span > 2**16 else "int32 or a float"
    return {
        "message": f"{f'`{name}`' if name else 'an integer'} wrapped: {true} does not fit "
        f"{aval.dtype}, and became {wrapped:,}{among}",
        "label": f"wraps {aval.dtype}",
        "help": f"compute it in {wider}",
    }


class _Unwrapped:
    least_change = 0.0

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        true = _true_value(op, inputs)
        mask = _has_wrapped(true, outputs[0])
        worst = jnp.argmax(jnp.where(mask, jnp.abs(true), -1))
        return [mask.sum(), true.ravel()[worst], outputs[0].ravel()[worst]]

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        """It saturates, or else is only shifted, so that a comparison notices as a sum does."""
        (y,), true = outputs, _true_value(op, inputs)
        other = jnp.where(shift == 1, true.astype(y.dtype), shifted(y, shift))
        return [jnp.where(_has_wrapped(true, y), other, y)]
