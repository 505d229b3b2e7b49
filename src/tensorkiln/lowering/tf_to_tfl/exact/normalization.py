"""Biases, batch normalization and cross-entropy."""

import functools

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import get_other_axes
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, maximum, mul, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.geometry import CHANNELS_LAST, get_channel_axis
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


@RULES.on("tf.BiasAdd", "tf.BiasAddV1")
def _lower_bias_add(op: Operation) -> Results:
    x, bias = op.operands
    if op["data_format"] in CHANNELS_LAST:
        return build_op("tf.AddV2", x, bias)
    if x.partial_shape is None or bias.partial_shape is None:
        return None
    return build_op("tf.AddV2", x, lite.align_to_axis(bias, get_channel_axis(op, x.rank), x.rank))


@RULES.op("BiasAddGrad")
def _lower_bias_gradient(op: Operation, dy: Value) -> Results:
    return lite.reduce("sum", dy, get_other_axes(dy.rank, [get_channel_axis(op, dy.rank)]))


def _build_normalization(
    x: Value, axis: int, scale: Value | None, offset: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    """Builds `x * a + b`, where a and b fold to constants if the statistics are constant."""
    factor = build_op("rsqrt", add(variance, epsilon))
    factor = factor if scale is None else mul(factor, scale)
    return add(
        mul(x, lite.align_to_axis(factor, axis, x.rank)),
        lite.align_to_axis(sub(offset, mul(mean, factor)), axis, x.rank),
    )


@RULES.op("BatchNormWithGlobalNormalization")
def _lower_global_norm(op: Operation, x: Value, mean: Value, variance: Value, offset: Value, scale: Value) -> Results:
    factor = scale if op["scale_after_normalization"] else None
    return _build_normalization(x, -1, factor, offset, mean, variance, op["variance_epsilon"])


@RULES.op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _lower_batch_norm(op: Operation, operand: Value, scale: Value, offset: Value, *running: Value) -> Results:
    x, axis = lite.cast(operand, scale.element), get_channel_axis(op, operand.rank)
    mean, variance = running
    if op["is_training"]:
        axes = get_other_axes(x.rank, [axis])
        mean = lite.reduce("mean", x, axes)
        centered = sub(x, lite.align_to_axis(mean, axis, x.rank))
        variance = lite.reduce("mean", build_op("square", centered), axes)
        y = _build_normalization(centered, axis, scale, offset, build_op("zeros_like", mean), variance, op["epsilon"])
        count = lite.cast(lite.index(lite.multiply_indices(lite.get_extent(x, other) for other in axes)), x.element)
        batch = mean, mul(variance, div(count, maximum(sub(count, 1), 1)))
        average_factor = op["exponential_avg_factor"]
        pairs = zip(running, batch, strict=True)
        running = (
            batch
            if average_factor == 1
            else tuple(add(mul(old, 1 - average_factor), mul(new, average_factor)) for old, new in pairs)
        )
    else:
        y = _build_normalization(x, axis, scale, offset, mean, variance, op["epsilon"])
    return [lite.cast(y, operand.element), *running, mean, variance, lite.constant(0, x.scalar)][: len(op.results)]


@RULES.op("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _lower_batch_norm_gradient(
    op: Operation, dy: Value, x: Value, scale: Value, mean: Value, variance: Value, *_: Value
) -> Results:
    axis = get_channel_axis(op, x.rank)
    axes, broadcast_channels = (
        get_other_axes(x.rank, [axis]),
        functools.partial(lite.align_to_axis, axis=axis, rank=x.rank),
    )
    dy, factor = lite.cast(dy, scale.element), build_op("rsqrt", add(variance, op["epsilon"]))
    normalized = mul(sub(lite.cast(x, scale.element), broadcast_channels(mean)), broadcast_channels(factor))
    scale_gradient, offset_gradient = lite.reduce("sum", mul(dy, normalized), axes), lite.reduce("sum", dy, axes)
    if op["is_training"]:
        mean_term, variance_term = (lite.reduce("mean", part, axes, True) for part in (dy, mul(dy, normalized)))
        dy = sub(sub(dy, mean_term), mul(normalized, variance_term))
    unused = lite.constant(np.zeros(0), scale.scalar)
    return (
        lite.cast(mul(dy, broadcast_channels(mul(scale, factor))), x.element),
        scale_gradient,
        offset_gradient,
        unused,
        unused,
    )


@RULES.op("SoftmaxCrossEntropyWithLogits")
def _lower_cross_entropy(op: Operation, logits: Value, labels: Value) -> Results:
    loss = build_op("neg", lite.reduce("sum", mul(labels, build_op("log_softmax", logits)), [-1]))
    return loss, sub(build_op("softmax", logits), labels)


@RULES.op("SparseSoftmaxCrossEntropyWithLogits")
def _lower_sparse_cross_entropy(op: Operation, logits: Value, labels: Value) -> Results:
    label_indices = lite.expand_dims(lite.narrow_indices(labels), 1)
    loss = build_op("neg", lite.squeeze(lite.take(build_op("log_softmax", logits), label_indices, 1, 1), 1))
    return loss, sub(
        build_op("softmax", logits),
        lite.cast(equal(label_indices, lite.iota(lite.get_extent(logits, 1))), logits.element),
    )
