"""Convolutions and matrix products. The float and integer lowerings share `build_contraction`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, dilate_extent, require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.arrays import broadcast_shapes
from tensorkiln.ir.types import F32, Scalar
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    apply_activation,
    get_optional_operand,
    has_litert_semantics,
    require_constant_ints,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def get_window_axes(op: Operation, extents: Sequence[int], sizes: Sequence[int]) -> list[WindowAxis]:
    """Returns the window geometry of `op` for each spatial axis."""
    require(op["padding"] in ("SAME", "VALID"), f"padding must be SAME or VALID, got {op['padding']}")
    axes = []
    for name, extent, size in zip("dhw"[-len(sizes) :], extents, sizes, strict=True):
        dilation = op.attributes.get(f"dilation_{name}_factor", 1)
        axis = WindowAxis(extent, size, op.attributes.get(f"stride_{name}", 1), dilation=dilation)
        require(min(size, axis.stride, dilation) > 0, f"expected a positive size, stride and dilation, not {axis}")
        axes.append(axis.pad_same() if op["padding"] == "SAME" else axis)
    return axes


def get_minimum_extent(op: Operation, axis: WindowAxis) -> int:
    """Returns the minimum input extent that the source framework accepts for a convolution or pooling op."""
    if op["padding"] == "SAME":
        return 0
    if not has_litert_semantics(op) or op.name == "tfl.conv_3d":
        return axis.minimum_extent
    return 0 if "pool" in op.name else axis.span


def get_contraction_operands(op: Operation) -> tuple[Value, Value, Value | None]:
    """Returns the input, the filter and the optional bias."""
    if op.name == "tfl.batch_matmul":
        return op.operands[0], op.operands[1], None
    if op.name in ("tfl.transpose_conv", "tfl.conv_3d_transpose"):
        return op.operands[2], op.operands[1], get_optional_operand(op.operands[3])
    return op.operands[0], op.operands[1], get_optional_operand(op.operands[2])


def build_contraction(
    op: Operation, x: Value, filter: Value, result_element: Scalar | None = None, zero_points: Sequence[int] = (0, 0)
) -> Value:
    """Returns the accumulators of `op`, in its result's shape, before bias and activation."""
    return _CONTRACTION_BUILDERS[op.name](op, x, filter, result_element=result_element, zero_points=zero_points)


