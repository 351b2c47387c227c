"""One op's derivative, by JAX's own rule for it or by the user's."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.graph.activity import (
    Array,
    Cotangents,
    is_elementwise,
    is_elementwise_primitive,
)
from jaxscope.engine.graph.custom_rules import CUSTOM
from jaxscope.engine.graph.executables import Executables, eagerly, key_of, to_host
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Atom, Op, Program, shape_dtype

_Pull = Callable[..., Sequence[Array | None]]
"""From an op's operands and then its results' cotangents, to its active operands' cotangents."""


class _Derivative(NamedTuple):
    active: tuple[int, ...]
    """The positions of the operands that have a gradient."""
    pull: _Pull
    takes_any_shape: bool = False
    """If so, `pull` broadcasts, and its results are yet to be summed to their operands' shapes."""
    pull_partials: _Pull | None = None


class Pullbacks:
    """Equal ops share one derivative, which is traced once."""

    def __init__(self, active: set[Atom], executables: Executables) -> None:
        self._active, self._executables = active, executables
        self._by_op: dict[tuple[Op, tuple[bool, ...]], _Derivative] = {}
        self._by_key: dict[Hashable, _Derivative | None] = {}
        self._of_bodies: dict[Program, Callable[..., Cotangents]] = {}

    def prepare(self, op: Op) -> None:
        """Begin to compile it. A rule of the user's is not run unless a cotangent reaches it."""
        if op.name not in CUSTOM and not self._active.isdisjoint(op.outputs):
            self._derivative(op, tuple(var in self._active for var in op.outputs))

    def of_op(
        self, op: Op, inputs: Sequence[Array], cotangents: Cotangents
    ) -> tuple[Cotangents, Cotangents]:
        """Each operand's cotangent, and its partial if the op is elementwise."""
        derivative = self._derivative(op, tuple(ct is not None for ct in cotangents))
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        leaving: Cotangents = [None] * len(inputs)
        partials: Cotangents = [None] * len(inputs)
        result = op.outputs[0].aval
        for position, cotangent in zip(derivative.active, derivative.pull(*inputs, *given)):
            if derivative.takes_any_shape and cotangent is not None:
                shape = op.inputs[position].aval.shape
                cotangent = self._executables.sum_to(_spread(cotangent, result.shape), shape)
            leaving[position] = cotangent
        if derivative.pull_partials:
            operands = [*inputs, np.ones((), result.dtype)]
            if not derivative.takes_any_shape:
                operands = [_spread(x, result.shape) for x in operands]
            for position, each in zip(derivative.active, derivative.pull_partials(*operands)):
                partials[position] = None if each is None else _spread(each, result.shape)
        return leaving, partials

    def of_body(self, body: Program, inputs: Sequence[Array], cotangents: Cotangents) -> Cotangents:
        """Compiled whole, for an iteration that is not measured."""
        if body not in self._of_bodies:
            active = self._positions(body.inputs)

            def pull(xs: Sequence[ArrayLike], cts: Cotangents) -> Cotangents:
                reached = [ct is not None for ct in cts]
                given = [ct for ct in cts if ct is not None]
                pulled = _pull(partial(rewrite.evaluate, body), active, reached, *xs, *given)
                return list(map(dict(zip(active, pulled)).get, range(len(xs))))

            self._of_bodies[body] = jax.jit(pull)
        return list(map(to_host, self._of_bodies[body](inputs, cotangents)))

    def _positions(self, atoms: Sequence[Atom]) -> tuple[int, ...]:
        return tuple(i for i, atom in enumerate(atoms) if atom in self._active)

    def _derivative(self, op: Op, reached: tuple[bool, ...]) -> _Derivative:
        """`reached` says which of its results have a cotangent."""
        if (op, reached) not in self._by_op:
            active = self._positions(op.inputs)
            pull = partial(_pull, partial(rewrite.apply, op), active, reached)
            atoms = [*op.inputs, *(var for var, flag in zip(op.outputs, reached) if flag)]
            if op.name in CUSTOM:
                derivative = self._of_custom_rule(op, active, pull, atoms)
            else:
                derivative = self._of_any_shape(op, active, pull, atoms)
                derivative = derivative or self._compiled_whole(op, active, pull, atoms, reached)
            self._by_op[op, reached] = derivative
        return self._by_op[op, reached]

    def _of_any_shape(
        self, op: Op, active: tuple[int, ...], pull: _Pull, atoms: list[Atom]
    ) -> _Derivative | None:
        """Traced for scalars, it is elementwise too, and so needs no executables of its own."""
        if not is_elementwise_primitive(op):
            return None
        key = key_of(op, tuple(atom.aval.dtype for atom in atoms)), active
        if key not in self._by_key:
            self._by_key[key] = None
            program = _traced(pull, [jax.ShapeDtypeStruct((), atom.aval.dtype) for atom in atoms])
            if program and all(map(is_elementwise_primitive, program.ops)):
                for step in program.ops:
                    self._executables.of_op(step)
                run = partial(self._op_by_op, program)
                self._by_key[key] = _Derivative(active, run, True, run)
        result = op.outputs[0].aval
        for aval in (op.inputs[position].aval for position in active):
            if aval.shape != result.shape:
                given = jax.ShapeDtypeStruct(result.shape, aval.dtype)
                self._executables.of_sum(given, aval.shape)
        return self._by_key[key]

    def _compiled_whole(
        self,
        op: Op,
        active: tuple[int, ...],
        pull: _Pull,
        atoms: list[Atom],
        reached: tuple[bool, ...],
    ) -> _Derivative:
        def compiled(types: list[jax.ShapeDtypeStruct]) -> _Pull:
            key = key_of(op, tuple(types)), active, reached
            return self._executables.compiled(key, pull, types)

        whole = compiled([shape_dtype(atom.aval) for atom in atoms])
        if not is_elementwise(op):
            return _Derivative(active, whole)
        shape = op.outputs[0].aval.shape
        spread = [jax.ShapeDtypeStruct(shape, atom.aval.dtype) for atom in atoms]
        return _Derivative(active, whole, pull_partials=compiled(spread))

    def _of_custom_rule(
        self, op: Op, active: tuple[int, ...], pull: _Pull, atoms: list[Atom]
    ) -> _Derivative:
        """Op by op: no two calls of a rule are equal, so compiling one whole would not pay."""
        run = cotangents = eagerly(pull)
        if program := _traced(pull, [shape_dtype(atom.aval) for atom in atoms]):
            if not any(step.bodies or step.name == CALLBACK for step in program.ops):
                run = partial(self._op_by_op, program)
            reached = _downstream(program, program.inputs[len(op.inputs) :])
            cotangents = _without_constant_zeros(run, [y in reached for y in program.outputs])
        # Partials need operands as large as the result, and a rule is for its own shapes alone.
        has_partials = is_elementwise(op) and len({atom.aval.shape for atom in atoms}) == 1
        return _Derivative(active, cotangents, pull_partials=run if has_partials else None)

    def _op_by_op(self, program: Program, *arguments: Array) -> list[Array]:
        return list(map(to_host, rewrite.rewrite(program, arguments, self._executables)[0]))


