"""Buffers: tensors whose first axis indexes the items of a list or a map."""

import functools
from collections.abc import Iterable, Sequence

from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import PartialShape, Scalar, Tensor, Type
from tensorkiln.ir.verify import are_compatible
from tensorkiln.transforms.tf.building import build_assert, build_extent, build_tf, build_vector, constant
from tensorkiln.transforms.tf.hoisting import Hoister, NotHoistableError
from tensorkiln.transforms.tf.shape_inference import refine_type


def infer_item_extents(
    op: Operation,
    declared_shapes: Iterable[PartialShape | None],
    samples: Sequence[tuple[Value, int]],
    hoister: Hoister,
) -> list[Value | int]:
    """Infers the item shape from `declared_shapes` and `samples`: (tensor of items, leading axis count) pairs."""
    shapes = [
        None,
        *declared_shapes,
        *(x.partial_shape[leading_rank:] for x, leading_rank in samples if x.partial_shape is not None),
    ]
    types: list[Type] = [Tensor(shape, op.results[0].element) for shape in shapes]
    merged_type = functools.reduce(refine_type, types)
    if not all(are_compatible(merged_type, type) for type in types):
        raise op.make_unsupported_error("holding items of different shapes")
    assert isinstance(merged_type, Tensor)
    if merged_type.shape is not None and merged_type.is_static:
        return [int(length or 0) for length in merged_type.shape]
    for sample, leading_rank in samples:
        try:
            hoisted = hoister.hoist_for_shape(sample)
        except NotHoistableError:
            continue
        if (
            shape := merged_type.shape if hoisted.partial_shape is None else hoisted.partial_shape[leading_rank:]
        ) is not None:
            lengths = shape if merged_type.shape is None else merged_type.shape
            return [
                build_extent(hoisted, leading_rank + axis) if length is None else length
                for axis, length in enumerate(lengths)
            ]
    raise op.make_unsupported_error("an unknown tensor list element shape")


def allocate_buffer(op: Operation, capacity: Value, extents: Sequence[Value | int], element: object) -> Value:
    if not isinstance(element, Scalar):
        raise op.make_unsupported_error(f"holding items of {element}")
    return build_tf("Fill", build_vector([capacity, *extents]), constant(0, element.dtype))


def write_items(buffer: Value, index: Value | int, items: Value) -> Value:
    """Returns `buffer` with `items` written from `index` on. The caller must have bounds-checked `index`."""
    if items.partial_shape is None or None in items.partial_shape[1:]:
        shapes = (build_tf("Slice", build_tf("Shape", x), [1], [-1]) for x in (buffer, items))
        build_assert(build_tf("All", build_tf("Equal", *shapes), [0]), "the items of a list must have one shape")
    return build_tf("XlaDynamicUpdateSlice", buffer, items, build_vector([index, *[0] * (buffer.rank - 1)]))


def write_item(buffer: Value, index: Value, item: Value) -> Value:
    return write_items(buffer, index, build_tf("ExpandDims", item, 0))


def slice_prefix(buffer: Value, size: Value) -> Value:
    return build_tf("Slice", buffer, [0] * buffer.rank, build_vector([size, *[-1] * (buffer.rank - 1)]))


def build_occupancy_mask(buffer: Value, size: Value) -> Value:
    """Returns a mask over the first axis of `buffer` that is true at the indices below `size`."""
    return build_tf("Less", build_tf("Range", 0, build_extent(buffer, 0), 1), size)
