"""Kernels with no anchor: elementwise ops, copies and fills."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.cpu.fused_ops import emit_tile
from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.tile import Loop, Tile, create_loops, emit_tile_loops, load_tile, store_tile
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.backend import Schedule
from tensorkiln.codegen.fusion.group import Fusion
from tensorkiln.codegen.layout import Layout
from tensorkiln.dialects.kernel import k

MAX_UNROLLED_OPS = 4  # a loop with at most this many ops is unrolled to amortize its overhead
MIN_UNROLLED_ELEMENTS = 2048  # from this size, a loop with a long dependency chain is unrolled to hide its latency
DEFAULT_BLOCK_SIZE, MAX_BLOCK_SIZE = 4, 16


class Map:
    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        """`lanes` is the size of a tile, and `block` the edge length of a transposed tile."""
        values = (*(op.result for op in fusion.ops), *(value for value, _ in fusion.outputs))
        sizes = [value.scalar.size for value in values]
        lanes = max(1, target.vectors.bytes // max(sizes))
        is_short, has_long_chain = (
            len(fusion.ops) <= MAX_UNROLLED_OPS,
            any(map(elementwise.is_high_latency, fusion.ops)),
        )
        block = min(lanes, MAX_BLOCK_SIZE) if is_short and not has_long_chain else DEFAULT_BLOCK_SIZE
        if lanes > 1 and (
            is_short or min(sizes) < max(sizes) or (has_long_chain and fusion.size >= MIN_UNROLLED_ELEMENTS)
        ):
            lanes *= 2
        return {"lanes": lanes, "block": block}

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        loops = order_loops(fusion.suffix_products, fusion.layouts, schedule["lanes"], schedule["block"])
        for tile in emit_tile_loops(kernel, loops, as_tasks=True):
            emit_tile(kernel, fusion, tile, {})


class Fill:
    def choose_schedule(self, target: CpuTarget, fusion: Fusion) -> Schedule:
        (value,) = fusion.inputs
        return {"lanes": target.get_lane_count(value.scalar)}

    def emit_kernel(self, kernel: CpuKernel, fusion: Fusion, schedule: Schedule) -> None:
        (source,) = fusion.inputs.values()
        scalar = load_tile(kernel, source, Tile.from_elements((), np.zeros(1, np.int64)))
        for _, view in fusion.outputs:
            for tile in emit_tile_loops(
                kernel, order_loops(view.layout.suffix_products, [view.layout], schedule["lanes"])
            ):
                store_tile(kernel, view, tile, k.splat(scalar, tile.lanes))


def get_loop_stride(layout: Layout, loop: Loop) -> int:
    first, second = layout.get_offsets(np.array([0, loop.element_stride]))
    return int(second - first)


def order_loops(
    suffix_products: frozenset[int], layouts: Sequence[Layout], lanes: int, block: int = DEFAULT_BLOCK_SIZE
) -> list[Loop]:
    """Returns loops in the memory order of `layouts[0]`, with steps that fill a vector."""
    loops = sorted(create_loops(suffix_products), key=lambda loop: -abs(get_loop_stride(layouts[0], loop)))
    if not loops:
        return loops
    for layout in layouts[1:]:
        contiguous_loops = [loop for loop in loops[:-1] if get_loop_stride(layout, loop) == 1]
        has_large_stride = abs(get_loop_stride(layout, loops[-1])) > DEFAULT_BLOCK_SIZE
        if contiguous_loops and has_large_stride and lanes > 1 and loops[-1].extent >= DEFAULT_BLOCK_SIZE:
            # A block has contiguous runs in both layouts. The two innermost loops traverse it.
            loops.remove(contiguous_loops[0])
            block_size = block if min(contiguous_loops[0].extent, loops[-1].extent) >= block else DEFAULT_BLOCK_SIZE
            rows = min(contiguous_loops[0].extent, block_size)
            columns = min(loops[-1].extent, max(block_size, lanes // rows))
            return [*loops[:-1], contiguous_loops[0]._replace(step=rows), loops[-1]._replace(step=columns)]
    return assign_vector_steps(loops, lanes)


def assign_vector_steps(loops: Sequence[Loop], lanes: int) -> list[Loop]:
    """Returns `loops` with the inner steps set so that a tile has up to `lanes` elements."""
    stepped = list(loops)
    for index in reversed(range(len(loops))):
        stepped[index] = loops[index]._replace(step=min(lanes, loops[index].extent))
        if (lanes := lanes // loops[index].extent) < 2:
            break
    return stepped
