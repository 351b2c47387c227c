"""A difference that is mostly rounding, though its true value is well determined."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import CASTS, MOVES, Flow, carries_data, maker
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_float
from jaxscope.engine.ir.roundings import digits, epsilon, fold, signs, widened
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.ir.trials import Hit
from jaxscope.model.spelling import spell_number

SHARE = 0.2
"""Of its elements, so many must have kept less than two digits."""
_KEPT_ROUNDINGS, _SUMS = 25, 64
_UNSTABLE, _NO_IDENTITY = 30, 8
VARIANCE = "subtract the mean first and then square, as `jnp.var` does"
_CURES = {"exp": "use `jnp.expm1`", "cos": "write `2 * jnp.sin(x / 2) ** 2`"}
_ANY_CURE = "rearrange it so that the common part is never computed, or centre the data first"


def may_cancel(op: Op, flow: Flow) -> bool:
    """Both sides must be computed. With data on one side, the data's own rounding is as large."""
    if op.name != "sub" or not is_float(op.outputs[0].aval) or not op.outputs[0].aval.size:
        return False
    first, second = (_origins(x, flow) for x in op.inputs)
    made = [maker(x) for x in (*first, *second) if not (type(x) is Const and x.aval.size == 1)]
    return bool(made) and first != second and all(m and m.name != "reduce_max" for m in made)


def _origins(atom: Atom, flow: Flow) -> set[Atom]:
    def moves(op: Op, x: Atom) -> bool:
        return op.name in MOVES and carries_data(op, x)

    sources = flow.backward([atom], moves)
    is_passed_on = (x for x in sources if not isinstance(x, Const) and x.outer)
    made = {x for x in sources if not ((op := maker(x)) and (op.name in MOVES or op.bodies))}
    return made.difference(is_passed_on)


def cure(op: Op, flow: Flow) -> str | None:
    """For a form that is known to be unstable."""
    first, second = ([m for m in map(maker, _origins(x, flow)) if m] for x in op.inputs)
    is_mean = any(m.name in ("div", "reduce_sum", "mul", "psum") for m in first)
    squares = (m for m in second if m.name in ("integer_pow", "square") or len(set(m.inputs)) == 1)
    if is_mean and any(_is_mean(m.inputs[0], flow) for m in squares if m.name not in _CURES):
        return VARIANCE
    has_one = 1 in map(flow.constant, op.inputs)
    return next((_CURES[m.name] for m in first + second if has_one and m.name in _CURES), None)


def _is_mean(atom: Atom, flow: Flow) -> bool:
    sources = flow.backward([atom], lambda op, _: op.name in (*CASTS, "div", "slice", "unstack"))
    return any(op and op.name in ("reduce_sum", "psum") for op in map(maker, sources))


def _noise(inputs: list[Any], result: Any) -> jax.Array:
    """One rounding of the operands, where the result is not much more. Elsewhere 0."""
    noise = jnp.abs(widened(inputs[0])) * epsilon(result.dtype)
    return jnp.where(jnp.abs(widened(result)) < _KEPT_ROUNDINGS * noise, noise, 0)


def share(inputs: list[Any], outputs: list[Any]) -> jax.Array:
    return jnp.mean(_noise(inputs, outputs[0]) > 0)


