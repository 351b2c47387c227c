"""A running total that has grown too large for what is added to it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import Flow, carries_data
from jaxscope.engine.ir.program import Atom, Op, Program, Var, is_float
from jaxscope.engine.ir.roundings import digits, epsilon, fold, widened
from jaxscope.engine.ir.runner import Runner

LOST = 0.05
"""The share of the total that must have gone astray."""
_LONG_WHILE, _SUMS = 10_000, 64


class Total(NamedTuple):
    op: Op
    side: int
    """Of the total, among the operands."""
    dtype: Any
    """In which it is kept."""
    length: int | None
    """Of its loop. None if it is handed from call to call."""


def find(op: Op, program: Program) -> Total | None:
    """What is added must not depend on the total. An average or a fixed point corrects itself."""
    if op.name != "add" or not is_float(op.outputs[0].aval) or not op.outputs[0].aval.size:
        return None
    found = None
    for side, atom in enumerate(op.inputs):
        if isinstance(atom, Var) and atom.op and atom.op.name == "convert_element_type":
            atom = atom.op.inputs[0]
        is_alike = is_float(atom.aval) and atom.aval.shape == op.outputs[0].aval.shape
        if is_alike and isinstance(atom, Var) and not atom.op:
            found = found or _total(op, side, atom, program)
    return found


def _total(op: Op, side: int, var: Var, program: Program) -> Total | None:
    def keeps(user: Op, x: Atom) -> bool:
        return user.name in ("convert_element_type", "select_n") and carries_data(user, x)

    flow, dtype = Flow.of(program), var.aval.dtype
    around, length = flow.around[op], None
    new = flow.forward(op.outputs, keeps, around)
    if var.carried:
        length = around[-1].length or _LONG_WHILE
        if var.carried[0] not in new or epsilon(dtype) * length < LOST:
            return None
    elif around or not any(x in flow.results and x.aval.dtype == dtype for x in new):
        return None
    is_added = op.inputs[1 - side] not in flow.forward([var], within=around)
    is_used = is_added and not flow.results.isdisjoint(flow.forward(op.outputs))
    return Total(op, side, dtype, length) if is_used else None


def _terms(total: Total, inputs: list[Any]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The total, what is added, and what it gains. XLA might skip a cast, and not this rounding."""
    before, term = widened(inputs[total.side]), widened(inputs[1 - total.side])
    kind = jnp.finfo(total.dtype)
    after = lax.reduce_precision(before + term, kind.nexp, kind.nmant)
    return before, jnp.broadcast_to(term, before.shape), after - before


def error_per_step(total: Total, inputs: list[Any]) -> jax.Array:
    """As a share of the total. From call to call, only a term that is lost whole counts."""
    before, term, gain = _terms(total, inputs)
    error = jnp.abs(term - gain).sum() * (bool(total.length) | jnp.all(gain == 0))
    return jnp.nan_to_num(error / (jnp.abs(before) + jnp.abs(term)).sum())


def lost_in_loops(
    program: Program, totals: Sequence[Total], arguments: Sequence[Any], runner: Runner
) -> dict[Total, float]:
    """The share of what was added that each did not gain. Most roundings cancel out."""
    runnable = program.without_callbacks()

    def summing(*values: Any) -> Any:
        return (), rewrite.rewrite(runnable, values, _Errors(totals), runner.mesh)[1], None

    found = runner.launch(program.compiled, (_Errors, *totals), summing, *arguments)[1]
    norms = {totals[key]: np.linalg.norm(sums.astype(float), axis=1) for key, sums in found.items()}
    return {total: error / max(added, error) for total, (added, error) in norms.items() if error}


class _Errors(rewrite.Rule):
    def __init__(self, totals: Sequence[Total]) -> None:
        self._totals, self._keys = totals, {total.op: key for key, total in enumerate(totals)}

    def keys(self, program: Program) -> list[int]:
        return [self._keys[op] for op in program.walk() if op in self._keys]

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if (key := self._keys.get(op)) is None:
            return {}
        _, term, gain = _terms(self._totals[key], inputs)
        return {key: jnp.stack([fold(term, _SUMS), fold(term - gain, _SUMS)]).astype(np.float32)}

    def blank(self, key: int) -> Any:
        return jnp.zeros((2, min(self._totals[key].op.outputs[0].aval.size, _SUMS)), np.float32)

    def merge(self, first: Any, second: Any) -> Any:
        return first + second


def describe(total: Total, lost: float | None, flow: Flow) -> dict[str, Any]:
    """`lost` is unknown for one that is handed from call to call."""
    name, kind = (
        flow.name_of([total.op.inputs[total.side], *total.op.outputs]),
        np.dtype(total.dtype),
    )
    subject, count = f"`{name}`" if name else "this total", digits(kind)
    if lost is None:
        what = f"has stopped growing: what is added is below the last of {kind}'s {count} digits"
    else:
        gone = min(max(count - round(-math.log10(lost)), 1), count)
        what = f"is off by {lost:.0%} of what was added: it has lost {gone} of {count} digits"
    wider = "in float32" if kind.itemsize < 4 else "in parts that are added at the end"
    return {
        "message": f"{subject} {what}",
        "label": "rounds away what is added",
        "help": f"keep the total {wider}, or stack the terms and `sum` them",
    }
