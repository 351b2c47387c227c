"""Single operations whose slope can ruin a gradient: saturating units, and poles.

Following a gradient op by op is slow. So the program's shape first says whether it has any such op
on the way to that gradient.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import Phase, phase_of
from jaxscope.engine.ir.program import OBSERVATION, Atom, Const, Op, Program, is_inexact, is_small
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.jax_internals.jax_frames import is_jax_code
from jaxscope.engine.nans import propagation
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.taps.tap import Tap

SATURATING = ("tanh", "logistic", "exp", "exp2", "expm1", "erf", "erfc", "atan")
WITH_OWN_RULE = ("softmax", "softplus")
POLES = ("div", "log", "log1p", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "atan2")
POLES += ("acos", "asin", "atanh", "acosh")
PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated", "triangular_solve"}
"""Of two operands, one is the cotangent. Elsewhere all are."""

_KEEP_ZERO = {
    *propagation.MOVES,
    "add",
    "add_any",
    "sub",
    "neg",
    "reduce_sum",
    "convert_element_type",
}
_MIDDLES = {"tanh": 0.0, "logistic": 0.5}
_IN_SLOPES = {"mul", "div", "sub", "one_minus_square"}
_MAX_FLAGS = 2**26
_SAMPLED = 4096

_Array = jax.Array | np.ndarray


class _Units(NamedTuple):
    """The ops of saturating units on the paths to a cotangent, as a bit for each."""

    on_some: int = 0
    on_all: int = 0


def may_be_starved(
    program: Program,
    call: CallInfo,
    faint: Collection[Tap],
    fed: Collection[Tap],
    zeros: Collection[Tap],
) -> bool:
    """Whether a `faint` gradient comes through a unit that no `fed` one shows to be working.

    A path through the weights `zeros` does not count, as in a layer that starts at zero.
    """
    units = _units_by_tap(program, call, zeros)
    working = [units[tap] for tap in fed if tap in units]
    passed = functools.reduce(operator.or_, (each.on_all for each in working), 0)
    harmless = {0, *(each.on_some for each in working)}
    suspects = (units[tap] for tap in faint if tap in units)
    return any(each.on_all & ~passed or each.on_some not in harmless for each in suspects)


def _units_by_tap(program: Program, call: CallInfo, zeros: Collection[Tap]) -> dict[Tap, _Units]:
    zero: set[Atom] = set()
    known: dict[Atom, _Units] = {}
    by_tap, bit = {}, 1
    for op in program.ops:
        given = [known[x] for x in op.inputs if x in known]
        if op.name == OBSERVATION:
            if op.params["is_gradient"]:
                by_tap[op.params["tap"]] = _joined(given, is_product=False)
            elif op.params["tap"] in zeros:
                zero.update(op.inputs)
        elif _gives_zero(op, zero):
            zero.update(op.outputs)
        elif _phase(op, call).pass_ == "backward":
            units = _joined(given, op.name in PRODUCTS)
            if any(unit_of(inner, call) for inner in _within(op)):
                units, bit = _Units(units.on_some | bit, units.on_all | bit), bit << 1
            known.update((var, units) for var in op.outputs if is_inexact(var.aval))
    return by_tap


def _joined(given: list[_Units], is_product: bool) -> _Units:
    some, every = zip(*given or [_Units()])
    join = operator.or_ if is_product else operator.and_
    return _Units(functools.reduce(operator.or_, some), functools.reduce(join, every))


def _gives_zero(op: Op, zero: set[Atom]) -> bool:
    operands = [
        x in zero or (isinstance(x, Const) and not x.aval.shape and x.value == 0)
        for x in op.inputs
        if is_inexact(x.aval)
    ]
    if op.name in PRODUCTS:
        return any(operands[: 1 if op.name == "div" else None])
    return bool(operands) and all(operands) and op.name in _KEEP_ZERO


def unit_of(op: Op, call: CallInfo) -> str | None:
    """The saturating unit whose slope this op applies to a cotangent, if any."""
    phase = _phase(op, call)
    if phase.pass_ != "backward":
        return None
    if phase.custom_rule == "jvp":
        frames = (*op.place.all_frames(), *(call.caller.frames() if call.caller else ()))
        names = (code.co_name for code, _ in frames if is_jax_code(code))
        return next((name for name in names if name in WITH_OWN_RULE), None)
    return phase.derivative_of if phase.derivative_of in SATURATING else None


def _phase(op: Op, call: CallInfo) -> Phase:
    return phase_of(call.stack + op.place.full_stack, op.name)


def may_have_pole(op: Op, call: CallInfo) -> bool:
    """Whether it scales a cotangent by an array of slopes that have a pole."""
    if op.name not in ("mul", "div") or any(math.prod(x.aval.shape) < 2 for x in op.inputs):
        return False
    phase = _phase(op, call)
    if phase.pass_ != "backward":
        return False
    return op.name == "div" or phase.derivative_of in POLES or any(map(_is_reciprocal, op.inputs))


def _is_reciprocal(atom: Atom) -> bool:
    op = None if isinstance(atom, Const) else atom.op
    if op and op.name in ("broadcast_in_dim", "reshape", "convert_element_type"):
        return _is_reciprocal(op.inputs[0])
    return bool(op) and op.name in ("rsqrt", "div", "pow")


def _within(op: Op) -> Sequence[Op]:
    return [op, *(inner for body in op.bodies for inner in body.walk())]


def log_excess(factor: _Array, result: _Array, divides: bool) -> float:
    """How much steeper the slope is at the largest element of `result` than is usual in `factor`.

    A choice of units makes all of the slopes steep, and a pole only those near it.
    """
    worst, sample = _computed(_worst_and_sample, factor, result)
    with np.errstate(all="ignore"):
        logs = np.log(np.append(worst, sample).astype(np.float64)) * (-1 if divides else 1)
    usual = np.sort(logs[1:][np.isfinite(logs[1:])])
    if not usual.size or not np.isfinite(logs[0]):
        return 0.0
    return float(logs[0] - usual[(usual.size - 1) // 2])


class Ends:
    """Where the forward pass left each unit's outputs, which its slope does not tell."""

    def __init__(self) -> None:
        self._flags: dict[Op, _Array] = {}
        """For an `exp`, the inputs that are masked. Otherwise, the outputs in the upper half."""
        self._room = _MAX_FLAGS

    def note(self, op: Op, inputs: Sequence[_Array], outputs: Sequence[jax.Array]) -> None:
        if op.name not in ("exp", *_MIDDLES) or not 0 < outputs[0].size < self._room:
            return
        self._room -= outputs[0].size * (op not in self._flags)
        if op.name == "exp":
            self._flags[op] = _computed(_masked, inputs[0])
        else:
            self._flags[op] = outputs[0].real > _MIDDLES[op.name]

    def pull(self, unit: str, cotangent: _Array, factor: _Array, factor_atom: Atom) -> float:
        """What the loss would gain, to first order, if the unit's outputs left their ends by 1.

        A confident classifier's are where the loss wants them, so nothing pulls on them.
        """
        sources = (
            var.op for var in upstream([factor_atom], passes=lambda op: op.name in _IN_SLOPES)
        )
        name = "exp" if unit == "softmax" else unit
        source = next((each for each in sources if each and each.name == name), None)
        flags = self._flags.get(source) if source else None
        flags = flags if flags is not None and flags.shape == cotangent.shape else None
        never = np.asarray(False)
        if unit == "softmax":
            cotangent = _computed(_centred, cotangent, factor)
        if unit.startswith(("exp", "soft")):
            highs = [never]
            masked = never if flags is None else flags
        else:
            highs, masked = [never, ~never] if flags is None else [flags], never
        pulls = (_computed(_pull, cotangent, h, masked) for h in highs)
        return sum(map(float, pulls))


