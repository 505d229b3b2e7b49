"""Reductions by one associative op, with elementwise ops fused before and after."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorkiln.backends.cpu.fused_ops import compute_tile, emit_tile
from tensorkiln.backends.cpu.generators.map import assign_vector_steps
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import InductionVariable, Loop, Tile, create_loops, emit_tile_loops, next_power_of_two
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import Fusion, skip_reshapes
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.codegen.layout import Axis, Layout, compute_suffix_products
from tensorkiln.dialects.kernel import k
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import BOOL, I32, vector
from tensorkiln.transforms.stablehlo.simplify import get_combiner_name

COMBINERS = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
ACCUMULATOR_COUNT = 4  # vectors of partial results, which hide the combiner's latency
MIN_BLOCK_SIZE = 256  # elements per partial sum
MAX_SCALAR_EPILOGUE_OPS = 2  # a longer epilogue is run on a vector of collected results
MAX_SCALAR_RUN_LENGTH = 4  # a reduced innermost axis up to this extent is a loop, and the lanes span a retained axis
InductionVariables = tuple[InductionVariable, ...]
OperandEmitter = Callable[
    [InductionVariables, int], Value
]  # emits the operand, given the induction variables and the tile size


def get_combiner(op: Operation) -> Operation | None:
    """Returns the single op of a reduction's region, or None if this generator does not support it."""
    if get_combiner_name(op) not in COMBINERS or op.operands[1].constant is None:
        return None
    return op.body.terminator.operands[0].op


def get_combiner_identity(combiner: Operation) -> object:
    return hlo.get_identity(combiner.name.removeprefix("stablehlo."), combiner.result.scalar)


def combine_with_initial(kernel: CpuKernel, op: Operation, combiner: Operation, total: Value) -> Value:
    initial = op.operands[1].constant
    if get_splat_value(initial) == get_combiner_identity(combiner):
        return total
    return elementwise.emit_op(kernel, combiner, [total, elementwise.constant(initial, total.scalar, total.lanes)])


