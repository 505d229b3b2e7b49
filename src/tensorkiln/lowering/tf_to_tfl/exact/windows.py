"""Convolutions, pools and patches, with channels moved last. `tf_to_stablehlo` has the cases that `tfl` lacks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_partial_ints, get_shape, insert_axis, require_static, unify_extents
from tensorkiln.dialects.tfl.lite import add, build_op, less, maximum, select
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import I32, I64, Tensor
from tensorkiln.lowering.tf_to_tfl.geometry import Geometry, get_channel_axis, get_geometry, get_pool_geometry
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _get_window_options(geometry: Geometry, with_dilations: bool = True) -> dict[str, Any]:
    options: dict[str, Any] = {"padding": "SAME" if geometry.padding == "SAME" else "VALID"}
    spatial = geometry.strides[1:-1], geometry.dilations[1:-1]
    for axis, stride, dilation in zip("dhw"[-len(spatial[0]) :], *spatial, strict=True):
        options[f"stride_{axis}"] = stride
        if with_dilations:
            options[f"dilation_{axis}_factor"] = dilation
    return options


def _build_zero_bias(count: int | None, like: Value) -> Value:
    return tfl.no_value() if count is None else lite.constant(np.broadcast_to(np.zeros((), like.scalar.dtype), count))


def _build_convolution(x: Value, kernel: Value, geometry: Geometry) -> Value:
    """Channels are last, and the kernel is (spatial..., input, output)."""
    if x.rank == 3:
        strides, dilations = (insert_axis(entries, 1, 1) for entries in (geometry.strides, geometry.dilations))
        flat = geometry._replace(strides=strides, dilations=dilations)
        return lite.squeeze(_build_convolution(lite.expand_dims(x, 1), lite.expand_dims(kernel, 0), flat), 1)
    bias = _build_zero_bias(get_shape(kernel)[-1], x)
    if x.rank == 4:
        return build_op("conv_2d", x, lite.move_axis(kernel, -1, 0), bias, **_get_window_options(geometry))
    depth, kernel_depth = require_static([get_shape(x)[-1], get_shape(kernel)[-2]])
    require(
        x.rank == 5 and depth and kernel_depth and not depth % kernel_depth,
        f"the kernel {kernel.type} does not match the input {x.type}",
    )
    if (groups := depth // kernel_depth) == 1:
        return build_op("conv_3d", x, kernel, bias, **_get_window_options(geometry))
    require(
        groups <= require_static(get_shape(kernel))[-1], f"{groups} groups exceed the output channels of {kernel.type}"
    )
    pairs = zip(lite.split(x, 4, groups), lite.split(kernel, 4, groups), strict=True)
    return lite.concatenate(
        [build_op("conv_3d", *pair, tfl.no_value(), **_get_window_options(geometry)) for pair in pairs], 4
    )


def _build_depthwise(x: Value, kernel: Value, geometry: Geometry) -> Value:
    require(kernel.rank == 4, f"expected a filter of rank 4, got {kernel.type}")
    height, width, depth, multiplier = require_static(get_shape(kernel))
    unify_extents(get_shape(x)[-1], depth)
    weights, bias = (
        lite.reshape(kernel, [1, height, width, depth * multiplier]),
        _build_zero_bias(depth * multiplier, x),
    )
    return build_op("depthwise_conv_2d", x, weights, bias, depth_multiplier=multiplier, **_get_window_options(geometry))


@RULES.op("Conv Conv2D Conv3D DepthwiseConv2dNative")
def _lower_convolution(op: Operation, x: Value, kernel: Value) -> Results:
    if op.attributes.get("batch_dims", 1) != 1:
        raise op.make_unsupported_error("a number of batch axes other than one")
    geometry = get_geometry(op, x.rank)
    geometry.require_convolution(x, kernel)
    padded = lite.pad(lite.transpose(x, geometry.order), geometry.explicit)
    convolve = _build_depthwise if op.name == "tf.DepthwiseConv2dNative" else _build_convolution
    return lite.transpose(convolve(padded, kernel, geometry), geometry.inverse)


def _build_transposed_shape(sizes: Value, kernel: Value, x: Value, geometry: Geometry) -> Value:
    """Returns the result shape with channels last, like `x`. `sizes` may list only the spatial extents."""
    if require_static(get_shape(sizes)) == (x.rank,):
        return lite.index(lite.take(sizes, geometry.order, 0) if geometry.order[-1] == 1 else sizes)
    return lite.vector([lite.get_extent(x, 0), *lite.unpack(sizes, 0, x.rank - 2), lite.get_extent(kernel, -2)])


@RULES.op("Conv2DBackpropInput Conv3DBackpropInputV2")
def _lower_transposed_convolution(op: Operation, sizes: Value, kernel: Value, x: Value) -> Results:
    geometry = get_geometry(op, x.rank)
    geometry.require_convolution(x, kernel)
    x = lite.transpose(x, geometry.order)
    shape = _build_transposed_shape(sizes, kernel, x, geometry)
    is_grouped = get_partial_ints(shape)[-1] not in (None, get_shape(kernel)[-2])
    if max(geometry.dilations) > 1 or is_grouped:
        return None
    starts, margins = [low for low, _ in geometry.explicit], list(map(sum, geometry.explicit))
    padded = add(shape, margins) if any(margins) else shape
    if x.rank == 4:
        weights = lite.move_axis(kernel, 2, 0)
        result = build_op("transpose_conv", padded, weights, x, tfl.no_value(), **_get_window_options(geometry, False))
    else:
        result = build_op("conv_3d_transpose", padded, kernel, x, tfl.no_value(), **_get_window_options(geometry))
    result = build_op("slice", result, lite.vector(starts), shape) if any(margins) else result
    return lite.transpose(result, geometry.inverse)


@RULES.op("MaxPool MaxPoolV2 AvgPool")
def _lower_pool(op: Operation, x: Value, *window: Value) -> Results:
    require(x.rank == 4, f"expected an input of rank 4, got {x.type}")
    geometry, (batch, height, width, depth) = get_pool_geometry(op, x.rank, window)
    if not (geometry.is_spatial and batch == depth == 1):
        return None
    padded = lite.pad(lite.transpose(x, geometry.order), geometry.explicit, x.scalar.limits[0])
    name = "average_pool_2d" if op.name == "tf.AvgPool" else "max_pool_2d"
    pooled = build_op(name, padded, filter_height=height, filter_width=width, **_get_window_options(geometry, False))
    return lite.transpose(pooled, geometry.inverse)


def gather_patches(x: Value, geometry: Geometry, sizes: Sequence[int], padding_value: Any) -> Value:
    """Returns every window of `x`, as (batch, positions..., window elements, channel)."""
    require(len(sizes) == x.rank - 2 and min(sizes) > 0, f"invalid window sizes {sizes} for the input {x.type}")
    spatial = list(enumerate(zip(require_static(get_shape(x)[1:-1]), sizes, strict=True), 1))
    axes = [geometry.get_window_axis(axis, extent, size) for axis, (extent, size) in spatial]
    padded = lite.pad(x, [(0, 0), *((axis.low, axis.high) for axis in axes), (0, 0)], padding_value)
    positions, extents = [axis.output_size for axis in axes], require_static(get_shape(padded)[1:-1])
    check_tensor(Tensor((*positions, *sizes), I64))
    grid = np.indices((*positions, *sizes), sparse=True)
    coordinates = [grid[i] * axis.stride + grid[len(axes) + i] * axis.dilation for i, axis in enumerate(axes)]
    flat = np.ravel_multi_index(tuple(np.broadcast_arrays(*coordinates)), extents)
    rows = lite.reshape(padded, [lite.get_extent(x, 0), math.prod(extents), lite.get_extent(x, -1)])
    return lite.take(rows, flat.reshape(*positions, math.prod(sizes)), 1)


@RULES.op("ExtractImagePatches ExtractVolumePatches")
def _lower_extract_patches(op: Operation, x: Value) -> Results:
    windows = gather_patches(x, get_geometry(op, x.rank), op["ksizes"][1:-1], 0)
    extents = lite.get_extents(windows)
    return lite.reshape(windows, [*extents[:-2], lite.multiply_indices(extents[-2:])])


@RULES.op("Dilation2D")
def _lower_dilation(op: Operation, x: Value, kernel: Value) -> Results:
    height, width, depth = require_static(get_shape(kernel))
    unify_extents(get_shape(x)[-1], depth)
    if not x.scalar.is_float:
        raise op.make_unsupported_error(f"an input of {x.element}")
    windows = gather_patches(x, get_geometry(op, 4), (height, width), -math.inf)
    maxima = lite.reduce("reduce_max", add(windows, lite.reshape(kernel, [height * width, depth])), [3])
    return maximum(maxima, -float(x.scalar.float_format.max))


@RULES.op("MaxPoolWithArgmax")
def _lower_pool_with_argmax(op: Operation, x: Value) -> Results:
    geometry, sizes = get_pool_geometry(op, 4)
    extents = lite.get_extents(x)
    index_extents = extents if op["include_batch_in_index"] else [1, *extents[1:]]
    flat_indices = lite.reshape(lite.iota(lite.multiply_indices(index_extents)), index_extents)
    values = gather_patches(x, geometry, sizes[1:-1], x.scalar.limits[0])
    indices = gather_patches(flat_indices, geometry, sizes[1:-1], I32.limits[1])
    maxima = lite.reduce("reduce_max", values, [3], keep_axes=True)
    first = lite.reduce("reduce_min", select(less(values, maxima), I32.limits[1], indices), [3])
    return lite.squeeze(maxima, 3), lite.cast(first, op.results[1].element)


@RULES.op("SpaceToDepth DepthToSpace")
def _lower_space_depth(op: Operation, x: Value) -> Results:
    channel = get_channel_axis(op, x.rank)
    name = "space_to_depth" if op.name == "tf.SpaceToDepth" else "depth_to_space"
    return lite.move_axis(build_op(name, lite.move_axis(x, channel, -1), block_size=op["block_size"]), -1, channel)


@RULES.op("FusedPadConv2D FusedResizeAndPadConv2D")
def _lower_padded_convolution(op: Operation, x: Value, *operands: Value) -> Results:
    *size, paddings, kernel = operands
    if size:
        x = build_op("resize_bilinear", x, *size, align_corners=bool(op["resize_align_corners"]))
    return _lower_convolution(op, build_op("mirror_pad", x, paddings, mode=op["mode"]), kernel)