def _centred(xp: ModuleType, cotangent: _Array, weights: _Array) -> _Array:
    """One weight of a softmax rises only as another falls. Its axis is the one that sums to 1."""
    result = cotangent
    for axis in range(weights.ndim):
        is_axis = (xp.abs(weights.sum(axis) - 1) < 0.01).all()
        result = xp.where(
            is_axis, cotangent - (cotangent * weights).sum(axis, keepdims=True), result
        )
    return result


def _masked(xp: ModuleType, x: _Array) -> _Array:
    """A mask gives many inputs one huge negative value, or nearly."""
    return xp.real(x) <= xp.minimum(0.99 * xp.real(x).min(), -9e3)


def _worst_and_sample(xp: ModuleType, factor: _Array, result: _Array) -> tuple[_Array, _Array]:
    sizes = xp.abs(xp.broadcast_to(factor, result.shape)).ravel()
    every = xp.abs(factor).ravel()
    return sizes[xp.abs(result).argmax()], every[:: every.size // _SAMPLED + 1]


def _pull(xp: ModuleType, cotangent: _Array, is_high: _Array, is_masked: _Array) -> _Array:
    real = xp.real(cotangent).astype(np.float32)
    return xp.maximum(xp.where(is_high, real, -real), 0).sum(where=~is_masked)


def _computed(function: Callable[..., Any], *arrays: _Array) -> Any:
    """`function` takes an array module first. NumPy needs no compiling, but only small arrays."""
    if all(is_small(x) and getattr(x, "is_fully_addressable", True) for x in arrays):
        return function(np, *map(np.asarray, arrays))
    return _on_device(function, *arrays)


_on_device = jax.jit(lambda function, *arrays: function(jnp, *arrays), static_argnums=0)