@dataclass(frozen=True, slots=True)
class Reduction:
    op: Operation
    combiner: Operation
    prologue: Fusion  # computes the operand

    generator: ClassVar = "reduction"

    @staticmethod
    def from_region(target: CpuTarget, region: DispatchRegion) -> Reduction:
        op = region.get_root()
        combiner = get_combiner(op)
        assert combiner
        return Reduction(op, combiner, region.get_prologue())

    @staticmethod
    def get_operand_suffix_products(op: Operation) -> frozenset[int]:
        """Returns the suffix products at the boundaries between reduced and retained axes."""
        axes = [(extent, axis in op["dimensions"]) for axis, extent in enumerate(op.operands[0].shape) if extent > 1]
        return compute_suffix_products(
            [math.prod(n for n, _ in run) for _, run in itertools.groupby(axes, lambda axis: axis[1])]
        )

    @property
    def operands(self) -> list[Fusion | None]:
        return [self.prologue, None]

    @property
    def suffix_products(self) -> frozenset[int]:
        return compute_suffix_products([loop.extent for loop in self._partition_loops()[0]])

    def supports_layout(self, layout: Layout) -> bool:
        return True

    def _partition_loops(self) -> tuple[list[Loop], list[Loop]]:
        """Returns the parallel loops and the reduction loops over the operand."""
        shape = self.op.operands[0].shape
        spans = [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in self.op["dimensions"]]
        loops = create_loops(self.prologue.suffix_products | self.get_operand_suffix_products(self.op))
        reduced = [loop for loop in loops if any(low <= loop.element_stride < high for low, high in spans)]
        return [loop for loop in loops if loop not in reduced], reduced

    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        """With `across`, each lane holds a separate result; otherwise the lanes are partial sums of one result."""
        retained, reduced = self._partition_loops()
        return {
            "across": bool(retained)
            and (not reduced or reduced[-1].element_stride > 1 or reduced[-1].extent <= MAX_SCALAR_RUN_LENGTH)
        }

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        retained, reduced = self._partition_loops()
        lanes, is_across = kernel.target.get_lane_count(self.op.result.scalar), schedule["across"]
        kernel.operations = self.prologue.size * (1 + len(self.prologue.ops))
        # Where each element of the result starts in the operand.
        starts = Layout(0, tuple(Axis(n, element_stride) for n, element_stride, _ in retained))
        outer = create_loops(fusion.suffix_products)
        if is_across:
            outer = assign_vector_steps(outer, lanes * ACCUMULATOR_COUNT if retained[-1].element_stride == 1 else lanes)
        elif outer and len(fusion.ops) > MAX_SCALAR_EPILOGUE_OPS:
            outer[-1] = outer[-1]._replace(step=min(outer[-1].extent, kernel.target.get_lane_count(I32)))
        for tile in emit_tile_loops(kernel, outer, as_tasks=True):
            induction_variables = [
                InductionVariable(index, int(starts.get_offsets(np.array(element_stride))), n)
                for index, element_stride, n in tile.induction_variables
            ]
            first = Tile(tuple(induction_variables), starts.get_offsets(tile.elements), tile.lanes)
            total = (
                self._reduce_per_lane(kernel, first, reduced)
                if is_across
                else self._collect_horizontal_results(kernel, first, reduced)
            )
            emit_tile(
                kernel, fusion, tile, {self.op.result: combine_with_initial(kernel, self.op, self.combiner, total)}
            )

    def _emit_combiner(self, kernel: CpuKernel, x: Value, y: Value) -> Value:
        return elementwise.emit_op(kernel, self.combiner, [x, y])

    def _emit_operand(self, kernel: CpuKernel, tile: Tile) -> Value:
        return compute_tile(kernel, self.prologue, tile, [skip_reshapes(self.op.operands[0])], {})[0]

    def _emit_identity(self, lanes: int) -> Value:
        return elementwise.constant(get_combiner_identity(self.combiner), self.op.result.scalar, lanes)

    def _reduce_per_lane(self, kernel: CpuKernel, first: Tile, reduced: list[Loop]) -> Value:
        """Reduces with a separate result in each lane."""

        def emit_operand(induction_variables: InductionVariables, _: int) -> Value:
            return self._emit_operand(
                kernel, replace(first, induction_variables=(*first.induction_variables, *induction_variables))
            )

        return self._emit_reduction_loops(kernel, first.lanes, reduced, emit_operand)

    def _emit_reduction_loops(
        self,
        kernel: CpuKernel,
        lanes: int,
        loops: Sequence[Loop],
        emit_operand: OperandEmitter,
        induction_variables: InductionVariables = (),
    ) -> Value:
        """Combines the operand tiles of all iterations. Each loop, and each block of a long loop, has a separate
        accumulator, which limits the accumulated rounding error."""
        (extent, element_stride, step), *inner = loops or [Loop(1, 1)]
        full_extent, block = extent - extent % step, step * max(MIN_BLOCK_SIZE, math.isqrt(extent // step))

        def emit_iteration(index: Value, count: int) -> Value:
            nested_variables = (*induction_variables, InductionVariable(index, element_stride, extent))
            return (
                self._emit_reduction_loops(kernel, lanes, inner, emit_operand, nested_variables)
                if inner
                else emit_operand(nested_variables, count)
            )

        def accumulate_range(start: k.Index, stop: k.Index, step: int, emit_term: Callable[[Value], Value]) -> Value:
            total = [self._emit_identity(lanes)]
            with k.loop(stop, start=start, step=step, carry=total) as index:
                total[0] = self._emit_combiner(kernel, total[0], emit_term(index))
            return total[0]

        def accumulate_block(start: k.Index, stop: k.Index) -> Value:
            return accumulate_range(start, stop, step, lambda index: emit_iteration(index, step))

        totals = [emit_iteration(k.constant(full_extent), extent - full_extent)] if full_extent < extent else []
        if full_extent > 2 * block:
            totals.append(
                accumulate_range(
                    0, full_extent, block, lambda start: accumulate_block(start, k.minimum(start + block, full_extent))
                )
            )
        elif full_extent:
            totals.append(accumulate_block(0, full_extent))
        return functools.reduce(functools.partial(self._emit_combiner, kernel), totals)

    def _collect_horizontal_results(self, kernel: CpuKernel, first: Tile, reduced: list[Loop]) -> Value:
        """Computes the results sequentially and collects them in a vector for the epilogue."""
        if (count := len(first.elements)) == 1:
            return self._reduce_horizontally(kernel, first, reduced)
        element, (*outer, (start, element_stride, extent)) = self.op.result.scalar, first.induction_variables
        collected = k.stack(count * element.size)
        with k.loop(count) as iteration:
            scalar_tile = Tile(
                (*outer, InductionVariable(start + iteration, element_stride, extent)), first.elements[:1], 1
            )
            elementwise.store(
                collected + iteration * element.size, self._reduce_horizontally(kernel, scalar_tile, reduced)
            )
        return elementwise.load(collected, element, first.lanes, count)

    def _reduce_horizontally(self, kernel: CpuKernel, first: Tile, reduced: list[Loop]) -> Value:
        """Reduces with the lanes as partial sums of one result."""
        lanes = kernel.target.get_lane_count(self.op.result.scalar)
        *outer, (extent, element_stride, _) = reduced or [Loop(1, 1)]
        width = min(
            next_power_of_two(extent), lanes * (ACCUMULATOR_COUNT if extent >= 2 * ACCUMULATOR_COUNT * lanes else 1)
        )

        def emit_operand(induction_variables: InductionVariables, count: int) -> Value:
            tile = Tile(
                (*first.induction_variables, *induction_variables),
                first.elements[0] + np.arange(count) * element_stride,
                width,
            )
            is_active = k.constant(np.arange(width) < count, vector(width, BOOL))
            x = self._emit_operand(kernel, tile)
            return k.select(is_active, x, self._emit_identity(width)) if count < width else x

        total = self._emit_reduction_loops(kernel, width, [*outer, Loop(extent, element_stride, width)], emit_operand)
        return k.reduce_lanes(total, functools.partial(self._emit_combiner, kernel))
