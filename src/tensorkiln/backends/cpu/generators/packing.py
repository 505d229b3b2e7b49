"""The mapping of a contraction's reduction dimension and columns to vector lanes, and the packing of its weights."""

import math
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.ir.types import Array

FOLDING_STEPS = 1.2  # the cost of the horizontal sum of a folded vector, in multiply-adds


def choose_fold(target: CpuTarget, lanes: int, columns: int, run_length: int, step_count: int) -> int:
    """Returns the number of reduction steps per vector that fills the lanes which `columns` leaves unused.

    Of the `step_count` steps, each `run_length` are contiguous. Folding costs a horizontal sum after the loop.
    """
    fold = lanes // math.gcd(lanes, columns)
    vectors, unused_fraction = columns * fold // lanes, -columns % lanes / lanes
    is_supported = run_length % fold == 0 and vectors <= target.vectors.registers // 5
    return fold if is_supported and step_count * unused_fraction > FOLDING_STEPS * vectors else 1


@dataclass(frozen=True, slots=True)
class Packing:
    columns: int
    run_count: int  # contiguous runs in the reduction dimension
    run_length: int  # products per run
    products: int  # accumulated by one lane per instruction
    lanes: int
    fold: int = 1  # lanes for each column

    @property
    def width(self) -> int:
        """The number of columns per vector."""
        return self.lanes // self.fold

    @property
    def group(self) -> int:
        """The number of products per column in one reduction step."""
        return self.products * self.fold

    @property
    def steps_in_run(self) -> int:
        return -(-self.run_length // self.group)

    @property
    def steps(self) -> int:
        return self.run_count * self.steps_in_run

    def get_packed_size(self, columns: int) -> int:
        """Returns the element count of the packed weights for `columns` columns."""
        return (columns + -columns % self.width) * self.steps * self.group

    def pack_weights(self, weights: Array, vectors: int) -> Array:
        """Returns `weights` zero-padded as (batch, panel, step, column, group), which a tile reads sequentially."""
        batches, panel_width = len(weights), vectors * self.width
        runs = weights.reshape(batches, self.run_count, self.run_length, self.columns)
        if any(padding := (-self.run_length % self.group, -self.columns % self.width)):
            runs = np.pad(runs, ((0, 0), (0, 0), (0, padding[0]), (0, padding[1])))
        steps = runs.reshape(batches, self.steps, self.group, -1).swapaxes(2, 3)
        packed = np.empty((batches, self.get_packed_size(self.columns)), weights.dtype)
        for start in range(0, self.columns, panel_width):
            panel, first = steps[:, :, start : start + panel_width], self.get_packed_size(start)
            packed[:, first : first + panel[0].size].reshape(panel.shape, copy=False)[...] = panel
        return packed
