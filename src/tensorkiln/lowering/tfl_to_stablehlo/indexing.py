"""Gathers, scatters and other ops that take or produce indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.analysis.stablehlo import analyze_scalar
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, build_value, create_op
from tensorkiln.ir.types import BOOL, F32, I32, I64, U8
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import Bound, bounded
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    check_index_bounds,
    has_litert_semantics,
    replace_nan,
    require_constant,
    require_constant_int,
    require_constant_ints,
)
from tensorkiln.lowering.tfl_to_stablehlo.reductions import build_cumulative_sum, find_first_true
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
SEGMENT_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def build_scatter(x: Value, indices: Value, updates: Value, combiner: str | None = None) -> Value:
    """The last axis of `indices` indexes the leading axes of `x`. Out-of-bounds updates are dropped."""
    index_depth = indices.shape[-1]
    require(
        updates.shape == (*indices.shape[:-1], *x.shape[index_depth:]),
        f"updates of shape {updates.shape} do not match indices of shape {indices.shape} into {x.shape}",
    )
    require(updates.element is x.element, f"expected updates of {x.element}, not {updates.element}")
    attributes = {
        "update_window_dims": tuple(range(indices.rank - 1, updates.rank)),
        "inserted_window_dims": tuple(range(index_depth)),
        "scatter_dims_to_operand_dims": tuple(range(index_depth)),
        "index_vector_dim": indices.rank - 1,
    }
    combine = hlo.build_scalar_body([x.element] * 2, combiner or (lambda _, new: new))
    return create_op("stablehlo.scatter", [x, indices, updates], None, attributes, [combine]).result


def _take_checked(op: Operation, x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    check_index_bounds(indices, x.shape[axis], str(op.location))
    if not x.shape[axis]:
        return hlo.constant(0, x.scalar, (*x.shape[:axis], *indices.shape[batch_axes:], *x.shape[axis + 1 :]))
    return hlo.take(x, indices, axis, batch_axes)


@RULES.on("tfl.gather")
def _lower_gather(op: Operation) -> Value:
    x, indices = op.operands
    axis, batch_axes = hlo.normalize_axis(x.rank, op["axis"]), op["batch_dims"] + indices.rank * (op["batch_dims"] < 0)
    require(
        0 <= batch_axes <= min(axis, indices.rank),
        f"batch_dims {op['batch_dims']} is out of range for axis {axis} and {indices.type}",
    )
    return _take_checked(op, x, indices, axis, batch_axes)


@RULES.on("tfl.embedding_lookup")
def _lower_embedding_lookup(op: Operation) -> Value:
    indices, table = op.operands
    rows = _take_checked(op, table, indices, 0)
    return hlo.convert(rows, op.result.scalar) if table.scalar.is_float else rows


@RULES.on("tfl.gather_nd")
def _lower_gather_nd(op: Operation) -> Value:
    x, indices = op.operands
    index_depth, batch_rank = indices.shape[-1], indices.rank - 1
    require(index_depth <= x.rank, f"the index depth {index_depth} exceeds the rank of shape {x.shape}")
    check_index_bounds(indices, x.shape[:index_depth], str(op.location))
    if not x.size:
        return hlo.constant(0, x.scalar, (*indices.shape[:-1], *x.shape[index_depth:]))
    return build_value(
        "stablehlo.gather",
        x,
        indices,
        offset_dims=tuple(range(batch_rank, batch_rank + x.rank - index_depth)),
        collapsed_slice_dims=tuple(range(index_depth)),
        start_index_map=tuple(range(index_depth)),
        index_vector_dim=batch_rank,
        slice_sizes=(*[1] * index_depth, *x.shape[index_depth:]),
    )


@RULES.on("tfl.scatter_nd")
def _lower_scatter_nd(op: Operation) -> Value:
    indices, updates, shape = op.operands
    zeros = hlo.constant(0, updates.scalar, require_constant_ints(op, shape))
    check_index_bounds(indices, zeros.shape[: indices.shape[-1]], str(op.location))
    return build_scatter(zeros, indices, updates, "or" if updates.scalar is BOOL else "add")


@RULES.on("tfl.sparse_to_dense")
def _lower_sparse_to_dense(op: Operation) -> Value:
    return build_sparse_to_dense(op, op.operands[0], op.operands[2])


def build_sparse_to_dense(op: Operation, indices: Value, values: Value, index_count: Value | None = None) -> Value:
    """Builds SPARSE_TO_DENSE for all `indices`, or for the first `index_count` of them."""
    dense = hlo.broadcast_to(hlo.reshape(op.operands[3], ()), require_constant_ints(op, op.operands[1]))
    indices = checked = indices if indices.rank == 2 else hlo.reshape(indices, (indices.size, 1))
    if index_count is not None:
        checked, indices = (Bound(indices, 0, index_count).filled(padding_value) for padding_value in (0, -1))
    check_index_bounds(checked, dense.shape, str(op.location))
    return build_scatter(dense, indices, hlo.broadcast_to(values, indices.shape[:1]))


def _reduce_segments(x: Value, segments: Value, count: int, combiner: str) -> Value:
    """An empty segment gets the identity of `combiner`, clamped to a finite value for floats."""
    identity = hlo.get_identity(combiner, x.scalar)
    if x.scalar.is_float:
        identity = np.clip(identity, -(largest := float(x.scalar.float_format.max)), largest)
    empty = hlo.constant(identity, x.scalar, (count, *x.shape[segments.rank :]))
    return build_scatter(empty, hlo.expand_dims(segments, -1), x, combiner)


@RULES.on(*(f"tfl.unsorted_segment_{name}" for name in SEGMENT_COMBINERS))
def _lower_unsorted_segment_reduction(op: Operation) -> Value:
    x, segments, count = op.operands
    # Negative segment IDs are ignored.
    hlo.check(segments < require_constant_int(op, count), f"{op.location}: a segment is out of range")
    combiner = SEGMENT_COMBINERS[op.name.rpartition("_")[2]]
    if combiner in ("maximum", "minimum") and has_litert_semantics(op):  # TensorFlow propagates NaN
        x = replace_nan(x, hlo.get_identity(combiner, x.scalar))
    return _reduce_segments(x, segments, require_constant_int(op, count), combiner)


@RULES.on("tfl.segment_sum")
def _lower_segment_sum(op: Operation) -> Value:
    """The result has max(segments) + 1 rows. For non-constant segments, the input's row count bounds that."""
    x, segments = op.operands
    constant = segments.constant
    count = segments.size if constant is None else int(constant.max(initial=-1)) + 1
    check_index_bounds(segments, count, str(op.location))
    sums = _reduce_segments(x, segments, count, "add")
    return bounded(sums, 0, hlo.maximum(hlo.reduce(segments, [0], "maximum"), -1) + 1) if constant is None else sums


