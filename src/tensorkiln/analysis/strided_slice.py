"""Decoding the bounds and masks of `tf.StridedSlice` and `tfl.strided_slice` into one slice for each axis."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation
from tensorkiln.ir.types import PartialShape


class Masks(NamedTuple):
    """Bit n of each mask applies to position n of the bounds."""

    begin: int = 0
    end: int = 0
    ellipsis: int = 0
    new_axis: int = 0
    shrink_axis: int = 0


class AxisSlice[Bound, Stride](NamedTuple):
    """A Python slice of one axis, or the index `begin` if `is_shrunk`. A masked bound is None."""

    axis: int | None  # of the operand; None for a new axis of size 1
    position: int | None = None  # in the bounds; None for an axis that they do not index
    begin: Bound | None = None
    end: Bound | None = None
    stride: Stride | int = 1
    is_shrunk: bool = False


def read_masks(op: Operation) -> Masks:
    """LiteRT applies `begin_mask` to a shrunk axis too, and TensorFlow does not."""
    masks = Masks(*(op[f"{name}_mask"] for name in Masks._fields))
    return masks._replace(begin=masks.begin & ~masks.shrink_axis) if op.dialect == "tf" else masks


def decode_slices[Bound, Stride](
    rank: int, begins: Sequence[Bound], ends: Sequence[Bound], strides: Sequence[Stride], masks: Masks
) -> list[AxisSlice[Bound, Stride]]:
    """One slice for each axis of the operand and each new axis, in order. The bounds may be of any type."""
    count = len(begins)
    if not count == len(ends) == len(strides):
        raise RequirementError(f"expected equal lengths, got {count} begins, {len(ends)} ends, {len(strides)} strides")
    flags = [Masks(*(mask >> position & 1 for mask in masks)) for position in range(count)]
    index_count = sum(not (flag.ellipsis or flag.new_axis) for flag in flags)
    if sum(flag.ellipsis for flag in flags) > 1:
        raise RequirementError(f"ellipsis_mask {masks.ellipsis:#b} has more than one ellipsis")
    if index_count > rank:
        raise RequirementError(f"{index_count} indices exceed rank {rank}")
    axes, slices = iter(range(rank)), list[AxisSlice[Bound, Stride]]()
    for position, (flag, begin, end, stride) in enumerate(zip(flags, begins, ends, strides, strict=True)):
        if flag.ellipsis:
            slices += [AxisSlice(next(axes)) for _ in range(rank - index_count)]
        elif flag.new_axis:
            slices.append(AxisSlice(None))
        elif stride == 0:
            raise RequirementError(f"the stride at position {position} must not be 0")
        else:
            axis_slice = AxisSlice[Bound, Stride](next(axes), position, None if flag.begin else begin)
            if flag.shrink_axis:
                slices.append(axis_slice._replace(is_shrunk=True))
            else:
                slices.append(axis_slice._replace(end=None if flag.end else end, stride=stride))
    return [*slices, *map(AxisSlice, axes)]


def infer_sliced_shape(
    shape: PartialShape, begins: PartialShape, ends: PartialShape, strides: PartialShape, masks: Masks
) -> PartialShape:
    """None is a dynamic dimension in the shapes, and an unknown value in the bounds. `ends` are not offsets."""

    def infer_size(axis_slice: AxisSlice[int | None, int | None]) -> int | None:
        if axis_slice.axis is None or axis_slice.position is None:
            return 1 if axis_slice.axis is None else shape[axis_slice.axis]
        bounds = (axis_slice.begin, masks.begin), (axis_slice.end, masks.end)
        is_known = all(bound is not None or mask >> axis_slice.position & 1 for bound, mask in bounds)
        if (size := shape[axis_slice.axis]) is None or axis_slice.stride is None or not is_known:
            return None
        return len(range(size)[axis_slice.begin : axis_slice.end : axis_slice.stride])

    slices = decode_slices(len(shape), begins, ends, strides, masks)
    return tuple(infer_size(axis_slice) for axis_slice in slices if not axis_slice.is_shrunk)
