"""Image resizing. Coordinates are computed in float32, as in LiteRT."""

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import F64, I32, Array, Tensor
from tensorkiln.lowering.tfl_to_stablehlo.common import require_constant_ints
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def get_resized_extents(op: Operation) -> tuple[int, ...]:
    """Returns the output height and width."""
    x, extents = op.operands[0], require_constant_ints(op, op.operands[1])
    require(x.rank == 4 and len(extents) == 2, f"cannot resize {x.shape} to {extents}")
    require(min(*extents, *x.shape[1:3]) > 0, f"cannot resize {x.shape} to {extents}")
    check_tensor(Tensor((x.shape[0], *extents, max(x.shape[3], 16)), F64))  # also bounds the size of the index tables
    return extents


def _compute_source_coordinates(op: Operation, axis: int) -> Array:
    """Returns the input coordinate of each output pixel's center (with half_pixel_centers) or corner."""
    input_extent, output_extent = op.operands[0].shape[axis], get_resized_extents(op)[axis - 1]
    corner_offset = int(op["align_corners"] and output_extent > 1)
    coordinates = np.arange(output_extent, dtype=np.float32) + np.float32(0.5 * op["half_pixel_centers"])
    return np.asarray(
        coordinates * (np.float32(input_extent - corner_offset) / np.float32(output_extent - corner_offset))
    )


def compute_bilinear_taps(op: Operation, axis: int) -> tuple[Array, Array, Array]:
    """Returns, for each output index on `axis` (1 or 2), the two input indices and the weight of the second."""
    coordinates, last = (
        _compute_source_coordinates(op, axis) - np.float32(0.5 * op["half_pixel_centers"]),
        op.operands[0].shape[axis] - 1,
    )
    lower, upper = np.clip(np.floor(coordinates), 0, last), np.clip(np.ceil(coordinates), 0, last)
    return lower.astype(np.int32), upper.astype(np.int32), coordinates - lower


def resample_axis(x: Value, indices: Array, axis: int) -> Value:
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    if x.shape[axis] == 1:
        return hlo.broadcast_to(x, (*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
    return hlo.take(x, hlo.constant(indices, I32), axis)


@RULES.on("tfl.resize_bilinear")
def _lower_resize_bilinear(op: Operation) -> Value:
    x = op.operands[0]
    for axis in (2, 1):
        lower, upper, weight = compute_bilinear_taps(op, axis)
        lower_samples = resample_axis(x, lower, axis)
        weight = weight.reshape(-1, *[1] * (3 - axis))
        x = (
            lower_samples
            if np.array_equal(lower, upper)
            else lower_samples + (resample_axis(x, upper, axis) - lower_samples) * weight
        )
    return x


@RULES.on("tfl.resize_nearest_neighbor")
def _lower_resize_nearest_neighbor(op: Operation) -> Value:
    x = op.operands[0]
    for axis in (2, 1):
        coordinates = np.floor(_compute_source_coordinates(op, axis).astype(np.float64) + 0.5 * op["align_corners"])
        x = resample_axis(x, np.minimum(coordinates, x.shape[axis] - 1), axis)
    return x
