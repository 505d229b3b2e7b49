"""Bilinear resizing of stored integers."""

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I32, I64, U8, Array
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import integer_rule
from tensorkiln.lowering.tfl_to_stablehlo.resizing import compute_bilinear_taps, get_resized_extents, resample_axis
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
ONE = 1 << 10  # 1.0 in the fixed-point format of the coordinates and weights


@integer_rule(RULES, "resize_bilinear")
def _lower_resize_bilinear(op: Operation) -> Value:
    x = get_storage(op.operands[0])
    return cast_from_storage(
        hlo.convert((_resize_in_float if x.scalar is U8 else _resize_in_fixed_point)(op, x), x.scalar),
        op.result.element,
    )


def _resize_in_float(op: Operation, x: Value) -> Value:
    """Uses LiteRT's operation order, which determines the last bit."""
    (top, bottom, y_fraction), (left, right, x_fraction) = compute_bilinear_taps(op, 1), compute_bilinear_taps(op, 2)
    first, *other_terms = (
        hlo.convert(resample_axis(resample_axis(x, rows, 1), columns, 2), F32)
        * row_weight[:, None, None]
        * weight[:, None]
        for columns, weight in ((left, 1 - x_fraction), (right, x_fraction))
        for rows, row_weight in ((top, 1 - y_fraction), (bottom, y_fraction))
    )
    return hlo.convert(sum(other_terms, first) + 0.5, I32)


def _resize_in_fixed_point(op: Operation, x: Value) -> Value:
    """Only the final result is rounded, so the two axes are interpolated separately."""
    for axis, element in ((2, I32), (1, I32 if x.scalar.bits == 8 else I64)):
        lower, upper, weight = _compute_fixed_point_taps(op, axis)
        below, above = (hlo.convert(resample_axis(x, indices, axis), element) for indices in (lower, upper))
        x = below * ONE + (above - below) * weight.reshape(-1, *[1] * (3 - axis))
    return (x + (x >> x.scalar.bits - 1) + ONE * ONE // 2) >> 20


def _compute_fixed_point_taps(op: Operation, axis: int) -> tuple[Array, Array, Array]:
    input_extent, output_extent = op.operands[0].shape[axis], get_resized_extents(op)[axis - 1]
    corner_offset = int(op["align_corners"] and output_extent > 1)
    step = (ONE * (input_extent - corner_offset) + (output_extent - corner_offset) // 2) // (
        output_extent - corner_offset
    )
    coordinates = np.arange(output_extent) * step + (step // 2 - ONE // 2 if op["half_pixel_centers"] else 0)
    lower, upper = (
        np.clip(coordinates // ONE, 0, input_extent - 1),
        np.clip(-(-coordinates // ONE), 0, input_extent - 1),
    )
    return lower, upper, coordinates - lower * ONE
