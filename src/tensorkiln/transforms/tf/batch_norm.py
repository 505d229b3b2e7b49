"""Folds batch normalization, fused or decomposed, into the preceding convolution or matrix product."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F32, Array
from tensorkiln.rewrite import RuleSet
from tensorkiln.rewrite.compiler import has_one_use
from tensorkiln.transforms.tf import folding
from tensorkiln.transforms.tf.building import build_tf, constant

_SHIFTS = ("tf.BiasAdd", "tf.AddV2", "tf.Add", "tf.Sub")
_LAYERS = ("tf.Conv2D", "tf.Conv3D", "tf.DepthwiseConv2dNative", "tf.MatMul")


def _is_channels_last(op: Operation | None) -> bool:
    return op is None or str(op.attributes.get("data_format", "NHWC")).endswith("C")


def _get_channel_shape(op: Operation, weights: Array) -> tuple[int, ...]:
    """Returns the shape that broadcasts a per-output-channel vector against `weights`."""
    if op.name == "tf.MatMul" and op["transpose_b"]:
        return (weights.shape[0], 1)
    return weights.shape[-2 if op.name == "tf.DepthwiseConv2dNative" else -1 :]


def count_output_channels(x: Value) -> int:
    """The number of output channels of a layer with constant weights, or 0 for any other value."""
    op = x.get_defining_op(*_LAYERS)
    weights = op.operands[1].constant if op else None
    if not op or weights is None or weights.ndim < 2 or weights.dtype != F32.dtype or not _is_channels_last(op):
        return 0
    return int(np.prod(_get_channel_shape(op, weights)))


def is_per_channel(x: Value, *values: Value) -> bool:
    """Whether `values` are finite constants that vary only along the last axis of `x` and do not broadcast `x`."""
    shape = x.partial_shape
    return _is_channels_last(x.op) and all(
        shape and (array := value.constant) is not None
        and array.dtype == F32.dtype
        and array.ndim <= len(shape)
        and (array.size == 1 or array.size == array.shape[-1] == shape[-1])
        and np.isfinite(array).all()
        for value in values
    )  # fmt: skip


def can_absorb_scale(x: Value, scale: Value) -> bool:
    """Whether `x` is a single-use layer, optionally followed by shifts, whose weights can absorb `scale`."""
    while has_one_use(x) and (shift := x.get_defining_op(*_SHIFTS)) and is_per_channel(x, shift.operands[1]):
        x = shift.operands[0]
    return has_one_use(x) and count_output_channels(x) > 0 and is_per_channel(x, scale)


def scale_weights(op: Operation, scale: Array) -> Value:
    weights = op.operands[1].constant
    assert weights is not None
    factors = scale.reshape(_get_channel_shape(op, weights) if scale.size > 1 else ())
    return build_value(op.name, op.operands[0], constant(weights * factors), type=op.result.type, **op.attributes)


def decompose_batch_norm(op: Operation, x: Value, statistics: Sequence[Value]) -> list[Value] | None:
    arrays = [array for value in statistics if (array := value.constant) is not None and array.ndim == 1]
    is_per_channel_constant = (
        len(arrays) == 4 and x.partial_shape and all(array.shape == x.partial_shape[-1:] for array in arrays)
    )
    if not is_per_channel_constant or x.element is not F32 or not _is_channels_last(op):
        return None
    gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + op["epsilon"])
        y = build_tf(
            "AddV2", build_tf("Mul", x, constant(scale, np.float32)), constant(beta - mean * scale, np.float32)
        )
    return [y] * len(op.results)


RULES = RuleSet().load(Path(__file__).with_suffix(".rules"), globals())
RULES.add_rule("*", folding.fold_constants)


def fold_batch_norms(module: Operation) -> None:
    with np.errstate(all="ignore"):
        RULES.apply(module)
