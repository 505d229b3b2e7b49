"""Depthwise convolution and pooling: each channel of an image has a separate window.

A tile is rows by columns of one vector of channels, and loads each of its inputs once. Integer products are
accumulated in groups, so a group of input rows is interleaved and multiplied by the taps of those rows.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tensorkiln.backends.cpu.fused_ops import emit_epilogue, match_bias
from tensorkiln.backends.cpu.generators.contraction import get_group_size, is_channel_vectorizable, multiply_add
from tensorkiln.backends.cpu.generators.reduce import combine_with_initial, get_combiner, get_combiner_identity
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import (
    InductionVariable,
    Loop,
    Tile,
    delinearize_index,
    load_lanes,
    load_tile,
    next_power_of_two,
)
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.codegen.layout import Layout, compute_suffix_products
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.kernel import k
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, get_window_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, Array, Shape, get_scalar_type, vector

MAX_UNROLLED_TAPS = 25
MAX_UNROLLED_PRODUCTS = 160
CODE_COST = 6  # in tile executions; it limits the code size of small layers


def is_depthwise(op: Operation) -> bool:
    x, kernel = op.operands
    has_one_group_per_channel = x.rank == 4 and x.shape[3] == kernel.shape[3] == op["feature_group_count"] > 1
    return has_one_group_per_channel and kernel.constant is not None


def find_pooled_axis(op: Operation) -> int | None:
    """Returns the first of two adjacent axes that hold a `reduce_window`'s window, or None if `op` is unsupported."""
    axes = get_window_axes(op)
    pooled = [index for index, axis in enumerate(axes) if axis != WindowAxis(axis.extent, 1)] or [0]
    is_cumulative = any(axis.size > 16 and axis.size >= axis.extent and axis.output_size > 1 for axis in axes)
    if not get_combiner(op) or pooled[-1] - pooled[0] > 1 or is_cumulative or any(x.base_dilation > 1 for x in axes):
        return None
    return pooled[0]


def get_image_geometry(op: Operation) -> tuple[Shape, WindowAxis, WindowAxis]:
    """Returns the input's shape as (batch, row, column, channel), and the vertical and horizontal window."""
    axes = get_window_axes(op)
    if not op.regions:
        return op.operands[0].shape, axes[0], axes[1]
    first = find_pooled_axis(op)
    assert first is not None
    pooled = [axis for axis in axes[first : first + 2] if axis != WindowAxis(axis.extent, 1)] or [axes[first]]
    vertical, horizontal = [WindowAxis(1, 1), *pooled][-2:]
    batch_count = math.prod(axis.extent for axis in axes[:first])
    channel_count = math.prod(axis.extent for axis in axes[first + len(pooled) :])
    return (batch_count, vertical.extent, horizontal.extent, channel_count), vertical, horizontal


@dataclass(frozen=True, slots=True)
class Window:
    op: Operation
    image: View
    strides: Shape  # of the image's batch, row, column and channel
    shape: Shape  # of the result, likewise
    vertical: WindowAxis
    horizontal: WindowAxis
    taps: Array | Operation  # weights by (row, column, channel), or the op that combines a pool's elements
    lanes: int

    generator: ClassVar = "window"

    @staticmethod
    def from_region(target: CpuTarget, region: DispatchRegion) -> Window:
        op = region.get_root()
        return Window.from_op(target, op, region.get_view(op.operands[0]))

    @staticmethod
    def from_op(target: CpuTarget, op: Operation, image: View) -> Window:
        (batch_count, _, _, channel_count), vertical, horizontal = get_image_geometry(op)
        strides = image.layout.get_strides((batch_count, vertical.extent, horizontal.extent, channel_count))
        weights = op.operands[1].constant
        assert strides is not None and weights is not None
        taps = get_combiner(op) if op.regions else weights[:, :, 0]
        assert taps is not None
        shape = batch_count, vertical.output_size, horizontal.output_size, channel_count
        return Window(op, image, strides, shape, vertical, horizontal, taps, target.get_lane_count(op.result.scalar))

    @property
    def operands(self) -> list[View | None]:
        return [self.image, None]

    @property
    def suffix_products(self) -> frozenset[int]:
        return compute_suffix_products(self.shape)

    def supports_layout(self, layout: Layout) -> bool:
        return layout.suffix_products <= self.suffix_products and is_channel_vectorizable(
            layout, self.shape[3], self.lanes
        )

    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        """A tile has `rows` by `columns` vectors of accumulators."""
        rows, columns = _Generator(self, fusion).choose_tile_shape(target)
        return {"rows": rows, "columns": columns}

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        _Generator(self, fusion).emit_kernel(kernel, schedule["rows"], schedule["columns"])


