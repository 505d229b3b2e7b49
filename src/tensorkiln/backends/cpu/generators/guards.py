"""Guards that confine a NaN, an infinity or an outlier to its convolution window.

A kernel runs the fast algorithm, tests values that are still in registers, and recomputes only after a failed test.
Results do not depend on the thread count: Winograd's test is per tile, and a sparse convolution's second pass changes
only the results that have a non-finite input.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.backends.cpu.fused_ops import emit_tile
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.tile import InductionVariable, Loop, Tile, delinearize_index, emit_loop, load_lanes
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, Array, Type, get_integer_type, vector

WINDOW_SIZE = 3
# The ratio of a tile's peak magnitude to a pixel's. White noise has about 20, and the rounding error at the limit is
# below 5e-4 of a typical result.
MAX_MAGNITUDE_RATIO = 128.0
MIN_TAP_RATIO = 1 / 16  # relative to its input channel's largest tap, for a tap to expose an outlier in the results


def multiply_add_sparse(total: Value, x: Value, weights: Value) -> Value:
    """Returns total + x * weights, where a weight of -0.0 ignores a non-finite x. Equals an FMA for a finite x."""
    bits = get_integer_type(weights.scalar.bits)
    is_absent = k.bitcast(weights, bits).equals(bits.limits[0])
    return k.fma(k.select(is_absent, k.select(_is_finite(x), x, 0), x), weights, total)


class NonFiniteGuard:
    """Detects a NaN or an infinity in the accumulators of a kernel call, at one addition per accumulator."""

    def __init__(self, vector_type: Type) -> None:
        self.vector_type, zero = vector_type, k.constant(0, vector_type)
        self.total = k.stack(zero.lanes * zero.scalar.size)
        k.store(self.total, zero)

    def add_accumulators(self, accumulators: Sequence[Value]) -> None:
        k.store(self.total, k.load(self.total, self.vector_type) + functools.reduce(operator.add, accumulators))

    def has_non_finite(self) -> Value:
        """Also true if the sum of the accumulators overflows."""
        return ~_is_finite(k.reduce_lanes(k.load(self.total, self.vector_type), operator.add))


def _is_finite(x: Value) -> Value:
    return k.apply_op("LT", k.apply_op("abs", x), np.inf)


def _get_magnitude_bits(x: Value) -> Value:
    """As integers, magnitudes keep their order, and a NaN is the largest."""
    bits = get_integer_type(x.scalar.bits)
    magnitude: Value = k.apply_op("and", k.bitcast(x, bits), bits.limits[1])
    return magnitude


def _zero_unused_lanes(x: Value, lane_count: int) -> Value:
    is_used = k.constant(np.arange(x.lanes) < lane_count, vector(x.lanes, BOOL))
    return k.select(is_used, x, 0) if lane_count < x.lanes else x


class WinogradGuard:
    """Guards one tile of a `tk.guarded_transform`, over all its channels.

    Every result has a rounding error in proportion to the tile's largest input. The fast path compares the largest
    result with the largest of the channels' smallest results, which is small only if some pixel is small in every
    channel. If the ratio is too large, the inputs decide which pixels to sum directly: those whose window holds only
    values far below the tile's largest.
    """

    def __init__(self, kernel: CpuKernel, op: Operation, image: View, lanes: int) -> None:
        taps, strides = op.operands[2].constant, image.layout.get_strides(op.operands[1].shape)
        assert taps is not None and strides is not None
        self.kernel, self.op, self.image, self.taps, self.strides = kernel, op, image, taps, strides
        self.lanes, self.element_size, self.vector_size = lanes, image.element.size, lanes * image.element.size
        self.side, self.span = op.result.shape[1], op.operands[0].shape[1]
        self.zero = k.constant(0, vector(lanes, image.element))
        tap_peaks = np.maximum(taps.max(3), -taps.min(3))
        self.input_scales = tap_peaks.max((0, 1))
        # An input at the tile's edge is multiplied by only some taps, but always by one at the middle of a window edge.
        # If those are near zero, as in a causal mask, an outlier is visible only in the products.
        edge_peaks = tap_peaks[[0, 1, 1, 2], [1, 0, 2, 1]]
        self.checks_products = bool((edge_peaks < MIN_TAP_RATIO * self.input_scales).any())
        self.bounds = k.stack(self.vector_size), k.stack(self.vector_size)  # the largest, and the largest minimum
        for pointer in self.bounds:
            k.store(pointer, self.zero)
        self.maximum: list[Value] = []  # of the current vector of channels: empty, or one value
        self.minimum: list[Value] = []

    def add_products(self, products: Sequence[Value]) -> None:
        if self.checks_products:
            self.maximum = [functools.reduce(k.maximum, [*self.maximum, *map(_get_magnitude_bits, products)])]

    def add_results(self, results: Sequence[Value]) -> None:
        magnitudes = list(map(_get_magnitude_bits, results))
        self.maximum = [functools.reduce(k.maximum, self.maximum + magnitudes)]
        self.minimum = [functools.reduce(k.minimum, self.minimum + magnitudes)]

    def update_bounds(self, channel_count: int) -> None:
        """Merges the extrema of the current vector of channels into `bounds`."""
        for pointer, values in zip(self.bounds, (self.maximum, self.minimum), strict=True):
            bits = _zero_unused_lanes(values.pop(), channel_count)
            k.store(pointer, k.maximum(k.load(pointer, bits.type), bits))

    def repair_tile(self, fusion: Fusion, tile_row: Value, tile_column: Value) -> None:
        """Overwrites the pixels that the fast path may have corrupted. `tile_row` is linearized with the batch."""
        bits_type = vector(self.lanes, get_integer_type(self.image.element.bits))
        largest, smallest = (
            k.bitcast(k.reduce_lanes(k.load(pointer, bits_type), k.maximum), self.image.element)
            for pointer in self.bounds
        )
        with k.emit_if(~(largest - smallest * MAX_MAGNITUDE_RATIO <= 0), is_rare=True):
            batch_size, shape = self.op.operands[1].shape[0], self.op.result.shape
            batch, image_row = delinearize_index(tile_row, [batch_size, shape[0] // batch_size])
            origin = self.kernel.get_pointer(self.image) + batch * (self.strides[0] * self.element_size)
            origin = self._offset_pixel(origin, image_row * self.side, tile_column * self.side)
            peaks, tile_peak = self._store_peaks(origin)
            # Also covers overflow: the transforms overflow at smaller inputs than the direct sum does.
            is_non_finite = ~_is_finite(largest)
            with k.loop(self.side) as row, k.loop(self.side) as column:
                first = peaks + (row * self.span + column) * self.vector_size
                shared_peak = self._load_peak(first, self._find_shared_taps())
                with k.emit_if(is_non_finite | (shared_peak * MAX_MAGNITUDE_RATIO < tile_peak)):
                    # A window of zeros, as in a padded image, needs no products.
                    window_peak = self._load_peak(first, np.ones(self.taps.shape[:2], bool))
                    row_count = k.select(is_non_finite | (window_peak > 0), k.constant(WINDOW_SIZE), 0)
                    window = self._offset_pixel(origin, row, column)
                    for channel, count in emit_loop(self.kernel, Loop(shape[4], 1, self.lanes)):
                        total = self._sum_window(window, row_count, channel, count)
                        element_strides = [int(np.prod(shape[axis + 1 :])) for axis in range(5)]
                        induction_variables = map(
                            InductionVariable,
                            (tile_row, row, tile_column, column, channel),
                            element_strides,
                            shape,
                            strict=True,
                        )
                        tile = Tile(tuple(induction_variables), np.arange(count), self.lanes)
                        emit_tile(self.kernel, fusion, tile, {self.op.result: total})

    def _offset_pixel(self, pixel: Value, row: k.Index, column: k.Index) -> Value:
        return pixel + row * (self.strides[1] * self.element_size) + column * (self.strides[2] * self.element_size)

    def _store_peaks(self, origin: Value) -> tuple[Value, Value]:
        """Returns a pointer to one vector of peak magnitudes per input pixel of the tile, and the overall peak.

        Each input channel is scaled by its largest weight, so that the channels' units do not matter.
        """
        scales = self.kernel.get_table(self.input_scales)
        peaks, tile_peak = k.stack(self.span**2 * self.vector_size), [self.zero]
        with k.loop(self.span, carry=tile_peak) as row, k.loop(self.span, carry=tile_peak) as column:
            pixel, peak = self._offset_pixel(origin, row, column), [self.zero]
            for channel, count in self._loop_over_inputs(peak):
                offsets = [lane * self.strides[3] for lane in range(count)]
                first = pixel + channel * (self.strides[3] * self.element_size)
                x = load_lanes(self.kernel, self.image, [(first, offsets)], self.lanes)
                scaled = x * k.load(scales + channel * self.element_size, x.type, count)
                peak[0] = k.maximum(peak[0], _zero_unused_lanes(k.apply_op("abs", scaled), count))
            k.store(peaks + (row * self.span + column) * self.vector_size, peak[0])
            tile_peak[0] = k.maximum(tile_peak[0], peak[0])
        return peaks, k.reduce_lanes(tile_peak[0], k.maximum)

    def _loop_over_inputs(self, carry: list[Value]) -> Iterator[tuple[Value, int]]:
        """Yields the first channel and the channel count of each vector. The last may overlap the previous one."""
        loop = Loop(self.taps.shape[2], 1, min(self.lanes, self.taps.shape[2]))
        with k.loop(loop.trip_count, carry=carry) as index:
            yield loop.emit_start(index), loop.step

    def _find_shared_taps(self) -> Array:
        """Returns a mask of the taps that every output channel depends on, ignoring channels that depend on none."""
        is_used = self.taps.any(2)
        return np.asarray((is_used | ~is_used.any((0, 1))).all(-1))

    def _load_peak(self, first: Value, tap_mask: Array) -> Value:
        offsets = (row * self.span + column for row, column in np.argwhere(tap_mask).tolist())
        peaks = [k.load(first + offset * self.vector_size, self.zero.type) for offset in offsets]
        return k.reduce_lanes(functools.reduce(k.maximum, peaks or [self.zero]), k.maximum)

    def _sum_window(self, window: Value, row_count: Value, channel: Value, channel_count: int) -> Value:
        """Returns the direct sum for one vector of output channels, with one accumulator per column of taps."""
        weights, accumulators = (
            self.kernel.get_table(self.taps) + channel * self.element_size,
            [self.zero] * WINDOW_SIZE,
        )
        with (
            k.loop(row_count, carry=accumulators) as row,
            k.loop(self.taps.shape[2], carry=accumulators) as input_channel,
        ):
            pixel = self._offset_pixel(window, row, 0) + input_channel * (self.strides[3] * self.element_size)
            first = weights + row * self.taps[0].nbytes + input_channel * self.taps[0, 0, 0].nbytes
            for column in range(WINDOW_SIZE):
                x = k.splat(k.load(self._offset_pixel(pixel, 0, column), self.image.element), self.lanes)
                weight = k.load(first + column * self.taps[0, 0].nbytes, self.zero.type, channel_count)
                accumulators[column] = multiply_add_sparse(accumulators[column], x, weight)
        return functools.reduce(operator.add, accumulators)
