"""Tiles: the elements that one loop iteration holds in a vector, and their loads and stores in any layout."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.layout import Axis, Layout
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value, get_splat_value
from tensorkiln.ir.types import I64, U32, Array


class InductionVariable(NamedTuple):
    """A loop index below `extent`. Each increment advances `element_stride` elements in row-major order."""

    value: Value
    element_stride: int
    extent: int


@dataclass(frozen=True, slots=True)
class Tile:
    """`elements` are row-major offsets from the position that `induction_variables` select.

    Adding an offset to that position never carries across a suffix product.
    """

    induction_variables: tuple[InductionVariable, ...]
    elements: Array
    lanes: int

    @staticmethod
    def from_elements(induction_variables: Sequence[InductionVariable], elements: Array) -> Tile:
        return Tile(tuple(induction_variables), elements, next_power_of_two(len(elements)))


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def delinearize_index(linear_index: Value, trip_counts: Sequence[int]) -> list[Value]:
    """Returns the index of each loop in a nest with `trip_counts`, given the row-major `linear_index`."""
    return [
        _extract_index(linear_index, math.prod(trip_counts[index + 1 :]), n, math.prod(trip_counts))
        for index, n in enumerate(trip_counts)
    ]


def _extract_index(index: Value, stride: int, extent: int, bound: int) -> Value:
    """Returns `index / stride % extent`, for an index below `bound`."""
    if (number := k.get_splat_value(index)) is not None or extent == 1:
        return k.constant((number or 0) // stride % extent)
    if stride == 1 and extent >= bound:
        return index
    narrow = k.convert(index, U32) if bound < 1 << 32 else index
    return k.index(narrow / stride % extent if stride * extent < bound else narrow / stride)


def emit_offset(
    kernel: CpuKernel, layout: Layout, induction_variables: Sequence[InductionVariable], first: int = 0
) -> Value:
    """Returns the element offset of `induction_variables`. Along axes with a table, it includes element `first`."""
    offset, inner_size = k.constant(0), 1
    for axis in reversed(layout.axes):
        coordinate = k.constant(0)
        for index, element_stride, extent in induction_variables if axis.stride or axis.table else ():
            low, high = max(inner_size, element_stride), min(inner_size * axis.extent, element_stride * extent)
            if low < high:
                coordinate += _extract_index(index, low // element_stride, high // low, extent) * (low // inner_size)
        if axis.table:
            coordinate += first // inner_size % axis.extent
            offset += k.index(k.gather(kernel.get_table(np.array(axis.table, np.int64)), coordinate, I64))
        else:
            offset += coordinate * axis.stride
        inner_size *= axis.extent
    return offset


def load_tile(kernel: CpuKernel, view: View, tile: Tile) -> Value:
    element, layout = view.element, view.layout
    if (array := view.buffer.array) is not None and array.dtype == element.dtype and get_splat_value(array) is not None:
        return elementwise.constant(array.flat[0], element, tile.lanes)
    segments = []
    for elements in _split_at_table_axes(layout, tile.elements):
        pointer = (
            kernel.get_pointer(view)
            + emit_offset(kernel, layout, tile.induction_variables, int(elements[0])) * element.size
        )
        offsets = Layout(0, tuple(Axis(axis.extent, axis.stride) for axis in layout.axes)).get_offsets(elements)
        segments.append((pointer, offsets.tolist()))
    return load_lanes(kernel, view, segments, tile.lanes)


def _split_at_table_axes(layout: Layout, elements: Array) -> list[Array]:
    if not any(axis.table for axis in layout.axes):
        return [elements]
    numbering = [Axis(axis.extent, index + 1 if axis.table else 0) for index, axis in enumerate(layout.axes)]
    changes = np.zeros(len(elements) - 1, bool)
    for table_axis in numbering:
        isolated = Layout(0, tuple(axis if axis is table_axis else Axis(axis.extent, 0) for axis in numbering))
        changes |= np.diff(isolated.get_offsets(elements)) != 0
    return np.split(elements, np.flatnonzero(changes) + 1)


def load_lanes(kernel: CpuKernel, view: View, segments: Sequence[tuple[Value, Sequence[int]]], lanes: int) -> Value:
    """Loads the elements at the (pointer, offsets) in `segments` with vector loads that span them and one shuffle."""
    element, is_constant = view.element, view.buffer.array is not None
    max_width = max(lanes, native := kernel.target.get_lane_count(element))
    windows: list[tuple[Value, int, int]] = []
    sources: list[tuple[int, int]] = []  # for each lane, its window and its index in that window
    for pointer, offsets in segments:
        locations, start = {}, None
        for offset in sorted(set(offsets)):
            if (
                start is None
                or offset - start >= max_width
                or (offset - start >= native and offset - 1 not in locations)
            ):
                start = offset
                windows.append((pointer, start, 0))
            windows[-1] = pointer, start, offset - start + 1
            locations[offset] = len(windows) - 1, offset - start
        sources += [locations[offset] for offset in offsets]
    width = next_power_of_two(max(count for *_, count in windows))
    loaded = [
        elementwise.load(pointer + start * element.size, element, width, n, is_constant)
        for pointer, start, n in windows
    ]
    mask = [window * width + index for window, index in sources]
    if len(windows) == 1 and (width == 1 or mask == list(range(windows[0][2]))) and width in (1, lanes):
        return k.splat(loaded[0], lanes)
    if len(loaded) == width > 4 and mask == np.arange(lanes).reshape(width, -1).T.ravel().tolist():
        return k.concatenate(_transpose_vectors(loaded))
    return k.shuffle(k.concatenate(loaded), mask + mask[-1:] * (lanes - len(mask)))


def _transpose_vectors(rows: list[Value]) -> list[Value]:
    """Each round of interleaving moves one bit of an element's row number into its column number."""
    half = len(rows) // 2
    masks = [
        [lane + source_offset for lane in range(start, start + half) for source_offset in (0, 2 * half)]
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            k.shuffle(upper, lanes, lower) for upper, lower in zip(rows, rows[half:], strict=False) for lanes in masks
        ]
    return rows


