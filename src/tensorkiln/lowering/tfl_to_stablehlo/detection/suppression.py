"""Greedy non-maximum suppression. Each iteration selects the best remaining box, so no sort is needed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I32
from tensorkiln.lowering.tfl_to_stablehlo.common import require_constant_int
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
SUPPRESSED_SCORE = -math.inf  # the score of a box that cannot be selected


class Boxes(NamedTuple):
    top: Value
    left: Value
    bottom: Value
    right: Value

    @property
    def areas(self) -> Value:
        return (self.bottom - self.top) * (self.right - self.left)

    def compute_overlaps(self, index: Value) -> Value:
        """Returns the intersection over union of each box with the box at `index`."""
        reference = Boxes(*(hlo.take(coordinate, index, 0) for coordinate in self))
        heights = hlo.minimum(self.bottom, reference.bottom) - hlo.maximum(self.top, reference.top)
        widths = hlo.minimum(self.right, reference.right) - hlo.maximum(self.left, reference.left)
        intersection = hlo.maximum(heights, 0) * hlo.maximum(widths, 0)
        return hlo.select(intersection > 0, intersection / (self.areas + reference.areas - intersection), 0)


class Selections(NamedTuple):
    """The selected boxes in descending order of score, with zeros after the first `valid_count`."""

    valid_count: Value
    classes: Value
    indices: Value
    scores: Value


def unpack_columns(matrix: Value, count: int) -> list[Value]:
    return [hlo.reshape(hlo.slice_axis(matrix, -1, column, column + 1), (-1,)) for column in range(count)]


def suppress_non_maxima(
    boxes: Boxes, scores: Value, max_count: int, max_per_class: int, update_scores: Callable[[Value, Value], Value]
) -> Selections:
    """`scores` is (classes, boxes). After a selection, `update_scores(scores, overlaps)` rescores its class."""
    classes, length = scores.shape
    selections = Selections(
        hlo.constant(0, I32), *(hlo.constant(0, element, (max_count,)) for element in (I32, I32, F32))
    )
    if not (max_count and scores.size):
        return selections

    def build_condition(count: Value, *carried: Value) -> Value:
        return (count < max_count) & (hlo.reduce(carried[-1], [0], "maximum") > SUPPRESSED_SCORE)

    def select_box(count: Value, *carried: Value) -> list[Value]:
        *lists, scores, class_counts, max_scores = carried
        best = hlo.reduce(max_scores, [0], "maximum")
        label = _find_first_true(max_scores.equals(best))
        row, class_count = hlo.take(scores, label, 0), hlo.take(class_counts, label, 0) + 1
        index = _find_first_true(row.equals(best))
        is_retained = hlo.iota((length,), 0).not_equals(index) & (class_count < max_per_class)
        row = hlo.select(is_retained, update_scores(row, boxes.compute_overlaps(index)), SUPPRESSED_SCORE)
        return [
            count + 1,
            *(_set_entry(old, count, new) for old, new in zip(lists, (label, index, best), strict=True)),
            _set_entry(scores, label, row),
            _set_entry(class_counts, label, class_count),
            _set_entry(max_scores, label, hlo.reduce(row, [0], "maximum")),
        ]

    carried = [*selections, scores, hlo.constant(0, I32, (classes,)), hlo.reduce(scores, [1], "maximum")]
    return Selections(*hlo.while_loop(carried, build_condition, select_box)[: len(selections)])


def _find_first_true(mask: Value) -> Value:
    return hlo.reduce(hlo.select(mask, hlo.iota(mask.shape, 0), mask.size), [0], "minimum")


def _set_entry(x: Value, index: Value, entry: Value) -> Value:
    return hlo.dynamic_update_slice(x, hlo.expand_dims(entry, 0), [index, *[0] * entry.rank])


@RULES.on("tfl.non_max_suppression_v4", "tfl.non_max_suppression_v5")
def _lower_non_max_suppression(op: Operation) -> Sequence[Value]:
    """With a positive sigma (soft NMS), a selection also decays the scores of the boxes that it does not suppress."""
    corners, scores, size, *settings = op.operands
    require(
        scores.rank == 1 and corners.shape == (scores.size, 4),
        f"expected one score and four coordinates per box, got {scores.shape} and {corners.shape}",
    )
    require(
        all(x.element is F32 for x in (corners, scores, *settings)),
        f"expected float32 operands, got {[x.element for x in (corners, scores, *settings)]}",
    )
    max_count = require_constant_int(op, size)
    require(max_count >= 0, f"max_output_size must not be negative, got {max_count}")
    iou_threshold, score_threshold, *sigma = (hlo.reshape(setting, ()) for setting in settings)
    if sigma:
        hlo.check(sigma[0] >= 0, f"{op.location}: sigma is negative")

    def apply_score_threshold(scores: Value) -> Value:
        return hlo.select(scores > score_threshold, scores, SUPPRESSED_SCORE)

    def update_scores(scores: Value, overlaps: Value) -> Value:
        if sigma:
            rate = hlo.select(sigma[0] > 0, -0.5 / sigma[0], 0)
            scores = apply_score_threshold(scores * hlo.apply_op("exponential", rate * overlaps * overlaps))
        return hlo.select(overlaps >= iou_threshold, SUPPRESSED_SCORE, scores)

    y1, x1, y2, x2 = unpack_columns(corners, 4)
    boxes = Boxes(hlo.minimum(y1, y2), hlo.minimum(x1, x2), hlo.maximum(y1, y2), hlo.maximum(x1, x2))
    selections = suppress_non_maxima(
        boxes, hlo.expand_dims(apply_score_threshold(scores), 0), max_count, max_count, update_scores
    )
    return (
        [selections.indices, selections.scores, selections.valid_count]
        if sigma
        else [selections.indices, selections.valid_count]
    )
