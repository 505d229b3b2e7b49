"""TFLite_Detection_PostProcess, the last op of SSD models: decodes boxes against their anchors and applies NMS."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, create_op
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import F32, tensor
from tensorkiln.ir.verify import get_checked_operands
from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM, cast_from_storage, get_storage, parse_custom_options
from tensorkiln.lowering.tfl_to_stablehlo.detection.suppression import (
    SUPPRESSED_SCORE,
    Boxes,
    Selections,
    suppress_non_maxima,
    unpack_columns,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.conversions import dequantize_value
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


@dataclass(frozen=True)
class Options:
    num_classes: int = 0
    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: bool = False  # suppress per class; otherwise by each box's best class
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


def _parse_options(op: Operation) -> Options:
    provided = parse_custom_options(op)
    options = Options(
        **{name: type(default)(provided.get(name, default)) for name, default in asdict(Options()).items()}
    )
    counts = options.num_classes, options.max_classes_per_detection, options.detections_per_class
    require(
        min(counts) > 0 and options.max_detections >= 0,
        f"the numbers of classes and detections must be positive, got {(*counts, options.max_detections)}",
    )
    require(0 < options.nms_iou_threshold <= 1, f"nms_iou_threshold must be in (0, 1], got {options.nms_iou_threshold}")
    check_tensor(tensor((options.max_detections, options.max_classes_per_detection, 4), F32))
    return options


@RULES.on(CUSTOM + "TFLite_Detection_PostProcess")
def _lower_postprocess(op: Operation) -> Sequence[Value]:
    """Returns the boxes, their classes, their scores and the detection count."""
    encodings, predictions, anchors = get_checked_operands(op, "encodings[1,n,_] predictions[1,n,_] anchors[n,_]")
    options = _parse_options(op)
    background_class_count = predictions.shape[2] - options.num_classes
    require(
        background_class_count in (0, 1),
        f"expected {options.num_classes} class scores and an optional background score, got {predictions.shape[2]}",
    )
    boxes = _decode_boxes(dequantize_value(encodings), dequantize_value(anchors), options)
    hlo.check(~((boxes.top > boxes.bottom) | (boxes.left > boxes.right)), f"{op.location}: a box has a negative size")
    scores = hlo.slice_axis(
        hlo.reshape(get_storage(predictions), predictions.shape[1:]), 1, background_class_count, predictions.shape[2]
    )

    def dequantize_scores(quantized: Value) -> Value:
        return dequantize_value(cast_from_storage(quantized, predictions.element))

    if options.use_regular_nms:
        selections = _select_boxes(
            boxes, hlo.transpose(dequantize_scores(scores), (1, 0)), options, options.detections_per_class
        )
        top_scores, classes = hlo.expand_dims(selections.scores, 1), hlo.expand_dims(selections.classes, 1)
    else:
        max_scores = hlo.expand_dims(dequantize_scores(hlo.reduce(scores, [1], "maximum")), 0)
        selections = _select_boxes(boxes, max_scores, options, options.max_detections)
        attributes = {"k": min(options.max_classes_per_detection, options.num_classes)}
        top_scores, classes = create_op(
            "chlo.top_k", [dequantize_scores(hlo.take(scores, selections.indices, 0))], None, attributes
        ).results

    def flatten_and_pad(rows: Value) -> Value:
        """Flattens `rows`, zero-padded to `max_classes_per_detection` entries per box."""
        rows = hlo.select(hlo.iota(top_scores.shape, 0) < selections.valid_count, hlo.convert(rows, F32), 0)
        unused_count = options.max_classes_per_detection - top_scores.shape[1]
        padding = (
            [(0, unused_count * top_scores.shape[0]), (0, 0)]
            if options.use_regular_nms
            else [(0, 0), (0, unused_count)]
        )
        return hlo.reshape(hlo.pad(rows, padding), (1, -1))

    coordinates = [
        hlo.expand_dims(flatten_and_pad(hlo.expand_dims(hlo.take(coordinate, selections.indices, 0), 1)), 2)
        for coordinate in boxes
    ]
    return (
        hlo.concatenate(coordinates, 2),
        flatten_and_pad(classes),
        flatten_and_pad(top_scores),
        hlo.reshape(hlo.convert(selections.valid_count, F32), (1,)),
    )


def _decode_boxes(encodings: Value, anchors: Value, options: Options) -> Boxes:
    y, x, height, width = unpack_columns(encodings, 4)
    anchor_y, anchor_x, anchor_height, anchor_width = unpack_columns(anchors, 4)
    y, x = y / options.y_scale * anchor_height + anchor_y, x / options.x_scale * anchor_width + anchor_x
    half_height = hlo.apply_op("exponential", height / options.h_scale) * (anchor_height * 0.5)
    half_width = hlo.apply_op("exponential", width / options.w_scale) * (anchor_width * 0.5)
    return Boxes(y - half_height, x - half_width, y + half_height, x + half_width)


def _select_boxes(boxes: Boxes, scores: Value, options: Options, max_per_class: int) -> Selections:
    def update_scores(scores: Value, overlaps: Value) -> Value:
        return hlo.select(overlaps > options.nms_iou_threshold, SUPPRESSED_SCORE, scores)

    candidate_scores = hlo.select(scores >= options.nms_score_threshold, scores, SUPPRESSED_SCORE)
    return suppress_non_maxima(
        boxes, candidate_scores, options.max_detections, min(max_per_class, options.max_detections), update_scores
    )
