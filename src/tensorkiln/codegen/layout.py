"""The mapping of a tensor's elements to offsets in a buffer.

A layout lists the axes of a loop nest that visits the elements in row-major order. It is independent of the tensor's
shape, so a reshape is free, and a transpose, slice, broadcast or constant gather only changes the layout.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.ir.types import Array, Shape

MAX_TABLE_LENGTH = 1 << 16
MAX_PERIOD = 512


class Axis(NamedTuple):
    extent: int
    stride: int  # in elements
    table: tuple[int, ...] | None = None  # each position's offset, instead of a stride

    def get_offsets(self, positions: Array) -> Array:
        return positions * self.stride if self.table is None else np.array(self.table)[positions]


@dataclass(frozen=True, slots=True)
class Layout:
    offset: int
    axes: tuple[Axis, ...]  # outermost first; none has an extent of 1, and no two can be merged

    @staticmethod
    def from_axes(axes: Iterable[Axis], offset: int = 0) -> Layout:
        merged: list[Axis] = []
        for axis in axes:
            if axis.extent == 1:
                offset += axis.table[0] if axis.table else 0
            elif merged and not (merged[-1].table or axis.table) and merged[-1].stride == axis.extent * axis.stride:
                merged[-1] = Axis(merged[-1].extent * axis.extent, axis.stride)
            else:
                merged.append(axis)
        return Layout(offset, tuple(merged))

    @staticmethod
    def create_dense(size: int) -> Layout:
        return Layout.from_axes([Axis(size, 1)])

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        return self.axes == Layout.create_dense(self.size).axes

    @property
    def suffix_products(self) -> frozenset[int]:
        return compute_suffix_products([axis.extent for axis in self.axes])

    def get_offsets(self, elements: Array) -> Array:
        """Returns the offsets, relative to `self.offset`, of the row-major indices in `elements`."""
        total = np.zeros_like(elements)
        for axis in reversed(self.axes):
            elements, positions = np.divmod(elements, axis.extent)
            total += axis.get_offsets(positions)
        return total

    def group_axes(self, shape: Sequence[int]) -> list[list[Axis]] | None:
        """Returns the layout axes that make up each axis of `shape`, or None if their extents do not divide."""
        remaining, groups = list(self.axes), list[list[Axis]]()
        for extent in reversed(shape):
            groups.insert(0, [])
            while extent > 1:
                axis = remaining.pop()
                if extent % axis.extent:
                    if axis.extent % extent or axis.table:
                        return None
                    remaining.append(Axis(axis.extent // extent, axis.stride * extent))
                    axis = Axis(extent, axis.stride)
                groups[0].insert(0, axis)
                extent //= axis.extent
        return groups

    def get_strides(self, shape: Sequence[int]) -> Shape | None:
        """Returns one stride per axis of `shape`, or None if strides cannot express the layout."""
        groups = self.group_axes(shape)
        if groups is None or any(len(group) > 1 or (group and group[0].table) for group in groups):
            return None
        return tuple(group[0].stride if group else 0 for group in groups)

    def transpose_axes(self, shape: Shape, permutation: Sequence[int]) -> Layout | None:
        groups = self.group_axes(shape)
        return None if groups is None else join_axis_groups([groups[axis] for axis in permutation], self.offset)

    def broadcast_to(self, shape: Shape, target: Shape, broadcast_dimensions: Sequence[int]) -> Layout | None:
        if (groups := self.group_axes(shape)) is None:
            return None
        groups_by_axis = dict(zip(broadcast_dimensions, groups, strict=True))
        return join_axis_groups(
            [groups_by_axis.get(axis) or [Axis(extent, 0)] for axis, extent in enumerate(target)], self.offset
        )

    def select_positions(self, shape: Shape, axis: int, positions: range | Array) -> Layout | None:
        """Returns the layout of `positions` along `axis`."""
        if isinstance(positions, range) and positions == range(shape[axis]):
            return self
        if (groups := self.group_axes((math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))) is None:
            return None
        axis_layout = Layout.from_axes(groups[1])
        if isinstance(positions, range) and (strides := axis_layout.get_strides([shape[axis]])):
            first, groups[1] = positions.start * strides[0], [Axis(len(positions), positions.step * strides[0])]
        elif len(positions) <= MAX_TABLE_LENGTH:
            offsets = axis_layout.get_offsets(np.asarray(positions, np.int64))
            first, groups[1] = int(offsets[0]), _factor_offsets(offsets - offsets[0])
        else:
            return None
        return join_axis_groups(groups, self.offset + first)

    def slice_axes(self, shape: Shape, ranges: Sequence[range]) -> Layout | None:
        layout, extents = self, list(shape)
        for axis, positions in enumerate(ranges):
            if (narrowed := layout.select_positions(tuple(extents), axis, positions)) is None:
                return None
            layout, extents[axis] = narrowed, len(positions)
        return layout


def join_axis_groups(groups: Iterable[Iterable[Axis]], offset: int = 0) -> Layout:
    return Layout.from_axes(itertools.chain.from_iterable(groups), offset)


def _factor_offsets(offsets: Array) -> list[Axis]:
    """Factors `offsets`, which start at 0, into strided axes where they are periodic, and otherwise a table."""
    count = len(offsets)
    if count == 1 or np.array_equal(offsets, np.arange(count) * offsets[1]):
        return [Axis(count, int(offsets[-1]) // max(1, count - 1))]
    for period in range(2, min(count // 2, MAX_PERIOD) + 1):
        if count % period == 0 and np.array_equal(
            offsets[::period, None] + offsets[:period], offsets.reshape(-1, period)
        ):
            inner = _factor_offsets(offsets[:period])
            if not any(axis.table for axis in inner):
                return [*_factor_offsets(offsets[::period]), *inner]
    return [Axis(count, 0, tuple(offsets.tolist()))]


def compute_suffix_products(extents: Sequence[int]) -> frozenset[int]:
    """Returns the product of each suffix of `extents`, from 1 to the total element count."""
    return frozenset(itertools.accumulate(reversed(extents), lambda inner, extent: inner * extent, initial=1))


def is_divisibility_chain(suffix_products: Iterable[int]) -> bool:
    """Whether each of the sorted `suffix_products` divides the next, so that they fit a single loop nest."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(suffix_products)))
