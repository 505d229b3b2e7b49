"""Primitives for the elementary functions: bit access, polynomials, and error-free sums and products."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import F32, F64, Scalar, get_integer_type

Pair = tuple[Value, Value]  # an unevaluated sum of a rounded value and its rounding error
SERIES_TERMS = 32


def get_mantissa_bits(element: Scalar) -> int:
    return int(element.float_format.nmant)


def get_exponent_bias(element: Scalar) -> int:
    return int(element.float_format.maxexp) - 1


def bitcast_to_unsigned(x: Value) -> Value:
    return k.bitcast(x, get_integer_type(x.scalar.bits, signed=False))


def emit_abs(x: Value) -> Value:
    return k.apply_op("abs", x)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return k.bitcast(x, get_integer_type(x.scalar.bits)) < 0


def multiply_by_sign(x: Value, sign_source: Value) -> Value:
    return k.bitcast(bitcast_to_unsigned(x) ^ bitcast_to_unsigned(sign_source) & 1 << x.scalar.bits - 1, x.scalar)


def get_rounding_constant(element: Scalar) -> float:
    """Adding this rounds a small number to an integer, which is then in the low bits of the sum."""
    return 1.5 * 2.0 ** get_mantissa_bits(element)


def is_any_lane_set(condition: Value) -> Value:
    while (lanes := condition.lanes) > 1:
        half = (lanes + 1) // 2
        condition = k.extract_lanes(condition, 0, half) | k.extract_lanes(condition, lanes - half, half)
    return condition


def split_constant(number: Fraction, widths: Sequence[int]) -> list[float]:
    """Returns floats that sum to `number`, each with at most the significant bits given in `widths`."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (int(np.frexp(float(number))[1]) - width)
        parts.append(float(round(number / unit) * unit))
        number -= Fraction(parts[-1])
    return parts


@functools.cache
def economize_series(term: Callable[[int], float], low: float, high: float, tolerance: float) -> list[float]:
    """Returns the shortest Chebyshev economization of a power series within `tolerance` on [low, high].

    The last term is repeatedly cancelled by a multiple of the interval's Chebyshev polynomial of the same degree.
    The result is close to the minimax polynomial, and needs no table of coefficients.
    """
    series = np.array([term(power) for power in range(SERIES_TERMS)])
    while (degree := len(series) - 1) and abs(series[-1]) * 2 * ((high - low) / 4) ** degree < tolerance:
        roots = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(degree) + 0.5) / degree)
        series = (series - series[-1] * np.poly(roots)[::-1])[:-1]
    return [float(coefficient) for coefficient in series]


def fit_polynomial(
    element: Scalar, term: Callable[[int], float], low: float, high: float, max_error: float
) -> list[float]:
    """Returns the coefficients of a polynomial whose error is at most `max_error` times the machine epsilon."""
    return economize_series(term, low, high, max_error * 2.0 ** -get_mantissa_bits(element))


def evaluate_polynomial(x: Value, ascending: Sequence[float]) -> Value:
    total = k.constant(ascending[-1], x.type)
    for coefficient in reversed(ascending[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def add_exactly(x: Value, y: Value) -> Pair:
    """Knuth's two-sum."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def multiply_exactly(target: Target, x: Value, y: Value) -> Pair:
    """By one fused multiply-add, or else by Dekker's method, which needs factors well below overflow."""
    product = x * y
    if target.has_features(target.family.fma):
        return product, k.fma(x, y, -product)
    (x_high, x_low), (y_high, y_low) = _split_mantissa(x), _split_mantissa(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _split_mantissa(x: Value) -> Pair:
    scaled = x * (2.0 ** (get_mantissa_bits(x.scalar) // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _add_rounding_to_odd(x: Value, y: Value) -> Value:
    """An inexact sum gets its last bit set, which keeps a later rounding to fewer bits correct."""
    total, error = add_exactly(x, y)
    truncated = k.select(
        is_negative(total) ^ is_negative(error), bitcast_to_unsigned(total) - 1, bitcast_to_unsigned(total)
    )
    return k.select(emit_abs(error) > 0, k.bitcast(truncated | 1, x.scalar), total)


def emit_fma(target: Target, x: Value, y: Value, z: Value) -> Value:
    """x * y + z, rounded once on every target. The emulation in f64 needs an x * y in the range of
    `multiply_exactly`."""
    if target.has_features(target.family.fma):
        return k.fma(x, y, z)
    if x.scalar is F32:
        return k.convert(_add_rounding_to_odd(k.convert(x, F64) * k.convert(y, F64), k.convert(z, F64)), F32)
    product, product_error = multiply_exactly(target, x, y)
    total, total_error = add_exactly(product, z)
    correction = _add_rounding_to_odd(total_error, product_error)
    total = k.select((emit_abs(correction) > 0) & (emit_abs(correction) < np.inf), total + correction, total)
    is_finite_product = (emit_abs(x) < np.inf) & (emit_abs(y) < np.inf)
    return k.select(is_finite_product & emit_abs(z).equals(np.inf), z, total)
