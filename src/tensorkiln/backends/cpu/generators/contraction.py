"""Matrix products and convolutions, as one register-tiled kernel.

A convolution's left operand is a view with overlapping windows, so both compute

    result[row, column] = sum over k of lhs[row, k] * rhs[row's batch, k, column]

where the rows and the reduction dimension k may each span several axes. A tile holds rows by vectors of columns in
registers.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tensorkiln.backends.cpu.fused_ops import match_bias
from tensorkiln.backends.cpu.generators.epilogue import AccumulatorRows, Epilogue, fold_accumulators
from tensorkiln.backends.cpu.generators.guards import NonFiniteGuard, multiply_add_sparse
from tensorkiln.backends.cpu.generators.packing import Packing, choose_fold
from tensorkiln.backends.cpu.generators.tiling import (
    CACHE_LINE_BYTES,
    Tiling,
    choose_tiling,
    get_candidate_widths,
    get_tile_rows,
)
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import (
    InductionVariable,
    Loop,
    Tile,
    create_loops,
    delinearize_index,
    emit_loop,
    emit_offset,
    load_tile,
    next_power_of_two,
)
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.codegen.layout import Axis, Layout, join_axis_groups
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.kernel import k
from tensorkiln.dialects.stablehlo.shapes import get_window_axes
from tensorkiln.ir import Operation, Value, compact_array
from tensorkiln.ir.types import I8, I16, I32, Array, Scalar, get_scalar_type, vector
from tensorkiln.transforms.stablehlo.axes import DOTS

MAX_MEMORY_BOUND_ROWS = 2  # up to this row count, weights are reused so little that the kernel is memory-bound
MAX_UNROLLED_STEPS = 4  # reduction loops up to this trip count are fully unrolled
DEFAULT_ROW_COUNT = 240
MIN_PREFETCH_BYTES = 16 << 10  # of weights
MIN_VECTOR_BYTES = 16


def get_group_size(element: Scalar, result: Scalar) -> int:
    """Returns the number of products that one lane accumulates per instruction."""
    return result.size // element.size


def multiply_add(total: Value, x: Value, y: Value) -> Value:
    if x.lanes > total.lanes:
        return k.dot(total, x, y)
    return k.fma(x, y, total) if total.scalar.is_float else total + x * y


def is_channel_vectorizable(layout: Layout, channels: int, lanes: int) -> bool:
    """Whether each full vector of channels is a single memory access in `layout`."""
    if any(product % lanes and lanes % product for product in layout.suffix_products if product < channels):
        return False
    return channels == 1 or not layout.axes or (layout.axes[-1].stride in (0, 1) and not layout.axes[-1].table)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A non-constant right operand. Its column stride is the group size."""

    view: View
    reduction_stride: int  # between consecutive groups along the reduction dimension


class PrefetchStream(NamedTuple):
    """The addresses that a tile prefetches: `step` bytes per reduction step, from `start`."""

    start: Value
    step: int


def get_reduction_axes(op: Operation, lhs: View) -> tuple[Axis, ...] | None:
    """Returns the axes of `lhs` that are reduced, or None if its layout does not separate them from the rows."""
    x, rhs = op.operands
    if op.name in DOTS:
        groups = lhs.layout.group_axes(x.shape)
        return None if groups is None or any(axis.table for axis in lhs.layout.axes) else tuple(groups[2])
    if (strides := lhs.layout.get_strides(x.shape)) is None:
        return None
    taps = [
        Axis(axis.size, axis.dilation * stride) for axis, stride in zip(get_window_axes(op), strides[1:], strict=False)
    ]
    merged = Layout.from_axes([*taps, Axis(rhs.shape[-2], 1)]).axes
    is_grouped = get_group_size(x.scalar, op.result.scalar) > 1
    return (*merged, Axis(1, 1)) if is_grouped and merged and merged[-1].stride != 1 else merged


