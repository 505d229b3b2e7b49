"""Gathering, scattering and segments."""

import math

import numpy as np

from tensorkiln.analysis.tensorflow import infer_constant
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int, get_shape, require_static
from tensorkiln.dialects.tfl.lite import (
    Index,
    add,
    build_op,
    div,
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
from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tf_to_tfl.exact.basics import build_check
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
SEGMENTED = {"Sum": "sum", "Prod": "prod", "Min": "min", "Max": "max", "Mean": "sum"}


@RULES.op("GatherV2")
def _lower_gather(op: Operation, x: Value, indices: Value, axis: Value) -> Results:
    batch_axes = op["batch_dims"] + (indices.rank if op["batch_dims"] < 0 else 0)
    return lite.take(x, indices, get_constant_int(axis) or batch_axes, batch_axes)


def is_in_bounds(indices: Value, shape: Value) -> Value:
    """Returns whether each index vector (the last axis of `indices`) is within the leading extents of `shape`."""
    limits = lite.cast(lite.slice_axis(shape, 0, 0, lite.get_extent(indices, -1)), indices.element)
    return lite.reduce("reduce_all", logical_and(less_equal(0, indices), less(indices, limits)), [-1])


def _mask_rows(condition: Value, x: Value) -> Value:
    """Zeroes the slices of `x` where `condition`, a mask over its leading axes, is false."""
    return select(
        lite.reshape(condition, [*lite.get_extents(condition), *[1] * (len(get_shape(x)) - condition.rank)]), x, 0
    )


@RULES.op("GatherNd")
def lower_gather_nd(op: Operation, x: Value, indices: Value) -> Value:
    if op["bad_indices_policy"] != "IGNORE":
        return build_op("gather_nd", x, indices)
    valid = is_in_bounds(indices, build_op("shape", x))
    return _mask_rows(valid, build_op("gather_nd", x, _mask_rows(valid, indices)))


@RULES.op("ScatterNd")
def _lower_scatter_nd(op: Operation, indices: Value, updates: Value, shape: Value) -> Value:
    indices, shape = (
        lite.narrow_indices(indices if indices.rank > 1 else lite.expand_dims(indices, 1)),
        lite.index(shape),
    )
    if op["bad_indices_policy"] == "IGNORE":
        valid = is_in_bounds(indices, shape)
        indices, updates = _mask_rows(valid, indices), _mask_rows(valid, updates)
    return build_op("scatter_nd", indices, updates, shape)


@RULES.op("TensorScatterAdd ScatterNdNonAliasingAdd TensorScatterSub")
def _lower_scatter_add(op: Operation, x: Value, indices: Value, updates: Value) -> Results:
    scattered = _lower_scatter_nd(op, indices, updates, build_op("shape", x))
    return build_op("tf.Sub" if op.name == "tf.TensorScatterSub" else "tf.AddV2", x, scattered)


def _reduce_segments(kind: str, x: Value, segments: Value, count: Index) -> Value:
    return build_op(f"unsorted_segment_{kind}", x, lite.narrow_indices(segments), lite.index(count))


def overwrite_rows(x: Value, rows: Value, updates: Value) -> Value:
    """Returns `x` with `rows` replaced by `updates`. If a row is repeated, its last update takes effect."""
    count = lite.get_extent(x, 0)
    last_update_indices = _reduce_segments("max", lite.iota(lite.get_extent(rows, 0)), rows, count)
    sources = select(less(last_update_indices, 0), lite.iota(count), add(last_update_indices, count))
    return lite.take(lite.concatenate([x, updates], 0), sources, 0)


@RULES.op("InplaceUpdate InplaceAdd InplaceSub")
def _lower_inplace(op: Operation, x: Value, rows: Value, updates: Value) -> Results:
    count = lite.get_extent(x, 0)
    rows = build_op("floor_mod", rows, maximum(lite.index(count), 1))
    if op.name == "tf.InplaceUpdate":
        return overwrite_rows(x, rows, updates)
    return (add if op.name == "tf.InplaceAdd" else sub)(x, _reduce_segments("sum", updates, rows, count))


def _compute_row_count(positions: Value) -> Index:
    """Returns `max(positions) + 1`, or 0 if `positions` is empty."""
    if (array := infer_constant(positions)) is not None:
        return int(array.max()) + 1 if array.size else 0
    return add(maximum(lite.reduce("reduce_max", lite.narrow_indices(positions), [0]), -1), 1)


@RULES.op("DynamicPartition")
def _lower_partition(op: Operation, x: Value, parts: Value) -> Results:
    rows, parts = (
        lite.reshape(x, [lite.multiply_indices(lite.get_extents(parts)), *lite.get_extents(x)[parts.rank :]]),
        lite.reshape(parts, [-1]),
    )
    build_check(
        logical_and(less_equal(0, parts), less(parts, len(op.results))), f"a partition at {op.location} does not exist"
    )
    return [lite.take(rows, lite.reshape(build_op("where", equal(parts, n)), [-1]), 0) for n in range(len(op.results))]


def lower_partition_stitch(op: Operation, *operands: Value) -> Results:
    """A stitch that inverts a partition writes each row once, so its extent is not data-dependent."""
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    partition = operands[0].get_defining_op("tf.DynamicPartition")
    if not partition or tuple(partition.results) != indices or not _is_iota(partition.operands[0]):
        return None
    shape = lite.vector([lite.get_extent(partition.operands[0], 0), *lite.get_extents(parts[0])[1:]])
    return build_op("scatter_nd", lite.expand_dims(lite.concatenate(indices, 0), 1), lite.concatenate(parts, 0), shape)


def _is_iota(x: Value) -> bool:
    if range_op := x.get_defining_op("tf.Range"):
        return [get_splat_value(bound.constant) for bound in range_op.operands[::2]] == [0, 1]
    return x.constant is not None and np.array_equal(x.constant, np.arange(x.size))


@RULES.op("DynamicStitch ParallelDynamicStitch")
def _lower_stitch(op: Operation, *operands: Value) -> Results:
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    require(len(indices) == len(parts), f"expected one data operand per indices operand, got {len(operands)} in all")
    row = lite.get_extents(parts[0])[indices[0].rank :]
    counts = [lite.multiply_indices(lite.get_extents(positions)) for positions in indices]
    rows = lite.concatenate([lite.reshape(x, [count]) for x, count in zip(indices, counts, strict=True)], 0)
    data = lite.concatenate([lite.reshape(x, [count, *row]) for x, count in zip(parts, counts, strict=True)], 0)
    return overwrite_rows(lite.fill([_compute_row_count(rows), *row], 0, data.scalar), rows, data)


def _count_segment_rows(x: Value, segments: Value, count: Index) -> Value:
    """Returns the number of rows in each segment, shaped to broadcast against `x`."""
    return lite.align_to_axis(
        _reduce_segments("sum", lite.full_like(lite.index(segments), 1), segments, count), 0, x.rank
    )


def _check_sorted(op: Operation, segments: Value) -> None:
    build_check(less_equal(0, segments), f"the segment ids at {op.location} must not be negative")
    if count := get_shape(segments)[0]:
        earlier, later = (lite.slice_axis(segments, 0, start, count - 1) for start in (0, 1))
        build_check(less_equal(earlier, later), f"the segment ids at {op.location} must be sorted")


@RULES.op(" ".join(f"Segment{kind}" for kind in SEGMENTED))
def _lower_sorted_segments(op: Operation, x: Value, segments: Value) -> Results:
    kind, count = op.name.removeprefix("tf.Segment"), _compute_row_count(segments)
    _check_sorted(op, segments)
    combined = _reduce_segments(SEGMENTED[kind], x, segments, count)
    # The unsorted op's initial value is finite, but the sorted op's is infinite.
    if kind in ("Min", "Max") and x.scalar.is_float:
        identity = math.inf if kind == "Min" else -math.inf
        other_count = _reduce_segments("sum", lite.cast(build_op("not_equal", x, identity), I32), segments, count)
        combined = select(equal(other_count, 0), identity, combined)
    if kind == "Mean":
        return div(combined, lite.cast(maximum(_count_segment_rows(x, segments, count), 1), x.element))
    return (
        select(equal(_count_segment_rows(x, segments, count), 0), 0, combined) if kind in ("Min", "Max") else combined
    )


@RULES.op("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")
@RULES.op("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments")
def _lower_sparse_segments(
    op: Operation, x: Value, indices: Value, segments: Value, segment_count: Value | None = None
) -> Results:
    count = segment_count or _compute_row_count(segments)
    _check_sorted(op, segments)
    sums = _reduce_segments("sum", lite.take(x, indices, 0), segments, count)
    if "Sum" in op.name:
        return sums
    sizes = lite.cast(maximum(_count_segment_rows(x, segments, count), 1), x.element)
    return div(sums, sizes if "Mean" in op.name else build_op("sqrt", sizes))


@RULES.op("SparseTensorDenseMatMul")
def _lower_sparse_matmul(op: Operation, indices: Value, values: Value, shape: Value, x: Value) -> Results:
    if x.scalar.kind == "c":
        raise op.make_unsupported_error("a complex matrix")
    outer = int(op["adjoint_a"])
    rows, columns = (lite.take(indices, axis, 1) for axis in (outer, 1 - outer))
    build_check(less_equal(0, rows), f"the sparse indices at {op.location} must not be negative")
    gathered = lite.take(lite.transpose(x, (1, 0)) if op["adjoint_b"] else x, columns, 0)
    return _reduce_segments("sum", mul(gathered, lite.expand_dims(values, 1)), rows, lite.extract_element(shape, outer))


@RULES.op("UniqueWithCounts")
def _lower_unique_with_counts(op: Operation, x: Value) -> Results:
    values, indices = lite.build_results("unique", [x], [x.element, op.results[1].element])
    counts = _reduce_segments("sum", lite.full_like(lite.index(indices), 1), indices, lite.get_extent(x, 0))
    used = lite.reshape(build_op("where", less(0, counts)), [-1])
    return values, indices, lite.cast(lite.take(counts, used, 0), indices.element)


@RULES.op("Bincount DenseBincount")
def _lower_bincount(op: Operation, values: Value, size: Value, weights: Value) -> Results:
    """DenseBincount counts each row of a matrix separately, so each row gets its own range of bins."""
    rows = lite.get_extents(values)[:1] if op.name == "tf.DenseBincount" and values.rank == 2 else []
    count, is_binary = (
        lite.index(lite.extract_element(size, 0) if size.rank else size),
        op.attributes.get("binary_output"),
    )
    if is_binary or 0 in require_static(get_shape(weights)):
        weights = lite.fill(lite.get_extents(values), 1, weights.scalar)
    build_check(less_equal(0, values), f"the values counted at {op.location} must not be negative")
    bins = (
        add(lite.index(values), lite.align_to_axis(mul(lite.iota(*rows), count), 0, 2)) if rows else lite.index(values)
    )
    bins = lite.reshape(select(less(values, size), bins, -1), [-1])
    sums = _reduce_segments("sum", lite.reshape(weights, [-1]), bins, lite.multiply_indices([*rows, count]))
    return build_op("reshape", minimum(sums, 1) if is_binary else sums, lite.vector([*rows, count]))


@RULES.op("LowerBound UpperBound")
def _lower_search_sorted(op: Operation, rows: Value, values: Value) -> Results:
    precedes = (less if op.name == "tf.LowerBound" else less_equal)(
        lite.expand_dims(rows, 1), lite.expand_dims(values, 2)
    )
    return lite.reduce("sum", lite.cast(precedes, op.result.element), [2])


@RULES.op("UnravelIndex")
def _lower_unravel_index(op: Operation, indices: Value, shape: Value) -> Results:
    require(get_shape(shape) != (0,), "dims must not be empty")
    coordinates = []
    for axis in reversed(range(*require_static(get_shape(shape)))):
        coordinates.append(build_op("floor_mod", indices, lite.extract_element(shape, axis)))
        indices = build_op("floor_div", indices, lite.extract_element(shape, axis))
    build_check(equal(indices, 0), f"an index at {op.location} is outside the shape")
    return lite.pack(coordinates[::-1], 0)
