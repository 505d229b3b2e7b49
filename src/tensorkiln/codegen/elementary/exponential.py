"""Exponentials and logarithms, and the activation functions that are built on them."""

import math
from fractions import Fraction

import numpy as np

from tensorkiln.codegen.elementary import floats
from tensorkiln.codegen.elementary.floats import (
    bitcast_to_unsigned,
    emit_abs,
    evaluate_polynomial,
    get_exponent_bias,
    get_mantissa_bits,
)
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import Scalar

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
MAX_REDUCED_ARGUMENT = 0.3466  # half of ln 2
MAX_SQUARED_RATIO = 0.02944  # of (m - 1) / (m + 1), for m within a factor of sqrt(2) of 1


def split_ln2(element: Scalar) -> list[float]:
    """Splits ln 2 into two floats. The first is truncated so that its product with any exponent is exact."""
    return floats.split_constant(LN2, (get_mantissa_bits(element) - get_exponent_bias(element).bit_length() - 1, 53))


def _reduce_argument(x: Value, offset: int) -> tuple[Value, Value]:
    """Decomposes x as n ln 2 + r. Returns an integer whose low bits are n + `offset`, and r."""
    rounding_constant = floats.get_rounding_constant(x.scalar) + offset
    shifted = k.fma(x, 1 / math.log(2), rounding_constant)
    for ln2_part in split_ln2(x.scalar):
        x = k.fma(shifted - rounding_constant, -ln2_part, x)
    return bitcast_to_unsigned(shifted), x


def _emit_power_of_two(biased: Value, element: Scalar) -> Value:
    return k.bitcast(biased << get_mantissa_bits(element), element)


def _compute_exp_term(power: int) -> float:
    return 1 / math.factorial(power + 2)


def _fit_exp_tail(element: Scalar) -> list[float]:
    """Returns the coefficients of p, where exp(r) = 1 + r + r * r * p(r)."""
    return floats.fit_polynomial(element, _compute_exp_term, -MAX_REDUCED_ARGUMENT, MAX_REDUCED_ARGUMENT, 1)


def _get_overflow_bound(element: Scalar) -> float:
    """Returns an argument whose exponential overflows, but whose n exceeds the maximum exponent by only 1."""
    return (get_exponent_bias(element) + 1.25) * math.log(2)


def emit_exp(x: Value, correction: Value | None = None) -> Value:
    """Returns exp(x + correction), for a `correction` near zero."""
    element = x.scalar
    twice_biased, r = _reduce_argument(k.minimum(_get_overflow_bound(element), x), 2 * get_exponent_bias(element))
    exp_r = evaluate_polynomial(r if correction is None else r + correction, [1, 1, *_fit_exp_tail(element)])
    is_zero = x < -(get_exponent_bias(element) + get_mantissa_bits(element) + 1) * math.log(2)
    return k.select(is_zero, 0, _scale_in_halves(exp_r, twice_biased))


def emit_exp2(x: Value) -> Value:
    """Exact for an integer x."""
    element = x.scalar
    rounding_constant, bounded = (
        floats.get_rounding_constant(element) + 2 * get_exponent_bias(element),
        k.minimum(get_exponent_bias(element) + 1.25, x),
    )
    shifted = bounded + rounding_constant
    exp_r = evaluate_polynomial(
        (bounded - (shifted - rounding_constant)) * math.log(2), [1, 1, *_fit_exp_tail(element)]
    )
    is_zero = x < -(get_exponent_bias(element) + get_mantissa_bits(element) + 1)
    return k.select(is_zero, 0, _scale_in_halves(exp_r, bitcast_to_unsigned(shifted)))


def _scale_in_halves(x: Value, twice_biased: Value) -> Value:
    """Scales `x` by 2**n, where `twice_biased` is n + 2 * bias. Two factors allow a subnormal result."""
    half = twice_biased >> 1
    return x * _emit_power_of_two(half, x.scalar) * _emit_power_of_two(twice_biased - half, x.scalar)


