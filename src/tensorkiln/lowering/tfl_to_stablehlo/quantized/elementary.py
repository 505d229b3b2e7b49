"""Elementary functions in fixed point, rounding at each step where LiteRT's do.

Qm is a signed number with m integer bits, so Q0 covers [-1, 1).
"""

import math

import numpy as np

from tensorkiln.ir.types import Array
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    Integers,
    count_leading_zeros,
    maximum,
    minimum,
    multiply_fixed_point,
    select,
    shift_left_saturating,
    shift_right_rounding,
)

INT32_MAX = 2**31 - 1


def _to_fixed_point(real: float, integer_bits: int = 0, bits: int = 32) -> int:
    return int(shift_right_rounding(round(real * 2 ** (31 - integer_bits)), 32 - bits))


def compute_exp_of_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """exp(x) in Q0: a Taylor series around -1/8, times exp(-2**k) for each set bit k of the remainder of x."""
    one, fraction_bits = (1 << bits - 1) - 1, bits - 1 - integer_bits
    quarter = 1 << fraction_bits - 2
    fraction = (x & quarter - 1) - quarter
    t = (fraction << integer_bits) + (1 << bits - 4)
    square = multiply_fixed_point(t, t, bits)
    higher = shift_right_rounding(multiply_fixed_point(square, square, bits), 2) + multiply_fixed_point(square, t, bits)
    series = t + shift_right_rounding(multiply_fixed_point(higher, _to_fixed_point(1 / 3, 0, bits), bits) + square, 1)
    center = _to_fixed_point(math.exp(-1 / 8), 0, bits)
    result = np.minimum(center + multiply_fixed_point(series, center, bits), one)
    for k in range(-2, min(integer_bits, 5)):
        scaled = multiply_fixed_point(result, _to_fixed_point(math.exp(-(2.0**k)), 0, bits), bits)
        result = np.where((fraction - x) & 1 << fraction_bits + k, scaled, result)
    return np.asarray(np.where(x == 0, one, np.where(x < -32 << fraction_bits, 0, result)))


def _compute_two_over_one_plus(x: Integers, bits: int = 32) -> Integers:
    """2 / (1 + x) in Q2 for a non-negative x in Q0, by three Newton iterations."""
    half = (x >> 1) + (1 << bits - 2)
    estimate = _to_fixed_point(48 / 17, 2, bits) + multiply_fixed_point(half, _to_fixed_point(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = (1 << bits - 3) - multiply_fixed_point(half, estimate, bits)
        estimate = estimate + (multiply_fixed_point(estimate, error, bits) << 2)
    return estimate


def compute_one_over_one_plus(x: Integers, bits: int = 32) -> Integers:
    return shift_left_saturating(_compute_two_over_one_plus(x, bits), 1, bits)


def compute_reciprocal(x: Integers, integer_bits: int) -> Factor:
    zeros = count_leading_zeros(x)
    return Factor(compute_one_over_one_plus((x << zeros) & INT32_MAX), zeros - integer_bits)


def compute_logistic_16(x: Array, integer_bits: int) -> Array:
    positive = compute_one_over_one_plus(compute_exp_of_negative(-np.abs(x), integer_bits, 16), 16)
    return np.asarray(np.where(x == 0, 1 << 14, np.where(x > 0, positive, 32767 - positive)))


def compute_tanh_16(x: Array, integer_bits: int) -> Array:
    ratio = _compute_two_over_one_plus(compute_exp_of_negative(-np.abs(x), integer_bits + 1, 16), 16)
    return np.asarray(np.sign(x) * shift_left_saturating(ratio - (1 << 13), 2, 16))


def compute_inverse_sqrt(x: Integers) -> Factor:
    """1 / sqrt(x) for an integer, by five Newton iterations in Q3. An x below 2 is treated as 1."""
    pairs = ((count_leading_zeros(maximum(x, 2)) - 1) >> 1) - 1
    normalized = (x << 2 * maximum(pairs, 0)) >> 2 * maximum(-pairs, 0)
    half = shift_right_rounding(normalized >> 1, 1)
    estimate = (x & 0) + (1 << 28)
    for _ in range(5):
        cube = shift_left_saturating(multiply_fixed_point(multiply_fixed_point(estimate, estimate), estimate), 6)
        estimate = shift_left_saturating(multiply_fixed_point(estimate, 3 << 27) - multiply_fixed_point(half, cube), 3)
    multiplier = multiply_fixed_point(estimate, _to_fixed_point(math.sqrt(0.5))) << maximum(pairs - 11, 0)
    return Factor(select(x > 1, multiplier, INT32_MAX), select(x > 1, minimum(pairs - 11, 0), 0))


def compute_log(x: Integers, integer_bits: int) -> Integers:
    """log(x) in Q5 for x >= 1: range reduction by a power of sqrt(2), then a rational approximation."""
    root, unit = 2**0.25, 1 << 25  # exponents are in Q6
    half_root = _to_fixed_point(math.sqrt(0.5))
    zeros, scaled_zeros = count_leading_zeros(x), count_leading_zeros(multiply_fixed_point(x, half_root)) - 1
    mantissa = minimum(
        shift_left_saturating(multiply_fixed_point(shift_left_saturating(x, zeros - 1), half_root), 1),
        shift_left_saturating(x, scaled_zeros),
    )
    exponent = maximum((integer_bits - zeros) * unit + unit // 4, (integer_bits - scaled_zeros) * unit - unit // 4)

    center = _to_fixed_point(1 / root)
    distance = (mantissa - center) * 2
    mean = center + ((mantissa - center + 1) >> 1)
    square = multiply_fixed_point(distance, distance)
    numerator = multiply_fixed_point(distance, mantissa) + multiply_fixed_point(
        multiply_fixed_point(distance, square), _to_fixed_point(11 / 240 * root)
    )
    inner = _to_fixed_point(2 / root - root) + distance + multiply_fixed_point(square, _to_fixed_point(root / 20))
    inverse = compute_one_over_one_plus(
        multiply_fixed_point(mean, inner) + multiply_fixed_point(distance, _to_fixed_point(root / 4))
    )
    return shift_left_saturating(
        multiply_fixed_point(exponent, _to_fixed_point(math.log(2)))
        + multiply_fixed_point(shift_right_rounding(numerator, 6), inverse),
        1,
    )
