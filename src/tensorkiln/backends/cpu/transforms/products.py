"""Rebuilds a dot or a convolution in the shape that best fills the target's vectors."""

import math

import numpy as np

from tensorkiln.analysis.stablehlo import bound_magnitude
from tensorkiln.backends.cpu.generators.contraction import get_group_size
from tensorkiln.backends.cpu.generators.packing import FOLDING_STEPS, choose_fold
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.transforms import winograd
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, get_window_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, Array, Scalar
from tensorkiln.transforms.stablehlo.axes import ABSENT_TAP, DOTS, build_batched_dot

WIDE_LOAD_STEPS = 0.3
EPILOGUE_STEPS = 4  # the cost of the epilogue per accumulator, in multiply-adds


def _has_headroom(x: Value, weights: Value) -> bool:
    """Whether Winograd's transforms, which make inputs up to 4 and weights 9 times larger, stay exact."""
    if x.scalar is not I16:
        return False
    largest_sum = math.prod(weights.shape[:-1]) * bound_magnitude(x) * bound_magnitude(weights)
    return max(4 * bound_magnitude(x), 9 * bound_magnitude(weights)) < 1 << 15 and 4 * largest_sum < 1 << 31


class ContractionBuilder:
    """The geometry of a dot or a convolution, independent of its operands."""

    def __init__(self, op: Operation, target: CpuTarget) -> None:
        self.target = target
        self.is_dot = op.name in DOTS
        self.is_sparse = op.name == "tk.sparse_convolution"
        self.axes = [] if self.is_dot else get_window_axes(op)
        self.groups = op.attributes.get("feature_group_count", 1)

    def build_contraction(
        self, x: Value, weights: Value, result_element: Scalar, padding_value: int | Value = 0
    ) -> Value:
        lanes, columns = self.target.get_lane_count(result_element), weights.shape[-1]
        if self.is_dot and columns == 1 and x.scalar is result_element:
            return hlo.reduce(x * hlo.transpose(weights, (0, 2, 1)), [2], keep_axes=True)
        if self.is_dot:
            return build_batched_dot(x, weights, result_element=result_element)
        taps, padding_value = (
            weights.constant,
            hlo.convert(padding_value, x.scalar) if isinstance(padding_value, Value) else padding_value,
        )
        if taps is not None and self.groups == 1 and (result_element.is_float or _has_headroom(x, weights)):
            algorithm = winograd.choose_algorithm(
                self.target, x.shape[0], x.scalar.size, taps, self.axes, result_element
            )
            if algorithm and np.isfinite(taps).all():
                return winograd.build_convolution(
                    algorithm, x, self._get_sparse_taps(taps), self.axes, result_element, padding_value
                )
        sliding_axes = [axis_index for axis_index, axis in enumerate(self.axes) if axis.output_size > 1]
        if sliding_axes and taps is not None and self.groups == 1 and lanes % columns == 0:
            axis_index = sliding_axes[-1]
            if self.axes[axis_index].dilation == 1 and all(
                axis.extent == axis.output_size == 1 for axis in self.axes[axis_index + 1 :]
            ):
                choices = [1 << power for power in range((lanes // columns).bit_length())]
                pixels = min(
                    choices, key=lambda pixels: self._estimate_cost(axis_index, pixels, x, columns, result_element)
                )
                if pixels > 1:
                    return self._build_multi_pixel_convolution(
                        x, self._get_sparse_taps(taps), result_element, padding_value, axis_index, pixels
                    )
        return self._build_convolution(x, weights, result_element, padding_value, self.axes, self.is_sparse)

    def _get_sparse_taps(self, taps: Array) -> Array:
        """Returns `taps` for a sparse convolution. Adding 0 converts any -0.0 in dense weights to 0.0."""
        return taps if self.is_sparse else taps + 0

    def _build_convolution(
        self,
        x: Value,
        weights: Value,
        result_element: Scalar,
        padding_value: int | Value,
        axes: list[WindowAxis],
        is_sparse: bool,
    ) -> Value:
        padded = hlo.pad(x, [(0, 0), *((axis.low, axis.high) for axis in axes), (0, 0)], padding_value)
        strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
        return hlo.convolution(
            padded,
            weights,
            result_element,
            is_sparse=is_sparse,
            window_strides=strides,
            rhs_dilation=dilations,
            feature_group_count=self.groups,
        )

    def _estimate_cost(self, axis_index: int, pixels: int, x: Value, columns: int, result_element: Scalar) -> float:
        axis, group = self.axes[axis_index], get_group_size(x.scalar, result_element)
        runs = math.prod(other.size for other in self.axes) // axis.size
        length = (axis.size + (pixels - 1) * axis.stride) * x.shape[-1]
        run, fold = math.ceil(length / group), 1
        if length % group == 0:
            fold = choose_fold(
                self.target, self.target.get_lane_count(result_element), columns * pixels, run, runs * run
            )
        is_cropped = axis.output_size % pixels != 0
        # A tile of one vector loads as often as it multiplies, and wide loads often straddle two cache lines.
        steps = (runs * run * (1 + WIDE_LOAD_STEPS * (fold > 2)) + EPILOGUE_STEPS * (1 + is_cropped)) / fold
        return (steps + FOLDING_STEPS * (fold > 1)) * math.ceil(axis.output_size / pixels)

    def _build_multi_pixel_convolution(
        self, x: Value, taps: Array, result_element: Scalar, padding_value: int | Value, axis_index: int, pixels: int
    ) -> Value:
        """Fills unused lanes by computing `pixels` adjacent pixels as extra output channels of a wider kernel."""
        axis, columns = self.axes[axis_index], taps.shape[-1]
        extra_positions, edges = -axis.output_size % pixels, [(0, 0)] * taps.ndim
        shifted = []
        for pixel in range(pixels):
            edges[axis_index] = pixel * axis.stride, (pixels - 1 - pixel) * axis.stride
            shifted.append(np.pad(taps, edges, constant_values=ABSENT_TAP))
        wide = axis._replace(stride=axis.stride * pixels, high=axis.high + extra_positions * axis.stride)
        axes = [*self.axes[:axis_index], wide, *self.axes[axis_index + 1 :]]
        y = self._build_convolution(
            x, hlo.constant(np.concatenate(shifted, -1)), result_element, padding_value, axes, result_element.is_float
        )
        y = hlo.reshape(
            y, (*y.shape[: axis_index + 1], axis.output_size + extra_positions, *y.shape[axis_index + 2 : -1], columns)
        )
        return hlo.slice_axis(y, axis_index + 1, 0, axis.output_size)