@RULES.on("tfl.embedding_lookup_sparse")
def _lower_embedding_lookup_sparse(op: Operation) -> Value:
    ids, indices, dense_shape, weights, table = op.operands
    buckets = require_constant_ints(op, dense_shape)[:-1]
    bucket_indices = hlo.slice_axis(indices, 1, 0, len(buckets))
    check_index_bounds(bucket_indices, buckets, str(op.location))

    def sum_by_bucket(terms: Value) -> Value:
        return build_scatter(hlo.constant(0, F32, (*buckets, *terms.shape[1:])), bucket_indices, terms, "add")

    weights = hlo.reshape(weights, (ids.size, *[1] * (table.rank - 1)))
    total = sum_by_bucket(_take_checked(op, table, ids, 0) * weights)
    if op["combiner"] == "SUM":
        return total
    divisor = (
        sum_by_bucket(weights) if op["combiner"] == "MEAN" else hlo.apply_op("sqrt", sum_by_bucket(weights * weights))
    )
    return hlo.select(sum_by_bucket(hlo.full_like(weights, 1)) > 0, total / divisor, 0)


@RULES.on("tfl.hashtable_lookup")
def _lower_hashtable_lookup(op: Operation) -> Sequence[Value]:
    requested_keys, keys, values = op.operands
    rows = find_first_true(hlo.expand_dims(requested_keys, -1).equals(keys), -1)
    hits, entries = rows < keys.size, hlo.take(values, rows, 0)
    return hlo.select(hlo.broadcast_to(hits, entries.shape, [0]), entries, 0), hlo.convert(hits, U8)


