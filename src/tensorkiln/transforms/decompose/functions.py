"""The inverse trigonometric, hyperbolic and bit-level functions of real tensors, in terms of StableHLO's."""

import functools
import math

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Value
from tensorkiln.ir.types import F32, get_integer_type

magnitude, floor, sqrt, exp, expm1, log, log1p, sin, cos, tan, atan2 = (
    functools.partial(hlo.apply_op, name)
    for name in ("abs", "floor", "sqrt", "exponential", "exponential_minus_one", "log", "log_plus_one",
                 "sine", "cosine", "tan", "atan2")
)  # fmt: skip
LARGE_ARGUMENT = 1e9  # at or above this, x * x + 1 rounds to x * x


def bitcast_to_unsigned(x: Value) -> Value:
    return hlo.bitcast(x, get_integer_type(x.scalar.bits, signed=False))


def get_sign_bit(x: Value) -> Value:
    return bitcast_to_unsigned(x) & 1 << x.scalar.bits - 1


def multiply_by_sign(x: Value, sign_source: Value) -> Value:
    return hlo.bitcast(bitcast_to_unsigned(x) ^ get_sign_bit(sign_source), x.scalar)


def hypot(x: Value, y: Value) -> Value:
    """Scales by a power of two, which keeps the squares in range and is exact."""
    limit = 2.0 ** (60 if x.scalar.bits == 32 else 500)
    largest, step = hlo.maximum(magnitude(x), magnitude(y)), limit**1.5
    scale = hlo.select(largest > limit, 1 / step, hlo.select(largest < 1 / limit, step, hlo.full_like(x, 1)))
    is_infinite = magnitude(x).equals(math.inf) | magnitude(y).equals(math.inf)
    x, y = x * scale, y * scale
    return hlo.select(is_infinite, math.inf, sqrt(x * x + y * y) / scale)


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def atan(x: Value) -> Value:
    return atan2(x, 1)


def _compute_half_exps(abs_x: Value) -> tuple[Value, Value]:
    """Returns exp(abs_x) / 2, which overflows slightly later than exp(abs_x), and exp(-abs_x) / 2.

    In f32 this is CHLO's definition, so that results match XLA's. The sum's rounding error is up to 4e-6 near overflow.
    """
    if abs_x.scalar is F32:
        return exp(abs_x + math.log(0.5)), exp(math.log(0.5) - abs_x)
    full_exp, root = exp(abs_x), exp(abs_x * 0.5)
    return hlo.select(abs_x < 700, 0.5 * full_exp, root * 0.5 * root), 0.5 / full_exp


def sinh(x: Value) -> Value:
    abs_x = magnitude(x)
    exp_minus_one, (half_exp, half_negative_exp) = expm1(abs_x), _compute_half_exps(abs_x)
    return multiply_by_sign(
        hlo.select(
            abs_x < 1, 0.5 * (exp_minus_one + exp_minus_one / (exp_minus_one + 1)), half_exp - half_negative_exp
        ),
        x,
    )


def cosh(x: Value) -> Value:
    half_exp, half_negative_exp = _compute_half_exps(magnitude(x))
    return half_exp + half_negative_exp


def asinh(x: Value) -> Value:
    abs_x = magnitude(x)
    log1p_form = log1p(abs_x + abs_x * abs_x / (1 + sqrt(1 + abs_x * abs_x)))
    return multiply_by_sign(hlo.select(abs_x < LARGE_ARGUMENT, log1p_form, log(abs_x) + math.log(2)), x)


def acosh(x: Value) -> Value:
    log1p_form = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return hlo.select(x < LARGE_ARGUMENT, log1p_form, log(x) + math.log(2))


def atanh(x: Value) -> Value:
    abs_x = magnitude(x)
    return multiply_by_sign(0.5 * log1p((abs_x + abs_x) / (1 - abs_x)), x)


def next_after(x: Value, towards: Value) -> Value:
    neighbor = hlo.select((x < towards).equals(x > 0), bitcast_to_unsigned(x) + 1, bitcast_to_unsigned(x) - 1)
    neighbor = hlo.bitcast(hlo.select(x.equals(0), get_sign_bit(towards) | 1, neighbor), x.scalar)
    return hlo.select(
        x.not_equals(x) | towards.not_equals(towards), math.nan, hlo.select(x.equals(towards), towards, neighbor)
    )


def multiply_high(x: Value, y: Value) -> Value:
    """Returns the high half of x * y, via a double-width type or, for 64 bits, four 32-bit partial products."""
    element = x.scalar
    if element.bits < 64:
        wide = get_integer_type(2 * element.bits, element.kind == "i")
        return hlo.convert(hlo.convert(x, wide) * hlo.convert(y, wide) >> element.bits, element)
    mask = 2**32 - 1
    (x_high, x_low), (y_high, y_low) = ((value >> 32, value & mask) for value in (x, y))
    first = x_high * y_low + hlo.apply_op("shift_right_logical", x_low * y_low, 32)
    second = x_low * y_high + (first & mask)
    return x_high * y_high + (first >> 32) + (second >> 32)
