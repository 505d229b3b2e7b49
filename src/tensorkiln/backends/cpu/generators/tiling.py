"""The shape of a contraction's register tile, from a cost model of the target."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.generators.packing import Packing
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import Loop
from tensorkiln.codegen.layout import is_divisibility_chain
from tensorkiln.ir.types import Array, Scalar

FMA_LATENCY = 4  # cycles between dependent multiply-adds
LOADS_PER_CYCLE = 2
WEIGHT_CYCLES = 0.25  # the extra cost of loading a vector of weights, which often misses L1
LOOP_CYCLES = 0.5
CODE_COST = 0.003  # per accumulator, as a fraction of the run time: a small tile compiles faster
MIN_CHAIN_LENGTH = 5
MAX_ROWS = 14
MAX_VECTORS = 8
CACHE_LINE_BYTES, L1_SET_COUNT = 64, 64
MAX_ROWS_PER_SET = 7  # of an 8-way L1, which also holds the weights
CONFLICT_FACTOR = 3  # the slowdown of a tile whose rows evict each other


class Tiling(NamedTuple):
    rows: list[Loop]  # their steps define the tile's rows
    vectors: int
    chains: int  # independent accumulator sets along the reduction, if the tile is too small to hide the latency


def get_candidate_widths(packing: Packing, suffix_products: Collection[int]) -> list[int]:
    """Returns the vector counts that cover all columns, or form a divisibility chain with `suffix_products`."""
    all_vectors = -(-packing.columns // packing.width)
    return [
        vectors
        for vectors in range(1, min(all_vectors, MAX_VECTORS) + 1)
        if vectors == all_vectors
        or (packing.fold == 1 and is_divisibility_chain({vectors * packing.width, *suffix_products}))
    ]


def get_tile_rows(loops: Sequence[Loop]) -> Array:
    """Returns the indices of a tile's rows, relative to its first."""
    steps = (np.arange(loop.step) * loop.element_stride for loop in loops)
    return functools.reduce(np.add.outer, steps, np.zeros(1, int)).ravel()


def _has_set_conflict(byte_offsets: Array) -> bool:
    """Rows that are a multiple of 4 KiB apart, as with 1024 float channels, map to one set of the L1 cache."""
    return bool(np.bincount(np.unique(byte_offsets // CACHE_LINE_BYTES) % L1_SET_COUNT).max() > MAX_ROWS_PER_SET)


def choose_tiling(
    target: CpuTarget,
    rows: Sequence[Loop],
    packing: Packing,
    widths: Sequence[int],
    element: Scalar,
    get_byte_offsets: Callable[[Array], Array] | None = None,
) -> Tiling:
    """`widths` are the permitted vector counts. `get_byte_offsets` locates rows in the left operand."""
    vector_unit, all_vectors = target.vectors, -(-packing.columns // packing.width)
    is_fused = target.has_features(target.family.fma) if element.is_float else vector_unit.dot.group == 4
    free_registers = vector_unit.registers - (1 if is_fused else 2)

    def estimate_cycles(height: int, vectors: int) -> float:
        arithmetic = height * vectors / vector_unit.multiplies_per_cycle
        loads = (height + vectors) / LOADS_PER_CYCLE
        return max(arithmetic, loads) + 0.1 * loads + WEIGHT_CYCLES * vectors + LOOP_CYCLES if vectors else 0

    def iterate_candidates() -> Iterator[tuple[float, list[Loop], int]]:
        for stepped in _iterate_row_steps(rows):
            height = math.prod(loop.step for loop in stepped)
            factor = 1
            if height > MAX_ROWS_PER_SET and get_byte_offsets:
                factor = CONFLICT_FACTOR if _has_set_conflict(get_byte_offsets(get_tile_rows(stepped))) else 1
            for vectors in widths:
                if height * vectors + (vectors if height > 1 else 1) <= free_registers:
                    full, remainder = divmod(all_vectors, vectors)
                    cycles_per_iteration = full * estimate_cycles(height, vectors) + estimate_cycles(height, remainder)
                    total = factor * cycles_per_iteration * math.prod(loop.trip_count for loop in stepped)
                    yield total * (1 + CODE_COST * height * vectors), stepped, vectors

    _, stepped, vectors = min(iterate_candidates(), key=lambda candidate: candidate[0])
    accumulator_count = math.prod(loop.step for loop in stepped) * vectors
    chains = min(
        packing.steps_in_run // MIN_CHAIN_LENGTH, FMA_LATENCY * vector_unit.multiplies_per_cycle // accumulator_count
    )
    return Tiling(stepped, vectors, max(1, chains))


def _iterate_row_steps(loops: Sequence[Loop], max_rows: int = MAX_ROWS) -> Iterator[list[Loop]]:
    """Yields candidate steps for the innermost loop, and for the next outer loop if the innermost fits entirely."""
    if not loops:
        yield []
        return
    *outer, inner = loops
    for step in range(1, min(max_rows, inner.extent - 1) + 1):
        yield [*outer, inner._replace(step=step)]
    if inner.extent <= max_rows:
        for outer_loops in _iterate_row_steps(outer, max_rows // inner.extent):
            yield [*outer_loops, inner._replace(step=inner.extent)]
