"""Running a `Program` forwards and then backwards, one op at a time, and measuring each step."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.activity import (
    Cotangents,
    carries_with_cotangents,
    is_elementwise,
    loop_arity,
)
from jaxscope.engine.graph.derivatives import Pullbacks
from jaxscope.engine.graph.loops import Iteration, are_finite, choose_iterations, run_loop
from jaxscope.engine.graph.records import CARRIED, INITIAL, LoopRecord, Record, is_faulty, node_key
from jaxscope.engine.graph.rules import Inside
from jaxscope.engine.graph.running import run_op
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import (
    CALLBACK,
    OBSERVATION,
    Atom,
    CannotExamine,
    Const,
    Op,
    Program,
)
from jaxscope.engine.taps.statistics import Tally

OPS_PER_LOOP = 6000
"""About this many executions of a loop's ops are measured. Its other iterations run compiled."""


class StepFailed(Exception):
    def __init__(self, op: Op, deed: str) -> None:
        super().__init__(deed)
        self.op = op


@dataclass
class _Tape:
    values: dict[Atom, Any]
    tallies: dict[Atom, Tally] = field(default_factory=dict)
    inner: dict[Op, Any] = field(default_factory=dict)
    """A branch's number and tape, or each of a loop's iterations with its body's arguments."""

    def read(self, atom: Atom) -> Any:
        return atom.value if isinstance(atom, Const) else self.values[atom]


