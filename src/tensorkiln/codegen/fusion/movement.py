"""Data movement ops, expressed as layouts."""

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.codegen.layout import Layout
from tensorkiln.dialects.stablehlo.shapes import dilate_extent
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Shape


def match_take_axis(op: Operation) -> int | None:
    """Returns the axis along which a gather is NumPy's `take` with constant indices, or None."""
    (x, indices), mapped = op.operands, op["start_index_map"]
    if (
        indices.constant is None
        or len(mapped) != 1
        or op["collapsed_slice_dims"] != mapped
        or op["operand_batching_dims"]
    ):
        return None
    (axis,), rank = mapped, op.result.rank
    offsets = (*range(axis), *range(rank - (x.rank - axis - 1), rank))
    is_full_slice = op["slice_sizes"] == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return int(axis) if is_full_slice and op["offset_dims"] == offsets else None


def _get_take_layout(op: Operation, layout: Layout, shape: Shape) -> Layout | None:
    axis, indices = match_take_axis(op), op.operands[1].constant
    assert axis is not None and indices is not None
    last = min(shape[axis] - 1, np.iinfo(indices.dtype).max)
    return layout.select_positions(shape, axis, np.clip(indices.ravel(), 0, last).astype(np.int64))


def _get_slice_layout(op: Operation, layout: Layout, shape: Shape) -> Layout | None:
    return layout.slice_axes(shape, list(map(range, op["start_indices"], op["limit_indices"], op["strides"])))


def _get_reverse_layout(op: Operation, layout: Layout, shape: Shape) -> Layout | None:
    return layout.slice_axes(
        shape, [range(n)[:: -1 if axis in op["dimensions"] else 1] for axis, n in enumerate(shape)]
    )


# The result's layout from the operand's layout and shape; None where the operand must be dense first.
VIEWS: dict[str, Callable[[Operation, Layout, Shape], Layout | None]] = {
    "stablehlo.transpose": lambda op, layout, shape: layout.transpose_axes(shape, op["permutation"]),
    "stablehlo.broadcast_in_dim": lambda op, x, shape: x.broadcast_to(
        shape, op.result.shape, op["broadcast_dimensions"]
    ),
    "stablehlo.slice": _get_slice_layout,
    "stablehlo.reverse": _get_reverse_layout,
    "stablehlo.gather": _get_take_layout,
}


def is_view(op: Operation) -> bool:
    if op.name == "stablehlo.gather":
        return match_take_axis(op) is not None and op.operands[1].size <= 1 << 16
    return op.name in VIEWS


def get_operand_layouts(op: Operation, layout: Layout) -> list[Layout] | None:
    """Returns the layouts of the operands of a transpose, a concatenation or a pad whose result has `layout`."""
    shape, layouts = op.result.shape, list[Layout | None]()
    if op.name == "stablehlo.transpose":
        layouts = [layout.transpose_axes(shape, np.argsort(op["permutation"]).tolist())]
    elif op.name == "stablehlo.pad":
        axes = zip(op.operands[0].shape, op["edge_padding_low"], op["interior_padding"], strict=True)
        layouts = [
            layout.slice_axes(shape, [range(low, low + dilate_extent(n, gap + 1), gap + 1) for n, low, gap in axes])
        ]
    else:
        axis, start = op["dimension"], 0
        for part in op.operands:
            layouts.append(layout.select_positions(shape, axis, range(start, start + part.shape[axis])))
            start += part.shape[axis]
    strided = [candidate for candidate in layouts if candidate and not any(axis.table for axis in candidate.axes)]
    return strided if len(strided) == len(layouts) else None


def get_padding_layouts(op: Operation, layout: Layout) -> list[Layout]:
    """Returns the layouts to fill with the padding value. With interior padding, that is the entire result."""
    if any(op["interior_padding"]):
        return [layout]
    shape, regions = op.result.shape, []
    ranges = [range(extent) for extent in shape]
    for axis, (low, extent) in enumerate(zip(op["edge_padding_low"], op.operands[0].shape, strict=True)):
        for padding_range in (range(low), range(low + extent, shape[axis])):
            ranges[axis] = padding_range
            if math.prod(map(len, ranges)):
                regions.append(layout.slice_axes(shape, ranges))
        ranges[axis] = range(low, low + extent)
    return [region for region in regions if region]