def _compact_items(mask: Value, items: Value) -> tuple[Value, Value, Value]:
    """Stream compaction: returns the `items` selected by `mask`, the prefix sums of `mask`, and its total."""
    flags = hlo.convert(mask, I32)
    counts = build_cumulative_sum(flags, 0)
    destinations = hlo.expand_dims(hlo.select(mask, counts - 1, -1), -1)
    return build_scatter(hlo.full_like(items, 0), destinations, items), counts, hlo.reduce(flags, [0])


@RULES.on("tfl.where")
def _lower_where(op: Operation) -> Value:
    (x,) = op.operands
    if (constant := x.constant) is not None:
        return hlo.constant(np.argwhere(constant), I64)
    linear_indices, _, count = _compact_items(hlo.reshape(x, [x.size]).not_equals(0), hlo.iota([x.size], 0))
    strides = np.array([max(1, math.prod(x.shape[axis + 1 :])) for axis in range(x.rank)])
    coordinates = hlo.expand_dims(linear_indices, -1) / strides % np.maximum(np.array(x.shape, np.int64), 1)
    return bounded(hlo.convert(coordinates, I64), 0, count)


@RULES.on("tfl.unique")
def _lower_unique(op: Operation) -> Sequence[Value]:
    (x,) = op.operands
    require(len(op.results) == 2, f"expected 2 results, got {len(op.results)}")
    indices = hlo.iota(x.shape, 0)
    first_indices = hlo.minimum(
        find_first_true(hlo.expand_dims(x, -1).equals(x), -1), indices
    )  # a NaN does not equal itself
    distinct, counts, count = _compact_items(first_indices.equals(indices), x)
    return bounded(distinct, 0, count), hlo.convert(hlo.take(counts, first_indices, 0) - 1, op.results[1].scalar)


@RULES.on("tfl.topk_v2")
def _lower_top_k(op: Operation) -> Sequence[Value]:
    """`chlo.top_k` has a total order, but here the two zeros tie and NaN ranks lowest."""
    x, k = op.operands
    keys = hlo.select(x.equals(0), 0, replace_nan(x, -math.inf)) if x.scalar.is_float else x
    values, indices = create_op("chlo.top_k", [keys], None, {"k": require_constant_int(op, k)}).results
    if keys is not x and values.size:
        values = hlo.take(x, indices, x.rank - 1, x.rank - 1)
    return values, hlo.convert(indices, op.results[-1].scalar)


@RULES.on("tfl.one_hot")
def _lower_one_hot(op: Operation) -> Value:
    indices, depth, on, off = op.operands
    axis = hlo.normalize_axis(indices.rank + 1, op["axis"])
    shape = (*indices.shape[:axis], require_constant_int(op, depth), *indices.shape[axis:])
    element = indices.scalar if indices.scalar.bits >= 32 else I32
    is_hot = hlo.iota(shape, axis, element).equals(hlo.expand_dims(hlo.convert(indices, element), axis))
    return hlo.select(is_hot, hlo.reshape(on, ()), hlo.reshape(off, ()))


@RULES.on("tfl.range")
def _lower_range(op: Operation) -> Value:
    start, limit, delta = (hlo.reshape(operand, ()) for operand in op.operands)
    step = require_constant(op, op.operands[2]).reshape(())
    span: Any = (analyze_scalar(limit) - analyze_scalar(start)).constant if start.scalar.is_integer else None
    if span is None:
        span = (require_constant(op, op.operands[1]) - require_constant(op, op.operands[0])).reshape(())[()]
    require(
        step != 0 and (span == 0 or (span > 0) == (step > 0)),
        f"delta must be nonzero and have the sign of limit - start, got {step} and {span}",
    )
    require(np.isfinite(span / step), f"the element count {span} / {step} is not finite")
    count = -(-int(span) // int(step)) if start.scalar.is_integer else math.ceil(abs(span / step))
    return hlo.iota([count], 0, start.scalar) * delta + start
