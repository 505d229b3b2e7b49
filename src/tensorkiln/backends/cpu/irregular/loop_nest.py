"""Loop nests that traverse several dense tensors at once."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen import elementwise
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import Scalar, Shape

MAX_TASK_TRIP_COUNT = 1024  # of an inner loop that stays within one task


class StridedLoop(NamedTuple):
    """A loop that advances each of several offsets by its stride per iteration."""

    extent: int
    strides: tuple[int, ...]


class Tensors(NamedTuple):
    """Dense tensors of one shape, which are read and written together."""

    pointers: Sequence[Value]
    elements: Sequence[Scalar]

    @staticmethod
    def from_values(pointers: Sequence[Value], values: Sequence[Value]) -> Tensors:
        return Tensors(pointers, [value.scalar for value in values])

    def get_lane_count(self, kernel: CpuKernel) -> int:
        return min(kernel.target.get_lane_count(element.arithmetic) for element in self.elements)

    def load(self, offset: k.Index, lanes: int = 1, count: int | None = None) -> list[Value]:
        pairs = zip(self.pointers, self.elements, strict=True)
        return [elementwise.load(pointer + offset * element.size, element, lanes, count) for pointer, element in pairs]

    def store(self, offset: k.Index, values: Sequence[Value], count: int | None = None) -> None:
        for pointer, value in zip(self.pointers, values, strict=True):
            elementwise.store(pointer + offset * value.scalar.size, value, count)


def get_dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_loops(loops: Iterable[StridedLoop]) -> list[StridedLoop]:
    """Returns the minimal loop nest that visits the same offsets in the same order."""
    result: list[StridedLoop] = []
    for loop in loops:
        if result and result[-1].strides == tuple(stride * loop.extent for stride in loop.strides):
            result[-1] = StridedLoop(result[-1].extent * loop.extent, loop.strides)
        elif loop.extent != 1:
            result.append(loop)
    return result


def _advance_offsets(offsets: Sequence[k.Index], loop: StridedLoop, iteration: Value) -> list[Value]:
    return [iteration * stride + offset for offset, stride in zip(offsets, loop.strides, strict=True)]


@contextlib.contextmanager
def emit_loop_nest(
    loops: Iterable[StridedLoop], starts: Sequence[k.Index], carry: list[Value] | None = None
) -> Iterator[list[Value]]:
    """Emits nested loops, and yields the offsets inside them."""
    offsets = [k.index(start) for start in starts]
    with contextlib.ExitStack() as nest:
        for loop in merge_loops(loops):
            offsets = _advance_offsets(offsets, loop, nest.enter_context(k.loop(loop.extent, carry=carry)))
        yield offsets


@contextlib.contextmanager
def emit_parallel_loop_nest(
    kernel: CpuKernel, loops: Iterable[StridedLoop], offset_count: int
) -> Iterator[list[Value]]:
    """Like `emit_loop_nest` from offsets of 0, as the kernel's tasks. A short inner loop stays within a task."""
    outer = merge_loops(loops)
    inner = [outer.pop()] if len(outer) > 1 and outer[-1].extent <= MAX_TASK_TRIP_COUNT else []
    extents = [loop.extent for loop in outer]
    with kernel.emit_task_loop(math.prod(extents)) as task:
        offsets: Sequence[k.Index] = [0] * offset_count
        for depth, (loop, period) in enumerate(zip(outer, get_dense_strides(extents), strict=True)):
            offsets = _advance_offsets(offsets, loop, task / period % loop.extent if depth else task / period)
        with emit_loop_nest(inner, offsets) as inner_offsets:
            yield inner_offsets


def emit_vector_loop(extent: int, lanes: int) -> Iterator[tuple[k.Index, int, int | None]]:
    """Covers `extent` elements. The caller's `for` body is emitted in a loop over full vectors, then for the remainder.

    Yields (position, lane count, active lane count or None if all are active).
    """
    full_extent = extent - extent % lanes
    if full_extent:
        with k.loop(full_extent, step=lanes) as position:
            yield position, lanes, None
    if remainder := extent - full_extent:
        yield full_extent, 1 << (remainder - 1).bit_length(), remainder
