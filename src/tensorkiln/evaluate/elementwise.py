"""Elementwise ops. Each computes on compacted operands, so that broadcasts are not materialized."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.evaluate.machine import register_evaluator
from tensorkiln.ir import Operation, compact_array
from tensorkiln.ir.types import C128, F64, I64, U64, Array, Scalar, get_scalar_type

COMPARISONS: dict[str, np.ufunc] = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal,
}  # fmt: skip


def to_arithmetic_type(x: Array) -> Array:
    """Converts `x` exactly to a type that NumPy has arithmetic for."""
    return x.astype(get_scalar_type(x.dtype).arithmetic.dtype, copy=False)


def to_widest_type(x: Array) -> Array:
    """Converts `x` to the widest type of its kind."""
    return x.astype({"f": F64, "c": C128, "i": I64}.get(get_scalar_type(x.dtype).kind, U64).dtype, copy=False)


def convert_array(x: Array, target: Scalar) -> Array:
    x = to_arithmetic_type(np.asarray(x))
    if x.dtype.kind == "c" and target.kind not in "bc":
        x = x.real
    if x.dtype.kind == "f" and target.is_integer:
        (low, high), wide = target.limits, to_widest_type(x)
        in_range = np.where((wide > low) & (wide < high + 1), wide, 0).astype(np.int64 if low else np.uint64)
        x = np.where(wide <= low, low, np.where(wide >= high + 1, high, in_range))
    return x.astype(target.dtype, copy=False)


def to_total_order(x: Array) -> Array:
    """Maps floats to integers that sort by IEEE 754 totalOrder. Other values are unchanged."""
    if not get_scalar_type(x.dtype).is_float:
        return to_arithmetic_type(x)
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _to_unsigned(x: Array, bits: int) -> Array:
    return x.astype(np.uint64) & np.uint64((1 << bits) - 1)


def _compute_quotient(x: Array, y: Array) -> Any:
    if x.dtype.kind in "fc":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - _compute_remainder(x, y)) // y)


def _compute_remainder(x: Array, y: Array) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _compute_power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "i":  # of the reciprocals, only those of 1 and -1 do not truncate to 0
        return np.where((y < 0) & (abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))
    return np.power(x, y)


def _define_extremum(ufunc: np.ufunc, prefers_negative_zero: bool) -> Callable[[Array, Array], Any]:
    def compute_extremum(x: Array, y: Array) -> Any:
        if x.dtype.kind != "f":
            return ufunc(x, y)
        return np.where((x == y) & (np.signbit(x) == prefers_negative_zero), x, np.where(x == y, y, ufunc(x, y)))

    return compute_extremum


def _compute_atan2(y: Array, x: Array) -> Any:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _round_half_away(x: Array) -> Any:
    truncated = np.trunc(x)
    return np.where(abs(x - truncated) >= 0.5, truncated + np.sign(x), truncated)


EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": _compute_quotient,
    "remainder": _compute_remainder,
    "maximum": _define_extremum(np.maximum, False), "minimum": _define_extremum(np.minimum, True),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "negate": np.negative, "abs": np.abs, "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "ceil": np.ceil, "floor": np.floor, "round_nearest_even": np.rint, "round_nearest_afz": _round_half_away,
    "real": np.real, "imag": np.imag, "is_finite": np.isfinite, "select": np.where, "convert": lambda x: x,
    "clamp": lambda low, x, high: EXACT["minimum"](np.asarray(EXACT["maximum"](x, low)), high),
}  # fmt: skip

# These are computed in the widest type and then rounded.
ROUNDED: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "power": _compute_power, "atan2": _compute_atan2,
    "cbrt": lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    "exponential": np.exp, "exponential_minus_one": np.expm1, "log": np.log, "log_plus_one": np.log1p,
    "exp2": np.exp2, "log2": np.log2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh, "sine": np.sin, "cosine": np.cos, "tan": np.tan,
    "chlo.erf": np.vectorize(math.erf, otypes=[float]), "chlo.erfc": np.vectorize(math.erfc, otypes=[float]),
}  # fmt: skip


def register_elementwise(names: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function of an op and compact arrays, whose result is then converted and broadcast."""

    def register_function(function: Callable[..., Any]) -> None:
        @register_evaluator(names)
        def evaluate_elementwise(op: Operation, *arrays: Array) -> Array:
            result = convert_array(function(op, *map(compact_array, arrays)), op.result.scalar)
            shape = np.broadcast_shapes(*(x.shape for x in arrays))
            return result if result.shape == shape else np.broadcast_to(result, shape)

    return register_function


@register_elementwise(" ".join(EXACT))
def _evaluate_exact(op: Operation, *arrays: Array) -> Any:
    return EXACT[op.name.removeprefix("stablehlo.")](*map(to_arithmetic_type, arrays))


