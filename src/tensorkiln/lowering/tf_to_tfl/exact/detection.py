"""Non-maximum suppression."""

import math
from collections.abc import Sequence

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int, get_shape, require_static
from tensorkiln.dialects.tfl.lite import Index, add, build_op, less, mul, select
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I32
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _build_nms(
    boxes: Value, scores: Value, max_output_size: Index, iou_threshold: Value, *score_settings: Value
) -> Sequence[Value]:
    """LiteRT drops a box if IoU >= threshold, and TensorFlow if IoU > threshold, unless suppression is soft."""
    iou_threshold, *settings = (lite.cast(x, F32) for x in (iou_threshold, *score_settings))
    iou_threshold = add(mul(iou_threshold, 1 + F32.float_format.eps), F32.float_format.tiny)
    operands = [lite.cast(boxes, F32), lite.cast(scores, F32), lite.index(max_output_size)]
    if len(settings) == 1:
        return lite.build_results("non_max_suppression_v4", [*operands, iou_threshold, *settings], [I32, I32])
    iou_threshold = select(less(0, settings[1]), 2, iou_threshold)
    return lite.build_results("non_max_suppression_v5", [*operands, iou_threshold, *settings], [I32, F32, I32])


@RULES.op("NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
def _lower_nms(
    op: Operation, boxes: Value, scores: Value, max_output_size: Value, iou_threshold: Value, *score_settings: Value
) -> Results:
    *lists, count = _build_nms(
        boxes, scores, max_output_size, iou_threshold, *(score_settings or [lite.constant(F32.float_format.min)])
    )
    if not op.attributes.get("pad_to_max_output_size"):
        lists = [lite.slice_axis(padded, 0, 0, count) for padded in lists]
    return [lite.cast(x, result.element) for x, result in zip([*lists, count], op.results, strict=False)]


@RULES.op("CombinedNonMaxSuppression")
def _lower_combined_nms(op: Operation, boxes: Value, scores: Value, *settings: Value) -> Results:
    """Runs one suppression per image and class, then selects each image's highest-scoring remaining boxes."""
    (count, classes), (variants,) = require_static(get_shape(scores)[1:]), require_static(get_shape(boxes)[2:3])
    require(
        count and variants in (1, classes), f"expected at least 1 box, with 1 or {classes} variants, got {boxes.type}"
    )
    max_per_class, total = get_constant_int(settings[0]), get_constant_int(settings[1])
    total, class_limit = (
        min(total, max_per_class * classes) if op["pad_per_class"] else total,
        min(max_per_class, count, total),
    )
    batch = lite.get_extent(scores, 0)
    trip_count = lite.multiply_indices([batch, classes])
    box_lists = lite.reshape(lite.transpose(boxes, (0, 2, 1, 3)), [-1, count, 4])
    score_lists = lite.reshape(lite.transpose(scores, (0, 2, 1)), [-1, count])

    def build_body(iteration: Value, records: Value) -> list[Value]:
        class_boxes = lite.take(box_lists, build_op("floor_div", iteration, classes // variants), 0)
        class_scores = lite.take(score_lists, iteration, 0)
        selected, selected_count = _build_nms(class_boxes, class_scores, class_limit, *settings[2:])
        selected_scores = select(
            less(lite.iota(class_limit), selected_count), lite.take(class_scores, selected, 0), -math.inf
        )
        record = lite.concatenate([lite.expand_dims(selected_scores, 1), lite.take(class_boxes, selected, 0)], 1)
        return [build_op("dynamic_update_slice", records, lite.expand_dims(record, 0), lite.vector([iteration, 0, 0]))]

    (records,) = lite.counted_loop(trip_count, [lite.fill([trip_count, class_limit, 5], 0, F32)], build_body)
    padding_count = max(0, total - classes * class_limit)
    records = lite.pad_axis(lite.reshape(records, [batch, classes * class_limit, 5]), 1, 0, padding_count, -math.inf)
    top_scores, indices = lite.build_results("topk_v2", [lite.take(records, 0, 2), lite.index(total)], [F32, I32])
    corners, is_valid = lite.slice_axis(lite.take(records, indices, 1, 1), 2, 1, 4), less(-math.inf, top_scores)
    return (
        select(lite.expand_dims(is_valid, 2), lite.clamp(corners, 0, 1) if op["clip_boxes"] else corners, 0),
        select(is_valid, top_scores, 0),
        select(is_valid, lite.cast(build_op("floor_div", indices, class_limit), F32), 0),
        lite.reduce("sum", lite.cast(is_valid, I32), [1]),
    )
