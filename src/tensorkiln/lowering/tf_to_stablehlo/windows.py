"""Pools over any axes, transposed convolutions of any kind, and the gradients of pools."""

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, dilate_extent, require
from tensorkiln.dialects.tfl.dimensions import get_constant_ints
from tensorkiln.ir import Operation, Value, create_op
from tensorkiln.ir.types import Scalar
from tensorkiln.lowering.tf_to_tfl.geometry import Geometry, get_geometry, get_pool_geometry
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _get_window_attributes(geometry: Geometry, shape: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
    axes = [geometry.get_window_axis(axis, *pair) for axis, pair in enumerate(zip(shape, sizes, strict=True))]
    return {"window_strides": geometry.strides, "padding": tuple((axis.low, axis.high) for axis in axes)}


def _count_window_elements(geometry: Geometry, shape: Sequence[int], sizes: Sequence[int], element: Scalar) -> Value:
    """Returns the number of elements in each window, excluding padding."""
    pooled_extents = [extent if size > 1 else 1 for extent, size in zip(shape, sizes, strict=True)]
    return hlo.reduce_window(
        hlo.constant(1, element, pooled_extents),
        "add",
        sizes,
        **_get_window_attributes(geometry, pooled_extents, sizes),
    )


@RULES.op("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def _lower_pool(op: Operation, x: Value, *window: Value) -> Results:
    geometry, sizes = get_pool_geometry(op, x.rank, window)
    x, is_average = hlo.transpose(x, geometry.order), "Avg" in op.name
    pooled = hlo.reduce_window(
        x, "add" if is_average else "maximum", sizes, **_get_window_attributes(geometry, x.shape, sizes)
    )
    return hlo.transpose(
        pooled / _count_window_elements(geometry, x.shape, sizes, x.scalar) if is_average else pooled, geometry.inverse
    )


@RULES.op("MaxPoolGrad MaxPool3DGrad")
def _lower_max_pool_gradient(op: Operation, x: Value, y: Value, dy: Value) -> Results:
    geometry, sizes = get_pool_geometry(op, x.rank)
    x, dy = (hlo.transpose(operand, geometry.order) for operand in (x, dy))
    attributes = {"window_dimensions": sizes, **_get_window_attributes(geometry, x.shape, sizes)}
    regions = [hlo.build_scalar_body([x.element] * 2, name) for name in ("GE", "add")]
    scatter = create_op("stablehlo.select_and_scatter", [x, dy, hlo.constant(0, x.scalar)], None, attributes, regions)
    return hlo.transpose(scatter.result, geometry.inverse)


def _compute_transposed_padding(axis: WindowAxis, positions: int) -> tuple[int, int]:
    """Returns the padding for the transposed window: over the stride-dilated outputs, one position per input."""
    require(
        axis.output_size == positions, f"extent {axis.extent} has {axis.output_size} window positions, got {positions}"
    )
    return dilate_extent(axis.size, axis.dilation) - 1 - axis.low, axis.extent + axis.low - dilate_extent(
        positions, axis.stride
    )


@RULES.op("AvgPoolGrad AvgPool3DGrad")
def _lower_average_pool_gradient(op: Operation, extents: Value, dy: Value) -> Results:
    geometry, sizes = get_pool_geometry(op, dy.rank)
    shape, dy = geometry.permute_entries(get_constant_ints(extents)), hlo.transpose(dy, geometry.order)
    padding = [
        _compute_transposed_padding(geometry.get_window_axis(axis, shape[axis], sizes[axis]), dy.shape[axis])
        for axis in range(dy.rank)
    ]
    contributions = hlo.pad(
        dy / _count_window_elements(geometry, shape, sizes, dy.scalar),
        padding,
        0,
        (step - 1 for step in geometry.strides),
    )
    return hlo.transpose(hlo.reduce_window(contributions, "add", sizes), geometry.inverse)


@RULES.op("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _lower_transposed_convolution(op: Operation, extents: Value, kernel: Value, x: Value) -> Results:
    geometry, input_sizes = get_geometry(op, x.rank), get_constant_ints(extents)
    geometry.require_convolution(x, kernel)
    require(len(input_sizes) in (x.rank, x.rank - 2), f"input_sizes {input_sizes} does not match out_backprop {x.type}")
    x, (*sizes, inputs, outputs) = hlo.transpose(x, geometry.order), kernel.shape
    shape = geometry.permute_entries(input_sizes) if len(input_sizes) == x.rank else (x.shape[0], *input_sizes, inputs)
    if op.name == "tf.DepthwiseConv2dNativeBackpropInput":
        inputs, outputs = 1, inputs * outputs
    require(0 < inputs <= shape[-1], f"the filter {kernel.shape} does not match input_sizes {input_sizes}")
    groups, spatial = shape[-1] // inputs, range(1, x.rank - 1)
    # Swap the input and output channels within each group.
    grouped = hlo.transpose(hlo.reshape(kernel, (math.prod(sizes), inputs, groups, outputs // groups)), (0, 3, 2, 1))
    result = hlo.convolution(
        x,
        hlo.reshape(hlo.reverse(grouped, [0]), (*sizes, outputs // groups, shape[-1])),
        padding=tuple(
            _compute_transposed_padding(geometry.get_window_axis(i, shape[i], sizes[i - 1]), x.shape[i])
            for i in spatial
        ),
        lhs_dilation=geometry.strides[1:-1],
        rhs_dilation=geometry.dilations[1:-1],
        feature_group_count=groups,
    )
    return hlo.transpose(result, geometry.inverse)
