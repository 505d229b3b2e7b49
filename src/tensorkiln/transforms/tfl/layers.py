"""Fusing producers and consumers into convolutions and fully connected layers."""

import math
from typing import Any

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.dialects.stablehlo.shapes import WindowAxis
from tensorkiln.ir import Operation, Value, create_op, fuse_locations
from tensorkiln.ir.types import NONE, Array, Tensor
from tensorkiln.rewrite.compiler import has_one_use
from tensorkiln.transforms.tfl.conditions import (
    ACTIVATION,
    get_constant_array,
    get_constant_ints,
    has_no_activation,
    is_finite,
    is_float,
    is_shape_preserved,
)

# The output channel axis of each layer's filter.
OUTPUT_AXIS = {"tfl.conv_2d": 0, "tfl.depthwise_conv_2d": 3, "tfl.fully_connected": 0, "tfl.transpose_conv": 0,
               "tfl.conv_3d": 4}  # fmt: skip
OPS_WITH_ACTIVATION = {
    *OUTPUT_AXIS,
    "tfl.add",
    "tfl.sub",
    "tfl.mul",
    "tfl.div",
    "tfl.average_pool_2d",
    "tfl.max_pool_2d",
}


def get_operand(op: Operation, name: str) -> Value:
    return op.operands[op.definition.operands.index(name)]


def clone_with_changes(op: Operation, absorbed: Operation, **changes: Any) -> Value:
    """Clones `op` with the operands and attributes in `changes`, and fuses its location with that of `absorbed`."""
    operands = [changes.pop(name, value) for name, value in zip(op.definition.operands, op.operands, strict=True)]
    values = [value if isinstance(value, Value) else tfl.constant(value) for value in operands]
    copy = create_op(op.name, values, [op.result.type], {**op.attributes, **changes})
    copy.location = fuse_locations([op.location, absorbed.location])
    return copy.result


def can_fuse_activation(y: Value) -> bool:
    return (
        y.op is not None
        and y.op.name in OPS_WITH_ACTIVATION
        and is_float(y)
        and has_no_activation(y)
        and has_one_use(y)
    )


def has_fused_relu(y: Value) -> bool:
    return (
        y.op is not None
        and y.op.attributes.get(ACTIVATION) == "RELU"
        and y.op.name in OPS_WITH_ACTIVATION
        and is_float(y)
        and has_one_use(y)
    )


def fuse_activation(y: Value, root: Operation, activation: str) -> Value:
    assert y.op
    return clone_with_changes(y.op, root, **{ACTIVATION: activation})


def get_fusible_channel_count(y: Value) -> int | None:
    """Returns the output channel count if `y` is the single-use result of a float layer that allows fusion."""
    if y.op is None or y.op.name not in OUTPUT_AXIS or not can_fuse_activation(y):
        return None
    bias, shape = get_operand(y.op, "bias"), get_operand(y.op, "filter").partial_shape
    return shape[OUTPUT_AXIS[y.op.name]] if shape and (bias.type == NONE or is_finite(bias)) else None


def is_per_channel(c: Value, x: Value) -> bool:
    """Whether `c` is a finite constant that varies only along the last axis of `x`."""
    return is_finite(c) and is_shape_preserved(x, c) and math.prod(c.shape[:-1]) == 1


def has_unshared_weights(op: Operation) -> bool:
    """Whether the weights are constant and have one use. Modifying shared weights would duplicate them."""
    weights, bias = get_operand(op, "filter"), get_operand(op, "bias")
    return is_finite(weights) and has_one_use(weights) and (bias.type == NONE or is_finite(bias))


def _get_bias_array(op: Operation) -> Array:
    bias, count = get_operand(op, "bias"), get_operand(op, "filter").shape[OUTPUT_AXIS[op.name]]
    return np.zeros(count, np.float32) if bias.type == NONE else get_constant_array(bias).reshape(-1)


def fold_output_offset(y: Value, c: Value, root: Operation) -> Value:
    assert y.op
    return clone_with_changes(
        y.op, root, bias=_get_bias_array(y.op) + get_constant_array(c).reshape(-1), **{ACTIVATION: root[ACTIVATION]}
    )


