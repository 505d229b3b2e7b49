"""Winograd's transforms: a small constant matrix applied along two axes, one vector of channels at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.backends.cpu.fused_ops import emit_epilogue
from tensorkiln.backends.cpu.generators.contraction import is_channel_vectorizable
from tensorkiln.backends.cpu.generators.guards import WinogradGuard
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import InductionVariable, Loop, Tile, delinearize_index, emit_loop, load_tile
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.codegen.layout import Layout, compute_suffix_products
from tensorkiln.codegen.memory import View
from tensorkiln.ir import Operation, Value


@dataclass(frozen=True, slots=True)
class Transform:
    """Operand and result are (tile row, row, tile column, column, channel)."""

    op: Operation
    tiles: View
    lanes: int
    image: View | None = None  # of a tk.guarded_transform

    generator: ClassVar = "transform"

    @staticmethod
    def from_region(target: CpuTarget, region: DispatchRegion) -> Transform:
        op = region.get_root()
        tiles, *image = map(region.get_view, op.operands[:2])
        return Transform(op, tiles, target.get_lane_count(op.result.scalar), *image)

    @property
    def operands(self) -> list[View | None]:
        return [self.tiles, self.image, None] if self.image else [self.tiles]

    @property
    def suffix_products(self) -> frozenset[int]:
        return compute_suffix_products(self.op.result.shape)

    def supports_layout(self, layout: Layout) -> bool:
        return is_channel_vectorizable(layout, self.op.result.shape[-1], self.lanes)

    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        """A tile is always one vector of channels."""
        return {}

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        matrix, x, y = self.op["matrix"], self.op.operands[0], self.op.result
        tile_row_count, _, tile_column_count, _, channels = y.shape
        kernel.operations = x.size * len(matrix)
        with kernel.emit_task_loop(tile_row_count * tile_column_count) as task:
            tile_row, tile_column = delinearize_index(task, [tile_row_count, tile_column_count])
            guard = self.image and WinogradGuard(kernel, self.op, self.image, self.lanes)
            for channel, count in emit_loop(kernel, Loop(channels, 1, self.lanes)):
                sources, targets = (
                    self._create_tile_grid(value.shape, (tile_row, tile_column, channel), count) for value in (x, y)
                )
                # Columns first, so that each is loaded just when it is needed.
                transformed_columns = []
                for column in zip(*sources, strict=True):
                    loaded = [load_tile(kernel, self.tiles, tile) for tile in column]
                    if guard:
                        guard.add_products(loaded)
                    transformed_columns.append(_multiply_matrix(matrix, loaded))
                for row, tiles in zip(zip(*transformed_columns, strict=True), targets, strict=True):
                    results = _multiply_matrix(matrix, row)
                    if guard:
                        guard.add_results(results)
                    emit_epilogue(kernel, fusion, y, tiles, results)
                if guard:
                    guard.update_bounds(count)
            if guard:
                guard.repair_tile(fusion, tile_row, tile_column)

    def _create_tile_grid(self, shape: Sequence[int], indices: Sequence[Value], count: int) -> list[list[Tile]]:
        element_strides = [math.prod(shape[axis + 1 :]) for axis in range(5)]
        induction_variables = tuple(map(InductionVariable, indices, element_strides[::2], shape[::2], strict=True))
        starts = np.add.outer(np.arange(shape[1]) * element_strides[1], np.arange(shape[3]) * element_strides[3])
        return [[Tile(induction_variables, start + np.arange(count), self.lanes) for start in row] for row in starts]


def _multiply_matrix(matrix: Sequence[Sequence[int]], column: Sequence[Value]) -> list[Value]:
    """The rows of `matrix` form pairs that differ in the signs of their odd terms, so both partial sums are shared."""
    results = []
    for row in matrix:
        even, odd = ([(c, x) for c, x in zip(row[first::2], column[first::2], strict=True) if c] for first in (0, 1))
        if not (even and odd):
            results.append(_emit_weighted_sum(even + odd))
        elif odd[-1][0] > 0:
            results.append(_emit_weighted_sum(even) + _emit_weighted_sum(odd))
        else:
            results.append(_emit_weighted_sum(even) - _emit_weighted_sum([(-c, x) for c, x in odd]))
    return results


def _emit_weighted_sum(terms: Sequence[tuple[int, Value]]) -> Value:
    (factor, total), *remaining_terms = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in remaining_terms:
        total = total + x if factor == 1 else total - x if factor == -1 else total + x * factor
    return total
