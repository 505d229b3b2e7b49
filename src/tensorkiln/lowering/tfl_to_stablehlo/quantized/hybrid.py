"""Quantized weights with float activations (dynamic-range quantization).

Each row of the input is quantized by its own range when the model runs, and the products are integers. The attribute
`asymmetric_quantize_inputs` is ignored, as in LiteRT's default kernels: an asymmetric step is never the coarser one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I8, I16, I32, Quantized
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    apply_activation,
    check_index_bounds,
    get_storage,
    parse_custom_options,
)
from tensorkiln.lowering.tfl_to_stablehlo.contractions import (
    CONTRACTIONS,
    add_bias,
    build_contraction,
    get_contraction_operands,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.contractions import get_filter_scales
from tensorkiln.lowering.tfl_to_stablehlo.quantized.conversions import dequantize_value
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
MAX_MEMORY_BOUND_ROWS = 4
MIN_RANGE = 2.0**-118  # a narrower row is quantized to zeros, since its scale would be subnormal
A4W2, A4W2_BLOCK = "cint2_fp32_int4_e8m0_drq", 32


class QuantizedRows(NamedTuple):
    """Floats represented as `quantized * scales`. `scales` retains the reduced axes, with an extent of 1."""

    quantized: Value
    scales: Value


def quantize_rows(x: Value, axes: Sequence[int]) -> QuantizedRows:
    """Asymmetric 8-bit quantization over `axes`. The zero point is subtracted, so the result needs 9 bits.

    Ties round as in LiteRT's default kernels, since they are frequent in rows read from 4-bit tables.
    """
    low = hlo.minimum(hlo.reduce(x, axes, "minimum", keep_axes=True), 0)
    high = hlo.maximum(hlo.reduce(x, axes, "maximum", keep_axes=True), 0)
    inverse_scales = 255 / hlo.select(high - low < MIN_RANGE, 1, high - low)
    from_low, from_high = -128 - low * inverse_scales, 127 - high * inverse_scales
    zero_points = hlo.clamp(
        _round_to_even(
            hlo.select((low * inverse_scales - 128) + (high * inverse_scales + 127) > 0, from_low, from_high)
        ),
        -128,
        127,
    )
    quantized = hlo.convert(hlo.clamp(_round_to_even(x * inverse_scales) + zero_points, -128, 127), I8)
    return QuantizedRows(
        hlo.convert(quantized, I16) - hlo.convert(hlo.convert(zero_points, I8), I16), 1 / inverse_scales
    )


def _round_to_even(x: Value) -> Value:
    return hlo.apply_op("round_nearest_even", x)


def _replace_zero_with_one(x: Value) -> Value:
    return hlo.select(x.equals(0), 1, x)


def get_int8_weights(weights: Value) -> Value:
    """Returns `weights` as int8. Old files declare int8 weights as uint8."""
    require(weights.scalar.bits <= 8, f"hybrid weights must have at most 8 bits, got {weights.scalar.bits}")
    return hlo.convert(get_storage(weights), I8)


@RULES.on(*CONTRACTIONS)
def _lower_contraction(op: Operation) -> Value | None:
    x, filter, bias = get_contraction_operands(op)
    if x.element is not F32 or not isinstance(filter.element, Quantized):
        return None
    if op.attributes.get("quant_spec"):
        total = _lower_a4w2(op, x, filter)
    elif filter.element.blocks:
        total = _lower_blockwise(op, x, filter, filter.element)
    elif op.name == "tfl.fully_connected":
        total = _lower_fully_connected(op, x, filter)
    elif op.name == "tfl.batch_matmul":
        quantized, scales = quantize_rows(x, [-2 if op["adj_x"] else -1])
        total = _contract_and_dequantize(
            op, quantized, filter, hlo.reshape(scales, (*x.shape[:-2], x.shape[-1 if op["adj_x"] else -2], 1))
        )
    elif op.name == "tfl.depthwise_conv_2d":  # each input has too few products to amortize its quantization
        total = build_contraction(op, x, hlo.convert(get_int8_weights(filter), F32) * get_filter_scales(op))
    else:
        quantized, scales = quantize_rows(x, range(1, x.rank))
        total = _contract_and_dequantize(op, quantized, filter, scales)
    return apply_activation(add_bias(total, bias), op.attributes.get("fused_activation_function", "NONE"))


def _contract_and_dequantize(op: Operation, quantized: Value, filter: Value, scales: Value) -> Value:
    return (
        hlo.convert(build_contraction(op, quantized, get_int8_weights(filter), I32), F32)
        * scales
        * get_filter_scales(op)
    )


def _reshape_to_rows(op: Operation, x: Value, filter: Value) -> Value:
    return x if op["keep_num_dims"] else hlo.reshape(x, (-1, filter.shape[-1]))


def _lower_fully_connected(op: Operation, x: Value, filter: Value) -> Value:
    quantized, scales = quantize_rows(_reshape_to_rows(op, x, filter), [-1])
    return _contract_and_dequantize(op, quantized, filter, scales)


def _lower_blockwise(op: Operation, x: Value, filter: Value, type: Quantized) -> Value:
    """Up to MAX_MEMORY_BOUND_ROWS rows, the weights stay quantized and each block is accumulated separately."""
    if op.name != "tfl.fully_connected":
        raise op.make_unsupported_error("a filter with blockwise scales")
    quantized, scales = quantize_rows(_reshape_to_rows(op, x, filter), [-1])
    unit_count = filter.shape[0]
    if scales.size > MAX_MEMORY_BOUND_ROWS or type.zero_points.any() or len(type.scales) != unit_count:
        return build_contraction(op, hlo.convert(quantized, F32), dequantize_value(filter)) * scales
    partial = _accumulate_blocks(quantized, get_int8_weights(filter), type.scales.shape[1])
    return hlo.reshape(hlo.reduce(partial * type.scales.T[:, None], [0]), (*quantized.shape[:-1], unit_count)) * scales


def _accumulate_blocks(quantized: Value, weights: Value, block_count: int) -> Value:
    """Returns float partial sums of shape (block, row, unit)."""
    rows, weights = (
        hlo.reshape(operand, (-1, block_count, operand.shape[-1] // block_count)) for operand in (quantized, weights)
    )
    return hlo.convert(hlo.dot(rows, weights, ([2], [2]), ([1], [1]), result_element=I32), F32)


def _lower_a4w2(op: Operation, x: Value, filter: Value) -> Value:
    """Quantizes each block of a row to 4 bits with a power-of-two scale. A 2-bit weight w represents w + 0.5."""
    spec = parse_custom_options(op, "quant_spec", ["spec"])
    if spec["spec"] != A4W2:
        raise op.make_unsupported_error(f"the quant_spec {spec['spec'][:60]!a}")
    (unit_count, reduction_size), rows = filter.shape, _reshape_to_rows(op, x, filter)
    require(
        filter.scalar.bits == 2 and reduction_size % A4W2_BLOCK == 0,
        f"expected 2-bit weights in blocks of {A4W2_BLOCK}",
    )
    require(
        0 <= spec.get("act_dilation", -1) < np.inf,
        f"act_dilation must be finite and non-negative, got {spec.get('act_dilation')}",
    )
    blocks = hlo.reshape(rows, (-1, reduction_size // A4W2_BLOCK, A4W2_BLOCK))
    min_scales = _replace_zero_with_one(
        hlo.reduce(hlo.apply_op("abs", blocks), [2], "maximum", True) / np.float32(7 + spec["act_dilation"])
    )
    scales = hlo.bitcast(hlo.bitcast(min_scales, I32) + 0x7FFFFF & 0x7F800000, F32)  # rounded up to a power of two
    quantized, doubled_weights = hlo.clamp(_round_to_even(blocks / scales), -8, 7), get_int8_weights(filter) * 2 + 1
    if blocks.shape[0] > MAX_MEMORY_BOUND_ROWS:
        total = build_contraction(op, hlo.reshape(quantized * scales, rows.shape), hlo.convert(doubled_weights, F32))
    else:
        partial = _accumulate_blocks(
            hlo.reshape(hlo.convert(quantized, I8), rows.shape), doubled_weights, blocks.shape[1]
        )
        total = hlo.reduce(partial * hlo.transpose(scales, (1, 0, 2)), [0])
    return hlo.reshape(total, (*rows.shape[:-1], unit_count)) * (get_filter_scales(op) / 2)


@RULES.on("tfl.embedding_lookup")
def _lower_embedding_lookup(op: Operation) -> Value | None:
    """Dequantizes only the gathered rows."""
    indices, table = op.operands
    if not (isinstance(type := table.element, Quantized) and op.result.scalar.is_float):
        return None
    check_index_bounds(indices, table.shape[0], str(op.location))
    rows = hlo.convert(hlo.take(get_int8_weights(table), indices, 0), F32)
    if type.zero_points.any() or type.axis or any(size > 1 for _, size in type.blocks[:-1]):
        raise op.make_unsupported_error("a table with zero points, or with scales that span several rows")
    scales = hlo.constant(type.scales, F32)
    if scales.size == 1:
        return hlo.convert(rows * hlo.reshape(scales, ()), op.result.scalar)
    scales = hlo.take(hlo.reshape(scales, (table.shape[0], -1, 1)), indices, 0)
    blocks = hlo.reshape(rows, (*scales.shape[:-1], table.size // type.scales.size))
    return hlo.convert(hlo.reshape(blocks * scales, rows.shape), op.result.scalar)
