"""Sine, cosine and tangent of any argument, and atan2."""

import functools
import math
from fractions import Fraction

import numpy as np

from tensorkiln.codegen.elementary import floats
from tensorkiln.codegen.elementary.floats import (
    Pair,
    add_exactly,
    bitcast_to_unsigned,
    emit_abs,
    evaluate_polynomial,
    multiply_exactly,
)
from tensorkiln.codegen.kernel import Kernel
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import F64, I32, Array, Scalar

PI_BITS = 1300
LARGE_EXPONENT = 20  # below it, the quadrant count times a 33-bit part of pi / 2 is exact
MAX_SQUARED_ANGLE = 0.617  # of pi / 4
TABLE_COLUMNS = 4


@functools.cache
def _compute_half_pi() -> Fraction:
    """From the series pi / 2 = 1 + 1/3 + (1 * 2) / (3 * 5) + ..., in fixed point."""
    total, term = 0, 1 << PI_BITS
    for n in range(1, PI_BITS):
        total, term = total + term, term * n // (2 * n + 1)
    return Fraction(total, 1 << PI_BITS)


@functools.cache
def _build_reduction_table(element: Scalar) -> Array:
    """Returns, for each large exponent, the ULP of an f64 in quadrants modulo 4, in parts of 50 bits."""
    fraction_bits, reciprocal = 50 * TABLE_COLUMNS, int((1 << PI_BITS) / _compute_half_pi())
    rows = []
    for exponent in range(LARGE_EXPONENT, floats.get_exponent_bias(element) + 1):
        fixed = reciprocal >> PI_BITS - fraction_bits - (exponent - 52)
        shifts = range(50, fraction_bits + 1, 50)
        widths = [52, *[50] * (TABLE_COLUMNS - 1)]
        rows.append([
            math.ldexp((fixed >> fraction_bits - shift) % (1 << width), -shift)
            for shift, width in zip(shifts, widths, strict=True)
        ])  # fmt: skip
    return np.array(rows)


def _reduce_large(kernel: Kernel, abs_x: Value, element: Scalar) -> list[Value]:
    """Payne-Hanek reduction: multiplies the mantissa by only the bits of 2 / pi that matter at its exponent."""
    table = _build_reduction_table(element)
    row = k.clamp(
        k.convert(bitcast_to_unsigned(abs_x) >> 52, I32) - (floats.get_exponent_bias(F64) + LARGE_EXPONENT),
        0,
        len(table) - 1,
    )
    mantissa = k.bitcast(bitcast_to_unsigned(abs_x) & (1 << 52) - 1 | floats.get_exponent_bias(F64) + 52 << 52, F64)
    factors = [k.gather(kernel.get_table(table), row * TABLE_COLUMNS + column, F64) for column in range(TABLE_COLUMNS)]
    first, *terms = (term for factor in factors for term in multiply_exactly(kernel.target, mantissa, factor))
    high = first - 4 * k.apply_op("round_even", first * 0.25)
    quadrants = low = k.constant(0, abs_x.type)
    for term in terms[:2]:  # their integer parts are subtracted first, so that the cancellation is exact
        integer_part = k.apply_op("round_even", high + term)
        from_term = k.apply_op("round_even", term)
        high, error = add_exactly(high - (integer_part - from_term), term - from_term)
        quadrants, low = quadrants + integer_part, low + error
    for term in terms[2:]:
        high, error = add_exactly(high, term)
        low += error
    half_pi, half_pi_low = floats.split_constant(_compute_half_pi(), (53, 53))
    angle, angle_low = multiply_exactly(kernel.target, high, k.constant(half_pi, abs_x.type))
    return [
        quadrants + floats.get_rounding_constant(F64),
        *add_exactly(angle, angle_low + high * half_pi_low + low * half_pi),
    ]