def store_tile(kernel: CpuKernel, view: View, tile: Tile, value: Value) -> None:
    pointer = kernel.get_pointer(view) + emit_offset(kernel, view.layout, tile.induction_variables) * view.element.size
    offsets = view.layout.get_offsets(tile.elements)
    order = np.argsort(offsets)
    for run in np.split(order, np.flatnonzero(np.diff(offsets[order]) != 1) + 1):
        lanes, width = run.tolist(), next_power_of_two(len(run))
        is_in_order = width == value.lanes and lanes == list(range(len(lanes)))
        segment = value if is_in_order else k.shuffle(value, lanes + [-1] * (width - len(lanes)))
        elementwise.store(pointer + int(offsets[run[0]]) * view.element.size, segment, len(lanes))


class Loop(NamedTuple):
    """Iterates over `extent` positions, `step` at a time. Consecutive positions are `element_stride` apart."""

    extent: int
    element_stride: int
    step: int = 1

    @property
    def trip_count(self) -> int:
        return -(-self.extent // self.step)

    def emit_start(self, iteration: Value) -> Value:
        """Returns `iteration * step`, clamped to `extent - step`: a partial last tile overlaps the previous one."""
        return (
            k.minimum(iteration * self.step, self.extent - self.step)
            if self.extent % self.step
            else iteration * self.step
        )


def create_loops(suffix_products: Sequence[int] | frozenset[int] | set[int]) -> list[Loop]:
    """Returns one loop per pair of adjacent `suffix_products`, outermost first."""
    return [Loop(outer // inner, inner) for outer, inner in itertools.pairwise(sorted(suffix_products, reverse=True))]


def emit_loop(kernel: CpuKernel, loop: Loop, as_tasks: bool = False) -> Iterator[tuple[Value, int]]:
    """Emits `loop`. Yields (position, count) in its body, and again for a partial last iteration."""
    full, remainder = divmod(loop.extent, loop.step)
    tail = k.constant(full * loop.step), remainder
    if as_tasks and kernel.has_tasks and loop.trip_count > 1:
        kernel.task_count = loop.trip_count
        with k.loop(k.minimum(kernel.last, full) if remainder else kernel.last, start=kernel.first) as task:
            yield task * loop.step, loop.step
        if remainder:
            with k.emit_if(kernel.last > full):
                yield tail
        return
    if full:
        with k.loop(full * loop.step, step=loop.step) as index:
            yield index, loop.step
    if remainder:
        yield tail


def emit_tile_loops(kernel: CpuKernel, loops: Sequence[Loop], as_tasks: bool = False) -> Iterator[Tile]:
    """Emits a loop nest and yields each tile shape in it. `as_tasks` parallelizes the first non-trivial loop."""
    if not loops:
        yield Tile.from_elements((), np.zeros(1, np.int64))
        return
    loop = loops[0]
    for index, count in emit_loop(kernel, loop, as_tasks):
        for inner in emit_tile_loops(kernel, loops[1:], as_tasks and loop.trip_count == 1):
            elements = (np.arange(count)[:, None] * loop.element_stride + inner.elements).ravel()
            yield Tile.from_elements(
                (InductionVariable(index, loop.element_stride, loop.extent), *inner.induction_variables), elements
            )