def _emit_scaled_expm1(x: Value, exponent: int) -> Value:
    """2**exponent * (exp(x) - 1), for an x whose n is within the normal exponents."""
    biased, r = _reduce_argument(x, get_exponent_bias(x.scalar) + exponent)
    scale = _emit_power_of_two(biased, x.scalar)
    return k.fma(scale, k.fma(r * r, evaluate_polynomial(r, _fit_exp_tail(x.scalar)), r), scale - 2.0**exponent)


def _get_saturation_bound(element: Scalar) -> float:
    """Returns an x for which exp(x) + 1 rounds to exp(x)."""
    return (get_mantissa_bits(element) + 4) * math.log(2)


def emit_expm1(x: Value) -> Value:
    half = _emit_scaled_expm1(k.clamp(x, -_get_saturation_bound(x.scalar), _get_overflow_bound(x.scalar)), -1)
    return k.select(emit_abs(x) < 2.0**-60, x, half + half)


def emit_tanh(x: Value) -> Value:
    expm1 = _emit_scaled_expm1(k.minimum(_get_saturation_bound(x.scalar), emit_abs(x + x)), 0)
    return floats.multiply_by_sign(expm1 / (expm1 + 2), x)


def emit_logistic(x: Value) -> Value:
    """A result in the lower half of the subnormal range becomes 0."""
    biased, r = _reduce_argument(
        k.clamp(-x, -_get_saturation_bound(x.scalar), _get_overflow_bound(x.scalar)), get_exponent_bias(x.scalar)
    )
    return 1 / k.fma(evaluate_polynomial(r, [1, 1, *_fit_exp_tail(x.scalar)]), _emit_power_of_two(biased, x.scalar), 1)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Decomposes a positive x as 2**n * (1 + f), with 1 + f within a factor of sqrt(2) of 1. Returns n and f."""
    element, width = x.scalar, get_mantissa_bits(x.scalar)
    is_subnormal = x < 2.0 ** (1 - get_exponent_bias(element))
    sqrt_half, one, rounding_constant = (
        np.array([math.sqrt(0.5), 1, floats.get_rounding_constant(element)], element.dtype)
        .view(f"u{element.size}")
        .tolist()
    )
    shifted = bitcast_to_unsigned(k.select(is_subnormal, x * 2.0**width, x)) + (one - sqrt_half)
    n = k.bitcast(shifted >> width | rounding_constant, element) - (
        floats.get_rounding_constant(element) + get_exponent_bias(element)
    )
    return k.select(is_subnormal, n - width, n), k.bitcast((shifted & (1 << width) - 1) + sqrt_half, element) - 1


def _compute_log_term(power: int) -> float:
    return 2 / (2 * power + 3)


def _emit_reduced_log1p(f: Value, correction: Value | float) -> Value:
    """Returns log(1 + f) + correction. With s = f / (2 + f), log(1 + f) = 2 atanh(s), and 2 s = f - s f."""
    s, half_square = f / (2 + f), 0.5 * f * f
    series = (
        s * s * evaluate_polynomial(s * s, floats.fit_polynomial(f.scalar, _compute_log_term, 0, MAX_SQUARED_RATIO, 8))
    )
    return f - (half_square - k.fma(s, half_square + series, correction))


def emit_log(x: Value, correction: Value | None = None) -> Value:
    """Returns log(x) + correction, for a `correction` near zero."""
    n, f = split_exponent(x)
    ln2, ln2_low = split_ln2(x.scalar)
    low_order_term = n * ln2_low if correction is None else k.fma(n, ln2_low, correction)
    return select_log_special_cases(x, k.fma(n, ln2, _emit_reduced_log1p(f, low_order_term)))


def emit_log2(x: Value) -> Value:
    """Exact for a power of two."""
    n, f = split_exponent(x)
    return select_log_special_cases(x, k.fma(_emit_reduced_log1p(f, 0), 1 / math.log(2), n))


def select_log_special_cases(x: Value, logarithm: Value) -> Value:
    return k.select(x > 0, k.select(x < math.inf, logarithm, x), k.select(x.equals(0), -math.inf, x * math.nan))


def emit_log1p(x: Value) -> Value:
    rounded = x + 1
    return k.select(x.equals(0), x, emit_log(rounded, (x - (rounded - 1)) / rounded))