def _reduce_argument(kernel: Kernel, x: Value) -> tuple[Value, Pair]:
    """Decomposes |x| into a quadrant count and an angle within pi / 4 of zero. Computes in f64."""
    abs_x = k.convert(emit_abs(x), F64)
    shifted = k.fma(abs_x, 2 / math.pi, floats.get_rounding_constant(F64))
    first, second, third = (
        (shifted - floats.get_rounding_constant(F64)) * -half_pi_part
        for half_pi_part in floats.split_constant(_compute_half_pi(), (33, 33, 53))
    )
    high, low = add_exactly(abs_x + first, second)
    reduced = [shifted, *add_exactly(high, low + third)]
    is_large = (abs_x >= 2.0**LARGE_EXPONENT) & (abs_x < math.inf)
    with k.emit_if(floats.is_any_lane_set(is_large), reduced):
        pairs = zip(_reduce_large(kernel, abs_x, x.scalar), reduced, strict=True)
        reduced[:] = [k.select(is_large, large, small) for large, small in pairs]
    shifted, high, low = reduced
    angle = k.convert(high, x.scalar)
    low = low if x.scalar is F64 else k.convert(high - k.convert(angle, F64), x.scalar)
    return k.convert(bitcast_to_unsigned(shifted), bitcast_to_unsigned(x).scalar), (angle, low)


def _compute_sine_term(power: int) -> float:
    return (-1.0) ** (power + 1) / math.factorial(2 * power + 3)


def _compute_cosine_term(power: int) -> float:
    return (-1.0) ** power / math.factorial(2 * power + 4)


def _emit_reduced_sine(quadrants: Value, angle: Pair) -> Value:
    high, low = angle
    square = high * high
    odd, even = (
        evaluate_polynomial(square, floats.fit_polynomial(high.scalar, term, 0, MAX_SQUARED_ANGLE, 0.2))
        for term in (_compute_sine_term, _compute_cosine_term)
    )
    sine = high + k.fma(square, k.fma(high, odd, -0.5 * low), low)
    cosine = 1 - (0.5 * square - k.fma(square * square, even, -high * low))
    unsigned = k.select((quadrants & 1).equals(0), sine, cosine)
    return floats.multiply_by_sign(unsigned, quadrants << quadrants.scalar.bits - 2)


def emit_sine(kernel: Kernel, x: Value) -> Value:
    return floats.multiply_by_sign(_emit_reduced_sine(*_reduce_argument(kernel, x)), x)


def emit_cosine(kernel: Kernel, x: Value) -> Value:
    quadrants, angle = _reduce_argument(kernel, x)
    return _emit_reduced_sine(quadrants + 1, angle)


def emit_tan(kernel: Kernel, x: Value) -> Value:
    quadrants, angle = _reduce_argument(kernel, x)
    return floats.multiply_by_sign(_emit_reduced_sine(quadrants, angle) / _emit_reduced_sine(quadrants + 1, angle), x)


def _compute_atan_term(power: int) -> float:
    return (-1.0) ** (power + 1) / (2 * power + 3)


def emit_atan2(y: Value, x: Value) -> Value:
    """A multiple of pi / 4, plus or minus the arctangent of a ratio that is at most a half."""
    element, is_steep = x.scalar, emit_abs(y) > emit_abs(x)
    smaller, larger = (k.select(is_steep, emit_abs(a), emit_abs(b)) for a, b in ((x, y), (y, x)))
    is_diagonal = smaller + smaller > larger
    is_diagonal |= smaller.equals(math.inf)
    scale = k.select(larger > 1, k.constant(0.5, x.type), 1)  # keeps their sum finite
    ratio = k.select(is_diagonal, (smaller - larger) * scale, smaller) / k.select(
        is_diagonal, smaller * scale + larger * scale, larger
    )
    ratio = k.select(smaller.equals(larger), 0, ratio)
    series = evaluate_polynomial(ratio * ratio, floats.fit_polynomial(element, _compute_atan_term, 0, 0.25, 0.5))
    angle = k.fma(ratio * ratio * ratio, series, ratio)
    octants = k.select(is_diagonal, k.constant(1, x.type), 0)
    for is_mirrored, mirror in ((is_steep, 2), (floats.is_negative(x), 4)):
        octants, angle = k.select(is_mirrored, mirror - octants, octants), k.select(is_mirrored, -angle, angle)
    octant, octant_low = floats.split_constant(_compute_half_pi() / 2, (floats.get_mantissa_bits(element) - 2, 53))
    return floats.multiply_by_sign(k.fma(octants, octant, k.fma(octants, octant_low, angle)), y)
