"""Capabilities and constraints of LiteRT's integer kernels, by op."""

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.ir import Operation
from tensorkiln.ir.types import I8, I16, Array, Quantized, Scalar, make_quantized_type


def _parse_ops(names: str) -> frozenset[str]:
    return frozenset(f"tfl.{name}" for name in names.split())


# fmt: off
# Ops with constant weights, a scale per output channel, and a wide bias.
LAYERS = _parse_ops("conv_2d depthwise_conv_2d fully_connected transpose_conv")

# Ops whose operands and results may have independent quantized types.
_RESCALING = LAYERS | _parse_ops("""add sub mul batch_matmul mean sum abs exp log rsqrt relu relu6 leaky_relu logistic
    tanh softmax arg_max arg_min""")
RESCALING = {
    I16: _RESCALING - _parse_ops("arg_max arg_min"),
    I8: _RESCALING | _parse_ops("""relu_0_to_1 relu_n1_to_1 elu gelu hard_swish prelu sqrt squared_difference
        l2_normalization log_softmax"""),
}

# Ops whose float operands and results all have one type.
INTERPOLATING = _parse_ops("average_pool_2d resize_bilinear")  # clipping does not commute with these
_SAME_SCALE = INTERPOLATING | _parse_ops("""reshape squeeze expand_dims transpose broadcast_to concatenation pack unpack
    split split_v slice strided_slice dynamic_update_slice pad padv2 mirror_pad space_to_batch_nd batch_to_space_nd
    gather gather_nd reverse_v2 resize_nearest_neighbor max_pool_2d reduce_max reduce_min maximum minimum select
    select_v2 topk_v2 fill while if""")
SAME_SCALE = {I16: _SAME_SCALE, I8: _SAME_SCALE | _parse_ops("space_to_depth depth_to_space tile")}
LOOKUPS = _parse_ops("gather gather_nd")  # calibration reads only some rows of their tables

SHAPE_ONLY = _parse_ops("shape rank")  # these never read an element
CASTS = _parse_ops("quantize dequantize")

_FIXED_RESULTS = {
    "tfl.logistic":         {I8: (1 / 256, -128), I16: (1 / 32768, 0)},
    "tfl.softmax":          {I8: (1 / 256, -128), I16: (1 / 32768, 0)},
    "tfl.tanh":             {I8: (1 / 128, 0),    I16: (1 / 32768, 0)},
    "tfl.l2_normalization": {I8: (1 / 128, 0)},
    "tfl.log_softmax":      {I8: (1 / 16, 127)},
}
# fmt: on
MASKED = -9e3  # a softmax row entirely below this is padding, and its result is unused


def get_required_result_type(op: Operation, storage: Scalar) -> Quantized | None:
    parameters = _FIXED_RESULTS.get(op.name, {}).get(storage)
    return make_quantized_type(storage, *parameters) if parameters else None


def _clip_softmax_input(op: Operation, x: Array, cutoff: float) -> Array:
    """Clips `x` at the level below which all of a row's entries together change no result by a quantization step."""
    if op["beta"] <= 0:
        return x
    peaks = x.max(-1, keepdims=True)
    return np.asarray(np.where(peaks < MASKED, 0, np.maximum(x, peaks - (cutoff + math.log(x.shape[-1])) / op["beta"])))


# Clips an operand to the range where its op is not saturated, so that no resolution is wasted. `cutoff` is the x at
# which exp(-x) falls below half a quantization step of the result.
SATURATED: dict[str, Callable[[Operation, Array, float], Array]] = {
    "tfl.relu": lambda op, x, cutoff: x.clip(0),
    "tfl.relu6": lambda op, x, cutoff: x.clip(0, 6),
    "tfl.relu_0_to_1": lambda op, x, cutoff: x.clip(0, 1),
    "tfl.relu_n1_to_1": lambda op, x, cutoff: x.clip(-1, 1),
    "tfl.hard_swish": lambda op, x, cutoff: x.clip(-3.1),
    "tfl.gelu": lambda op, x, cutoff: x.clip(-4),
    "tfl.logistic": lambda op, x, cutoff: x.clip(-cutoff, cutoff),
    "tfl.tanh": lambda op, x, cutoff: x.clip(-cutoff / 2, cutoff / 2),
    "tfl.softmax": _clip_softmax_input,
}
