"""Slices. The starts may be dynamic, and so may one extent, which is then bounded by the extent of its axis."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.analysis.domain import AbstractInteger, make_constant
from tensorkiln.analysis.stablehlo import analyze_elements
from tensorkiln.analysis.strided_slice import AxisSlice, decode_slices, read_masks
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of, bounded, get_padded_value
from tensorkiln.lowering.tfl_to_stablehlo.common import check_index_bounds, materialize_integer, require_constant_ints
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


class SliceDimension(NamedTuple):
    """The range of one axis that a slice selects."""

    start: int | Value
    extent: int
    stride: int = 1
    dynamic_size: Value | None = None  # the number of valid elements, if it is known only at run time


def _build_slice(op: Operation, x: Value, dimensions: Sequence[SliceDimension], layout: Sequence[int | None]) -> Value:
    """`layout` maps each axis of the result to an axis of `x`, or to None for a new axis."""
    if any(isinstance(dimension.start, Value) for dimension in dimensions):
        if any(
            padding := [
                dimension.extent * (isinstance(dimension.start, Value) and bool(dimension.dynamic_size))
                for dimension in dimensions
            ]
        ):
            x = hlo.pad(x, [(0, amount) for amount in padding])  # so that a full extent can be read from any start
        starts = [
            hlo.convert(dimension.start, I32) if isinstance(dimension.start, Value) else 0 for dimension in dimensions
        ]
        sizes = [
            dimension.extent if isinstance(dimension.start, Value) else n
            for dimension, n in zip(dimensions, x.shape, strict=True)
        ]
        x = hlo.dynamic_slice(x, starts, sizes)
    ranges = []
    for dimension in dimensions:
        first = dimension.start if isinstance(dimension.start, int) and dimension.extent else 0
        last = first + (dimension.extent - 1) * dimension.stride
        ranges.append(
            (min(first, last), max(first, last) + 1, abs(dimension.stride)) if dimension.extent else (0, 0, 1)
        )
    if ranges != [(0, extent, 1) for extent in x.shape]:
        x = hlo.slice(x, *zip(*ranges, strict=True))
    if reversed_axes := [axis for axis, dimension in enumerate(dimensions) if dimension.stride < 0]:
        x = hlo.reverse(x, reversed_axes)
    x = hlo.reshape(x, (1 if axis is None else dimensions[axis].extent for axis in layout))
    dynamic_sizes = [
        (layout.index(axis), dimension.dynamic_size)
        for axis, dimension in enumerate(dimensions)
        if dimension.dynamic_size
    ]
    if len(dynamic_sizes) > 1:
        raise op.make_unsupported_error("more than one extent that depends on the data")
    return bounded(x, *dynamic_sizes[0]) if dynamic_sizes else x


def _create_dynamic_start_dimension(op: Operation, start: Value, count: int, extent: int) -> SliceDimension:
    check_index_bounds(start, extent - count + 1, str(op.location))
    return SliceDimension(start, count)


def _decode_slice_dimension(
    op: Operation, begin: AbstractInteger, size: AbstractInteger, extent: int
) -> SliceDimension:
    if size.source or (begin.source and size.offset < 0):
        start, requested_size = materialize_integer(begin), materialize_integer(size)
        dynamic_size = hlo.select(requested_size.equals(-1), extent - start, requested_size)
        hlo.check(
            (start >= 0) & (dynamic_size >= 0) & (dynamic_size <= extent - start),
            f"{op.location}: the slice is out of range",
        )
        first = min(max(begin.offset, 0), extent)
        return (
            SliceDimension(start, extent, dynamic_size=dynamic_size)
            if begin.source
            else SliceDimension(first, extent - first, dynamic_size=dynamic_size)
        )
    if begin.source:
        return _create_dynamic_start_dimension(op, materialize_integer(begin), size.offset, extent)
    count = extent - begin.offset if size.offset == -1 else size.offset
    require(
        min(begin.offset, count) >= 0 and begin.offset + count <= extent,
        f"the slice with begin {begin.offset} and size {size.offset} is out of range for extent {extent}",
    )
    return SliceDimension(begin.offset, count)


def _match_row_update(op: Operation) -> Value | None:
    """Returns x if `op` is `concatenation(slice(x, :i), rows, slice(x, i + n:))`, which sets a list item."""
    if op.name != "tfl.concatenation" or len(op.operands) != 3 or op["axis"] != 0:
        return None
    head, tail = (op.operands[end].get_defining_op("tfl.slice") for end in (0, 2))
    return head.operands[0] if head and tail and head.operands[0] is tail.operands[0] else None


def is_part_of_update(op: Operation) -> bool:
    """Whether `op` is a slice that `_lower_row_update` lowers together with its concatenation."""
    if op.name != "tfl.slice" or not all(map(_match_row_update, op.result.users)) or not op.operands[1].size:
        return False
    begin, size = (analyze_elements(operand)[0] for operand in op.operands[1:])
    return bool(size.source or (begin.source and size.offset < 0))


@RULES.on("tfl.slice")
def _lower_slice(op: Operation) -> Value | None:
    x, begin, size = op.operands
    begins, sizes = analyze_elements(begin), analyze_elements(size)
    require(len(begins) == len(sizes) == x.rank, f"expected one start and one size for each axis of {x.partial_shape}")
    if is_part_of_update(op):
        op.result.type = Tensor(None, x.element)
        return None
    return _build_slice(
        op, x, [_decode_slice_dimension(op, *row) for row in zip(begins, sizes, x.shape, strict=True)], range(x.rank)
    )


@RULES.on("tfl.concatenation")
def _lower_row_update(op: Operation) -> Value | None:
    if (source := _match_row_update(op)) is None:
        return None
    (head, rows, tail), x, bound = op.operands, get_padded_value(source), bound_of(source)
    assert head.op and tail.op
    require(x.rank == rows.rank > 0, f"cannot join rows of {rows.type} with slices of {x.type}")
    (head_begin, head_size), (tail_begin, tail_size) = (
        map(analyze_elements, end.operands[1:]) for end in (head.op, tail.op)
    )
    starts, sizes = [*head_begin, *tail_begin[1:]], [*head_size[1:], *tail_size]
    is_full_extent = all(
        size.constant in (-1, n) for size, n in zip(sizes, (*x.shape[1:], -1, *x.shape[1:]), strict=True)
    )
    is_update = (tail_begin[0] - head_size[0]).constant == rows.shape[0] and rows.shape[1:] == x.shape[1:]
    if not (is_full_extent and is_update and all(start.constant == 0 for start in starts)) or (bound and bound.axis):
        raise op.make_unsupported_error("joining slices whose extents depend on the data")
    index = materialize_integer(head_size[0])
    last = (hlo.convert(bound.used, index.scalar) if bound else x.shape[0]) - rows.shape[0]
    hlo.check((index >= 0) & (index <= last), f"{op.location}: an index is out of range")
    updated = hlo.dynamic_update_slice(x, rows, [hlo.convert(index, I32), *[0] * (x.rank - 1)])
    return bounded(updated, 0, bound.used) if bound else updated


def decode_op_slices(op: Operation, rank: int) -> list[AxisSlice[AbstractInteger, int]]:
    _, begins, ends, strides = op.operands
    return decode_slices(
        rank, analyze_elements(begins), analyze_elements(ends), require_constant_ints(op, strides), read_masks(op)
    )


def _wrap_negative_index(index: AbstractInteger, extent: int) -> Value:
    value = materialize_integer(index)
    return hlo.select(value < 0, value + extent, value)


def _decode_index(op: Operation, begin: AbstractInteger, extent: int) -> SliceDimension:
    if begin.source:
        return _create_dynamic_start_dimension(op, _wrap_negative_index(begin, extent), 1, extent)
    require(-extent <= begin.offset < extent, f"the index {begin.offset} is out of range for extent {extent}")
    return SliceDimension(begin.offset % extent, 1)


def _decode_range(
    op: Operation, begin: AbstractInteger | None, end: AbstractInteger | None, stride: int, extent: int
) -> SliceDimension:
    """Follows Python's slice semantics. A masked `begin` or `end` is None."""
    if begin and begin.source:
        if stride != 1:
            raise op.make_unsupported_error("a stride from a start that depends on the data")
        start = _wrap_negative_index(begin, extent)
        if end is None or not 0 < (count := (end - begin).constant or 0) <= extent:
            first, last = hlo.clamp(start, 0, extent), _wrap_negative_index(end or make_constant(extent), extent)
            return SliceDimension(first, extent, dynamic_size=hlo.clamp(last, first, extent) - first)
        hlo.check(
            _wrap_negative_index(end, extent).equals(start + count), f"{op.location}: the slice changes its extent"
        )
        return _create_dynamic_start_dimension(op, start, count, extent)
    indices = range(extent)[begin and begin.offset : end and end.constant : stride]
    if end is None or end.source is None:
        return SliceDimension(indices.start, len(indices), stride)
    span = (_wrap_negative_index(end, extent) - indices.start) * (1 if stride > 0 else -1)
    return SliceDimension(
        indices.start, len(indices), stride, hlo.clamp((span + abs(stride) - 1) / abs(stride), 0, len(indices))
    )