@register_elementwise(" ".join(ROUNDED))
def _evaluate_rounded(op: Operation, *arrays: Array) -> Any:
    return ROUNDED[op.name.removeprefix("stablehlo.")](*map(to_widest_type, arrays))


def _compute_fma_float64(x: float, y: float, z: float) -> float:
    try:
        return math.fma(x, y, z)
    except OverflowError:
        return math.copysign(math.inf, x * y + z)
    except ValueError:  # an invalid operation, such as inf * 0
        return math.nan


@register_elementwise("fma")
def _evaluate_fma(op: Operation, x: Array, y: Array, z: Array) -> Any:
    """The product of narrower floats is exact in f64. Rounding the sum to odd there keeps the last rounding correct."""
    if op.result.scalar is F64:
        return np.vectorize(_compute_fma_float64, otypes=[float])(x, y, z)
    product, addend = to_widest_type(x) * to_widest_type(y), to_widest_type(z)
    total = np.asarray(product + addend)
    error = (product - (total - (total - product))) + (addend - (total - product))
    is_inexact_and_even = (abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(is_inexact_and_even, np.nextafter(total, error * np.inf), total)


@register_elementwise("compare")
def _evaluate_compare(op: Operation, x: Array, y: Array) -> Any:
    key = to_total_order if op["compare_type"] == "TOTALORDER" else to_arithmetic_type
    return COMPARISONS[op["comparison_direction"]](key(x), key(y))


@register_elementwise("complex")
def _evaluate_complex(op: Operation, real: Array, imaginary: Array) -> Any:
    return np.stack(np.broadcast_arrays(real, imaginary), -1).copy().view(op.result.scalar.dtype)[..., 0]


@register_elementwise("shift_left shift_right_logical shift_right_arithmetic")
def _evaluate_shift(op: Operation, x: Array, y: Array) -> Any:
    """Relies on NumPy shifting out all bits when the distance is the width or more."""
    bits = op.result.scalar.bits
    pattern, distance = (
        _to_unsigned(to_arithmetic_type(x), bits),
        np.minimum(_to_unsigned(to_arithmetic_type(y), bits), 64),
    )
    if op.name == "stablehlo.shift_right_arithmetic":
        return (pattern << np.uint64(64 - bits)).astype(np.int64) >> (64 - bits) >> distance.astype(np.int64)
    return pattern << distance if op.name == "stablehlo.shift_left" else pattern >> distance


@register_elementwise("popcnt count_leading_zeros")
def _count_bits(op: Operation, x: Array) -> Any:
    bits = op.result.scalar.bits
    pattern = _to_unsigned(to_arithmetic_type(x), bits)
    if op.name == "stablehlo.popcnt":
        return np.bitwise_count(pattern)
    for distance in (1, 2, 4, 8, 16, 32):
        pattern = pattern | pattern >> distance
    return bits - np.bitwise_count(pattern)


@register_elementwise("reduce_precision")
def _reduce_precision(op: Operation, x: Array) -> Any:
    source, wide = op.result.scalar.float_format, to_widest_type(x)
    if op["mantissa_bits"] < source.nmant:
        ulp_exponent = np.maximum(np.frexp(wide)[1] - 1, source.minexp) - op["mantissa_bits"]
        wide = np.ldexp(np.rint(np.ldexp(wide, -ulp_exponent)), ulp_exponent)
    if op["exponent_bits"] < source.nexp:
        bias = 2 ** (op["exponent_bits"] - 1) - 1
        wide = np.where(abs(wide) >= 2.0 ** (bias + 1), wide * np.inf, wide)
        wide = np.where(abs(wide) < 2.0 ** (1 - bias), wide * 0, wide)
    return wide


@register_elementwise("tk.requantize")
def _evaluate_requantize(op: Operation, *arrays: Array) -> Any:
    x, multiplier, shift = (array.astype(np.int64) for array in arrays)
    if op["rounding"] == "single":
        return (x * multiplier + (1 << (30 - shift))) >> (31 - shift)
    high = ((x << np.maximum(shift, 0)).astype(np.int32) * multiplier + (1 << 30)) >> 31
    right = np.maximum(-shift, 0)
    return np.sign(high) * ((abs(high) + ((1 << right) >> 1)) >> right)


@register_elementwise("tk.multiply_high")
def _multiply_high(op: Operation, x: Array, y: Array) -> Any:
    return x.astype(np.int64) * y >> 32


@register_elementwise("tk.lookup")
def _evaluate_lookup(op: Operation, x: Array) -> Any:
    return op["table"][x.astype(np.int64) - op.operands[0].scalar.limits[0]]
