"""Wraps in a sampled call, and counters that wrap between two."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.consequences import Consequences
from jaxscope.engine.checks.overflow import wraps
from jaxscope.engine.checks.overflow.uses import size_matters
from jaxscope.engine.history.examined import Examined
from jaxscope.engine.history.thinning import least_missed
from jaxscope.engine.ir.flow import Flow, carries_data
from jaxscope.engine.ir.program import Atom, Op, Program, is_small
from jaxscope.engine.ir.trials import Hit
from jaxscope.engine.watch.records import Call, Sample

_FUNCTIONS = (
    *(None, "add", "subtract", "multiply", "negative", "power", "square", "diff", "sum", "prod"),
    *("cumsum", "cumprod", "cumulative_sum", "cumulative_prod", "segment_sum", "reduce_window"),
    *("dot", "matmul", "einsum", "tensordot", "vdot", "inner", "outer"),
    *("astype", "asarray", "array"),
)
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
            self, "an integer wraps", wraps.Unwrapped(), self._is_meant, wraps.describe
        )
        self.restart()

    def restart(self) -> None:
        self._consequences.restart()
        self._counts: dict[_Counter, dict[int, tuple[int, int]]] = defaultdict(dict)
        """By a call's number, the least and the most that it was given."""

    def applies_to(self, op: Op) -> bool:
        return wraps.may_wrap(op) and authors.is_asked_for(op, _FUNCTIONS, self.project)

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        return wraps.has_wrapped(wraps.true_value(op, inputs), outputs[0]).any()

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
                    guess = min(first + int((kind.max - high) // rate), second - 1)
                    return self._find_wrap(counter, (first, guess, second), examined)
                if high + rate * _SOON_CALLS > kind.max:
                    examined.others.onsets.wanted.add(examined.sample.function.sites)
            rate = (new_high - high) / calls if new_high > high else rate

    def _find_wrap(
        self, counter: _Counter, numbers: tuple[int, int, int], examined: Examined
    ) -> None:
        (first, guess, second), others, sample = numbers, examined.others, examined.sample
        low, high = self._counts[counter][first]

        def has_wrapped(call: Call) -> bool:
            now = _ends(examined.runner.fetch(others.onsets.arguments(call)[counter.position]))
            return now[0] < low or now[1] < high

        start, end = (guess, guess + 1) if counter.increment and low == high else (first, second)
        kept = others.onsets.between(sample.function, start - 1, end)
        kept = [call for call in kept if call.function is sample.function]
        for call in kept[: bisect.bisect_left(kept, True, 1, key=has_wrapped)][-1:]:
            exact = others.sample(call)
            for op, hit in self._consequences.that_matter(exact, [counter.op], others.limits()):
                return self._consequences.report(exact, op, hit, None)
        aval, arguments = counter.op.outputs[0].aval, list(sample.arguments)
        last = high + (guess - first) * counter.increment if counter.increment else None
        value = jnp.iinfo(aval.dtype).max if last is None else last
        arguments[counter.position] = np.full(
            np.shape(arguments[counter.position]), value, aval.dtype
        )
        made_up = Sample(sample.call, replace(sample.info, number=guess), arguments)
        for op, hit in self._consequences.that_matter(made_up, [counter.op], examined.limits):
            doubt = _NOT_KEPT.format(first, second)
            self._consequences.report(replace(made_up, arguments=[]), op, Hit(hit.facts, ()), doubt)

    def _is_meant(self, op: Op, program: Program) -> bool:
        flow = Flow.of(program)
        is_ours = authors.is_users_doing(op, op.inputs, flow, self.project)
        return not (is_ours and size_matters(op, flow, self.project))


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
