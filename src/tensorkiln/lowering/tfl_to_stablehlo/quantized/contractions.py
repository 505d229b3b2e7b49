"""Convolutions and matrix products of integers."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F64, I8, I32, I64, U8, Array, Quantized
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage, is_quantized
from tensorkiln.lowering.tfl_to_stablehlo.contractions import (
    CONTRACTIONS,
    add_bias,
    build_contraction,
    get_contraction_operands,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.conversions import round_and_clamp, round_with_overflow
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    quantize_multiplier,
    rescale,
    rescale_wide,
    round_away,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import (
    build_quantized_result,
    get_activation_bounds,
    get_channel_scales,
    get_quantized_type,
    get_scale,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def _get_channel_axis(op: Operation) -> int:
    """Returns the filter's output channel axis."""
    if op.name == "tfl.batch_matmul":
        return -2 if op["adj_y"] else -1
    return -1 if op.name == "tfl.depthwise_conv_2d" else 0


def get_filter_scales(op: Operation) -> Array:
    return get_channel_scales(get_contraction_operands(op)[1], _get_channel_axis(op))


@RULES.on("tfl.fully_connected")
def _lower_shuffled_fully_connected(op: Operation) -> Sequence[Value] | None:
    """Shuffled weights are in 4x16 tiles, with the sign bits flipped. A second result is LiteRT's scratch buffer."""
    x, filter, bias = get_contraction_operands(op)
    if op["weights_format"] == "DEFAULT":
        return None
    if scratch := [cast_from_storage(hlo.full_like(get_storage(x), 0), result.element) for result in op.results[1:]]:
        return [build_value(op.name, *op.operands, type=op.results[0].type, **op.attributes), *scratch]
    require(
        x.scalar is filter.scalar is U8 and filter.rank == 2,
        f"shuffled weights and their input must be uint8, got {filter.scalar} and {x.scalar}",
    )
    tiles = hlo.reshape(hlo.bitcast(get_storage(filter), I8), (filter.shape[0] // 4, filter.shape[1] // 16, 4, 16))
    weights = hlo.reshape(hlo.transpose(tiles, (0, 2, 1, 3)), filter.shape)
    accumulators = add_bias(build_contraction(op, get_storage(x), weights, I32, (128, 0)), bias and get_storage(bias))
    return [
        build_quantized_result(
            op, rescale(accumulators, quantize_multiplier(get_scale(x) * get_scale(filter) / get_scale(op.result)))
        )
    ]


@RULES.on(*(name for name in CONTRACTIONS if "3d" not in name))
def _lower_contraction(op: Operation) -> Value | None:
    x, filter, bias = get_contraction_operands(op)
    if not (is_quantized(x) and isinstance(filter.element, Quantized)):
        return None
    require(not op.attributes.get("quant_spec"), "a quant_spec needs a float input")
    require(
        max(x.scalar.bits, filter.scalar.bits) <= 16,
        f"operands must have at most 16 bits, got {x.scalar} and {filter.scalar}",
    )
    if op.name == "tfl.batch_matmul" and op.result.scalar is I32:  # the accumulators are not rescaled
        left, right = get_quantized_type(x).zero_point, filter.element.zero_point
        require(left == right == 0, f"an int32 result needs zero points of 0, not {left} and {right}")
        return cast_from_storage(build_contraction(op, get_storage(x), get_storage(filter), I32), op.result.element)
    bias = get_storage(bias) if bias is not None and bias.size else None
    require(bias is None or bias.scalar in (I32, I64), f"the bias must be int32 or int64, got {bias and bias.scalar}")

    bias_type = op.attributes.get("quantized_bias_type") if bias is None else bias.scalar
    is_wide = x.scalar.bits == 16 and (bias_type is not I32 or filter.scalar.bits == 16)
    weights = hlo.convert(get_storage(filter), I8) if filter.scalar.bits < 8 else get_storage(filter)
    zero_points = get_quantized_type(x).zero_point, _get_filter_zero_point(op, filter)
    accumulator_type = I64 if is_wide and not _fits_32_bits(op, filter, bias, zero_points) else I32
    accumulators = add_bias(build_contraction(op, get_storage(x), weights, accumulator_type, zero_points), bias)

    ratios = get_scale(x) * get_filter_scales(op) / get_scale(op.result)
    if op.name == "tfl.fully_connected" and filter.scalar.bits <= 8 and not op["has_sparse_filter"]:
        return build_quantized_result(op, _rescale_with_single_rounding(op, accumulators, ratios))
    rescale_factor = quantize_multiplier(ratios)
    return build_quantized_result(
        op, rescale_wide(accumulators, rescale_factor) if is_wide else rescale(accumulators, rescale_factor)
    )


def _get_filter_zero_point(op: Operation, filter: Value) -> int:
    """The kernels that take a scale per channel ignore the filter's zero points."""
    is_matmul = op.name in ("tfl.fully_connected", "tfl.batch_matmul")
    return (
        get_quantized_type(filter).zero_point
        if filter.scalar is U8 or (is_matmul and not get_filter_scales(op).ndim)
        else 0
    )


def _fits_32_bits(op: Operation, filter: Value, bias: Value | None, zero_points: tuple[int, int]) -> bool:
    """Whether the accumulators fit in i32 for every 16-bit input."""
    weights, offsets = get_storage(filter).constant, 0 if bias is None else bias.constant
    if weights is None or offsets is None:
        return False
    axes = tuple(get_other_axes(filter.rank, [_get_channel_axis(op) % filter.rank]))
    l1_norms = np.abs(weights.astype(np.int32) - zero_points[1]).sum(axes, np.float64)
    require(np.size(offsets) in (1, l1_norms.size), f"expected {l1_norms.size} bias values, got {np.size(offsets)}")
    return bool(np.all(l1_norms * (32768 + abs(zero_points[0])) + np.abs(np.float64(offsets)).ravel() < 2**31))


def _rescale_with_single_rounding(op: Operation, accumulators: Value, scales: Array) -> Value:
    """FULLY_CONNECTED rescales in f64 and rounds once. An integer multiplier is used where it is equivalent."""
    type = get_quantized_type(op.result)
    low, high = (bound - type.zero_point for bound in get_activation_bounds(op))
    if (
        accumulators.scalar is I32
        and type.storage.bits == 8
        and (rescale_factor := _find_equivalent_factor(scales, low, high))
    ):
        return hlo.requantize(accumulators, rescale_factor.multiplier, rescale_factor.shift, "single")
    real = hlo.convert(accumulators, F64) * scales
    return (
        round_and_clamp(real, low, high)
        if accumulators.scalar is I32 and np.all(scales < 0.5)
        else round_with_overflow(real)
    )


def _find_equivalent_factor(scales: Array, low: int, high: int) -> Factor | None:
    """Returns an integer factor that rounds like `scales`, or None. Both are monotonic, so thresholds suffice."""
    if not np.all((scales > 2.0**-21) & (scales < 1)):  # otherwise a threshold could move by 1 or more
        return None
    multiplier, shift = quantize_multiplier(scales)
    nearest = np.rint((np.arange(low, high) + 0.5) / scales[..., None])
    expected, nearest = round_away(nearest * scales[..., None]), nearest.astype(np.int64)
    right = 31 - shift[..., None]

    def has_mismatch(candidate: Array) -> Array:
        return np.asarray(((nearest * candidate[..., None] + (1 << right - 1)) >> right != expected).any(-1))

    selected, failed = multiplier, np.asarray(True)
    for adjustment in (0, 1, -1):
        selected = np.where(failed, np.minimum(multiplier + adjustment, 2**31 - 1), selected)
        if not (failed := has_mismatch(selected)).any():
            return Factor(selected, shift)
    return None
