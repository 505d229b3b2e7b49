"""Conversions for the storage-only types: f16, bf16 and the sub-byte integers."""

from tensorkiln.codegen.elementary.floats import bitcast_to_unsigned, emit_abs, get_exponent_bias, get_mantissa_bits
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import BF16, F16, F32, F64, U8, U16, U32, Scalar, vector

F16_SHIFT = 23 - 10  # from f16's mantissa to f32's
F16_REBIAS = 127 - 15 << 23


def widen_to_arithmetic(x: Value) -> Value:
    """Converts `x` exactly to the `arithmetic` type of its element type."""
    element = x.scalar
    if element.arithmetic is element:
        return x
    if element.is_integer:
        return k.build_pure("bitcast", vector(x.lanes, element.arithmetic), x) << 8 - element.bits >> 8 - element.bits
    bits = k.convert(bitcast_to_unsigned(x), U32)
    if element is BF16:
        return k.bitcast(bits << 16, F32)
    magnitude_bits = bits & 0x7FFF
    normal = (magnitude_bits << F16_SHIFT) + k.select(
        magnitude_bits >= 0x7C00, k.constant(2 * F16_REBIAS, magnitude_bits.type), F16_REBIAS
    )
    subnormal = k.bitcast(magnitude_bits | 126 << 23, F32) - 0.5  # the ULP of 0.5 is f16's smallest subnormal
    return k.bitcast(
        k.select(magnitude_bits < 0x400, bitcast_to_unsigned(subnormal), normal) | (bits & 0x8000) << 16, F32
    )


def narrow_to_storage(x: Value, element: Scalar) -> Value:
    """Rounds an f32 or f64 to f16 or bf16, or truncates a byte to a sub-byte integer."""
    if element.is_integer:
        return k.build_pure("bitcast", vector(x.lanes, element), k.bitcast(x, U8) & (1 << element.bits) - 1)
    x = _round_to_odd(x) if x.scalar is F64 else x
    if element is F16:
        magnitude_bits = bitcast_to_unsigned(emit_abs(x))
        normal = k.minimum(_add_rounding_bias(magnitude_bits - F16_REBIAS, F16_SHIFT) >> F16_SHIFT, 0x7C00)
        subnormal = bitcast_to_unsigned(emit_abs(x) + 0.5) & 0x7FF
        rounded = k.select(emit_abs(x) < 2.0**-14, subnormal, normal) | bitcast_to_unsigned(x) >> 16 & 0x8000
    else:
        rounded = _add_rounding_bias(bitcast_to_unsigned(x), 16) >> 16
    not_a_number = bitcast_to_unsigned(x) >> 16 & 0x8000 | (0x7E00 if element is F16 else 0x7FC0)
    return k.bitcast(k.convert(k.select(x.equals(x), rounded, not_a_number), U16), element)


def _add_rounding_bias(bits: Value, count: int) -> Value:
    """Adds the bias with which truncating the low `count` bits rounds to nearest even."""
    return bits + (bits >> count & 1) + ((1 << count - 1) - 1)


def _round_to_odd(x: Value) -> Value:
    """Converts to f32 with the last bit set if inexact, which avoids a double rounding error."""
    nearest = k.convert(x, F32)
    round_trip = k.convert(nearest, F64)
    truncated = bitcast_to_unsigned(nearest) - k.convert(emit_abs(round_trip) > emit_abs(x), U32)
    return k.bitcast(truncated | k.convert(round_trip.not_equals(x), U32), F32)


def reduce_precision(x: Value, exponent_width: int, mantissa_width: int) -> Value:
    """Emits StableHLO's reduce_precision. It uses only integer arithmetic, so it supports all float types."""
    element, width = x.scalar, get_mantissa_bits(x.scalar)
    infinity, sign = 2 * get_exponent_bias(element) + 1 << width, bitcast_to_unsigned(x) & 1 << element.bits - 1
    magnitude_bits = original = bitcast_to_unsigned(x) ^ sign
    if (dropped := width - max(0, mantissa_width)) > 0:
        magnitude_bits = _add_rounding_bias(magnitude_bits, dropped) >> dropped << dropped
    if exponent_width < element.bits - 1 - width:
        max_exponent = (1 << exponent_width - 1) - 1
        magnitude_bits = k.select(
            magnitude_bits >> width > get_exponent_bias(element) + max_exponent, infinity, magnitude_bits
        )
        magnitude_bits = k.select(
            magnitude_bits >> width <= get_exponent_bias(element) - max_exponent, 0, magnitude_bits
        )
    return k.bitcast(k.select(original > infinity, original, magnitude_bits) | sign, element)
