"""A layer's weights and bias as integers."""

from typing import NamedTuple

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.ir import Value
from tensorkiln.ir.types import I8, I16, I32, I64, Array, Quantized, Scalar, make_quantized_type
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.rounding import LEVELS, Moments, compute_channel_scales, round_nearest, round_with_feedback

# By activation type: the bias type, and the maximum quantized bias that leaves headroom in the accumulator.
BIASES = {I8: (I32, 2.0**29), I16: (I64, 2.0**44)}
MIN_MULTIPLIER = 2.0**-30  # from accumulator to result; kernels reject much smaller multipliers


class Parameters(NamedTuple):
    filter: Value
    bias: Value
    variance: float  # that rounding the weights adds to an output, on average


class Rounder:
    def __init__(self, moments: dict[object, Moments]) -> None:
        self.moments = moments
        self._rounded_weights: dict[object, Array] = {}

    def quantize_parameters(self, layer: Layer, x: Quantized, result: Quantized) -> Parameters:
        bias_type, max_steps = BIASES[x.storage]
        weights, biases, moments = layer.weights, layer.biases, self.moments.get(layer.key)
        min_scales = np.maximum(np.abs(biases) / max_steps, result.scale * MIN_MULTIPLIER) / x.scale
        scales = np.maximum(compute_channel_scales(weights).reshape(-1), min_scales).astype(np.float32)
        per_row = scales.reshape(*weights.shape[:2], 1)
        if (key := (layer.key, scales.tobytes())) not in self._rounded_weights:
            steps = round_with_feedback(weights / per_row, moments) if moments else round_nearest(weights / per_row)
            self._rounded_weights[key] = steps.astype(np.int8)
        steps, variance = self._rounded_weights[key], 0.0
        if moments:
            biases = biases + moments.compute_bias_correction(weights, steps * per_row).reshape(-1)
            variance = moments.compute_output_variance(steps * per_row - weights) / layer.channels
        bias_scales = scales * np.float32(x.scale)
        bias_steps = np.rint(biases / bias_scales.astype(np.float64)).clip(-2 * max_steps, 2 * max_steps)
        bias = tfl.constant(bias_steps, _create_per_channel_type(bias_type, bias_scales, 0))
        return Parameters(create_filter_constant(layer, steps, scales), bias, variance)


def create_filter_constant(layer: Layer, steps: Array, scales: Array) -> Value:
    element = _create_per_channel_type(I8, scales.reshape(-1), layer.channel_axis, bounds=(-LEVELS, LEVELS))
    return tfl.constant(layer.as_filter(steps), element)


def create_symmetric_constant(array: Array) -> Value:
    """Quantizes `array` with a per-tensor scale and a zero point of 0."""
    scale = compute_channel_scales(array.reshape(1, -1))[0]
    return tfl.constant(round_nearest(array / scale), make_quantized_type(I8, scale, bounds=(-LEVELS, LEVELS)))


def _create_per_channel_type(
    storage: Scalar, scales: Array, axis: int, bounds: tuple[int, int] | None = None
) -> Quantized:
    if len(scales) == 1:
        return make_quantized_type(storage, scales[0], bounds=bounds)
    return make_quantized_type(storage, scales, axis=axis, bounds=bounds)
