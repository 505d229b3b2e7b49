"""`tk.requantize` as one high multiply, one add and one shift.

With M the multiplier and r the right shift, rounding twice and half up is (x*M + 2**30 + 2**(30+r)) >> (31+r). No
instruction adds to a 64-bit product and keeps the high half, but none is needed. Let b be 2**30 over the largest power
of two in M: b*M is an odd multiple of 2**30, so with the right sign, (x + b) * M differs from the numerator by a
multiple of 2**32. That is added after the multiply, along with the zero point, and b is folded into the bias.

The second rounding is half away from zero, which for a negative x subtracts 2**31 from the numerator. Under a ReLU
those results are clamped anyway. Elsewhere x is doubled, so that this too is a multiple of 2**32.
"""

import numpy as np

from tensorkiln.analysis.stablehlo import bound_magnitude
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, build_value, compact_array, get_splat_value
from tensorkiln.ir.types import I32, I64, Array
from tensorkiln.rewrite import RuleSet

RULES = RuleSet(is_input_verified=True)
MAX_SAFE_MAGNITUDE = 1 << 29  # a value below this can be doubled, and have b added
MAX_FOLDED_SHIFT = 20  # up to this, a zero point of 9 bits can be added before the shift


def lower_requantize(module: Operation) -> None:
    RULES.apply(module)


def _match_constant_user(value: Value, name: str) -> tuple[Value, int | None]:
    """Returns (result, splat constant) of the only user of `value` if it is a `name` op, else (value, None)."""
    user, *others = value.users or [None]
    if user is None or others or user.name != name or (number := get_splat_value(user.operands[1].constant)) is None:
        return value, None
    return user.result, number


def _compute_value_range(x: Value) -> tuple[Array, Array]:
    """Returns the minimum and maximum of `x`, per channel if it has a bias."""
    add = x.get_defining_op("stablehlo.add")
    bias = add.operands[1].constant if add else None
    if add is None or bias is None:
        return np.array(-bound_magnitude(x)), np.array(bound_magnitude(x))
    center, radius = compact_array(bias).astype(np.int64), bound_magnitude(add.operands[0])
    return center - radius, center + radius


def _evaluate_requantize(x: Array, multipliers: Array, right: Array, is_double: bool) -> Array:
    halves = (1 << 30) * (is_double | (right == 0)) + (np.int64(1) << right >> 1 << 31)
    return np.asarray(x * multipliers + halves - ((is_double & (x < 0) & (right > 0)) << 31) >> 31 + right)


def _build_multiply_high(x: Value, multipliers: Array) -> Value:
    return build_value("tk.multiply_high", x, hlo.constant(multipliers, I32, x.shape))


@RULES.on("tk.requantize")
def _lower_with_constant_scales(op: Operation) -> Value | None:
    x, multipliers, shifts = op.operands[0], op.operands[1].constant, op.operands[2].constant
    if multipliers is None or shifts is None or x.scalar is not I32:
        return None
    multipliers, shifts = (compact_array(array).astype(np.int64) for array in (multipliers, shifts))
    left, right, is_double = np.maximum(shifts, 0), np.maximum(-shifts, 0), op["rounding"] == "double"
    if max(left.max(), right.max()) > 31:
        return None
    low, high = (end << left for end in _compute_value_range(x))
    if low.min() < I32.limits[0] or high.max() > I32.limits[1]:
        return None
    # A pruned channel has a huge bias and a tiny scale, so its result is constant.
    low_result = _evaluate_requantize(low, multipliers, right, is_double)
    is_constant = (low_result == _evaluate_requantize(high, multipliers, right, is_double)) & (
        abs(low_result) < MAX_SAFE_MAGNITUDE >> 2
    )
    multipliers, right = np.where(is_constant, 0, multipliers), np.where(is_constant, 2, right)
    if np.any(~is_constant & (np.maximum(-low, high) >= MAX_SAFE_MAGNITUDE)) or right.max() > 30:
        return None

    offset_result, zero_point = _match_constant_user(op.result, "stablehlo.add")
    _, floor = _match_constant_user(offset_result, "stablehlo.maximum")
    is_symmetric = is_double and (floor is None or floor < (zero_point or 0))
    folded = zero_point if zero_point and abs(zero_point) < 512 and right.max() <= MAX_FOLDED_SHIFT else 0
    # The numerator is x*M + addend * 2**30.
    first_half = (is_double | (right == 0)) & ~is_constant
    addend = first_half + 2 * ((np.int64(1) << right >> 1) + (folded + low_result * is_constant << right))
    b = first_half * ((1 << 30) // np.maximum(multipliers & -multipliers, 1))
    if right.min() >= 2 and not is_symmetric:
        b = np.where((b * multipliers >> 30) % 4 == 1, b, -b)
        rounded: Value = _build_multiply_high((x << left) + b, multipliers) + (addend - (b * multipliers >> 30) >> 2)
        return (rounded >> right - 1) - folded

    # Where b is 2**30, doubling wraps for the x that are not negative, as if b had been -2**30.
    biased = (x << left) + b
    on_positive = addend - (np.where(b == 1 << 30, -b, b) * multipliers >> 30) >> 1
    on_negative = (addend - (b * multipliers >> 30) >> 1) - (is_symmetric & (right > 0) & ~is_constant)
    correction = hlo.select(biased < b, hlo.constant(on_negative, I32, x.shape), on_positive)
    return (_build_multiply_high(biased + biased, multipliers) + correction >> right) - folded


@RULES.on("tk.requantize")
def _lower_generic(op: Operation) -> Value:
    x, multiplier, shift = op.operands
    if op["rounding"] == "single":
        total = 31 - hlo.convert(shift, I64)
        return hlo.convert(hlo.convert(x, I64) * hlo.convert(multiplier, I64) + (1 << total - 1) >> total, I32)
    product = hlo.convert(x << hlo.maximum(shift, 0), I64) * hlo.convert(multiplier, I64)
    high, right = hlo.convert(product + (1 << 30) >> 31, I32), hlo.maximum(-shift, 0)
    mask = (1 << right) - 1
    return (high >> right) + hlo.convert((high & mask) > (mask >> 1) - (high >> 31), I32)
