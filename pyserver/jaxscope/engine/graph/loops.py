"""Running a loop forwards with its body compiled, and keeping what each iteration was given."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.activity import (
    Cotangents,
    loop_arity,
)
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import (
    OBSERVATION,
    CannotExamine,
    Op,
    Program,
    is_inexact,
)

_MIN_ITERATIONS = 8


@dataclass(frozen=True, slots=True)
class Iteration:
    index: int
    arguments: list[Any]
    is_finite: bool
    running: Any | None = None
    """Under `vmap`, the lanes whose `while` has not ended."""

    def while_running(self, cotangents: Cotangents, wanted: bool) -> Cotangents:
        if self.running is None:
            return cotangents if wanted else [None] * len(cotangents)
        lanes = self.running == wanted
        return [
            None if ct is None else np.asarray(rewrite.keep_finished(lanes, np.zeros_like(ct), ct))
            for ct in cotangents
        ]


def run_loop(op: Op, inputs: list[Any]) -> tuple[list[Iteration], list[Any]]:
    skipped, n_consts, n_carry = loop_arity(op)
    consts, carry = inputs[skipped:][:n_consts], inputs[skipped + n_consts :][:n_carry]
    xs = [np.asarray(x) if is_inexact(x) else x for x in inputs[skipped + n_consts + n_carry :]]
    order: Any = itertools.count()
    if op.name == "scan":
        order = range(op.params["length"])[:: -1 if op.params["reverse"] else 1]
    iterations, ys = [], {}
    for index in order:
        running = np.True_
        if op.name == "while":
            running = np.asarray(_run_compiled(op, op.bodies[0], [*inputs[:skipped], *carry])[0])
            if not running.any():
                break
        arguments = [*consts, *carry, *(x[index] for x in xs)]
        outputs = list(_run_compiled(op, op.bodies[-1], arguments))
        lanes = None if running.all() else running
        if lanes is not None:
            outputs = [rewrite.keep_finished(lanes, *pair) for pair in zip(carry, outputs)]
        iterations.append(Iteration(index, arguments, are_finite(outputs), lanes))
        carry, ys[index] = outputs[:n_carry], outputs[n_carry:]
    columns = [[ys[i][k] for i in sorted(ys)] for k in range(len(op.outputs) - n_carry)]
    stacked = [
        (np if is_inexact(var.aval) else jnp).stack(column)
        if column
        else jnp.zeros(var.aval.shape, var.aval.dtype)
        for column, var in zip(columns, op.outputs[n_carry:])
    ]
    return iterations, [*carry, *stacked]


def _run_compiled(op: Op, body: Program, arguments: list[Any]) -> list[Any]:
    if (outputs := rewrite.run_compiled(body, arguments)) is None:
        raise CannotExamine(f"its `{op.name}` has a callback, which must not run again")
    return outputs


def choose_iterations(body: Program, iterations: list[Iteration], budget: int) -> set[int]:
    """Those to measure: evenly spread, with the first that gives a value that is not finite."""
    ops = [op.name for op in body.walk() if op.name != OBSERVATION]
    count = max(budget // max(len(ops), 1), _MIN_ITERATIONS)
    if count >= len(iterations) or "while" in ops:
        return set(range(len(iterations)))
    faulty = (position for position, step in enumerate(iterations) if not step.is_finite)
    spread = np.linspace(0, len(iterations) - 1, count).round().astype(int).tolist()
    return {*spread, *itertools.islice(faulty, 1)}


def are_finite(arrays: Cotangents) -> bool:
    return all(x is None or not is_inexact(x) or np.isfinite(np.asarray(x)).all() for x in arrays)
