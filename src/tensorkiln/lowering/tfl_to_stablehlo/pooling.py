"""Pooling and other windowed reductions."""

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, require
from tensorkiln.ir import Operation, Value, create_op
from tensorkiln.ir.types import Array
from tensorkiln.lowering.tfl_to_stablehlo.common import apply_activation, require_constant_ints
from tensorkiln.lowering.tfl_to_stablehlo.contractions import get_minimum_extent, get_window_axes
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
COMBINERS = {"ADD": "add", "MUL": "multiply", "MINIMUM": "minimum", "MAXIMUM": "maximum", "ALL": "and", "ANY": "or"}


def get_pool_axes(op: Operation) -> list[WindowAxis]:
    """Returns the window geometry, clipped to the input's extent so that the cost does not grow with the padding."""
    x = op.operands[0]
    require(x.rank == 4, f"expected an input of rank 4, not {x.shape}")
    axes = []
    for axis in get_window_axes(op, x.shape[1:3], (op["filter_height"], op["filter_width"])):
        axis.require_extent(get_minimum_extent(op, axis))
        low, high = min(axis.low, axis.extent), min(axis.high, axis.extent)
        axes.append(axis._replace(size=axis.size - (axis.low - low) - (axis.high - high), low=low, high=high))
    return axes


def build_pool(op: Operation, x: Value, combiner: str) -> Value:
    """Reduces each window of `op` over `x`, which has the shape of the op's input, with `combiner`."""
    axes = [WindowAxis(1, 1), *get_pool_axes(op), WindowAxis(1, 1)]
    strides, padding = tuple(axis.stride for axis in axes), tuple((axis.low, axis.high) for axis in axes)
    return hlo.reduce_window(x, combiner, (axis.size for axis in axes), window_strides=strides, padding=padding)


def count_window_elements(op: Operation) -> Array:
    """Returns the number of input elements in each window, in a shape that broadcasts to the result's."""

    def count_along_axis(axis: WindowAxis) -> Array:
        starts = np.arange(axis.output_size) * axis.stride - axis.low
        counts = np.minimum(starts + axis.size, axis.extent) - np.maximum(starts, 0)
        return counts if axis.low or axis.high else counts[:1]

    return np.outer(*map(count_along_axis, get_pool_axes(op)))[:, :, None]


@RULES.on("tfl.max_pool_2d")
def _lower_max_pool(op: Operation) -> Value:
    return apply_activation(build_pool(op, op.operands[0], "maximum"), op["fused_activation_function"])


@RULES.on("tfl.average_pool_2d")
def _lower_average_pool(op: Operation) -> Value:
    return apply_activation(
        build_pool(op, op.operands[0], "add") / count_window_elements(op), op["fused_activation_function"]
    )


@RULES.on("tfl.l2_pool_2d")
def _lower_l2_pool(op: Operation) -> Value:
    (x,) = op.operands
    return apply_activation(
        hlo.apply_op("sqrt", build_pool(op, x * x, "add") / count_window_elements(op)), op["fused_activation_function"]
    )


@RULES.on("tfl.local_response_normalization")
def _lower_local_response_normalization(op: Operation) -> Value:
    (x,) = op.operands
    radius, outer = min(op["radius"], x.shape[-1]), x.rank - 1
    require(radius >= 0, f"radius must not be negative, got {radius}")
    padding = (*[(0, 0)] * outer, (radius, radius))
    square_sums = hlo.reduce_window(x * x, "add", (*[1] * outer, 2 * radius + 1), padding=padding)
    return x * hlo.apply_op("power", square_sums * op["alpha"] + op["bias"], -op["beta"])


@RULES.on("tfl.reduce_window")
def _lower_reduce_window(op: Operation) -> Value:
    x, initial, *geometry = op.operands
    if op["reduce_function"] not in COMBINERS:
        raise op.make_unsupported_error(f"the function {op['reduce_function']}")
    names = ("window_dimensions", "window_strides", "window_dilations")
    attributes = {name: require_constant_ints(op, operand) for name, operand in zip(names, geometry, strict=True)}
    combine = hlo.build_scalar_body([x.element] * 2, COMBINERS[op["reduce_function"]])
    return create_op("stablehlo.reduce_window", [x, hlo.reshape(initial, ())], None, attributes, [combine]).result
