"""Passes a contraction's accumulators to the ops that are fused after it."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.backends.cpu.fused_ops import emit_epilogue
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.tile import InductionVariable, Tile
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value

PACKED_VECTOR_COUNT = 4  # 32-bit vectors that pack into one vector of bytes
INTERLEAVED_VECTOR_COUNT = 8  # independent vectors that hide the latency of a long dependency chain
MAX_UNROLLED_OPS_LONG_REDUCTION, MAX_UNROLLED_OPS = 3, 10
MIN_LONG_REDUCTION_STEPS = 16  # from this many reduction steps, spilling the accumulators is negligible
AccumulatorRows = Sequence[Sequence[tuple[Tile, Value]]]  # by row


def fold_accumulators(totals: Sequence[Value], fold: int) -> Sequence[Value]:
    """Adds adjacent lanes, two vectors into one, until each group of `fold` lanes is reduced to one lane."""
    lanes = totals[0].lanes
    for _ in range(fold.bit_length() - 1):
        pairs = itertools.zip_longest(totals[::2], totals[1::2], fillvalue=totals[-1])
        halves = ([k.shuffle(x, range(odd, 2 * lanes, 2), y) for odd in (0, 1)] for x, y in pairs)
        totals = tuple(itertools.starmap(operator.add, halves))
    return totals


@dataclass(frozen=True, slots=True)
class Epilogue:
    kernel: CpuKernel
    fusion: Fusion
    result: Value

    def _emit_tiles(self, accumulators: Sequence[tuple[Tile, Value]]) -> None:
        emit_epilogue(
            self.kernel,
            self.fusion,
            self.result,
            [tile for tile, _ in accumulators],
            [total for _, total in accumulators],
        )

    def emit_unrolled(self, rows: AccumulatorRows) -> None:
        """Emits two vectors of columns at a time: they are stored together, and their constants stay in registers."""
        self._emit_tiles(
            [item for start in range(0, len(rows[0]), 2) for row in rows for item in row[start : start + 2]]
        )

    def is_loop_profitable(self, reduction_steps: int) -> bool:
        ops = self.fusion.ops
        return len(ops) > (
            MAX_UNROLLED_OPS_LONG_REDUCTION if reduction_steps >= MIN_LONG_REDUCTION_STEPS else MAX_UNROLLED_OPS
        ) or any(map(elementwise.is_high_latency, ops))

    def emit_looped(self, rows: AccumulatorRows, loop_index: int) -> None:
        """Spills `rows`, which are consecutive along induction variable `loop_index`, and loops over them. This frees
        registers for the epilogue's constants and reduces code size."""
        first, type = [tile for tile, _ in rows[0]], rows[0][0][1].type
        is_narrowed = self.result.scalar.size > min(value.scalar.size for value, _ in self.fusion.outputs)
        step = (
            PACKED_VECTOR_COUNT // math.gcd(PACKED_VECTOR_COUNT, len(first))
            if is_narrowed
            else -(-INTERLEAVED_VECTOR_COUNT // len(first))
        )
        count, size = len(rows) - len(rows) % step, first[0].lanes * self.result.scalar.size
        if count <= step:
            self.emit_unrolled(rows)
            return
        spill_slots = k.stack(count * len(first) * size)
        for index, (_, total) in enumerate(itertools.chain(*rows[:count])):
            k.store(spill_slots + index * size, total)
        self._emit_tiles(list(itertools.chain(*rows[count:])))
        induction_variables = list(first[0].induction_variables)
        start, element_stride, extent = induction_variables[loop_index]
        with k.loop(count, step=step) as row:
            induction_variables[loop_index], pointer = (
                InductionVariable(start + row, element_stride, extent),
                spill_slots + row * (len(first) * size),
            )
            tiles = [
                Tile(tuple(induction_variables), x.elements + row_offset * element_stride, x.lanes)
                for row_offset in range(step)
                for x in first
            ]
            self._emit_tiles([(tile, k.load(pointer + index * size, type)) for index, tile in enumerate(tiles)])

    def emit_folded(self, rows: AccumulatorRows, fold: int) -> None:
        """For accumulators with `fold` lanes per result. A vector of results may then span rows."""
        tiles, unfolded = zip(*itertools.chain(*rows), strict=True)
        totals, lanes = fold_accumulators(unfolded, fold), unfolded[0].lanes
        elements = np.concatenate([tile.elements for tile in tiles])
        parts = np.split(elements, range(lanes, len(elements), lanes))
        self._emit_tiles([(replace(tiles[0], elements=part), total) for part, total in zip(parts, totals, strict=True)])