class Sweep:
    """A node's record is under its atom, or its op if that has several results. An edge's is
    under its target and operand, and a share's under its atom and group."""

    def __init__(
        self,
        active: set[Atom],
        insides: Mapping[Op, Inside],
        groups: Mapping[Op, Sequence[Hashable]],
    ) -> None:
        self._active, self._insides, self._groups = active, insides, groups
        self._pullbacks = Pullbacks(active)
        self._iteration: int | None = None
        self._budget = OPS_PER_LOOP
        self.records: dict[Hashable, Record] = {}
        self.loops: dict[Op, LoopRecord] = {}

    def run(self, program: Program, arguments: Sequence[Any], cotangents: Cotangents) -> Cotangents:
        with np.errstate(all="ignore"):
            return self._backward(program, self._forward(program, arguments), cotangents)

    def _record(self, key: Hashable, value: Tally | None, grad: Tally | None) -> Record:
        record = self.records.get(key) or self.records.setdefault(key, Record())
        record.add(value, grad)
        if self._iteration is not None:
            record.iterations.setdefault(self._iteration, Record()).add(value, grad)
        return record

    def _measure(self, tape: _Tape, atom: Atom) -> Tally:
        if atom not in tape.tallies:
            value = tape.read(atom)
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.extended)
            is_number = not is_key and value.dtype != jax.dtypes.float0
            tape.tallies[atom] = Tally.of(value) if is_number else Tally()
            self._record(atom, tape.tallies[atom], None)
        return tape.tallies[atom]

    def _forward(self, program: Program, arguments: Sequence[Any]) -> _Tape:
        tape = _Tape(dict(zip(program.inputs, arguments)))
        for var in program.inputs:
            self._measure(tape, var)
        for op in program.ops:
            if op.name == OBSERVATION:
                continue
            if op.name == CALLBACK:
                raise StepFailed(op, "is a callback, which must not run again")
            inputs = [tape.read(atom) for atom in op.inputs]
            before = [self._measure(tape, atom) for atom in op.inputs]
            inner = self._enter_rule(op, tape) if op in self._insides else None
            outputs = self._run(op, inputs, tape) if inner is None else inner
            tape.values.update(zip(op.outputs, outputs))
            after = sum((self._measure(tape, var) for var in op.outputs), Tally())
            if len(outputs) > 1 and not op.bodies:
                self._record(op, after, None)
            if is_faulty(after) and not op.bodies and inner is None:
                self._note_fault(op, inputs, before, outputs, after)
        return tape

    def _run(self, op: Op, inputs: list[Any], tape: _Tape) -> list[Any]:
        if op.name == "cond":
            return self._enter_branch(op, inputs, tape)
        if op.bodies:
            tape.inner[op], outputs = run_loop(op, inputs)
            return outputs
        try:
            return run_op(op, inputs)
        except Exception as error:
            raise StepFailed(op, "failed") from error

    def _note_fault(
        self, op: Op, inputs: list[Any], before: list[Tally], outputs: list[Any], after: Tally
    ) -> None:
        spreads = [is_faulty(tally) for tally in before]
        is_birth = not any(spreads)
        turns_nan = after.nan > 0 and not any(tally.nan for tally in before)
        if is_elementwise(op):
            faulty = ~np.isfinite(outputs[0])
            reaching = [
                faulty & ~np.isfinite(x) & (op.name != "select_n" or np.equal(inputs[0], i - 1))
                for i, x in enumerate(inputs)
            ]
            spreads = [bool(mask.any()) for mask in reaching]
            is_birth = bool((faulty & ~np.logical_or.reduce(reaching)).any())
        record = self._record(node_key(op), None, None)
        record.is_birth |= is_birth
        record.turns_nan |= turns_nan
        for operand in itertools.compress(itertools.count(), spreads):
            self._record((node_key(op), operand), None, None).spreads = True

    def _enter_rule(self, op: Op, tape: _Tape) -> list[Any] | None:
        """None if its primitives cannot run one by one, though it may yet run as a whole."""
        program, operands = self._insides[op].program, self._insides[op].operands
        outer = self._iteration, self._budget
        try:
            inner = self._forward(program, [tape.read(atom) for atom in operands])
            # No cotangent enters, but a loop's body is measured only on the way back.
            self._backward(program, inner, [None] * len(program.outputs))
        except (StepFailed, CannotExamine):
            self._iteration, self._budget = outer
            return None
        for operand, atom in enumerate(program.outputs, len(op.inputs)):
            if is_faulty(inner.tallies[atom]):
                self._record((node_key(op), operand), None, None).spreads = True
        return [inner.read(atom) for atom in program.outputs]

    def _enter_branch(self, op: Op, inputs: list[Any], tape: _Tape) -> list[Any]:
        if op.params.get("branches_platforms"):
            index = op.bodies.index(rewrite.platform_branch(op))
        else:
            index = min(max(int(inputs[0]), 0), len(op.bodies) - 1)
        inner = self._forward(op.bodies[index], inputs[1:])
        tape.inner[op] = index, inner
        return [inner.read(atom) for atom in op.bodies[index].outputs]

    def _backward(self, program: Program, tape: _Tape, cotangents: Cotangents) -> Cotangents:
        terms: dict[Atom, list[tuple[Op | None, Any, Tally]]] = {}

        def add(op: Op | None, atom: Atom, cotangent: Any | None) -> Tally | None:
            if cotangent is None or atom not in self._active:
                return None
            terms.setdefault(atom, []).append((op, cotangent, tally := Tally.of(cotangent)))
            return tally

        for atom, cotangent in zip(program.outputs, cotangents):
            self._measure(tape, atom)
            add(None, atom, cotangent)
        for op in reversed(program.ops):
            if op.name == OBSERVATION:
                continue
            totals = [self._total(var, terms.pop(var, [])) for var in op.outputs]
            entering = [cotangent for cotangent, _ in totals]
            if op.bodies:
                leave = self._leave_branch if op.name == "cond" else self._unwind_loop
                for atom, cotangent in zip(op.inputs, leave(op, tape, entering)):
                    add(op, atom, cotangent)
            elif any(cotangent is not None for cotangent in entering):
                try:
                    inputs = [tape.read(atom) for atom in op.inputs]
                    leaving, partials = self._pullbacks.of_op(op, inputs, entering)
                except Exception as error:
                    raise StepFailed(op, "has no derivative") from error
                handed = [add(op, atom, cotangent) for atom, cotangent in zip(op.inputs, leaving)]
                self._note_edges(op, [tally for _, tally in totals], handed, partials)
        return [self._total(var, terms.pop(var, []))[0] for var in program.inputs]

    def _note_edges(
        self, op: Op, entering: list[Tally | None], handed: list[Tally | None], partials: Cotangents
    ) -> None:
        total = sum(filter(None, entering), Tally())
        if len(op.outputs) > 1:
            self._record(op, None, total)
            for var, tally in zip(op.outputs, entering):
                self._record((var, 0), None, tally)
        for operand, (tally, partial) in enumerate(zip(handed, partials)):
            if tally is not None:
                value = None if partial is None else Tally.of(partial)
                record = self._record((node_key(op), operand), value, tally)
                record.is_birth |= is_faulty(tally) and not is_faulty(total)

    def _total(
        self, atom: Atom, terms: list[tuple[Op | None, Any, Tally]]
    ) -> tuple[Any | None, Tally | None]:
        if not terms:
            return None, None
        sums: dict[tuple[int, ...], tuple[Any, Tally]] = {}

        def summed(members: tuple[int, ...]) -> tuple[Any, Tally]:
            if len(members) == 1:
                return terms[members[0]][1:]
            if members not in sums:
                total = np.asarray(sum((terms[i][1] for i in members[1:]), terms[members[0]][1]))
                sums[members] = total, Tally.of(total)
            return sums[members]

        by_group: dict[Hashable, list[int]] = {}
        for index, (op, _, _) in enumerate(terms):
            if op is not None and (len(terms) > 1 or op.bodies):
                for group in self._groups.get(op, ()):
                    by_group.setdefault(group, []).append(index)
        for group, members in by_group.items():
            if len(members) > 1 or getattr(terms[members[0]][0], "bodies", None):
                self._record((atom, group), None, summed(tuple(members))[1])
        total, tally = summed(tuple(range(len(terms))))
        self._record(atom, None, tally)
        return total, tally

    def _pass_on(self, target: Atom, operand: int, cotangent: Any | None) -> None:
        """An edge that crosses a body's boundary, and changes nothing."""
        if cotangent is not None and target in self._active:
            self._record((target, operand), None, Tally.of(cotangent))

    def _leave_branch(self, op: Op, tape: _Tape, entering: Cotangents) -> Cotangents:
        index, inner = tape.inner[op]
        for var, cotangent in zip(op.outputs, entering):
            self._pass_on(var, index, cotangent)
        return [None, *self._backward(op.bodies[index], inner, entering)]

    def _unwind_loop(self, op: Op, tape: _Tape, entering: Cotangents) -> Cotangents:
        body, (skipped, n_consts, n_carry) = op.bodies[-1], loop_arity(op)
        iterations: list[Iteration] = tape.inner[op]
        carries = body.inputs[n_consts : n_consts + n_carry]
        is_reached = any(cotangent is not None for cotangent in entering)
        loop = self.loops.setdefault(op, LoopRecord())
        loop.length = max(loop.length, len(iterations))
        for var, cotangent in zip(op.outputs, entering):
            self._pass_on(var, 0, cotangent)
        chosen = choose_iterations(body, iterations, self._budget)
        outer = self._iteration, self._budget
        self._budget = self._budget // max(len(chosen), 1)
        carry, consts, rows = entering[:n_carry], [None] * n_consts, {}
        live, has_failed = carries_with_cotangents(op, entering, self._active), False
        for position, step in reversed(list(enumerate(iterations))):
            ys = [None if ct is None else ct[step.index] for ct in entering[n_carry:]]
            carry = [_or_zeros(ct, v) if has else None for ct, v, has in zip(carry, carries, live)]
            given, leaving = [*step.while_running(carry, True), *ys], None
            if position not in chosen and not is_reached:
                continue
            if position not in chosen:
                leaving = self._pullbacks.of_body(body, step.arguments, given)
            if leaving is None or not (has_failed or are_finite(leaving)):
                self._iteration = step.index
                loop.shown.add(step.index)
                leaving = self._backward(body, self._forward(body, step.arguments), given)
                for var, cotangent in zip(carries, leaving[n_consts:]) if position else ():
                    self._pass_on(var, CARRIED, cotangent)
                has_failed |= not are_finite(leaving)
            consts = list(map(_add, consts, leaving[:n_consts]))
            finished = step.while_running(carry, False)
            carry = list(map(_add, leaving[n_consts : n_consts + n_carry], finished))
            rows[step.index] = leaving[n_consts + n_carry :]
            plotted = carry if any(var in self._active for var in carries) else leaving
            if is_reached:
                loop.norms[step.index] = math.hypot(loop.norms.get(step.index, 0), _norm(plotted))
        self._iteration, self._budget = outer
        slices = body.inputs[n_consts + n_carry :]
        xs = [_stack([rows[i][k] for i in sorted(rows)], var) for k, var in enumerate(slices)]
        for var, cotangent in zip([*carries, *slices], [*carry, *xs]):
            self._pass_on(var, INITIAL, cotangent)
        return [*[None] * skipped, *consts, *carry, *xs]


def _norm(arrays: Cotangents) -> float:
    total = sum((Tally.of(array) for array in arrays if array is not None), Tally())
    return math.inf if is_faulty(total) else total.norm


def _add(first: Any | None, second: Any | None) -> Any | None:
    return second if first is None else first if second is None else np.asarray(first + second)


def _or_zeros(cotangent: Any | None, var: Atom) -> Any:
    return np.zeros(var.aval.shape, var.aval.dtype) if cotangent is None else cotangent


def _stack(rows: Cotangents, var: Atom) -> Any | None:
    if all(row is None for row in rows):
        return None
    return np.stack([_or_zeros(row, var) for row in rows])