def fold_output_scale(y: Value, c: Value, root: Operation) -> Value | None:
    assert y.op
    weights, bias, factors = (
        get_constant_array(get_operand(y.op, "filter")),
        get_operand(y.op, "bias"),
        get_constant_array(c).reshape(-1),
    )
    with np.errstate(over="ignore"):
        changes = {"filter": weights * factors.reshape(-1, *[1] * (weights.ndim - 1 - OUTPUT_AXIS[y.op.name]))}
        if bias.type != NONE:
            changes["bias"] = _get_bias_array(y.op) * factors
    if not all(np.isfinite(array).all() for array in changes.values()):
        return None
    return clone_with_changes(y.op, root, **changes, **{ACTIVATION: root[ACTIVATION]})


def can_fold_into_filter(op: Operation, x: Value, c: Value) -> bool:
    """Whether the per-channel constant `c` can be folded into the last axis of the filter of `op`."""
    channel_count = (x.partial_shape or (None,))[-1]
    return (
        has_unshared_weights(op)
        and is_per_channel(c, x)
        and (c.size == 1 or channel_count == get_operand(op, "filter").shape[-1])
    )


def fold_input_scale(op: Operation, x: Value, c: Value) -> Value:
    return clone_with_changes(
        op, op, x=x, filter=get_constant_array(get_operand(op, "filter")) * get_constant_array(c).reshape(-1)
    )


def fold_input_offset(op: Operation, x: Value, c: Value) -> Value | None:
    """Folds the offset `c` into the bias, unless `c` is large enough to cause catastrophic cancellation."""
    if np.abs(get_constant_array(c)).max(initial=0) > 4:
        return None
    terms = np.moveaxis(
        get_constant_array(get_operand(op, "filter")) * get_constant_array(c).reshape(-1), OUTPUT_AXIS[op.name], 0
    )
    return clone_with_changes(op, op, x=x, bias=_get_bias_array(op) + terms.reshape(len(terms), -1).sum(1))


def fold_pad_into_same(op: Operation, x: Value, paddings: Value) -> Value | None:
    """Replaces `paddings` with SAME. SAME depends on extent % stride, so a dynamic dimension needs a stride of 1."""
    edges, sizes, shape = get_constant_ints(paddings), get_operand(op, "filter").partial_shape, x.partial_shape
    if edges is None or sizes is None or shape is None or any(edges[:2] + edges[6:]):
        return None
    for axis, name in enumerate("hw", 1):
        extent, size, stride = shape[axis], sizes[axis], op[f"stride_{name}"]
        if size is None or (extent is None and stride > 1):
            return None
        low, high = edges[2 * axis :][:2]
        explicit = WindowAxis(extent or 1, size, stride, low, high, dilation=op[f"dilation_{name}_factor"])
        same = explicit.pad_same()
        if (low, explicit.output_size) != (same.low, same.output_size):
            return None
    return clone_with_changes(op, op, x=x, padding="SAME")


def flatten_to_channels(c: Value, reshaped: Value, y: Value) -> Value | None:
    """Returns `c`, a constant over the last axes of `reshaped`, as a per-channel constant of the layer result `y`."""
    count, shape = get_fusible_channel_count(y), reshaped.partial_shape
    if count is None or shape is None or not (is_finite(c) and is_shape_preserved(reshaped, c)):
        return None
    for start in range(len(shape), -1, -1):
        tail = [extent for extent in shape[start:] if extent is not None]
        if c.size == 1 or (math.prod(tail) == count and math.prod(c.shape[: max(c.rank - len(tail), 0)]) == 1):
            inner = get_constant_array(c).reshape(c.shape[max(c.rank - len(tail), 0) :])
            return tfl.constant(np.broadcast_to(inner, tail).reshape(-1)) if len(tail) == len(shape) - start else None
    return None


def has_matching_reduction_size(x: Value, weights: Value) -> bool:
    return bool(x.partial_shape) and weights.constant is not None and (x.partial_shape or ())[-1] == weights.shape[-1]


def clone_with_keep_num_dims(op: Operation, x: Value) -> Value:
    y = clone_with_changes(op, op, x=x, keep_num_dims=True)
    y.type = Tensor((*(x.partial_shape or ())[:-1], get_operand(op, "filter").shape[0]), y.element)
    return y


def get_dense_weights(weights: Value, is_transposed: bool) -> Value:
    return weights if is_transposed else tfl.constant(get_constant_array(weights).T)
