"""The arithmetic and the memory traffic of one equation, from its types alone."""

import math
from collections.abc import Callable

from jaxscope.engine.jax_internals.core import (
    AbstractValue,
    JaxprEqn,
)

_ELEMENTWISE = """
abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
clz conj cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac
integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul ne neg nextafter not
one_minus_square or polygamma population_count pow regularized_incomplete_beta rem round rsqrt
select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan
tanh xor zeta
"""
_REDUCTIONS = """
argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and reduce_max reduce_min
reduce_or reduce_prod reduce_sum reduce_xor
"""
_NO_ARITHMETIC = """
all_gather all_to_all axis_index bitcast_convert_type broadcast_in_dim complex concatenate
convert_element_type copy copy_p debug_callback debug_print device_put dynamic_slice
dynamic_update_slice empty empty2 gather imag iota mesh_cast name optimization_barrier pad
pbroadcast pmax pmin ppermute psum psum_invariant pvary random_fold_in random_seed
random_split random_unwrap random_wrap real reduce_precision reduce_scatter reshape reshard rev
scatter sharding_constraint slice split squeeze stack stop_gradient tile transpose
unstack
"""
_READS_ONLY_ITS_RESULT = ("slice", "dynamic_slice", "gather")


def flops_of(eqn: JaxprEqn) -> int | None:
    """None for a primitive that has no rule."""
    rule = _RULES.get(eqn.primitive.name)
    return rule(eqn) if rule else None


def bytes_of(eqn: JaxprEqn) -> int:
    written = sum(size_in_bytes(v.aval) for v in eqn.outvars)
    if eqn.primitive.name in _READS_ONLY_ITS_RESULT:
        return 2 * written
    return written + sum(size_in_bytes(v.aval) for v in eqn.invars)


def size_in_bytes(aval: AbstractValue) -> int:
    return _size(aval) * getattr(getattr(aval, "dtype", None), "itemsize", 0)


def _shape(aval: AbstractValue) -> tuple[int, ...]:
    return getattr(aval, "shape", ())


def _size(aval: AbstractValue) -> int:
    size = math.prod(_shape(aval))
    # A symbolic dimension has no size.
    return size if isinstance(size, int) else 0


def _result(eqn: JaxprEqn) -> int:
    return _size(eqn.outvars[0].aval)


def _operand(eqn: JaxprEqn) -> int:
    return _size(eqn.invars[0].aval)


def _dot(eqn: JaxprEqn) -> int:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return 2 * _result(eqn) * math.prod(_shape(eqn.invars[0].aval)[axis] for axis in contracted)


def _convolution(eqn: JaxprEqn) -> int:
    kernel = eqn.invars[1].aval
    outputs = _shape(kernel)[eqn.params["dimension_numbers"].rhs_spec[0]]
    holes = math.prod(eqn.params["lhs_dilation"])
    return 2 * _result(eqn) * _size(kernel) // max(outputs * holes, 1)


def _window(eqn: JaxprEqn) -> int:
    return _result(eqn) * math.prod(eqn.params["window_dimensions"])


def _fft(eqn: JaxprEqn) -> int:
    length = max(math.prod(eqn.params["fft_lengths"]), 1)
    return round(5 * max(_operand(eqn), _result(eqn)) * math.log2(length))


def _factorisation(share_of_cube: float) -> Callable[[JaxprEqn], int]:
    return lambda eqn: round(share_of_cube * _operand(eqn) * min(_shape(eqn.invars[0].aval)[-2:]))


_RULES: dict[str, Callable[[JaxprEqn], int]] = {
    **dict.fromkeys(_NO_ARITHMETIC.split(), lambda _: 0),
    **dict.fromkeys(_ELEMENTWISE.split(), _result),
    **dict.fromkeys(_REDUCTIONS.split(), _operand),
    **{f"reduce_window_{kind}": _window for kind in ("sum", "max", "min")},
    **{
        f"scatter{joint}{kind}": lambda eqn: _size(eqn.invars[2].aval)
        for kind in ("add", "sub", "mul", "max", "min")
        for joint in "-_"
    },
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "fft": _fft,
    "cholesky": _factorisation(1 / 3),
    "lu": _factorisation(2 / 3),
    "triangular_solve": lambda eqn: _result(eqn) * _shape(eqn.invars[0].aval)[-1],
}
