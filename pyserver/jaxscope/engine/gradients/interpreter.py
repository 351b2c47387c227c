"""Running a `Program` one op at a time. A subclass says what to keep track of beside the values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import (
    CALLBACK,
    OBSERVATION,
    Atom,
    Const,
    Op,
    Program,
    is_key,
    is_small,
)
from jaxscope.engine.jax_internals import jaxprs

Extra = TypeVar("Extra")


@dataclass(slots=True)
class Cell(Generic[Extra]):
    value: Any
    """None when it depends on a callback."""
    extra: Extra | None = None


class NeedsCallback(Exception):
    pass


class Interpreter(Generic[Extra]):
    def __init__(self, permit: Callable[[], None] = lambda: None) -> None:
        """`permit` is asked before each op, and raises `CannotExamine` to stop."""
        self._permit = permit
        self.iterations: list[int] = []

    def constant(self, constant: Const, op: Op | None) -> Cell[Extra]:
        return Cell(constant.value)

    def track(self, op: Op, inputs: list[Cell[Extra]], outputs: list[Any]) -> list[Cell[Extra]]:
        raise NotImplementedError

    def observation(self, op: Op, inputs: list[Cell[Extra]]) -> None:
        pass

    def take(self, extra: Extra, index: int) -> Extra | None:
        """What is known of one slice of a scanned array."""
        return extra

    def stack(self, cells: Sequence[Cell[Extra]]) -> Extra | None:
        raise NotImplementedError

    def loop_body(self, body: Program) -> "Body[Extra]":
        return Body(self, body)

    def run(self, program: Program, arguments: Sequence[Cell[Extra]]) -> list[Cell[Extra]]:
        cells: dict[Atom, Cell[Extra]] = dict(zip(program.inputs, arguments))

        def read(atom: Atom, op: Op | None) -> Cell[Extra]:
            return self.constant(atom, op) if isinstance(atom, Const) else cells[atom]

        for op in program.ops:
            self._permit()
            try:
                outputs = self._step(op, [read(atom, op) for atom in op.inputs])
            except NeedsCallback:
                outputs = [Cell(None) for _ in op.outputs]
            cells.update(zip(op.outputs, outputs))
            for var in program.last_uses.get(op, ()):
                del cells[var]
        return [read(atom, None) for atom in program.outputs]

    def _step(self, op: Op, inputs: list[Cell[Extra]]) -> list[Cell[Extra]]:
        if op.name == CALLBACK or any(cell.value is None for cell in inputs):
            raise NeedsCallback
        if op.name == OBSERVATION:
            self.observation(op, inputs)
            return []
        if op.bodies:
            return getattr(self, f"_{op.name}")(op, inputs)
        return self.track(op, inputs, rewrite.apply(op, [cell.value for cell in inputs]))

    def _cond(self, op: Op, inputs: list[Cell[Extra]]) -> list[Cell[Extra]]:
        if op.params.get("branches_platforms"):
            return self.run(rewrite.platform_branch(op), inputs[1:])
        index = min(max(int(inputs[0].value), 0), len(op.bodies) - 1)
        return self.run(op.bodies[index], inputs[1:])

    def _scan(self, op: Op, inputs: list[Cell[Extra]]) -> list[Cell[Extra]]:
        n_consts, n_carry = jaxprs.scan_arity(op.params)
        consts, carry = inputs[:n_consts], inputs[n_consts : n_consts + n_carry]
        xs = [Cell(_on_host(cell.value), cell.extra) for cell in inputs[n_consts + n_carry :]]
        order = range(op.params["length"])[:: -1 if op.params["reverse"] else 1]
        body = self.loop_body(op.bodies[0])
        ys = {}
        for index in order:
            slices = [
                Cell(x.value[index], None if x.extra is None else self.take(x.extra, index))
                for x in xs
            ]
            outputs = self._iterate(body, index, [*consts, *carry, *slices])
            carry, ys[index] = outputs[:n_carry], outputs[n_carry:]
        if not order:
            return [
                *carry,
                *(Cell(jnp.zeros(v.aval.shape, v.aval.dtype)) for v in op.outputs[n_carry:]),
            ]
        columns = zip(*(ys[index] for index in sorted(ys)))
        return [*carry, *(Cell(_stack([c.value for c in ys]), self.stack(ys)) for ys in columns)]

    def _while(self, op: Op, inputs: list[Cell[Extra]]) -> list[Cell[Extra]]:
        test_consts, body_consts, carry = rewrite.split_while(op, inputs)
        body = self.loop_body(op.bodies[1])
        index = 0
        while True:
            verdict = rewrite.run_compiled(op.bodies[0], [c.value for c in (*test_consts, *carry)])
            if verdict is None:
                raise NeedsCallback
            running = np.asarray(verdict[0])
            if not running.any():
                return carry
            outputs = self._iterate(body, index, [*body_consts, *carry])
            carry = outputs if running.all() else self._keep_finished(op, running, carry, outputs)
            index += 1

    def _iterate(
        self, body: "Body[Extra]", index: int, inputs: list[Cell[Extra]]
    ) -> list[Cell[Extra]]:
        self._permit()
        self.iterations.append(index)
        try:
            outputs = body.run(inputs)
        finally:
            self.iterations.pop()
        if any(cell.value is None for cell in outputs):
            raise NeedsCallback
        return outputs

    def _keep_finished(
        self, loop: Op, running: Any, old: list[Cell[Extra]], new: list[Cell[Extra]]
    ) -> list[Cell[Extra]]:
        kept = []
        for before, after in zip(old, new):
            shape = np.shape(after.value)
            mask = np.broadcast_to(
                running.reshape(running.shape + (1,) * (len(shape) - running.ndim)), shape
            )
            select = Op("select_n", jax.lax.select_n_p, {}, [], [], loop.place)
            kept += self._step(select, [Cell(mask), before, after])
        return kept


class Body(Generic[Extra]):
    """A loop's body, for as long as that loop runs."""

    def __init__(self, interpreter: Interpreter[Extra], program: Program) -> None:
        self.interpreter, self.program = interpreter, program

    def run(self, inputs: list[Cell[Extra]]) -> list[Cell[Extra]]:
        return self.interpreter.run(self.program, inputs)


def _is_at_hand(value: Any) -> bool:
    """Whether the host may have it, where indexing and stacking need no compiling."""
    return is_small(value) and not is_key(value) and getattr(value, "is_fully_addressable", True)


def _on_host(value: Any) -> Any:
    return np.asarray(value) if _is_at_hand(value) else value


def _stack(values: list[Any]) -> Any:
    return (
        np.stack(list(map(np.asarray, values)))
        if all(map(_is_at_hand, values))
        else jnp.stack(values)
    )