@RULES.on("tfl.strided_slice")
def _lower_strided_slice(op: Operation) -> Value:
    x, dimensions = op.operands[0], []
    slices = decode_op_slices(op, x.rank)
    for axis, position, begin, end, stride, shrinks in slices:
        if axis is None:
            continue
        if end and position is not None and op["offset"]:
            end = _compute_end_from_offset(op, analyze_elements(op.operands[1])[position], end)
        size = x.shape[axis]
        dimensions.append(
            _decode_index(op, begin or make_constant(0), size)
            if shrinks
            else _decode_range(op, begin, end, stride, size)
        )
    return _build_slice(op, x, dimensions, [part.axis for part in slices if not part.is_shrunk])


def _compute_end_from_offset(op: Operation, begin: AbstractInteger, count: AbstractInteger) -> AbstractInteger:
    if begin.source and count.source:
        raise op.make_unsupported_error("a start and an extent that both depend on the data")
    return begin + count


@RULES.on("tfl.dynamic_update_slice")
def _lower_dynamic_update_slice(op: Operation) -> Value:
    x, update, starts = op.operands
    rows = zip(analyze_elements(starts), x.shape, strict=True)
    start_indices = [hlo.convert(hlo.clamp(materialize_integer(start), 0, extent), I32) for start, extent in rows]
    return hlo.dynamic_update_slice(x, update, start_indices)
