"""Ops that LiteRT lacks, or supports only with restrictions."""

from collections.abc import Sequence

from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_shape, require_static
from tensorkiln.dialects.tfl.lite import add, build_op, div, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32, I64
from tensorkiln.lowering.tf_to_tfl.exact.indexing import lower_gather_nd, overwrite_rows
from tensorkiln.lowering.tf_to_tfl.exact.windows import gather_patches
from tensorkiln.lowering.tf_to_tfl.geometry import Geometry, get_pool_geometry
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


@RULES.op("TensorScatterUpdate")
def _lower_scatter_update(op: Operation, x: Value, indices: Value, updates: Value) -> Results:
    indices, extents = indices if indices.rank > 1 else lite.expand_dims(indices, 1), lite.get_extents(x)
    (depth,) = require_static(get_shape(indices)[-1:])
    count, row = lite.multiply_indices(extents[:depth]), extents[depth:]
    row_numbers = lite.reshape(add(lite.iota(count), 1), extents[:depth])  # from 1, since an ignored index gathers 0
    rows = lite.reshape(sub(lower_gather_nd(op, row_numbers, indices), 1), [-1])
    row_updates = lite.reshape(updates, [lite.get_extent(rows, 0), *row])
    return lite.reshape(overwrite_rows(lite.reshape(x, [count, *row]), rows, row_updates), extents)


@RULES.op("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def _lower_pool(op: Operation, x: Value, *window: Value) -> Results:
    geometry, sizes = get_pool_geometry(op, x.rank, window)
    is_spatial = geometry.is_spatial and sizes[0] == sizes[-1] == 1
    if is_spatial and x.rank == 4:
        return None
    x, is_average = lite.transpose(x, geometry.order), "Avg" in op.name
    if is_spatial:
        pooled = _build_pool(x, geometry, sizes[1:-1], is_average)
    else:  # add unit batch and channel axes, so that every original axis is spatial
        expanded_geometry = geometry._replace(
            strides=(1, *geometry.strides, 1),
            dilations=(1, *geometry.dilations, 1),
            explicit=((0, 0), *geometry.explicit, (0, 0)),
        )
        pooled = _build_pool(lite.reshape(x, [1, *lite.get_extents(x), 1]), expanded_geometry, sizes, is_average)
        pooled = lite.reshape(pooled, lite.get_extents(pooled)[1:-1])
    return lite.transpose(pooled, geometry.inverse)


def _build_pool(x: Value, geometry: Geometry, sizes: Sequence[int], is_average: bool) -> Value:
    if not is_average:
        return lite.reduce("reduce_max", gather_patches(x, geometry, sizes, x.scalar.limits[0]), [-2])
    ones = lite.fill([1, *lite.get_extents(x)[1:-1], 1], 1, x.scalar)
    return div(*(lite.reduce("sum", gather_patches(part, geometry, sizes, 0), [-2]) for part in (x, ones)))


@RULES.on("tfl.batch_matmul")
def _lower_integer_matmul(op: Operation) -> Results:
    """LiteRT multiplies only float and quantized matrices."""
    if op.result.element not in (I32, I64):
        return None
    x, y = (lite.move_axis(x, -1, -2) if op[f"adj_{name}"] else x for name, x in zip("xy", op.operands, strict=True))
    factors = lite.expand_dims(x, -1), lite.expand_dims(y, -3)
    return lite.reduce("sum", lite.mul(*(lite.cast(factor, op.result.element) for factor in factors)), [-2])


@RULES.op("Atan2")
def _lower_atan2(op: Operation, y: Value, x: Value) -> Results:
    return build_op("atan2", *lite.broadcast_operands(y, x))


@RULES.on("tfl.non_max_suppression_v4", "tfl.non_max_suppression_v5")
def _clamp_iou_threshold(op: Operation) -> Results:
    """LiteRT requeues a selected box and relies on its IoU of 1 with itself to drop it, so clamp the threshold."""
    boxes, scores, max_output_size, iou_threshold, *score_settings = op.operands
    if iou_threshold.get_defining_op("tfl.minimum"):
        return None
    operands = [boxes, scores, max_output_size, lite.minimum(iou_threshold, 1), *score_settings]
    return lite.build_results(op.name, operands, [result.element for result in op.results])
