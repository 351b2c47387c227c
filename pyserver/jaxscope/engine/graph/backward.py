"""The backward pass: it goes back over a tape, and measures each cotangent and each partial."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxscope.engine.graph.activity import Array, Cotangents, carries_with_cotangents
from jaxscope.engine.graph.derivatives import Pullbacks
from jaxscope.engine.graph.forward import (
    ForwardPass,
    OpFailed,
    Tape,
    TapedIteration,
    TapedOp,
    are_finite,
)
from jaxscope.engine.graph.measurements import (
    CARRIED,
    INITIAL,
    LoopMeasurement,
    is_faulty,
    node_key,
)
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import OBSERVATION, Atom, CannotExamine, Op, Program
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.taps.summaries import PartialSummary

OPS_PER_LOOP = 6000
"""About this many executions of a loop's ops are measured. Its other iterations run compiled."""
_MIN_ITERATIONS = 8


class _Term(NamedTuple):
    """What one use of an array adds to its gradient."""

    op: Op | None
    cotangent: Array
    tally: PartialSummary


class BackwardPass:
    def __init__(
        self,
        forward: ForwardPass,
        pullbacks: Pullbacks,
        active: set[Atom],
        groups: Mapping[Op, Sequence[Hashable]],
    ) -> None:
        """`groups` has those around each op. Each one's share of a gradient is measured."""
        self._forward, self._measurements = forward, forward.measurements
        self._pullbacks, self._active, self._groups = pullbacks, active, groups
        self._budget = OPS_PER_LOOP

    def run(self, tape: Tape, cotangents: Cotangents) -> Cotangents:
        terms: dict[Atom, list[_Term]] = {}

        def add(op: Op | None, atom: Atom, cotangent: Array | None) -> PartialSummary | None:
            if cotangent is None or atom not in self._active:
                return None
            terms.setdefault(atom, []).append(
                _Term(op, cotangent, tally := PartialSummary.of(cotangent))
            )
            return tally

        for atom, cotangent in zip(tape.program.outputs, cotangents):
            add(None, atom, cotangent)
        for step in reversed(tape.steps):
            op = step.op
            totals = [self._total(var, terms.pop(var, [])) for var in op.outputs]
            entering = [cotangent for cotangent, _ in totals]
            if op.bodies:
                for atom, cotangent in zip(op.inputs, self._through_bodies(step, entering)):
                    add(op, atom, cotangent)
                continue
            if step.inner:
                # No cotangent enters a custom rule's function, but its loops are measured here.
                with contextlib.suppress(OpFailed, CannotExamine):
                    self.run(step.inner, [None] * len(op.outputs))
            if any(cotangent is not None for cotangent in entering):
                try:
                    leaving, partials = self._pullbacks.of_op(op, step.inputs, entering)
                except Exception as error:
                    raise OpFailed(op, "has no derivative") from error
                handed = [add(op, atom, cotangent) for atom, cotangent in zip(op.inputs, leaving)]
                self._note_edges(op, [tally for _, tally in totals], handed, partials)
        return [self._total(var, terms.pop(var, []))[0] for var in tape.program.inputs]

    def _note_edges(
        self,
        op: Op,
        entering: list[PartialSummary | None],
        handed: list[PartialSummary | None],
        partials: Cotangents,
    ) -> None:
        if len(op.outputs) > 1:
            self._measurements.add(op, grad=sum(filter(None, entering), PartialSummary()))
            for var, tally in zip(op.outputs, entering):
                self._measurements.add((var, 0), grad=tally)
        for operand, (tally, partial) in enumerate(zip(handed, partials)):
            if tally is not None:
                value = None if partial is None else PartialSummary.of(partial)
                edge = self._measurements.add((node_key(op), operand), value, tally)
                edge.is_birth |= is_faulty(tally) and not any(map(is_faulty, entering))

    def _total(self, atom: Atom, terms: list[_Term]) -> tuple[Array | None, PartialSummary | None]:
        if not terms:
            return None, None
        if len(terms) == 1 and not (terms[0].op and terms[0].op.bodies):
            self._measurements.add(atom, grad=terms[0].tally)
            return terms[0].cotangent, terms[0].tally
        sums: dict[tuple[int, ...], tuple[Array, PartialSummary]] = {
            (index,): (term.cotangent, term.tally) for index, term in enumerate(terms)
        }

        def summed(members: tuple[int, ...]) -> tuple[Array, PartialSummary]:
            if members not in sums:
                cotangents = (terms[index].cotangent for index in members)
                total = functools.reduce(self._forward.executables.add, cotangents)
                sums[members] = total, PartialSummary.of(total)
            return sums[members]

        by_group: dict[Hashable, list[int]] = {}
        for index, (op, _, _) in enumerate(terms):
            if op is not None:
                for group in self._groups.get(op, ()):
                    by_group.setdefault(group, []).append(index)
        for group, members in by_group.items():
            if len(members) > 1 or getattr(terms[members[0]].op, "bodies", None):
                self._measurements.add((atom, group), grad=summed(tuple(members))[1])
        total, tally = summed(tuple(range(len(terms))))
        self._measurements.add(atom, grad=tally)
        return total, tally

    def _pass_on(self, targets: Sequence[Atom], operand: int, cotangents: Cotangents) -> None:
        """Edges that cross a body's boundary, and change nothing."""
        for target, cotangent in zip(targets, cotangents):
            if cotangent is not None and target in self._active:
                self._measurements.add((target, operand), grad=PartialSummary.of(cotangent))

    def _through_bodies(self, step: TapedOp, entering: Cotangents) -> Cotangents:
        op = step.op
        if isinstance(op.structure, Loop):
            self._pass_on(op.outputs, 0, entering)
            return self._through_loop(op, op.structure, step.iterations, entering)
        assert step.inner
        self._pass_on(op.outputs, op.bodies.index(step.inner.program), entering)
        return [None, *self.run(step.inner, entering)]

    def _through_loop(
        self, op: Op, loop: Loop, iterations: Sequence[TapedIteration], entering: Cotangents
    ) -> Cotangents:
        body, first_slice = op.bodies[-1], loop.consts + loop.carry
        carries, slices = body.inputs[loop.consts : first_slice], body.inputs[first_slice:]
        is_reached = any(cotangent is not None for cotangent in entering)
        measured = self._measurements.loops.setdefault(op, LoopMeasurement())
        measured.length = max(measured.length, len(iterations))
        chosen = _choose(body, iterations, self._budget)
        carry, consts, rows = entering[: loop.carry], [None] * loop.consts, {}
        live, has_failed = carries_with_cotangents(body, loop, entering, self._active), False
        for position, (number, inputs, running, _) in reversed(list(enumerate(iterations))):
            if position not in chosen and not is_reached:
                continue
            ys = [None if ct is None else ct[number] for ct in entering[loop.carry :]]
            carry = [_or_zeros(ct, v) if has else None for ct, v, has in zip(carry, carries, live)]
            given = [*(carry if running is None else _in_lanes(running, carry)), *ys]
            leaving = None if position in chosen else self._pullbacks.of_body(body, inputs, given)
            if leaving is None or not (has_failed or are_finite(leaving)):
                measured.shown.add(number)
                with self._measuring(number, self._budget // len(chosen)):
                    leaving = self.run(self._forward.run(body, inputs), given)
                    self._pass_on(carries if position else (), CARRIED, leaving[loop.consts :])
                has_failed |= not are_finite(leaving)
            consts = list(map(self._add, consts, leaving[: loop.consts]))
            finished = [None] * loop.carry if running is None else _in_lanes(~running, carry)
            carry = list(map(self._add, leaving[loop.consts : first_slice], finished))
            rows[number] = leaving[first_slice:]
            if is_reached:
                plotted = leaving if self._active.isdisjoint(carries) else carry
                measured.norms[number] = math.hypot(measured.norms.get(number, 0), _norm(plotted))
        xs = [_stack([rows[i][k] for i in sorted(rows)], var) for k, var in enumerate(slices)]
        self._pass_on([*carries, *slices], INITIAL, [*carry, *xs])
        return [*[None] * loop.test_consts, *consts, *carry, *xs]

    @contextlib.contextmanager
    def _measuring(self, iteration: int, budget: int) -> Iterator[None]:
        outer = self._measurements.iteration, self._budget
        self._measurements.iteration, self._budget = iteration, budget
        try:
            yield
        finally:
            self._measurements.iteration, self._budget = outer

    def _add(self, first: Array | None, second: Array | None) -> Array | None:
        if first is None or second is None:
            return second if first is None else first
        return self._forward.executables.add(first, second)


def _choose(body: Program, iterations: Sequence[TapedIteration], budget: int) -> set[int]:
    """Those to measure: evenly spread, with the first that gives a value that is not finite."""
    ops = sum(op.name != OBSERVATION for op in body.walk())
    count = max(budget // max(ops, 1), _MIN_ITERATIONS)
    # JAX cannot differentiate a body that has a `while_loop`.
    if count >= len(iterations) or body.has_while:
        return set(range(len(iterations)))
    faulty = (position for position, each in enumerate(iterations) if not each.is_finite)
    spread = np.linspace(0, len(iterations) - 1, count).round().astype(int).tolist()
    return {*spread, *itertools.islice(faulty, 1)}


def _in_lanes(lanes: np.ndarray, cotangents: Cotangents) -> Cotangents:
    """With zeros in the other lanes."""
    return [
        None if ct is None else np.asarray(rewrite.keep_finished(lanes, np.zeros_like(ct), ct))
        for ct in cotangents
    ]


def _norm(arrays: Cotangents) -> float:
    total = sum(
        (PartialSummary.of(array) for array in arrays if array is not None), PartialSummary()
    )
    return math.inf if is_faulty(total) else total.norm


def _or_zeros(cotangent: Array | None, var: Atom) -> Array:
    return np.zeros(var.aval.shape, var.aval.dtype) if cotangent is None else cotangent


def _stack(rows: Cotangents, var: Atom) -> Array | None:
    if all(row is None for row in rows):
        return None
    return np.stack([_or_zeros(row, var) for row in rows])
