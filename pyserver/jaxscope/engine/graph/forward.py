"""The forward pass: a rule that measures each value, and keeps a tape for the backward pass."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from jaxscope.engine.graph.activity import Array, Cotangents, is_elementwise
from jaxscope.engine.graph.custom_rules import Primal
from jaxscope.engine.graph.executables import Executables, to_host
from jaxscope.engine.graph.measurements import Measurements, is_faulty, node_key
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import OBSERVATION, Atom, CannotExamine, Op, Program, is_inexact
from jaxscope.engine.taps.summaries import PartialSummary


class OpFailed(Exception):
    """The message completes a sentence that begins with the op's name."""

    def __init__(self, op: Op, message: str) -> None:
        super().__init__(message)
        self.op = op


class TapedIteration(NamedTuple):
    """It ran compiled. The backward pass runs it again, op by op, if it is to be measured."""

    number: int
    inputs: list[Array]
    running: np.ndarray | None
    """As in `rewrite.LoopState`."""
    is_finite: bool


class TapedOp(NamedTuple):
    op: Op
    inputs: list[Array]
    inner: "Tape | None"
    """Of the branch that was taken, or of a custom rule's function."""
    iterations: Sequence[TapedIteration]


@dataclass(frozen=True)
class Tape:
    program: Program
    steps: list[TapedOp]
    outputs: list[Array]
    tallies: dict[Atom, PartialSummary]


@dataclass(frozen=True)
class ForwardPass:
    primals: Mapping[Op, Primal]
    executables: Executables
    measurements: Measurements

    def run(self, program: Program, arguments: Sequence[Array]) -> Tape:
        rule = _Taping(self)
        rule.measure(program.inputs, arguments)
        # In a region of a call, an observation may be of an array from outside.
        ops = [op for op in program.ops if op.name != OBSERVATION]
        outputs, _ = rewrite.rewrite(Program(program.inputs, ops, program.outputs), arguments, rule)
        rule.measure(program.outputs, outputs)
        return Tape(program, rule.steps, outputs, rule.tallies)


def are_finite(arrays: Cotangents) -> bool:
    return all(x is None or not is_inexact(x) or np.isfinite(np.asarray(x)).all() for x in arrays)


class _Taping(rewrite.EagerRule):
    """For one run of one program. Each body that it enters gets another."""

    def __init__(self, forward: ForwardPass) -> None:
        super().__init__()
        self._forward, self._measurements = forward, forward.measurements
        self.steps: list[TapedOp] = []
        self.tallies: dict[Atom, PartialSummary] = {}
        # These two belong to the op that is running.
        self._inner: Tape | None = None
        self._iterations: list[TapedIteration] = []

    def measure(self, atoms: Sequence[Atom], values: Sequence[Array]) -> list[PartialSummary]:
        for atom, value in zip(atoms, values):
            if atom not in self.tallies:
                self.tallies[atom] = _tally(value)
                self._measurements.add(atom, self.tallies[atom])
        return [self.tallies[atom] for atom in atoms]

    def apply(self, op: Op, inputs: list[Array]) -> list[Array]:
        if op in self._forward.primals and (tape := self._run_primal(op, inputs)):
            self._inner = tape
            return tape.outputs
        try:
            return self._forward.executables.apply(op, inputs)
        except Exception as error:
            raise OpFailed(op, "failed") from error

    def branch(self, op: Op, taken: Program, inputs: list[Array]) -> list[Array]:
        self._inner = self._forward.run(taken, inputs)
        return self._inner.outputs

    def iterate(self, op: Op, iteration: rewrite.LoopState) -> list[Array]:
        outputs = rewrite.run_compiled(op.bodies[-1], iteration.inputs)
        if outputs is None:
            self.call_back(op, iteration.inputs, {})
        kept = outputs = list(map(to_host, outputs))
        if iteration.running is not None:
            carry = iteration.inputs[-len(outputs) :]
            kept = [self.keep_finished(iteration.running, *pair) for pair in zip(carry, outputs)]
        self._iterations.append(TapedIteration(*iteration, are_finite(kept)))
        return outputs

    def call_back(self, op: Op, inputs: list[Array], so_far: rewrite.Readings) -> NoReturn:
        if op.bodies:
            raise CannotExamine(f"its `{op.name}` has a callback, which must not run again")
        raise OpFailed(op, "is a callback, which must not run again")

    def ran(self, op: Op, inputs: list[Array], outputs: list[Array]) -> None:
        before, each = self.measure(op.inputs, inputs), self.measure(op.outputs, outputs)
        self.steps.append(TapedOp(op, inputs, self._inner, self._iterations or ()))
        if not op.bodies:
            after = each[0] if len(each) == 1 else sum(each, PartialSummary())
            if len(each) > 1:
                self._measurements.add(op, after)
            if is_faulty(after) and self._inner is None:
                self._note_fault(op, inputs, before, outputs, after)
        self._inner, self._iterations = None, []

    def _run_primal(self, op: Op, inputs: list[Array]) -> Tape | None:
        """None if its primitives cannot run one by one, though it may yet run as a whole."""
        primal = self._forward.primals[op]
        try:
            tape = self._forward.run(primal.program, [inputs[i] for i in primal.operands])
        except (OpFailed, CannotExamine):
            return None
        for operand, atom in enumerate(primal.program.outputs, len(op.inputs)):
            if is_faulty(tape.tallies[atom]):
                self._measurements.add((node_key(op), operand)).spreads = True
        return tape

    def _note_fault(
        self,
        op: Op,
        inputs: list[Array],
        before: list[PartialSummary],
        outputs: list[Array],
        after: PartialSummary,
    ) -> None:
        spreads = [is_faulty(tally) for tally in before]
        is_birth = not any(spreads)
        if is_elementwise(op):
            faulty = ~np.isfinite(outputs[0])
            reaching = [
                faulty & ~np.isfinite(x) & (op.name != "select_n" or np.equal(inputs[0], i - 1))
                for i, x in enumerate(inputs)
            ]
            spreads = [bool(mask.any()) for mask in reaching]
            is_birth = bool((faulty & ~np.logical_or.reduce(reaching)).any())
        node = self._measurements.add(node_key(op))
        node.is_birth |= is_birth
        node.turns_nan |= after.nan > 0 and not any(tally.nan for tally in before)
        for operand in itertools.compress(itertools.count(), spreads):
            self._measurements.add((node_key(op), operand)).spreads = True


def _tally(value: Array) -> PartialSummary:
    is_number = isinstance(value.dtype, np.dtype) and value.dtype != jax.dtypes.float0
    return PartialSummary.of(value) if is_number else PartialSummary()