def _build_convolution(op: Operation, x: Value, kernel: Value, /, **arithmetic: Any) -> Value:
    require(x.rank == kernel.rank, f"expected an input of rank {kernel.rank}, not {x.shape}")
    axes = get_window_axes(op, x.shape[1:-1], kernel.shape[:-2])
    for axis in axes:
        axis.require_extent(get_minimum_extent(op, axis))
    return hlo.convolution(
        x,
        kernel,
        window_strides=tuple(axis.stride for axis in axes),
        padding=tuple((axis.low, axis.high) for axis in axes),
        rhs_dilation=tuple(axis.dilation for axis in axes),
        feature_group_count=max(1, x.shape[-1] // max(1, kernel.shape[-2])),
        **arithmetic,
    )


def convolve_transposed(op: Operation, x: Value, kernel: Value, extents: Sequence[int], **arithmetic: Any) -> Value:
    """Builds the input gradient of a convolution from `extents` to `x`. `kernel` is (spatial..., input, output)."""
    require(
        x.rank == kernel.rank and min(extents) >= 0,
        f"invalid output extents {extents} for input shape {x.shape} and kernel shape {kernel.shape}",
    )
    axes = get_window_axes(op, extents, kernel.shape[:-2])
    padding = tuple(
        (
            dilate_extent(axis.size, axis.dilation) - 1 - axis.low,
            axis.extent - dilate_extent(extent, axis.stride) + axis.low,
        )
        for axis, extent in zip(axes, x.shape[1:-1], strict=True)
    )
    return hlo.convolution(
        x,
        hlo.reverse(kernel, range(len(axes))),
        padding=padding,
        lhs_dilation=tuple(axis.stride for axis in axes),
        rhs_dilation=tuple(axis.dilation for axis in axes),
        **arithmetic,
    )


def _build_conv_2d(op: Operation, x: Value, filter: Value, /, **arithmetic: Any) -> Value:
    return _build_convolution(op, x, hlo.transpose(filter, (1, 2, 3, 0)), **arithmetic)


def _build_depthwise_conv_2d(op: Operation, x: Value, filter: Value, /, **arithmetic: Any) -> Value:
    return _build_convolution(op, x, hlo.reshape(filter, (*filter.shape[1:3], 1, filter.shape[3])), **arithmetic)


def _build_transposed_convolution(op: Operation, x: Value, filter: Value, /, **arithmetic: Any) -> Value:
    kernel = hlo.transpose(filter, (1, 2, 3, 0) if op.name == "tfl.transpose_conv" else (0, 1, 2, 4, 3))
    shape = require_constant_ints(op, op.operands[0])
    result = convolve_transposed(op, x, kernel, shape[1:-1], **arithmetic)
    axes = get_window_axes(op, shape[1:-1], kernel.shape[:-2])
    ignores_batch = op.name == "tfl.transpose_conv" and has_litert_semantics(
        op
    )  # that kernel checks only height and width
    expected = (x.shape[0] if ignores_batch else shape[0], *(axis.output_size for axis in axes))
    require(
        x.shape[:-1] == expected,
        f"the output shape {list(shape)} requires the batch and spatial dimensions {expected}, got {x.shape[:-1]}",
    )
    return result


def _build_fully_connected(op: Operation, x: Value, filter: Value, /, **arithmetic: Any) -> Value:
    unit_count, reduction_size = filter.shape
    leading = x.shape[:-1] if op["keep_num_dims"] else (x.size // reduction_size if reduction_size else x.shape[0],)
    rows = hlo.reshape(x, (int(np.prod(leading)), reduction_size))
    return hlo.reshape(hlo.dot(rows, filter, ([1], [1]), **arithmetic), (*leading, unit_count))


def _build_batch_matmul(op: Operation, x: Value, y: Value, /, **arithmetic: Any) -> Value:
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    contracting_axes = ([-2 if op["adj_x"] else -1], [-1 if op["adj_y"] else -2])
    x = hlo.broadcast_to(x, (*batch, *x.shape[-2:]))
    if set(y.shape[:-2]) <= {1}:  # one matrix for the entire batch, as is typical of weights
        return hlo.dot(x, hlo.reshape(y, y.shape[-2:]), contracting_axes, **arithmetic)
    axes = range(len(batch))
    return hlo.dot(x, hlo.broadcast_to(y, (*batch, *y.shape[-2:])), contracting_axes, (axes, axes), **arithmetic)


_CONTRACTION_BUILDERS: dict[str, Callable[..., Value]] = {
    "tfl.conv_2d": _build_conv_2d,
    "tfl.depthwise_conv_2d": _build_depthwise_conv_2d,
    "tfl.conv_3d": _build_convolution,
    "tfl.transpose_conv": _build_transposed_convolution,
    "tfl.conv_3d_transpose": _build_transposed_convolution,
    "tfl.fully_connected": _build_fully_connected,
    "tfl.batch_matmul": _build_batch_matmul,
}
CONTRACTIONS = tuple(_CONTRACTION_BUILDERS)


def add_bias(accumulators: Value, bias: Value | None) -> Value:
    """An empty `bias` is treated as absent."""
    if bias is None or not bias.size:
        return accumulators
    return accumulators + hlo.reshape(
        hlo.convert(bias, accumulators.scalar), accumulators.shape[-1:] if bias.size > 1 else ()
    )


@RULES.on(*CONTRACTIONS)
def _lower_contraction(op: Operation) -> Value:
    x, filter, bias = get_contraction_operands(op)
    if x.scalar.is_float and not filter.scalar.is_float:
        raise op.make_error(f"weights of {filter.element} need quantization parameters")
    require(not op.attributes.get("quant_spec"), "a quant_spec needs quantized weights")
    require(op.attributes.get("weights_format", "DEFAULT") == "DEFAULT", "shuffled weights must be quantized")
    if x.scalar is F32:  # weights may be stored in 16 bits
        filter = hlo.convert(filter, F32)
    accumulators = build_contraction(op, x, filter, op.result.scalar)
    return apply_activation(add_bias(accumulators, bias), op.attributes.get("fused_activation_function", "NONE"))
