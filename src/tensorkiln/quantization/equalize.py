"""Cross-layer equalization: scales low-magnitude channels to use more of a tensor's range.

An activation has one scale for all its channels. Between two layers, a channel can be scaled up in the first one's
weights and down in the second's without changing the result, since ReLU commutes with positive scaling.
"""

from collections.abc import Iterable

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.ir import Operation, Value, insert_before
from tensorkiln.ir.types import Array
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.observe import Observation
from tensorkiln.rewrite.compiler import has_one_use

# Exponent of the peak ratio. Below 1 it leaves headroom for inputs that exceed the calibration data, and avoids
# saturating a ReLU6.
SCALE_EXPONENT = 0.5
MAX_CHANNEL_SCALE = 4.0


def find_layer_connections(module: Operation) -> list[Value]:
    """Returns the single-use values that connect two layers with unshared weights."""
    connections = []
    for second in filter(None, map(Layer.from_op, module.walk())):
        first = Layer.from_op(second.x.op) if second.x.op and has_one_use(second.x) else None
        if first and first.op["fused_activation_function"] in ("NONE", "RELU", "RELU6"):
            is_aligned = first.channels == second.groups * second.filter.shape[-1] or second.is_depthwise
            if is_aligned and has_one_use(first.filter) and has_one_use(second.filter):
                connections.append(second.x)
    return connections


def compute_equalization_scales(values: Iterable[Value], observations: Iterable[Observation]) -> dict[Value, Array]:
    """Returns per-channel scale factors for each of `values`."""
    peaks = dict.fromkeys(values, np.zeros(1, np.float32))
    for observation in observations:
        for value, peak in peaks.items():
            for x in observation.get(value, ()):
                peaks[value] = peak = np.maximum(peak, np.abs(x).reshape(-1, x.shape[-1]).max(0, initial=0))
    usable = {value: peak for value, peak in peaks.items() if peak.any() and np.isfinite(peak).all()}
    return {
        value: np.minimum((peak.max() / np.where(peak > 0, peak, peak.max())) ** SCALE_EXPONENT, MAX_CHANNEL_SCALE)
        for value, peak in usable.items()
    }


def apply_channel_scale(value: Value, channel_scale: Array) -> None:
    assert value.op
    first, second = Layer(value.op), Layer(next(iter(value.users)))
    first_weights = first.weights * channel_scale.reshape(first.groups, -1, 1)
    by_input = second.weights.reshape(*second.weights.shape[:2], -1, len(channel_scale) // second.groups)
    _set_parameters(first, filter=first.as_filter(first_weights), bias=first.biases * channel_scale)
    _set_parameters(second, filter=second.as_filter(by_input / channel_scale.reshape(second.groups, 1, 1, -1)))


def _set_parameters(layer: Layer, **parameters: Array) -> None:
    operands = list(layer.op.operands)
    with insert_before(layer.op):
        for role, array in parameters.items():
            operands[layer.positions[role]] = tfl.constant(array)
    layer.op.set_operands(operands)
