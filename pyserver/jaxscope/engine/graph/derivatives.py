"""One op's derivative, by JAX's own rule for it or by the user's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.activity import Cotangents, is_elementwise
from jaxscope.engine.graph.rules import CUSTOM
from jaxscope.engine.graph.running import run_ops, suits_numpy
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Atom, Op, Program

_Derivative = Callable[[list[Any], Cotangents], tuple[Cotangents, Cotangents]]
"""From an op's operands and its results' cotangents, to the operands' cotangents and partials."""


class Pullbacks:
    """Equal ops share one derivative, which is traced once."""

    def __init__(self, active: set[Atom]) -> None:
        self._active = active
        self._of_ops: dict[Hashable, _Derivative] = {}
        self._of_bodies: dict[Program, Callable[..., Cotangents]] = {}

    def of_op(
        self, op: Op, inputs: list[Any], cotangents: Cotangents
    ) -> tuple[Cotangents, Cotangents]:
        """Each operand's cotangent, and its partial if the op is elementwise."""
        which = self._which(op.inputs)
        key = _likeness(op), which, tuple(cotangent is None for cotangent in cotangents)
        if key not in self._of_ops:
            self._of_ops[key] = _prepared(op, _derivative(op, which), inputs, cotangents)
        leaving, partials = self._of_ops[key](inputs, cotangents)
        return _on_host(leaving), _on_host(partials)

    def of_body(self, body: Program, inputs: list[Any], cotangents: Cotangents) -> Cotangents:
        if body not in self._of_bodies:
            which = self._which(body.inputs)
            self._of_bodies[body] = jax.jit(
                lambda xs, cts: _pull(lambda args: rewrite.evaluate(body, args), which, xs, cts)
            )
        return _on_host(self._of_bodies[body](inputs, cotangents))

    def _which(self, atoms: Sequence[Atom]) -> tuple[int, ...]:
        return tuple(i for i, atom in enumerate(atoms) if atom in self._active)


def _likeness(op: Op) -> Hashable:
    key = op.primitive, tuple(op.params.items()), tuple(atom.aval for atom in op.inputs)
    try:
        hash(key)
    except TypeError:
        # Old JAX allows parameters that cannot be hashed.
        return op
    return key


def _derivative(op: Op, which: tuple[int, ...]) -> _Derivative:
    shapes = {atom.aval.shape for atom in (*op.inputs, *op.outputs)}
    # Partials need operands as large as the result, and a rule's jaxpr is for its own shapes alone.
    has_partials = is_elementwise(op) and not (op.name in CUSTOM and len(shapes) > 1)

    def apply(inputs: list[Any]) -> list[Any]:
        return rewrite.apply(op, inputs)

    def derivative(inputs: list[Any], cotangents: Cotangents) -> tuple[Cotangents, Cotangents]:
        leaving = _pull(apply, which, inputs, cotangents)
        if not has_partials:
            return leaving, [None] * len(inputs)
        result = op.outputs[0].aval
        spread = [jnp.broadcast_to(x, result.shape) for x in inputs]
        return leaving, _pull(apply, which, spread, [jnp.ones(result.shape, result.dtype)])

    return derivative


def _prepared(op: Op, derivative: _Derivative, *example: Any) -> _Derivative:
    """Op by op if that takes less compiling."""
    is_custom = op.name in CUSTOM
    # No two calls of a rule are equal, so compiling one as a whole would not pay.
    whole = derivative if is_custom else jax.jit(derivative)
    try:
        jaxpr, shapes = jax.make_jaxpr(whole, return_shape=True)(*example)
    except Exception:
        # A rule may branch on values. Any other error comes again when it runs.
        return derivative
    program, structure = _without_dead_ops(flatten(jaxpr)), jax.tree.structure(shapes)

    def op_by_op(*arguments: Any) -> tuple[Cotangents, Cotangents]:
        return structure.unflatten(run_ops(program, jax.tree.leaves(arguments)))

    if not is_custom:
        # The forward pass has compiled the op itself.
        is_cheap = all(suits_numpy(step) or step.name == op.name for step in program.ops)
        return op_by_op if is_cheap else whole
    is_flat = not any(step.bodies or step.name == CALLBACK for step in program.ops)
    reached = _reached(program, program.inputs[len(op.inputs) :])
    is_reached, _ = structure.unflatten([atom in reached for atom in program.outputs])
    return _without_constant_zeros(op_by_op if is_flat else whole, is_reached)


def _without_constant_zeros(derivative: _Derivative, is_reached: list[bool]) -> _Derivative:
    """Where a rule gives None, `vjp` gives zeros, which an infinity upstream would turn to NaN."""

    def corrected(inputs: list[Any], cotangents: Cotangents) -> tuple[Cotangents, Cotangents]:
        leaving, partials = derivative(inputs, cotangents)
        pairs = zip(_on_host(leaving), is_reached)
        return [x if x is None or flag or x.any() else None for x, flag in pairs], partials

    return corrected


def _pull(
    function: Callable[[list[Any]], list[Any]],
    which: tuple[int, ...],
    inputs: list[Any],
    cotangents: Cotangents,
) -> Cotangents:
    def restricted(chosen: dict[int, Any]) -> list[Any]:
        outputs = function([chosen.get(i, x) for i, x in enumerate(inputs)])
        return [y for y, cotangent in zip(outputs, cotangents) if cotangent is not None]

    _, pullback = jax.vjp(restricted, {i: inputs[i] for i in which})
    (leaving,) = pullback([cotangent for cotangent in cotangents if cotangent is not None])
    return [leaving.get(i) for i in range(len(inputs))]


def _without_dead_ops(program: Program) -> Program:
    needed, ops = set(program.outputs), []
    for op in reversed(program.ops):
        if op.name != OBSERVATION and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            ops.append(op)
    return Program(program.inputs, ops[::-1], program.outputs)


def _reached(program: Program, sources: Sequence[Atom]) -> set[Atom]:
    reached = set(sources)
    for op in program.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def _on_host(arrays: Cotangents) -> Cotangents:
    return [None if array is None else np.asarray(array) for array in arrays]