@dataclass(frozen=True, slots=True)
class Contraction:
    """A dot is (batch, row, k) by (batch, k, column). A convolution has channels last, and no padding."""

    op: Operation
    lhs: View
    rows: Layout  # of lhs
    reduction_axes: tuple[Axis, ...]  # of lhs; the last is contiguous where products are grouped
    rhs: Matrix | None  # None for constant weights
    batches: Layout  # over the rows: the offset in a Matrix, or the batch in constant weights
    columns: int
    lanes: int

    generator: ClassVar = "contraction"

    @staticmethod
    def from_region(target: CpuTarget, region: DispatchRegion) -> Contraction:
        op = region.get_root()
        lhs, rhs = op.operands
        is_constant = rhs.constant is not None
        return Contraction.from_op(target, op, region.get_view(lhs), None if is_constant else region.get_view(rhs))

    @staticmethod
    def from_op(target: CpuTarget, op: Operation, lhs: View, rhs: View | None) -> Contraction:
        rows, matrix, batches, columns = (_analyze_dot if op.name in DOTS else _analyze_convolution)(op, lhs, rhs)
        reduction_axes, element = get_reduction_axes(op, lhs), op.result.scalar
        assert reduction_axes is not None
        lanes = min(target.get_lane_count(element), max(next_power_of_two(columns), MIN_VECTOR_BYTES // element.size))
        return Contraction(op, lhs, rows, reduction_axes, matrix, batches, columns, lanes)

    @property
    def operands(self) -> list[View | None]:
        return [self.lhs, self.rhs.view if self.rhs else None]

    @property
    def suffix_products(self) -> frozenset[int]:
        return frozenset(
            {1, *(product * self.columns for product in self.rows.suffix_products | self.batches.suffix_products)}
        )

    def get_weights(self) -> Array:
        """Returns constant weights as (batch, k, column)."""
        weights = self.op.operands[1].constant
        assert weights is not None
        if self.op.name in DOTS:
            return weights[:1] if len(compact_array(weights)) == 1 else weights
        return np.swapaxes(weights.reshape(-1, self.op["feature_group_count"], self.columns), 0, 1)

    def supports_layout(self, layout: Layout) -> bool:
        return is_channel_vectorizable(layout, self.columns, self.lanes)

    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        """A tile has `rows` (a step for each row loop) by `vectors` accumulators, in `chains` independent sets.
        `fold` reduction steps share a vector."""
        return _Generator(self, target, fusion).choose_schedule()

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        _Generator(self, kernel.target, fusion).emit_kernel(kernel, schedule)


def _analyze_dot(op: Operation, lhs: View, rhs: View | None) -> tuple[Layout, Matrix | None, Layout, int]:
    (x, y), columns = op.operands, op.result.shape[2]
    batch_count, row_count, reduction_size = x.shape
    groups, matrix = lhs.layout.group_axes(x.shape), None
    assert groups is not None
    if rhs is None:
        assert y.constant is not None
        batch_stride = int(len(compact_array(y.constant)) > 1)
    elif (group := get_group_size(y.scalar, op.result.scalar)) == 1:
        batch_stride, reduction_stride, _ = rhs.layout.get_strides(y.shape) or ()
        matrix = Matrix(rhs, reduction_stride)
    else:
        batch_stride, matrix = reduction_size * columns, Matrix(rhs, columns * group)
    return (
        join_axis_groups(groups[:2]),
        matrix,
        Layout.from_axes([Axis(batch_count, batch_stride), Axis(row_count, 0)]),
        columns,
    )


def _analyze_convolution(op: Operation, lhs: View, rhs: View | None) -> tuple[Layout, Matrix | None, Layout, int]:
    (x, kernel), group_count = op.operands, op["feature_group_count"]
    batch_stride, *strides = lhs.layout.get_strides(x.shape) or ()
    columns = kernel.shape[-1] // group_count
    positions = [
        Axis(axis.output_size, axis.stride * step) for axis, step in zip(get_window_axes(op), strides, strict=False)
    ]
    rows = Layout.from_axes([Axis(x.shape[0], batch_stride), *positions, Axis(group_count, kernel.shape[-2])])
    batches = Layout.from_axes([Axis(rows.size // group_count, 0), Axis(group_count, columns if rhs else 1)])
    return rows, Matrix(rhs, group_count * columns) if rhs else None, batches, columns


def _emit_row_indices(loops: list[Loop], iteration: Value) -> list[InductionVariable]:
    indices = delinearize_index(iteration, [loop.trip_count for loop in loops])
    return [
        InductionVariable(loop.emit_start(index), loop.element_stride, loop.extent)
        for loop, index in zip(loops, indices, strict=True)
    ]


def _narrow_weights(weights: Array) -> Array:
    is_bytes = weights.dtype == np.int16 and np.array_equal(narrow := weights.astype(np.int8), weights)
    return narrow if is_bytes else weights


class _Generator:
    def __init__(self, contraction: Contraction, target: CpuTarget, fusion: Fusion) -> None:
        self.contraction, self.target, self.fusion = contraction, target, fusion
        self.element, columns = contraction.op.result.scalar, contraction.columns
        *self.outer_reduction_axes, self.inner_reduction_axis = contraction.reduction_axes or [Axis(1, 1)]
        loops = create_loops({product // columns for product in fusion.suffix_products if product >= columns})
        # The rows of a tile share their weights.
        self.batch_loops = [loop for loop in loops if contraction.batches.get_offsets(np.array(loop.element_stride))]
        self.row_loops = [loop for loop in loops if loop not in self.batch_loops]
        self.is_memory_bound = math.prod(loop.extent for loop in self.row_loops) <= MAX_MEMORY_BOUND_ROWS
        self.add_product: Callable[[Value, Value, Value], Value] = multiply_add
        self.guard: NonFiniteGuard | None = None

    def _create_packing(self, fold: int) -> Packing:
        contraction, run_count = self.contraction, math.prod(axis.extent for axis in self.outer_reduction_axes)
        lanes = self.target.get_lane_count(self.element) if fold > 1 else contraction.lanes
        products = get_group_size(contraction.lhs.element, self.element)
        return Packing(contraction.columns, run_count, self.inner_reduction_axis.extent, products, lanes, fold)

    def _get_byte_offsets(self, rows: Array) -> Array:
        return self.contraction.rows.get_offsets(rows) * self.contraction.lhs.element.size

    def choose_schedule(self) -> Schedule:
        contraction, target, packing = self.contraction, self.target, self._create_packing(1)
        if (
            contraction.rhs is None
            and self.inner_reduction_axis.stride == 1
            and packing.run_length % packing.products == 0
        ):
            fold = choose_fold(
                target, target.get_lane_count(self.element), contraction.columns, packing.steps_in_run, packing.steps
            )
            packing = self._create_packing(fold)
        widths = get_candidate_widths(
            packing, [product for product in self.fusion.suffix_products if product < packing.columns]
        )
        if contraction.op.name in DOTS and not (self.is_memory_bound or self.batch_loops):
            # Independent of the row count, so that all batch sizes and sequence lengths share the packed weights.
            widths = [choose_tiling(target, [Loop(DEFAULT_ROW_COUNT, 1)], packing, widths, self.element).vectors]
        tiling = choose_tiling(target, self.row_loops, packing, widths, self.element, self._get_byte_offsets)
        rows = tuple(loop.step for loop in tiling.rows)
        return {"rows": rows, "vectors": tiling.vectors, "chains": tiling.chains, "fold": packing.fold}

    def emit_kernel(self, kernel: CpuKernel, schedule: Schedule) -> None:
        self.kernel, contraction = kernel, self.contraction
        self.packing = packing = self._create_packing(schedule["fold"])
        rows = [loop._replace(step=step) for loop, step in zip(self.row_loops, schedule["rows"], strict=True)]
        self.tiling = tiling = Tiling(rows, schedule["vectors"], schedule["chains"])
        result = contraction.op.result
        self.result, self.bias = match_bias(self.fusion, result) if packing.fold == 1 else (result, None)
        kernel.multiplies = self.fusion.size * packing.run_count * packing.run_length
        kernel.multiplies_per_cycle = packing.lanes * packing.products * kernel.target.vectors.multiplies_per_cycle
        if contraction.rhs:
            self.weights, self.weight_element = kernel.get_pointer(contraction.rhs.view), contraction.rhs.view.element
        else:
            weights = contraction.get_weights()
            packed = packing.pack_weights(_narrow_weights(weights) if self.is_memory_bound else weights, tiling.vectors)
            self.weights, self.weight_element = kernel.add_constant(packed), get_scalar_type(packed.dtype)
        if contraction.op.name != "tk.sparse_convolution":
            self._emit_tiles()
            return
        self.guard = guard = NonFiniteGuard(vector(packing.lanes, self.element))
        self._emit_tiles()
        with k.emit_if(guard.has_non_finite(), is_rare=True):
            self.guard, self.add_product = None, multiply_add_sparse
            self._emit_tiles()

    def _emit_tiles(self) -> None:
        kernel, packing, tiling = self.kernel, self.packing, self.tiling
        panels, row_loops = Loop(packing.columns, 1, tiling.vectors * packing.width), [*self.batch_loops, *tiling.rows]
        row_trip_count = math.prod(loop.trip_count for loop in row_loops)
        total_bytes, panel_bytes = (
            packing.get_packed_size(columns) * self.weight_element.size for columns in (panels.extent, panels.step)
        )
        if (
            panels.trip_count > 1
            and (total_bytes > kernel.target.l2_bytes // 4 or row_trip_count == 1)
            and not self.batch_loops
        ):
            for column, count in emit_loop(kernel, panels, as_tasks=True):
                with k.loop(row_trip_count) as iteration:
                    prefetch = self._create_prefetch_stream(
                        panel_bytes, column / panels.step, row_trip_count, iteration
                    )
                    self._emit_tile(_emit_row_indices(row_loops, iteration), column, count, prefetch)
        else:
            tiles_per_batch = math.prod(loop.trip_count for loop in tiling.rows)
            with kernel.emit_task_loop(row_trip_count) as iteration:
                induction_variables = _emit_row_indices(row_loops, iteration)
                batch, index_in_batch = delinearize_index(
                    iteration, [row_trip_count // tiles_per_batch, tiles_per_batch]
                )
                for column, count in emit_loop(kernel, panels):
                    tile = index_in_batch * panels.trip_count + column / panels.step
                    self._emit_tile(
                        induction_variables,
                        column,
                        count,
                        self._create_prefetch_stream(total_bytes, batch, tiles_per_batch * panels.trip_count, tile),
                    )

    def _create_prefetch_stream(self, size: int, block: Value, tile_count: int, tile: Value) -> PrefetchStream | None:
        """The `tile_count` tiles that use one block of weights each prefetch a part of the next block. Weights are
        stored in order of use, so the last block is followed by the next kernel's first."""
        if self.contraction.rhs or size < MIN_PREFETCH_BYTES or self.is_memory_bound:
            return None
        step = min(
            -(-size // (tile_count * self.packing.steps)), self.tiling.vectors * self.kernel.target.vectors.bytes
        )
        return PrefetchStream(self.weights + (block + 1) * size + tile * (step * self.packing.steps), step)

    def _emit_tile(
        self, induction_variables: list[InductionVariable], column: Value, count: int, prefetch: PrefetchStream | None
    ) -> None:
        kernel, columns, lanes, width = self.kernel, self.packing.columns, self.packing.lanes, self.packing.width
        rows = get_tile_rows(self.tiling.rows)
        tile_variables = [
            InductionVariable(index, element_stride * columns, extent)
            for index, element_stride, extent in induction_variables
        ]
        if (first := k.get_splat_value(column)) is None:
            tile_variables.append(InductionVariable(column, 1, columns))
        vectors = [(first or 0) + np.arange(start, min(count, start + width)) for start in range(0, count, width)]
        tiles = [Tile(tuple(tile_variables), row * columns + elements, lanes) for elements in vectors for row in rows]
        zero = k.constant(0, vector(lanes, self.element))
        accumulators = [load_tile(kernel, self.bias, tile) if self.bias else zero for tile in tiles]
        accumulators += [zero] * (len(tiles) * (self.tiling.chains - 1))
        self._emit_accumulation(
            accumulators, induction_variables, rows, column, [len(elements) for elements in vectors], prefetch
        )
        totals = [
            (tile, functools.reduce(operator.add, accumulators[index :: len(tiles)]))
            for index, tile in enumerate(tiles)
        ]
        self._emit_epilogue([totals[row :: len(rows)] for row in range(len(rows))])

    def _emit_epilogue(self, rows: AccumulatorRows) -> None:
        epilogue = Epilogue(self.kernel, self.fusion, self.result)
        tiled_loops = [(index, loop.step) for index, loop in enumerate(self.tiling.rows) if loop.step > 1]
        if self.guard:
            # A non-finite input propagates to every column of its row. Folded accumulators are fewer, and the epilogue
            # reuses them.
            probes = [total for row in rows for _, total in (row if self.packing.fold > 1 else row[:1])]
            self.guard.add_accumulators(fold_accumulators(probes, self.packing.fold))
        if self.packing.fold > 1:
            epilogue.emit_folded(rows, self.packing.fold)
        elif tiled_loops and epilogue.is_loop_profitable(self.packing.steps):
            (loop_index, count), inner = tiled_loops[0], len(rows) // tiled_loops[0][1]
            merged = [
                [item for row in rows[iteration * inner : (iteration + 1) * inner] for item in row]
                for iteration in range(count)
            ]
            epilogue.emit_looped(merged, len(self.batch_loops) + loop_index)
        else:
            epilogue.emit_unrolled(rows)

    def _emit_accumulation(
        self,
        accumulators: list[Value],
        induction_variables: list[InductionVariable],
        rows: Array,
        column: Value,
        counts: list[int],
        prefetch: PrefetchStream | None,
    ) -> None:
        kernel, contraction, packing, size = self.kernel, self.contraction, self.packing, self.weight_element.size
        lhs = (
            kernel.get_pointer(contraction.lhs)
            + emit_offset(kernel, contraction.rows, induction_variables) * contraction.lhs.element.size
        )
        row_offsets = self._get_byte_offsets(rows).tolist()
        batch, vector_bytes = (
            emit_offset(kernel, contraction.batches, induction_variables),
            packing.width * packing.group * size,
        )
        if contraction.rhs:
            first, step = batch + column * packing.group, contraction.rhs.reduction_stride * size
        else:
            first = batch * packing.get_packed_size(packing.columns) + column * (packing.steps * packing.group)
            step, counts = len(counts) * vector_bytes, [packing.width] * len(counts)
        for chain, left, right in self._emit_reduction_loops(
            accumulators, lhs, self.weights + first * size, step, prefetch
        ):
            weights = [self._load_weights(right + index * vector_bytes, count) for index, count in enumerate(counts)]
            for row, offset in enumerate(row_offsets):
                x = self._load_broadcast(left + offset)
                for index, weight in enumerate(weights):
                    slot = (chain * len(weights) + index) * len(row_offsets) + row
                    accumulators[slot] = self.add_product(accumulators[slot], x, weight)

    def _emit_reduction_loops(
        self, accumulators: list[Value], lhs: Value, rhs: Value, step: int, prefetch: PrefetchStream | None
    ) -> Iterator[tuple[int, Value, Value]]:
        """Emits the reduction loops. Yields (accumulator chain, lhs pointer, rhs pointer) for each unrolled step."""
        size, chains = self.contraction.lhs.element.size, self.tiling.chains
        extent, stride = self.packing.steps_in_run, self.inner_reduction_axis.stride * self.packing.group
        unroll_factor = extent if extent <= MAX_UNROLLED_STEPS else chains
        with contextlib.ExitStack() as nest:
            inner_step_count, step_index = self.packing.steps, k.constant(0)
            for axis in self.outer_reduction_axes:
                index, inner_step_count = (
                    nest.enter_context(k.loop(axis.extent, carry=accumulators)),
                    inner_step_count // axis.extent,
                )
                lhs, step_index = lhs + index * (axis.stride * size), step_index + index * inner_step_count
            rhs, prefetch_pointer = (
                rhs + step_index * step,
                prefetch.start + step_index * prefetch.step if prefetch else rhs,
            )
            full = extent - extent % unroll_factor
            with k.loop(full, step=unroll_factor, carry=accumulators) as index:
                if prefetch:
                    for line in range(0, prefetch.step * unroll_factor, CACHE_LINE_BYTES):
                        k.prefetch(prefetch_pointer + index * prefetch.step + line)
                left, right = lhs + index * (stride * size), rhs + index * step
                for iteration in range(unroll_factor):
                    yield iteration % chains, left + iteration * stride * size, right + iteration * step
            for iteration in range(full, extent):
                yield iteration % chains, lhs + iteration * stride * size, rhs + iteration * step

    def _load_weights(self, pointer: Value, count: int) -> Value:
        group = self.packing.group
        loaded = k.load(pointer, vector(self.packing.width * group, self.weight_element), count * group)
        return k.convert(loaded, I16) if self.weight_element is I8 and self.contraction.lhs.element is I16 else loaded

    def _load_broadcast(self, pointer: Value) -> Value:
        element, packing = self.contraction.lhs.element, self.packing
        if packing.fold > 1:
            words = k.bitcast(k.load(pointer, vector(packing.group, element)), self.element)
            return k.bitcast(k.shuffle(words, (lane % packing.fold for lane in range(packing.lanes))), element)
        scalar = k.load_unaligned(pointer, I32) if packing.group > 1 else k.load(pointer, element)
        return k.bitcast(k.splat(scalar, packing.lanes), element)
