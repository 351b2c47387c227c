"""What went wrong at a birth, in words. The first rule that recognises it is used."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import Location, Phase
from jaxscope.model.spelling import spell_number


@dataclass(frozen=True)
class Facts:
    """One element of a birth."""

    primitive: str
    operands: tuple[Any, ...]
    """Empty unless the primitive is elementwise."""
    nan: bool
    dtype: Any
    params: Any
    phase: Phase
    location: Location
    order: int
    """Of the derivative that it belongs to, if any."""

    @property
    def derivative(self) -> str:
        nth = _ORDINALS.get(self.order, f"{self.order}th ")
        return f"the {nth}derivative"

    @property
    def x(self) -> float:
        """The first operand, or NaN if there is none that is real."""
        return (
            float(self.operands[0])
            if self.operands and not np.iscomplexobj(self.operands[0])
            else math.nan
        )

    @property
    def from_finite(self) -> bool:
        return all(np.isfinite(operand) for operand in self.operands)

    @property
    def divides_by_zero(self) -> bool:
        if self.primitive == "div":
            return bool(self.operands[1] == 0)
        return self.primitive in ("rsqrt", "pow", "integer_pow") and bool(self.operands[0] == 0)


@dataclass(frozen=True)
class Diagnosis:
    message: str
    help: str
    cause: str | None = None
    """The name of a page in `docs/causes/`."""
    inputs_are: str | None = None
    """Completes "3 of 8 inputs are ..."."""
    overflow: bool = False


_NAMES = {
    **{name: "arc" + name[1:] for name in ("acos", "asin", "atan2", "acosh", "atanh")},
    **{"div": "/", "mul": "*", "add": "+", "add_any": "+", "sub": "-", "pow": "**"},
    **{"integer_pow": "**", "dot_general": "@", "convert_element_type": "astype"},
    **{"reduce_sum": "sum", "reduce_prod": "prod", "erf_inv": "erfinv", "lgamma": "gammaln"},
}
_SOFTMAXES = {"softmax", "log_softmax", "dot_product_attention", "logsumexp"}
_DOMAINS = {
    "acos": "[-1, 1]",
    "asin": "[-1, 1]",
    "atanh": "(-1, 1)",
    "erf_inv": "(-1, 1)",
    "acosh": "[1, inf)",
}
_ORDINALS = {1: "", 2: "second ", 3: "third ", 4: "fourth "}
_TWO_WHERES = "put a safe value in before the operation, and choose the result after it"


def operation_name(primitive: str) -> str:
    """As the user would have written it."""
    return _NAMES.get(primitive, primitive)


def spell(number: Any) -> str:
    if np.iscomplexobj(number):
        return f"({complex(number):.4g})"
    return spell_number(float(number), 4)


def spell_operation(primitive: str, operands: tuple[Any, ...], params: Any) -> str:
    spelt = [spell(operand) for operand in operands]
    if primitive == "integer_pow":
        spelt.append(str(params["y"]))
    name = operation_name(primitive)
    return f" {name} ".join(spelt) if not name.isidentifier() else f"{name}({', '.join(spelt)})"


def diagnose(facts: Facts) -> Diagnosis:
    rules = _DERIVATIVE_RULES if facts.phase.derivative_of else _RULES
    return next(filter(None, (rule(facts) for rule in rules)), None) or _generic(facts)


def help_for_discarded(f: Facts, diagnosis: Diagnosis) -> str:
    """For a forward value that only a derivative shows. A mask after it is there already."""
    if diagnosis.overflow or diagnosis.cause in ("masked-softmax", "not-positive-definite"):
        return f"a discarded value is still differentiated, so it must be finite: {diagnosis.help}"
    name = operation_name(f.primitive)
    advice = f"a discarded value is still differentiated, so keep this input out of `{name}`: "
    if (
        f.primitive in ("sqrt", "log", "log2")
        and not f.location.library
        and f.location.called in (None, name)
    ):
        example = f"jnp.where(x > 0, jnp.{name}(jnp.where(x > 0, x, 1)), 0)"
        return f"{advice}write `{example}`. Clamping it to 0 leaves an infinite slope"
    return advice + _TWO_WHERES


def _root_at_zero(f: Facts) -> Diagnosis | None:
    if (
        f.phase.derivative_of not in ("sqrt", "cbrt", "pow", "rsqrt", "abs")
        or not f.divides_by_zero
    ):
        return None
    if f.location.called in ("norm", "vector_norm", "matrix_norm", "std"):
        at = "a constant array" if f.location.called == "std" else "a zero vector"
        message = f"{f.derivative} of `{f.location.called}` is not defined at {at}"
        return Diagnosis(
            message, "keep zero out of the square root inside it", "norm-at-zero", "zero"
        )
    name = operation_name(f.phase.derivative_of)
    message = f"{f.derivative} of `{name}` is infinite at 0"
    return Diagnosis(message, f"keep 0 out of `{name}`: {_TWO_WHERES}", "norm-at-zero", "zero")


def _slope_at_edge(f: Facts) -> Diagnosis | None:
    of = f.phase.derivative_of
    if of in ("acos", "asin", "atanh", "acosh"):
        message = f"{f.derivative} of `{operation_name(of)}` is infinite at ±1"
        advice = "keep the input strictly inside its range; clipping to exactly ±1 is not enough"
        return Diagnosis(message, advice, "arccos-at-one", "at ±1 or beyond")
    if of == "atan2" and f.divides_by_zero:
        message = f"{f.derivative} of `arctan2` is not defined at (0, 0)"
        return Diagnosis(message, f"keep the origin out: {_TWO_WHERES}", "double-where", "(0, 0)")
    if of in ("log", "log1p") and f.divides_by_zero:
        message = f"{f.derivative} of `{of}` is infinite at {0 if of == 'log' else -1}"
        return Diagnosis(
            message, f"keep that input out: {_TWO_WHERES}", "log-of-zero", "at the pole"
        )
    if of == "div" and f.divides_by_zero:
        message = f"{f.derivative} of `/` divides by zero"
        return Diagnosis(
            message, f"keep 0 out of the divisor: {_TWO_WHERES}", "double-where", "divided by zero"
        )
    return None


def _repeated_eigenvalues(f: Facts) -> Diagnosis | None:
    if f.phase.derivative_of not in ("eigh", "svd", "eig"):
        return None
    kind = "singular values" if f.phase.derivative_of == "svd" else "eigenvalues"
    return Diagnosis(
        f"{f.derivative} of `{f.phase.derivative_of}` divides by the gap between equal {kind}",
        f"split the {kind} with a small perturbation, or avoid differentiating the vectors",
        "repeated-eigenvalues",
    )


def _outside_domain(f: Facts) -> Diagnosis | None:
    name = operation_name(f.primitive)
    if f.primitive in ("log", "log2", "log1p", "sqrt", "rsqrt") and f.nan and f.x < 0:
        what = "below -1" if f.primitive == "log1p" else "negative"
        source = "an input below -1" if f.primitive == "log1p" else "a negative input"
        edge = -1 if f.primitive == "log1p" else 0
        advice = (
            f"find out why the input is {what}; if it is only rounding, clamp it to just above "
            f"{edge}, since the slope at {edge} is infinite"
        )
        return Diagnosis(f"`{name}` produced NaN from {source}", advice, None, what)
    if f.primitive == "pow" and f.nan and f.x < 0:
        message = "`**` produced NaN from a negative base and a fractional power"
        return Diagnosis(message, "find out why the base is negative", None, "negative")
    if f.primitive in _DOMAINS:
        where = f"outside {_DOMAINS[f.primitive]}"
        message = f"`{name}` produced {'NaN' if f.nan else 'an infinity'} from an input {where}"
        return Diagnosis(
            message, "clip the input to just inside that range", "arccos-at-one", where
        )
    return None


def _pole(f: Facts) -> Diagnosis | None:
    if f.primitive in ("log", "log2", "log1p") and not f.nan and f.from_finite:
        message = f"`{f.primitive}` of {'-1' if f.primitive == 'log1p' else 'zero'} is -inf"
        advice = "work with logarithms throughout (`log_softmax`, `logsumexp`), or keep zero out"
        return Diagnosis(message, advice, "log-of-zero", "-1" if f.primitive == "log1p" else "zero")
    if f.divides_by_zero:
        message = (
            "`/` produced NaN from 0 / 0"
            if f.nan
            else f"`{operation_name(f.primitive)}` divided by zero"
        )
        return Diagnosis(
            message,
            "find out why the divisor is zero, or put a safe one in its place before dividing",
            None,
            "divided by zero",
        )
    return None


def _masked_softmax(f: Facts) -> Diagnosis | None:
    if f.primitive != "sub" or f.from_finite or not f.x < 0 or f.location.called not in _SOFTMAXES:
        return None
    return Diagnosis(
        f"`{f.location.called}` produced NaN from a row that is all -inf",
        "mask with the dtype's most negative number, or leave one entry of each row unmasked",
        "masked-softmax",
        "in a fully masked row",
    )


def _failed_factorisation(f: Facts) -> Diagnosis | None:
    if f.primitive == "cholesky":
        message = "`cholesky` produced NaN from a matrix that is not positive definite"
        advice = "add a small multiple of the identity, or compute in float64"
        return Diagnosis(message, advice, "not-positive-definite")
    if f.primitive in ("triangular_solve", "lu", "tridiagonal_solve"):
        message = f"`{f.location.called or f.primitive}` was given a singular matrix"
        return Diagnosis(message, "regularise the matrix, or use `lstsq`", "not-positive-definite")
    return None


def _filled_in(f: Facts) -> Diagnosis | None:
    if f.primitive == "gather":
        message = f"`{f.location.called or 'gather'}` filled in NaN for an index out of bounds"
        return Diagnosis(message, "check the indices, such as labels against the number of classes")
    if f.primitive == "select_n":
        name = f.location.library_function or f.location.called
        result = "NaN" if f.nan else "an infinity"
        message = f"`{name}` returned {result} for input that it does not accept"
        return Diagnosis(message, f"check the arguments of `{name}`")
    return None


def _generic(f: Facts) -> Diagnosis:
    name = operation_name(f.phase.derivative_of or f.primitive)
    subject = f"{f.derivative} of `{name}`" if f.phase.derivative_of else f"`{name}`"
    if f.nan and not f.from_finite:
        advice = (
            "an infinite mask cannot be multiplied by 0 or subtracted from itself: "
            "replace it with `jnp.where` before the operation"
        )
        return Diagnosis(
            f"{subject} produced NaN from {spell_operation(f.primitive, f.operands, f.params)}",
            advice,
            "double-where",
        )
    if f.divides_by_zero:
        return Diagnosis(
            f"{subject} divided by zero", f"keep that input out: {_TWO_WHERES}", "double-where"
        )
    if f.nan:
        return Diagnosis(
            f"{subject} produced NaN", "check its inputs against the range that it accepts"
        )
    dtype = np.dtype(f.dtype).name
    message = f"{subject} overflowed {dtype}"
    limit = spell(jnp.finfo(f.dtype).max)
    if f.primitive in ("exp", "exp2", "expm1", "cosh", "sinh"):
        advice = "use `logsumexp`, `softplus` or `sigmoid`, or subtract the maximum first"
        return Diagnosis(message, advice, "exp-overflow", "too large", overflow=True)
    if dtype.startswith(("float16", "float8")):
        advice = f"{dtype} ends at {limit}: compute this in float32, or scale it down"
        return Diagnosis(message, advice, "float16-range", "too large", overflow=True)
    advice = f"{dtype} ends at {limit}: find out what made the inputs so large, such as a step size"
    return Diagnosis(message, advice, None, "too large", overflow=True)


_Rule = Callable[[Facts], Diagnosis | None]
_DERIVATIVE_RULES: tuple[_Rule, ...] = (_root_at_zero, _slope_at_edge, _repeated_eigenvalues)
_RULES: tuple[_Rule, ...] = (
    _outside_domain,
    _pole,
    _masked_softmax,
    _failed_factorisation,
    _filled_in,
)