def _find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(1, limit) + 1) if number % divisor == 0)


def _get_tile_spacing(axis: WindowAxis) -> int:
    return axis.dilation if axis.stride == 1 and axis.output_size >= 2 * axis.dilation else 1


class _InterleavedLoop(NamedTuple):
    """Covers `extent` positions in blocks of `spacing` interleaved tiles of `span` positions each."""

    extent: int
    span: int
    spacing: int

    @property
    def trip_count(self) -> int:
        return math.ceil(self.extent / (self.span * self.spacing)) * self.spacing

    def emit_start(self, iteration: Value) -> Value:
        block, phase = delinearize_index(iteration, [self.trip_count // self.spacing, self.spacing])
        return Loop(self.extent, 1, self.span * self.spacing).emit_start(block) + phase


class _Generator:
    def __init__(self, window: Window, fusion: Fusion) -> None:
        self.window, self.fusion = window, fusion
        _, _, width, self.channels = window.shape
        result, taps = window.op.result, window.taps
        self.element = result.scalar
        self.group = 1 if isinstance(taps, Operation) else get_group_size(get_scalar_type(taps.dtype), self.element)
        # If the channel count is at most half the lane count, a vector holds several pixels.
        self.pixels = max(1, min(width, window.lanes // self.channels))
        self.lanes = min(window.lanes, next_power_of_two(self.pixels * self.channels))
        self.channel_loop = _InterleavedLoop(self.channels, min(self.channels, self.lanes), 1)
        # A tile's rows and columns are spaced by the dilation, so that they share their inputs.
        self.row_spacing = _get_tile_spacing(window.vertical)
        self.column_spacing = _get_tile_spacing(window.horizontal) if self.pixels == 1 else 1
        # The taps within a block are unrolled; loops iterate over the blocks.
        self.block_width = _find_largest_divisor(window.horizontal.size, MAX_UNROLLED_TAPS // 2)
        self.block_height = _find_largest_divisor(window.vertical.size, MAX_UNROLLED_TAPS // self.block_width)
        self.result, self.bias = (result, None) if isinstance(taps, Operation) else match_bias(fusion, result)

    def choose_tile_shape(self, target: CpuTarget) -> tuple[int, int]:
        return min(self._iterate_tile_shapes(target.vectors.registers), key=self._estimate_cost)

    def _group_input_rows(self, rows: int) -> list[tuple[tuple[int, ...], dict[int, tuple[int | None, ...]]]]:
        """Returns each group of input rows, with the tap for each of those rows by output row."""
        axis = self.window.vertical
        tops = [row * self.row_spacing * axis.stride for row in range(rows)]
        taps = [{top + tap * axis.dilation: tap for tap in range(self.block_height)} for top in tops]
        input_rows = sorted(set().union(*taps))
        groups = [tuple(input_rows[start : start + self.group]) for start in range(0, len(input_rows), self.group)]
        return [
            (
                group,
                {row: tuple(map(row_taps.get, group)) for row, row_taps in enumerate(taps) if row_taps.keys() & group},
            )
            for group in groups
        ]

    def _get_input_columns(self, columns: int) -> dict[int, list[tuple[int, int]]]:
        """Returns the (output vector, tap) pairs that use each input column."""
        axis, users = self.window.horizontal, dict[int, list[tuple[int, int]]]()
        for column, tap in itertools.product(range(columns), range(self.block_width)):
            left = column * self.pixels * self.column_spacing * axis.stride
            users.setdefault(left + tap * axis.dilation, []).append((column, tap))
        return dict(sorted(users.items()))

    def _iterate_tile_shapes(self, register_count: int) -> Iterator[tuple[int, int]]:
        _, height, width, _ = self.window.shape
        yield 1, 1
        max_rows, max_columns = min(height // self.row_spacing, 4), min(width // self.pixels // self.column_spacing, 8)
        for rows, columns in itertools.product(range(1, max_rows + 1), range(1, max_columns + 1)):
            row_groups = self._group_input_rows(rows)
            live_weights = max(len(taps_by_output) for _, taps_by_output in row_groups) * self.block_width
            products = sum(len(taps_by_output) for _, taps_by_output in row_groups) * self.block_width * columns
            if rows * columns + live_weights + 2 <= register_count and products <= MAX_UNROLLED_PRODUCTS:
                yield rows, columns

    def _estimate_cost(self, shape: tuple[int, int]) -> float:
        rows, columns = shape
        row_groups, inputs = self._group_input_rows(rows), len(self._get_input_columns(columns))
        weights = sum(len(taps_by_output) for _, taps_by_output in row_groups) * self.block_width
        loads = sum(len(group) for group, _ in row_groups) * inputs
        per_tile = weights * columns + (loads + weights) * 0.75 + rows * columns * len(self.fusion.ops) + 8
        tiles = self.window.shape[0] * math.prod(
            loop.trip_count for loop in (self.channel_loop, *self._create_spatial_loops(rows, columns))
        )
        return per_tile * (tiles + CODE_COST)

    def _create_spatial_loops(self, rows: int, columns: int) -> tuple[_InterleavedLoop, _InterleavedLoop]:
        _, height, width, _ = self.window.shape
        return _InterleavedLoop(height, rows, self.row_spacing), _InterleavedLoop(
            width, columns * self.pixels, self.column_spacing
        )

    def emit_kernel(self, kernel: CpuKernel, rows: int, columns: int) -> None:
        self.kernel, self.rows, self.columns, window = kernel, rows, columns, self.window
        batches = window.shape[0]
        tap_count = self.fusion.size * window.vertical.size * window.horizontal.size
        if isinstance(window.taps, Operation):
            kernel.operations = tap_count
        else:
            kernel.multiplies = tap_count
            kernel.multiplies_per_cycle = window.lanes * self.group * kernel.target.vectors.multiplies_per_cycle
            self._pack_weights(window.taps)
        row_loop, column_loop = self._create_spatial_loops(self.rows, self.columns)
        with kernel.emit_task_loop(batches * row_loop.trip_count) as task:
            batch, row_iteration = delinearize_index(task, [batches, row_loop.trip_count])
            with k.loop(column_loop.trip_count) as iteration:
                row, column = row_loop.emit_start(row_iteration), column_loop.emit_start(iteration)
                with k.loop(self.channel_loop.trip_count) as channel_iteration:
                    self._emit_tile(
                        [batch, row, column, self.channel_loop.emit_start(channel_iteration)], channel_iteration
                    )

    def _pack_weights(self, taps: Array) -> None:
        """Packs `taps` as (channel vector, block, slot, lane, group). A slot is one column of a row group's taps."""
        patterns = dict.fromkeys(
            pattern for _, taps_by_output in self._group_input_rows(self.rows) for pattern in taps_by_output.values()
        )
        self.slots = {key: slot for slot, key in enumerate(itertools.product(patterns, range(self.block_width)))}
        vectors, span = self.channel_loop.trip_count, self.channel_loop.span
        starts = np.minimum(np.arange(vectors) * span, self.channels - span)
        lane_taps = taps[:, :, np.add.outer(starts, np.arange(self.lanes) % span)]
        blocks = lane_taps.reshape(
            -1, self.block_height, taps.shape[1] // self.block_width, self.block_width, vectors, self.lanes
        )
        packed = np.zeros((vectors, len(blocks), blocks.shape[2], len(self.slots), self.lanes, self.group), taps.dtype)
        for (pattern, column), slot in self.slots.items():
            for index, row in enumerate(pattern):
                if row is not None:
                    packed[:, :, :, slot, :, index] = blocks[:, row, :, column].transpose(2, 0, 1, 3)
        self.weights, self.packed = self.kernel.add_constant(packed), packed

    def _emit_tile(self, indices: list[Value], channel_iteration: Value) -> None:
        kernel, window, taps = self.kernel, self.window, self.window.taps
        element_strides = [math.prod(window.shape[axis + 1 :]) for axis in range(4)]
        induction_variables = tuple(
            InductionVariable(*fields) for fields in zip(indices, element_strides, window.shape, strict=True)
        )
        pixels, channels = np.divmod(np.arange(self.pixels * self.channel_loop.span), self.channel_loop.span)
        coordinates = list(itertools.product(range(self.rows), range(self.columns)))
        elements = pixels * element_strides[2] + channels
        row_step, column_step = (
            self.row_spacing * element_strides[1],
            self.column_spacing * self.pixels * element_strides[2],
        )
        tiles = [
            Tile(induction_variables, row * row_step + x * column_step + elements, self.lanes) for row, x in coordinates
        ]
        start = elementwise.constant(
            get_combiner_identity(taps) if isinstance(taps, Operation) else 0, self.element, self.lanes
        )
        accumulators = [load_tile(kernel, self.bias, tile) if self.bias else start for tile in tiles]

        _, row_stride, column_stride, channel_stride = window.strides
        input_steps = (
            window.strides[0],
            row_stride * window.vertical.stride,
            column_stride * window.horizontal.stride,
            channel_stride,
        )
        origin = sum(
            (index * input_step for index, input_step in zip(indices, input_steps, strict=True)), k.constant(0)
        )
        pattern = pixels * input_steps[2] + channels * channel_stride
        with (
            k.loop(window.vertical.size // self.block_height, carry=accumulators) as block_row,
            k.loop(window.horizontal.size // self.block_width, carry=accumulators) as block_column,
        ):
            origin += block_row * (self.block_height * window.vertical.dilation * row_stride)
            origin += block_column * (self.block_width * window.horizontal.dilation * column_stride)
            image = kernel.get_pointer(window.image) + origin * window.image.element.size
            accumulate_input = self._create_accumulate_function(channel_iteration, block_row, block_column)
            for group, taps_by_output in self._group_input_rows(self.rows):
                for column, users in self._get_input_columns(self.columns).items():
                    x = self._load_input(
                        image, [(pattern + row * row_stride + column * column_stride).tolist() for row in group]
                    )
                    for (row, row_taps), (output, tap) in itertools.product(taps_by_output.items(), users):
                        slot = row * self.columns + output
                        accumulators[slot] = accumulate_input(accumulators[slot], x, row_taps, tap)
        if isinstance(taps, Operation):
            accumulators = [combine_with_initial(kernel, window.op, taps, total) for total in accumulators]
        emit_epilogue(kernel, self.fusion, self.result, tiles, accumulators)

    def _load_input(self, image: Value, rows: list[list[int]]) -> Value:
        loaded = [load_lanes(self.kernel, self.window.image, [(image, offsets)], self.lanes) for offsets in rows]
        if self.group == 1:
            return loaded[0]
        interleaved = k.interleave(loaded + loaded[-1:] * (self.group - len(loaded)))
        return k.convert(interleaved, I16) if self.group == 2 else interleaved

    def _create_accumulate_function(
        self, channel_iteration: Value, block_row: Value, block_column: Value
    ) -> Callable[..., Value]:
        """Returns a function that adds one input to one accumulator."""
        if isinstance(combiner := self.window.taps, Operation):
            return lambda total, x, *_: elementwise.emit_op(self.kernel, combiner, [total, x])
        per_vector, per_row, per_column, per_slot = self.packed.strides[:4]
        first = self.weights + (channel_iteration * per_vector + block_row * per_row + block_column * per_column)
        type = vector(self.lanes * self.group, get_scalar_type(self.packed.dtype))

        def accumulate_input(total: Value, x: Value, row_taps: tuple[int | None, ...], tap: int) -> Value:
            return multiply_add(total, x, k.load_constant(first + self.slots[row_taps, tap] * per_slot, type))

        return accumulate_input
