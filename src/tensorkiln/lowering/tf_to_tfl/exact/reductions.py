"""Scans and order statistics."""

import math
from collections.abc import Callable, Sequence

from tensorkiln.dialects.stablehlo.hlo import normalize_axis
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int, get_shape, require_static
from tensorkiln.dialects.tfl.lite import (
    Index,
    add,
    build_op,
    equal,
    less,
    less_equal,
    logical_and,
    maximum,
    minimum,
    mul,
    select,
    sub,
)
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _log_add_exp(x: Value, y: Value) -> Value:
    high = maximum(x, y)
    difference = select(equal(x, y), 0, sub(minimum(x, y), high))  # inf - inf would be NaN
    return add(high, build_op("tf.Log1p", build_op("exp", difference)))


SCANS: dict[str, tuple[Callable[..., Value], float]] = {
    "tf.Cumprod": (mul, 1),
    "tf.CumulativeLogsumexp": (_log_add_exp, -math.inf),
}


@RULES.op("Cumprod CumulativeLogsumexp")
def _lower_scan(op: Operation, x: Value, axis_operand: Value) -> Results:
    """A Hillis-Steele scan: each step doubles the number of elements combined at every position."""
    (combine, identity), axis = SCANS[op.name], normalize_axis(x.rank, get_constant_int(axis_operand))
    (count,) = require_static([get_shape(x)[axis]])

    def shift_elements(x: Value, step: int) -> Value:
        low, high = (0, step) if op["reverse"] else (step, 0)
        return lite.slice_axis(lite.pad_axis(x, axis, low, high, identity), axis, high, count)

    x = shift_elements(x, 1) if op["exclusive"] else x
    for level in range(max(count - 1, 0).bit_length()):
        x = combine(x, shift_elements(x, 1 << level))
    return x


def _build_top_k(x: Value, count: Index) -> Sequence[Value]:
    return lite.build_results("topk_v2", [x, lite.index(count)], [x.element, I32])


def _invert_order(x: Value) -> Value:
    """Maps `x` to values that sort in the opposite order."""
    return build_op("tf.Invert" if x.scalar.is_integer else "neg", x)


@RULES.op("TopK TopKV2")
def _lower_top_k(op: Operation, x: Value, count: Value | None = None) -> Results:
    values, indices = _build_top_k(x, count or op["k"])
    return values, lite.cast(indices, op.results[1].element)


@RULES.op("ApproxTopK")
def _lower_approximate_top_k(op: Operation, x: Value) -> Results:
    """Computes the exact top k, which satisfies any recall target."""
    if not op["aggregate_to_topk"]:
        raise op.make_unsupported_error("a result that is not aggregated")
    axis, apply_order = op["reduction_dimension"], (lambda x: x) if op["is_max_k"] else _invert_order
    values, indices = _build_top_k(apply_order(lite.move_axis(x, axis, -1)), op["k"])
    return [lite.move_axis(result, -1, axis) for result in (apply_order(values), indices)]


@RULES.op("NthElement")
def _lower_nth_element(op: Operation, x: Value, position: Value) -> Results:
    count = add(position, 1) if op["reverse"] else sub(lite.get_extent(x, -1), position)
    return lite.take(_build_top_k(x, count)[0], sub(count, 1), -1)


@RULES.op("XlaSort")
def _lower_sort(op: Operation, x: Value) -> Results:
    return _invert_order(_build_top_k(_invert_order(x), lite.get_extent(x, -1))[0])  # NaN sorts last


@RULES.op("InTopK InTopKV2")
def _lower_in_top_k(op: Operation, scores: Value, targets: Value, count: Value | None = None) -> Results:
    """A row with a non-finite score or an out-of-range target counts as a miss."""
    is_class = logical_and(less_equal(0, targets), less(lite.narrow_indices(targets), lite.get_extent(scores, 1)))
    target_scores = lite.take(scores, lite.expand_dims(select(is_class, targets, 0), 1), 1, 1)
    higher_count = lite.reduce("sum", lite.cast(less(target_scores, scores), I32), [1])
    is_finite = lite.reduce("reduce_all", build_op("tf.IsFinite", scores), [1])
    return logical_and(logical_and(is_class, is_finite), less(higher_count, lite.index(count or op["k"])))


@RULES.op("L2Loss")
def _lower_l2_loss(op: Operation, x: Value) -> Results:
    return mul(lite.reduce("sum", build_op("square", x), range(x.rank)), 0.5)
