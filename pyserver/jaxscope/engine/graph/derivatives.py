"""One op's derivative, by JAX's own rule for it or by the user's."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial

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
from jaxscope.engine.graph.executables import (
    ArrayType,
    Executables,
    Function,
    eagerly,
    key_of,
    to_host,
    types_of,
)
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Atom, Op, Program, shape_dtype

_RUNS_WORTH_COMPILING = 200
"""Running a derivative op by op so many times costs about what compiling it whole does."""

_Pull = Callable[..., Sequence[Array | None]]
"""From an op's operands and then its results' cotangents, to its active operands' cotangents."""


_CotangentsAndPartials = tuple[Sequence[Array | None], Sequence[Array | None]]
_Derivative = Callable[[Sequence[Array], Sequence[Array]], _CotangentsAndPartials]
"""From the same, to the active operands' cotangents, and their partials if there are any."""


class Pullbacks:
    """Equal ops share one derivative, which is traced once."""

    def __init__(self, active: set[Atom], executables: Executables) -> None:
        self._active, self._executables = active, executables
        self._by_op: dict[tuple[Op, tuple[bool, ...]], _Derivative] = {}
        self._for_scalars: dict[Hashable, Program | None] = {}
        self._runs: Counter[Program] = Counter()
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
        pulled, slopes = derivative(inputs, given)
        active = self._positions(op.inputs)
        return _at(active, pulled, len(inputs)), _at(active, slopes, len(inputs))

    def of_body(self, body: Program, inputs: Sequence[Array], cotangents: Cotangents) -> Cotangents:
        """Compiled whole, for an iteration that is not measured."""
        if body not in self._of_bodies:
            active = self._positions(body.inputs)

            def pull(xs: Sequence[ArrayLike], cts: Cotangents) -> Cotangents:
                reached = [ct is not None for ct in cts]
                given = [ct for ct in cts if ct is not None]
                pulled = _pull(partial(rewrite.evaluate, body), active, reached, *xs, *given)
                return _at(active, pulled, len(xs))

            self._of_bodies[body] = jax.jit(pull)
        return list(map(to_host, self._of_bodies[body](inputs, cotangents)))

    def _positions(self, atoms: Sequence[Atom]) -> tuple[int, ...]:
        return tuple(i for i, atom in enumerate(atoms) if atom in self._active)

    def _derivative(self, op: Op, reached: tuple[bool, ...]) -> _Derivative:
        """`reached` says which of its results have a cotangent."""
        if (op, reached) not in self._by_op:
            active = self._positions(op.inputs)
            pull = partial(_pull, partial(rewrite.apply, op), active, reached)
            types = types_of([*op.inputs, *itertools.compress(op.outputs, reached)])
            if op.name in CUSTOM:
                derivative = self._of_custom_rule(op, pull, types)
            elif program := self._traced_for_scalars(op, active, pull, types):
                derivative = self._of_elementwise(program, [types[i] for i in active], types[-1])
            else:
                derivative = self._compiled_whole(op, (active, reached), pull, types)
            self._by_op[op, reached] = derivative
        return self._by_op[op, reached]

    def _traced_for_scalars(
        self, op: Op, active: tuple[int, ...], pull: _Pull, types: Sequence[ArrayType]
    ) -> Program | None:
        """If all of it is elementwise, it serves any shapes with the executables that there are."""
        if not is_elementwise_primitive(op):
            return None
        key = key_of(op, tuple(each.dtype for each in types)), active
        if key not in self._for_scalars:
            self._for_scalars[key] = None
            program = _traced(pull, [ArrayType((), each.dtype) for each in types])
            if program and all(map(is_elementwise_primitive, program.ops)):
                self._for_scalars[key] = program
                for step in program.ops:
                    self._executables.of_op(step)
        return self._for_scalars[key]

    def _of_elementwise(
        self, program: Program, active: list[ArrayType], result: ArrayType
    ) -> _Derivative:
        sums = [self._executables.of_sum(result.shape, each) for each in active]
        shape = 2, *result.shape

        def derivative(
            inputs: Sequence[Array], cotangents: Sequence[Array]
        ) -> _CotangentsAndPartials:
            # A cotangent of ones gives the partials, in the same run.
            both = np.empty(shape, result.dtype)
            both[0], both[1] = cotangents[0], 1
            pulled = [_spread(x, shape) for x in self._of_scalars(program)(*inputs, both)]
            return [sum_(x[0])[0] for sum_, x in zip(sums, pulled)], [x[1] for x in pulled]

        return derivative

    def _of_scalars(self, program: Program) -> Function:
        self._runs[program] += 1
        if program.ops and self._runs[program] > _RUNS_WORTH_COMPILING:
            return self._executables.of_scalars(program)
        return partial(self._op_by_op, program)

    def _compiled_whole(
        self, op: Op, variant: Hashable, pull: _Pull, types: tuple[ArrayType, ...]
    ) -> _Derivative:
        def compiled(given: tuple[ArrayType, ...]) -> _Pull:
            return self._executables.compiled((key_of(op, given), variant), pull, given)

        if not is_elementwise(op):
            return _with_partials(compiled(types), None, types[-1])
        spread = tuple(ArrayType(types[-1].shape, each.dtype) for each in types)
        return _with_partials(compiled(types), compiled(spread), types[-1])

    def _of_custom_rule(self, op: Op, pull: _Pull, types: Sequence[ArrayType]) -> _Derivative:
        """Op by op: no two calls of a rule are equal, so compiling one whole would not pay."""
        run = cotangents = eagerly(pull)
        if program := _traced(pull, types):
            if not any(step.bodies or step.name == CALLBACK for step in program.ops):
                run = partial(self._op_by_op, program)
            reached = _downstream(program, program.inputs[len(op.inputs) :])
            cotangents = _without_constant_zeros(run, [y in reached for y in program.outputs])
        # Partials need operands as large as the result, and a rule is for its own shapes alone.
        has_partials = is_elementwise(op) and len({each.shape for each in types}) == 1
        return _with_partials(cotangents, run if has_partials else None, types[-1])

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


def _traced(pull: _Pull, types: Sequence[ArrayType]) -> Program | None:
    # A rule may branch on values. Any other error comes again when it runs.
    with contextlib.suppress(Exception):
        return _without_dead_ops(flatten(jax.make_jaxpr(pull)(*map(shape_dtype, types))))
    return None


def _with_partials(pull: _Pull, pull_partials: _Pull | None, result: ArrayType) -> _Derivative:
    """`pull_partials` is given operands of the result's shape, and a cotangent of ones."""

    def derivative(inputs: Sequence[Array], cotangents: Sequence[Array]) -> _CotangentsAndPartials:
        if pull_partials is None:
            return pull(*inputs, *cotangents), ()
        spread = [_spread(x, result.shape) for x in inputs]
        return pull(*inputs, *cotangents), pull_partials(*spread, np.ones(*result))

    return derivative


def _at(positions: Sequence[int], arrays: Sequence[Array | None], count: int) -> Cotangents:
    return list(map(dict(zip(positions, arrays)).get, range(count)))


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
