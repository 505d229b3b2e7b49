"""A common view of convolutions and dense layers: groups of weight matrices that multiply rows of inputs."""

import functools
import hashlib

import numpy as np

from tensorkiln.ir import Operation
from tensorkiln.ir.types import F32, NONE, Array
from tensorkiln.quantization import table
from tensorkiln.transforms.tfl.conditions import get_constant_array, is_finite


class Layer:
    def __init__(self, op: Operation) -> None:
        self.op = op
        self.positions = {name: position for position, name in enumerate(op.definition.operands)}
        self.x, self.filter, self.bias = (op.operands[self.positions[name]] for name in ("x", "filter", "bias"))
        self.is_depthwise = op.name == "tfl.depthwise_conv_2d"
        self.channel_axis = 3 if self.is_depthwise else 0

    @staticmethod
    def from_op(op: Operation) -> Layer | None:
        """Returns the layer for `op`, or None unless it has constant, finite float parameters."""
        if op.name not in table.LAYERS:
            return None
        layer = Layer(op)
        is_valid = all(is_finite(value) and value.size for value in (layer.filter, layer.bias) if value.type != NONE)
        return layer if is_valid and layer.x.element is F32 else None

    @property
    def channels(self) -> int:
        return self.filter.shape[self.channel_axis]

    @property
    def groups(self) -> int:
        input_channels = (self.x.partial_shape or (None,))[-1]
        if self.is_depthwise:
            return input_channels or self.channels // self.op["depth_multiplier"]
        return input_channels // self.filter.shape[-1] if input_channels and self.op.name == "tfl.conv_2d" else 1

    @functools.cached_property
    def key(self) -> object:
        """Equal for layers with the same weights, which must be rounded identically to be deduplicated."""
        return self.weights.shape, hashlib.sha1(np.ascontiguousarray(self.weights).data).digest()

    @property
    def weights(self) -> Array:
        """As (groups, outputs, inputs)."""
        return np.moveaxis(get_constant_array(self.filter), self.channel_axis, 0).reshape(
            self.groups, self.channels // self.groups, -1
        )

    def as_filter(self, weights: Array) -> Array:
        shape = np.moveaxis(get_constant_array(self.filter), self.channel_axis, 0).shape
        return np.moveaxis(weights.reshape(shape), 0, self.channel_axis)

    @property
    def biases(self) -> Array:
        return (
            np.zeros(self.channels, np.float32) if self.bias.type == NONE else get_constant_array(self.bias).reshape(-1)
        )

    def sample_rows(self, x: Array, count: int, rng: np.random.Generator) -> Array:
        """Samples up to `count` input patches of `x`, as (groups, samples, inputs)."""
        if self.op.name == "tfl.fully_connected":
            rows = x.reshape(-1, self.filter.shape[-1])
            return rows[None, _sample_indices(len(rows), count, rng)]
        (tops, height), (lefts, width) = (self._get_window_indices(axis, x.shape[axis]) for axis in (1, 2))
        output_shape = len(x), len(tops), len(lefts)
        images, row_indices, column_indices = np.unravel_index(
            _sample_indices(int(np.prod(output_shape)), count, rng), output_shape
        )
        ys, xs = tops[row_indices][:, :, None], lefts[column_indices][:, None, :]
        inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        patches = x[images[:, None, None], ys.clip(0, height - 1), xs.clip(0, width - 1)] * inside[..., None]
        by_group: Array = patches.reshape(len(patches), -1, self.groups, x.shape[-1] // self.groups)
        return by_group.transpose(2, 0, 1, 3).reshape(self.groups, len(patches), -1)

    def _get_window_indices(self, axis: int, extent: int) -> tuple[Array, int]:
        """For each output position along an axis, the input positions that it reads."""
        name, size = "hw"[axis - 1], self.filter.shape[axis]
        stride, taps = self.op[f"stride_{name}"], np.arange(size) * self.op[f"dilation_{name}_factor"]
        if self.op["padding"] == "VALID":
            return np.arange(0, extent - taps[-1], stride)[:, None] + taps, extent
        starts = np.arange(0, extent, stride)
        return starts[:, None] + taps - max(starts[-1] + taps[-1] + 1 - extent, 0) // 2, extent


def _sample_indices(total: int, count: int, rng: np.random.Generator) -> Array:
    return np.arange(total) if total <= count else rng.choice(total, count, replace=False)