def _pull(
    function: Callable[[list[ArrayLike]], list[jax.Array]],
    active: Sequence[int],
    reached: Sequence[bool],
    *arrays: ArrayLike,
) -> list[jax.Array]:
    """A `_Pull`, once it is given its first three arguments."""
    count = len(arrays) - sum(reached)
    inputs, cotangents = arrays[:count], arrays[count:]

    def restricted(*varied: ArrayLike) -> list[jax.Array]:
        chosen = dict(zip(active, varied))
        outputs = function([chosen.get(i, x) for i, x in enumerate(inputs)])
        return [y for y, flag in zip(outputs, reached) if flag]

    _, pullback = jax.vjp(restricted, *(inputs[i] for i in active))
    return list(pullback(list(cotangents)))


def _traced(pull: _Pull, types: Sequence[jax.ShapeDtypeStruct]) -> Program | None:
    # A rule may branch on values. Any other error comes again when it runs.
    with contextlib.suppress(Exception):
        return _without_dead_ops(flatten(jax.make_jaxpr(pull)(*types)))
    return None


def _without_constant_zeros(pull: _Pull, is_reached: list[bool]) -> _Pull:
    """Where a rule gives None, `vjp` gives zeros, which an infinity upstream would turn to NaN."""

    def corrected(*arrays: Array) -> Cotangents:
        pairs = zip(pull(*arrays), is_reached)
        return [x if x is None or flag or x.any() else None for x, flag in pairs]

    return corrected


def _spread(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _without_dead_ops(program: Program) -> Program:
    needed, ops = set(program.outputs), []
    for op in reversed(program.ops):
        if op.name != OBSERVATION and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            ops.append(op)
    return Program(program.inputs, ops[::-1], program.outputs)


def _downstream(program: Program, sources: Sequence[Atom]) -> set[Atom]:
    reached = set(sources)
    for op in program.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached
