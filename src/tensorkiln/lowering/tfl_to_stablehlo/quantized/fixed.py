"""LiteRT's fixed-point primitives.

Each builds ops when given i32 values, and evaluates when given NumPy integers. The same formula can therefore
fill a lookup table at compile time or generate run-time code.
"""

import math
from typing import Any, NamedTuple, overload

import numpy as np
import numpy.typing as npt

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Value, build_value
from tensorkiln.ir.types import I32, I64, Array, Scalar

Integers = Any  # a Value, or an array of int64


class Factor(NamedTuple):
    """The real number `multiplier * 2**(shift - 31)`."""

    multiplier: Integers
    shift: Integers


def round_away(x: npt.ArrayLike) -> Array:
    """C's `round`: ties round away from zero."""
    fraction, integral = np.modf(np.asarray(x))
    return np.asarray(integral + np.trunc(fraction * 2))


def quantize_multiplier(real: npt.ArrayLike) -> Factor:
    """The nearest factor whose multiplier has 31 significant bits. Infinities, NaN and values under 2**-32 become 0."""
    wide = np.asarray(real, np.float64)
    fraction, exponent = np.frexp(np.where(np.isfinite(wide), wide, 0))
    multiplier = round_away(fraction * 2.0**31).astype(np.int64)
    carry = (np.abs(multiplier) >> 31) & 1
    shift = exponent + carry
    return Factor(np.where(shift < -31, 0, multiplier >> carry), np.where(shift < -31, 0, shift))


def get_exact_log2(scale: float) -> int | None:
    """Returns log2(scale) if `scale` is a power of two within LiteRT's tolerance, else None."""
    if not 0 < scale < math.inf:
        return None
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def truncate_to_int32(x: npt.ArrayLike) -> Array:
    """A C cast of floats on x86-64: NaN and values outside int32 become INT32_MIN."""
    return np.where(np.abs(np.asarray(x, np.float64)) < 2**31, x, -(2**31)).astype(np.int64)


def _has_ir_value(*operands: Integers) -> bool:
    return any(isinstance(operand, Value) for operand in operands)


def cast(x: Integers, element: Scalar) -> Integers:
    """Casts `x` to `element`, wrapping on overflow."""
    return hlo.convert(x, element) if _has_ir_value(x) else np.asarray(x).astype(element.dtype).astype(np.int64)


def select(condition: Integers, on_true: Integers, on_false: Integers) -> Integers:
    if not _has_ir_value(condition):
        return np.where(condition, on_true, on_false)
    return hlo.select(condition, on_true if _has_ir_value(on_true, on_false) else hlo.constant(on_true, I32), on_false)


def maximum(x: Integers, y: Integers) -> Integers:
    return hlo.maximum(x, y) if _has_ir_value(x, y) else np.maximum(x, y)


def minimum(x: Integers, y: Integers) -> Integers:
    return hlo.minimum(x, y) if _has_ir_value(x, y) else np.minimum(x, y)


def clamp(x: Integers, low: Integers, high: Integers) -> Integers:
    return minimum(maximum(x, low), high)


def absolute(x: Integers) -> Integers:
    return hlo.apply_op("abs", x) if _has_ir_value(x) else np.abs(x)


def count_leading_zeros(x: Integers) -> Integers:
    return (
        hlo.apply_op("count_leading_zeros", x)
        if _has_ir_value(x)
        else 32 - np.frexp(x & 0xFFFFFFFF)[1].astype(np.int64)
    )


def shift_right_rounding(x: Integers, amount: Integers) -> Integers:
    """x / 2**amount, with ties rounded away from zero."""
    mask = (1 << amount) - 1
    threshold = (mask >> 1) - (x >> 31)
    return (x >> amount) - ((threshold - (x & mask)) >> 31)


def shift_by_any_count(x: Integers, amount: Integers, is_vectorized: bool = False, bits: int = 32) -> Integers:
    """`shift_right_rounding` of a `bits`-wide integer on x86-64, where `amount` may be negative or exceed `bits`.

    The remainder's mask takes `amount` modulo 64. A scalar shift takes it modulo 32, and SSE shifts every bit out.
    """
    mask = select((amount & 63) >= bits, -1, (1 << (amount & 31)) - 1)
    return (x >> (31 if is_vectorized else amount & 31)) + select((x & mask) > (mask >> 1) - (x >> 31), 1, 0)


def shift_left_saturating(x: Integers, amount: Integers, bits: int = 32) -> Integers:
    """x * 2**amount, saturated to a signed integer of width `bits`."""
    high = (1 << bits - 1) - 1
    limit = high >> amount
    return select(x > limit, high, select(x < -limit, -high - 1, x << amount))


def multiply_fixed_point(x: Integers, y: Integers, bits: int = 32) -> Integers:
    """The product of two Q0 numbers of width `bits`, rounded half up. `x` and `y` must not both be -1."""
    if not _has_ir_value(x, y):
        return (x * y + (1 << bits - 2)) >> bits - 1
    wide_x, wide_y = (cast(operand, I64) if _has_ir_value(operand) else operand for operand in (x, y))
    return cast((wide_x * wide_y + (1 << bits - 2)) >> bits - 1, I32)


@overload
def rescale(x: Value, factor: Factor) -> Value: ...
@overload
def rescale(x: Array, factor: Factor) -> Array: ...
def rescale(x: Integers, factor: Factor) -> Integers:
    """`x * factor` with LiteRT's two roundings: in the multiplication, and then in the shift.

    As on x86-64, the count of a left shift is taken modulo 32, and the shifted x wraps around. A shift that is computed
    at run time must be in [-31, 31].
    """
    if not _has_ir_value(*factor):
        factor = Factor(factor.multiplier, np.where(factor.shift > 0, factor.shift & 31, factor.shift))
        if not _has_ir_value(x) or np.any(factor.multiplier < 0):
            product = multiply_fixed_point(cast(x << np.maximum(factor.shift, 0), I32), factor.multiplier)
            return shift_by_any_count(product, np.maximum(-factor.shift, 0))
    return build_value("tk.requantize", *hlo.broadcast_operands(x, *factor), rounding="double")


def rescale_down(x: Integers, factor: Factor, is_vectorized: bool = False) -> Integers:
    """LiteRT's `rescale` for factors below 1. It shifts right by `-factor.shift` even if that is negative."""
    if not _has_ir_value(factor.shift) and np.all(factor.shift <= 0):
        return rescale(x, factor)
    return shift_by_any_count(multiply_fixed_point(x, factor.multiplier), -factor.shift, is_vectorized)


def rescale_upward(x: Value, factor: Factor) -> Value:
    """`rescale` as in LiteRT's vector code, where the second rounding is also half up."""
    right = max(-int(factor.shift), 0)
    return hlo.requantize(hlo.requantize(x, factor.multiplier, factor.shift + right), 1 << 30, 1 - right, "single")


def rescale_wide(x: Value, factor: Factor) -> Value:
    """LiteRT's `rescale` for 64-bit accumulators: one rounding, with the multiplier rounded to 16 bits."""
    multiplier = np.minimum((factor.multiplier + (1 << 15)) >> 16, 0x7FFF)
    if x.scalar is I32 and np.all(factor.shift < 15):
        return hlo.requantize(x, multiplier << 16, factor.shift, "single")
    half = np.int64(1) << (14 - factor.shift & 63)  # x86-64 takes these counts modulo 64
    return hlo.convert((hlo.convert(x, I64) * multiplier + half) >> (15 - factor.shift & 63), I32)
