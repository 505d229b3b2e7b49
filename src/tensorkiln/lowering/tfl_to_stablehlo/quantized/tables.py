"""LiteRT's activation lookup tables. Each function returns the result for every stored input value."""

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.ir.types import I16, U8, Array, Quantized, Scalar
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import get_exact_log2, round_away, truncate_to_int32

RealFunction = Callable[[Array], Array]


def enumerate_values(storage: Scalar) -> Array:
    low, high = storage.limits
    return np.arange(low, high + 1)


def wrap_correctly_rounded(function: Callable[[float], float] | np.ufunc) -> RealFunction:
    """Returns `function`, correctly rounded to its argument's type. NumPy's float32 results vary with the CPU."""
    wide = function if isinstance(function, np.ufunc) else np.vectorize(function, otypes=[np.float64])
    return lambda x: np.asarray(wide(x.astype(np.float64))).astype(x.dtype)


exp, expm1, log, tanh, erfc = (
    wrap_correctly_rounded(np.exp),
    wrap_correctly_rounded(np.expm1),
    wrap_correctly_rounded(np.log),
    wrap_correctly_rounded(np.tanh),
    wrap_correctly_rounded(math.erfc),
)


def build_sampled_table(function: RealFunction, source: Quantized, target: Quantized) -> Array:
    """Samples `function` at every 8-bit value, or interpolates it between 513 of the 16-bit values."""
    scale, result_scale = np.float32(source.scale), np.float32(target.scale)
    if source.storage.bits == 16:
        return build_interpolated_table(function, scale, source.zero_point, result_scale, target.zero_point)
    with np.errstate(all="ignore"):
        real = function(scale * (enumerate_values(source.storage) - source.zero_point).astype(np.float32))
        quantized = round_away(real * (1 / result_scale)) + np.float32(target.zero_point)
    # LiteRT's x86-64 build casts before it clamps only for uint8.
    return _clamp_and_cast(truncate_to_int32(quantized) if target.storage is U8 else quantized, target.storage)


def _clamp_and_cast(quantized: Array, storage: Scalar) -> Array:
    """NaN becomes 0."""
    return np.asarray(np.nan_to_num(np.clip(quantized, *storage.limits))).astype(np.int64)


def build_interpolated_table(
    function: RealFunction, scale: np.floating, zero_point: int, result_scale: np.floating, result_zero_point: int = 0
) -> Array:
    """Each knot is biased to halve the error at its segment's midpoint. Computes in the dtype of `scale`."""
    low, high = scale * (-32768 - zero_point), scale * (32767 - zero_point)
    step = (high - low) / 512
    inverse_result_scale = 65536 / (
        result_scale * (32767 - result_zero_point) - result_scale * (-32768 - result_zero_point)
    )
    points = low + np.arange(513, dtype=scale.dtype) * step
    with np.errstate(all="ignore"):
        ends, midpoints, last = (
            function(x) * inverse_result_scale for x in (points, points[:-1] + step / 2, np.array([high]))
        )
        starts = round_away(ends[:-1])
        error = round_away((ends[1:] + starts) / 2) - round_away(midpoints)
        knots = _clamp_and_cast(np.append(starts - round_away(error / 2), round_away(last)), I16)
    slopes = np.diff(knots).astype(np.int16)
    return np.asarray(knots[:-1, None] + ((slopes[:, None] * np.arange(128) + 64) >> 7)).astype(np.int16).ravel()


def _compute_sigmoid_knots() -> Array:
    """The logistic function at i / 24 in 16 bits, raised to halve the error of interpolation."""
    below, center, above = (65536 / (1 + np.exp(-(np.arange(255) + offset) / 24)) for offset in (-0.5, 0, 0.5))
    return np.append(np.rint(center + (center - (below + above) / 2) / 2), 65535).astype(np.int64)


def _interpolate_sigmoid(scale: float, exact_shifts: tuple[int, ...], bits: int, saturated: int) -> tuple[Array, Array]:
    """The sign of each 16-bit input, and the interpolated knots at its magnitude, with `bits` more bits."""
    exponent = get_exact_log2(scale)
    if exponent is not None and exponent + 12 in exact_shifts:
        multiplier, shift = 3 << exponent + 12, 0
    else:
        shift = next((shift for shift in range(31) if scale * 12288 * 2**shift > 32767 / 2), 31)
        multiplier = int(truncate_to_int32(scale * 12288 * 2**shift))
        if not multiplier:  # LiteRT's marker for a power of two
            multiplier, shift = 3 << shift, 0
    x = (np.arange(-32768, 32768) * multiplier + (1 << shift >> 1)).astype(np.int32).astype(np.int64) >> shift
    index, offset = np.divmod(np.abs(x), 1 << bits)
    knots, clamped_index = _compute_sigmoid_knots(), np.minimum(index, 254)
    interpolation = (knots[clamped_index] << bits) + offset * np.diff(knots)[clamped_index]
    return x >= 0, np.where(index < 255, interpolation, saturated)


def build_logistic_table_16(scale: float) -> Array:
    positive, value = _interpolate_sigmoid(scale, (0,), 9, 0x7FFF << 10)
    return np.asarray(np.where(positive, (value + 512) >> 10, ((1 << 25) - value + 511) >> 10))


def build_tanh_table_16(scale: float) -> Array:
    positive, value = _interpolate_sigmoid(scale, (0, 1), 8, 0xFFFF << 8)
    return np.asarray(np.where(positive, (value - (1 << 23) + 128) >> 8, ((1 << 23) - value + 127) >> 8))