def unstable(
    program: Program, ops: Sequence[Op], arguments: Sequence[Any], runner: Runner
) -> list[Op]:
    """Those whose rounding is far more than one rounding of the call's data would move them.

    That is read from a derivative, which the cancellation does not spoil, and so needs no float64.
    """
    flow, runnable = Flow.of(program), program.without_callbacks()
    atoms = (x for op in runnable.walk() for x in op.inputs if isinstance(x, Const))
    data = list(dict.fromkeys(x for x in atoms if is_float(x.aval) and x.aval.size > 1))

    def moving(is_alike: Any, *values: Any) -> Any:
        given = [*values, *(jnp.asarray(x.value) for x in data)]
        positions = [n for n, x in enumerate(given) if is_float(x)]

        def run(*floats: Any) -> Any:
            traced = dict(zip(positions, floats))
            now = [traced.get(n, x) for n, x in enumerate(given)]
            rule = _Cancelled(ops, dict(zip(data, now[len(values) :])))
            return rewrite.rewrite(runnable, now[: len(values)], rule, runner.mesh)[1]

        # Errors that are alike throughout an array do not average out.
        ways = (jnp.where(is_alike, signs((), n), signs(given[n].shape, n)) for n in positions)
        tangents = [given[n] * way for n, way in zip(positions, ways)]
        return (), jax.jvp(run, [given[n] for n in positions], tangents), None

    key = _Cancelled, tuple(ops)
    (found, scattered), (_, alike) = (
        runner.launch(program.compiled, key, moving, flag, *arguments, is_brief=program.is_brief)[1]
        for flag in (np.False_, np.True_)
    )

    def is_unstable(key: int, op: Op) -> bool:
        noise = np.linalg.norm(found[key][1].astype(float))
        slopes = [np.linalg.norm(each[key][2].astype(float)) for each in (scattered, alike)]
        # The two sides of an identity cancel too, and then there is nothing to lose.
        has_value = cure(op, flow) or (
            slopes[0] > _NO_IDENTITY * noise and not _compares(op, {*program.inputs, *data}, flow)
        )
        moves = max(slopes) * epsilon(op.outputs[0].aval.dtype)
        return bool(has_value and noise > _UNSTABLE * moves)

    return [op for key, op in enumerate(ops) if key in found and is_unstable(key, op)]


def _compares(op: Op, given: set[Atom], flow: Flow) -> bool:
    """Whether one side has an array of its own, as a model and its reference do. They may agree."""
    first, second = (flow.backward([x]).keys() & given for x in op.inputs)
    is_computed = bool(first and second)
    return is_computed and any(is_float(x.aval) and x.aval.size > 1 for x in first ^ second)


class _Cancelled(rewrite.Rule):
    """At each op's worst: the share that cancels, and of that part its rounding and its value."""

    def __init__(self, ops: Sequence[Op], consts: dict[Const, Any]) -> None:
        self._ops, self._consts = list(ops), consts

    def constant(self, atom: Const) -> Any:
        return self._consts.get(atom, atom.value)

    def keys(self, program: Program) -> list[int]:
        return [self._ops.index(op) for op in program.walk() if op in self._ops]

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if op not in self._ops:
            return {}
        noise = _noise(inputs, outputs[0])
        parts = noise, jnp.where(noise > 0, widened(outputs[0]), 0)
        numbers = [share(inputs, outputs), *(fold(x, _SUMS) for x in parts)]
        return {self._ops.index(op): [x.astype(np.float32) for x in numbers]}

    def blank(self, key: int) -> Any:
        length = min(self._ops[key].outputs[0].aval.size, _SUMS)
        return [jnp.zeros(shape, np.float32) for shape in ((), length, length)]

    def merge(self, first: Any, second: Any) -> Any:
        return [jnp.where(first[0] >= second[0], *pair) for pair in zip(first, second)]


def facts(inputs: list[Any], outputs: list[Any]) -> list[Any]:
    noise = _noise(inputs, outputs[0])
    worst, operand = jnp.argmax(noise), jnp.broadcast_to(widened(inputs[0]), noise.shape)
    count = jnp.sum(noise > 0) * (share(inputs, outputs) >= SHARE)
    return [count, operand.ravel()[worst], widened(outputs[0]).ravel()[worst]]


def rounded_otherwise(inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
    (y,) = outputs
    return [y + (jnp.sign(shift) * _noise(inputs, y) / 2).astype(y.dtype)]


def describe(op: Op, hit: Hit, flow: Flow) -> dict[str, Any]:
    (count, operand, result), aval = hit.facts, op.outputs[0].aval
    total = digits(aval.dtype)
    lost = min(round(math.log10(abs(operand / result))), total) if result else total
    name = flow.name_of(op.outputs)
    among = f", in {count:,} of {aval.size:,} elements" * (aval.size > 1)
    return {
        "message": f"{f'`{name}`' if name else 'this subtraction'} loses {lost} of {aval.dtype}'s "
        f"{total} digits: both sides are near {spell_number(operand)}, and differ by "
        f"{spell_number(abs(result))}{among}",
        "label": "mostly rounding",
        "help": cure(op, flow) or _ANY_CURE,
    }
