"""Decomposes a TensorList into a buffer and a size.

The buffer is allocated once, at the list's maximum size, so its shape is loop-invariant. The capacity and the item
shape are computed by ops, and need not be known until run time.
"""

import functools
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tensorkiln.analysis.tensorflow import infer_constant, infer_partial_constant
from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import I32, I64, Opaque, PartialShape, Tensor
from tensorkiln.transforms.tf import buffers
from tensorkiln.transforms.tf.building import build_assert, build_extent, build_tf, build_vector, constant
from tensorkiln.transforms.tf.hoisting import Hoister, NotHoistableError
from tensorkiln.transforms.tf.variants import Components, Results, Rules, VariantGroup

RESIZES = "resize_if_index_out_of_bounds"
ACCUMULATES = "tk.adds"  # marks a write that accumulates into the existing item

# For each op that supplies items: the index of that operand, and its number of leading (non-item) axes.
_SOURCES = {
    "tf.TensorListSetItem": (2, 0),
    "tf.TensorListPushBack": (1, 0),
    "tf.TensorListScatterIntoExistingList": (1, 1),
    **dict.fromkeys(("tf.TensorListFromTensor", "tf.TensorListScatter", "tf.TensorListScatterV2"), (0, 1)),
}
_READS = {"tf.TensorListGetItem": 0, "tf.TensorListPopBack": 0, "tf.TensorListGather": 1, "tf.TensorListStack": 1}
_EMPTY = ("tf.EmptyTensorList", "tf.TensorListReserve")
_ALWAYS_GROW = ("tf.TensorListPushBack", "tf.TensorListResize")
_RULES = Rules()


class Lists(VariantGroup):
    RULES: ClassVar = _RULES
    CREATORS = (*_EMPTY, "tf.TensorListSplit", *(name for name, source in _SOURCES.items() if source == (0, 1)))

    def get_type_source(self) -> Operation:
        return next((op for op in self.ops if op.name in _SOURCES), self.ops[0])

    @functools.cached_property
    def growing_ops(self) -> list[Operation]:
        return [op for op in self.ops if op.name in _ALWAYS_GROW or _can_resize(op)]

    @property
    def has_constant_size(self) -> bool:
        """Whether the size always equals the buffer's capacity."""
        return not self.growing_ops and not any(op.name == "tf.TensorListPopBack" for op in self.ops)

    def iter_declared_shapes(self) -> Iterator[PartialShape | None]:
        for op in self.ops:
            if op.name in _READS and (shape := op.results[-1].partial_shape) is not None:
                yield shape[_READS[op.name] :]
            for name, operand in zip(op.definition.operands, op.operands, strict=False):
                if (
                    name == "element_shape"
                    and operand.partial_shape not in ((), None)
                    and (n := infer_partial_constant(operand)) is not None
                ):
                    yield tuple(None if length is None or length < 0 else length for length in n)
        yield from (item_type.shape for item_type in self.get_item_types())

    def get_item_types(self) -> list[Tensor]:
        elements = [op.results[0].element for op in self.ops if op.results and op.results[0] in self.values]
        return [t for e in elements if isinstance(e, Opaque) for t in e.parameters if isinstance(t, Tensor)]

    def allocate_buffer(self, op: Operation, size: Value, max_size: int | None = None) -> Value:
        samples = [(x.operands[_SOURCES[x.name][0]], _SOURCES[x.name][1]) for x in self.ops if x.name in _SOURCES]
        extents = buffers.infer_item_extents(
            op, self.iter_declared_shapes(), samples, Hoister(self.body, op, self.values)
        )
        elements = [
            *(sample.element for sample, _ in samples),
            *(item_type.element for item_type in self.get_item_types()),
        ]
        element = elements[0] if elements else op.attributes.get("element_dtype")
        return buffers.allocate_buffer(op, self.compute_capacity(op, size, max_size), extents, element)

    def compute_capacity(self, op: Operation, size: Value, max_size: int | None = None) -> Value:
        """Bounds the list size. A growing op contributes its resulting size if hoistable, else 1 per execution."""
        hoister, added = Hoister(self.body, op, self.values), []
        try:
            for growing_op in self.growing_ops:
                if (required_size := _hoist_required_size(growing_op, hoister)) is None:
                    added.append(hoister.bound_execution_count(growing_op))
                else:
                    size = build_tf("Maximum", size, required_size)
        except NotHoistableError:
            if max_size is None:
                raise op.make_unsupported_error(
                    "a list with an unknown max element count, in a loop with no bound,"
                ) from None
            return constant(max_size, np.int32)
        total = functools.reduce(functools.partial(build_tf, "AddV2"), added, size)
        return total if max_size is None else build_tf("Minimum", total, max_size)


def _can_resize(op: Operation) -> bool:
    """Whether the write `op` may grow its list. By default, only a scatter with constant indices may."""
    is_scatter = op.name == "tf.TensorListScatterIntoExistingList"
    return bool(op.attributes.get(RESIZES, is_scatter and op.operands[2].constant is not None))


def _build_index_end(indices: Value) -> Value:
    if (array := infer_constant(indices)) is not None:
        return constant(array.max(initial=-1) + 1, np.int32)
    return build_tf("AddV2", build_tf("Max", build_tf("Reshape", indices, [-1]), [0]), 1)


def _hoist_required_size(op: Operation, hoister: Hoister) -> Value | None:
    if op.name == "tf.TensorListPushBack":
        return None
    try:
        if op.name == "tf.TensorListSetItem" and (bound := hoister.bound_index(op, op.operands[1])):
            return bound
        operand = hoister.hoist_value(op.operands[2 if "Scatter" in op.name else 1])
    except NotHoistableError:
        return None
    return operand if op.name == "tf.TensorListResize" else _build_index_end(operand)


def _check_index(index: Value, size: Value) -> None:
    is_in_range = build_tf("LogicalAnd", build_tf("GreaterEqual", index, 0), build_tf("Less", index, size))
    build_assert(
        is_in_range if index.partial_shape == () else build_tf("All", build_tf("Reshape", is_in_range, [-1]), [0]),
        "a list index is out of range",
    )


def _zero_past_size(buffer: Value, size: Value) -> Value:
    """Zeroes `buffer` from index `size` on, because growing the list later exposes those items."""
    mask = build_tf("Reshape", buffers.build_occupancy_mask(buffer, size), [-1, *[1] * (buffer.rank - 1)])
    return build_tf("SelectV2", mask, buffer, constant(0, buffer.scalar.dtype))


@_RULES.on("EmptyTensorList")
def _lower_empty(lists: Lists, op: Operation, shape: Value, max_size: Value) -> Results:
    size, limit = constant(0, np.int32), get_splat_value(infer_constant(max_size))
    return [(lists.allocate_buffer(op, size, None if limit is None or limit < 0 else limit), size)]


@_RULES.on("TensorListReserve")
def _lower_reserve(lists: Lists, op: Operation, shape: Value, size: Value) -> Results:
    size = build_tf("Reshape", size, []) if size.partial_shape != () else size
    return [(lists.allocate_buffer(op, size), size)]


@_RULES.on("TensorListFromTensor")
def _lower_from_tensor(lists: Lists, op: Operation, tensor: Value, shape: Value) -> Results:
    size = build_extent(tensor, 0)
    return [(buffers.write_items(lists.allocate_buffer(op, size), 0, tensor) if lists.growing_ops else tensor, size)]


@_RULES.on("TensorListSplit")
def _lower_split(lists: Lists, op: Operation, tensor: Value, shape: Value, lengths: Value) -> Results:
    if (length := get_splat_value(lengths.constant)) is None or lists.growing_ops:
        raise op.make_unsupported_error("splitting into items of different or unknown lengths")
    trailing_extents = [build_extent(tensor, axis) for axis in range(1, tensor.rank)]
    return [
        (
            build_tf("Reshape", tensor, build_vector([lengths.size, length, *trailing_extents])),
            constant(lengths.size, np.int32),
        )
    ]


def _scatter_items(buffer: Value, size: Value, items: Value, indices: Value) -> Value:
    _check_index(indices, size)
    range_op, array = indices.get_defining_op("tf.Range"), infer_constant(indices)
    is_prefix = array is not None and np.array_equal(array, np.arange(array.size))
    if is_prefix or (range_op and [get_splat_value(x.constant) for x in range_op.operands[::2]] == [0, 1]):
        return buffers.write_items(buffer, 0, items)
    return build_tf("TensorScatterUpdate", buffer, build_tf("ExpandDims", indices, -1), items)


@_RULES.on("TensorListScatter TensorListScatterV2")
def _lower_scatter(
    lists: Lists, op: Operation, items: Value, indices: Value, shape: Value, *min_size: Value
) -> Results:
    size = build_tf("Maximum", _build_index_end(indices), min_size[0] if min_size else 0)
    return [(_scatter_items(lists.allocate_buffer(op, size), size, items, indices), size)]


def _compute_size_and_bound(op: Operation, components: Components, indices: Value) -> tuple[Value, Value]:
    """Returns the list size after the write `op`, and the exclusive upper bound on its `indices`."""
    buffer, size = components
    if not _can_resize(op):
        return size, size
    end = build_tf("AddV2", indices, 1) if indices.partial_shape == () else _build_index_end(indices)
    return end if indices is size else build_tf("Maximum", size, end), build_extent(buffer, 0)


@_RULES.on("TensorListScatterIntoExistingList")
def _lower_scatter_into(lists: Lists, op: Operation, components: Components, items: Value, indices: Value) -> Results:
    size, bound = _compute_size_and_bound(op, components, indices)
    if op.attributes.get(ACCUMULATES):
        return [(build_tf("TensorScatterAdd", components[0], build_tf("ExpandDims", indices, -1), items), size)]
    return [(_scatter_items(components[0], bound, items, indices), size)]


@_RULES.on("TensorListSetItem")
def _lower_set_item(lists: Lists, op: Operation, components: Components, index: Value, item: Value) -> Results:
    size, bound = _compute_size_and_bound(op, components, index)
    _check_index(index, bound)
    if op.attributes.get(ACCUMULATES):
        item = build_tf("AddV2", build_tf("GatherV2", components[0], index, 0), item)
    return [(buffers.write_item(components[0], index, item), size)]


@_RULES.on("TensorListPushBack")
def _lower_push_back(lists: Lists, op: Operation, components: Components, item: Value) -> Results:
    buffer, size = components
    build_assert(build_tf("Less", size, build_extent(buffer, 0)), "a list is full")
    return [(buffers.write_item(buffer, size, item), build_tf("AddV2", size, 1))]


@_RULES.on("TensorListPopBack")
def _lower_pop_back(lists: Lists, op: Operation, components: Components, shape: Value) -> Results:
    buffer, size = components[0], build_tf("AddV2", components[1], -1)
    leaves_gaps = any(growing_op.name != "tf.TensorListPushBack" for growing_op in lists.growing_ops)
    return [(_zero_past_size(buffer, size) if leaves_gaps else buffer, size), build_tf("GatherV2", buffer, size, 0)]


@_RULES.on("TensorListResize")
def _lower_resize(lists: Lists, op: Operation, components: Components, size: Value) -> Results:
    _check_index(size, build_tf("AddV2", build_extent(components[0], 0), 1))
    return [(_zero_past_size(components[0], size), size)]


@_RULES.on("TensorListGetItem TensorListGather")
def _lower_get_item(lists: Lists, op: Operation, components: Components, index: Value, shape: Value) -> Results:
    if not lists.has_constant_size:
        _check_index(index, components[1])
    return [build_tf("GatherV2", components[0], index, 0)]


@_RULES.on("TensorListStack")
def _lower_stack(lists: Lists, op: Operation, components: Components, *shapes: Value) -> Results:
    return [components[0] if lists.has_constant_size else buffers.slice_prefix(*components)]


@_RULES.on("TensorListConcat TensorListConcatV2")
def _lower_concat(lists: Lists, op: Operation, components: Components, *shapes: Value) -> Results:
    items = components[0] if lists.has_constant_size else buffers.slice_prefix(*components)
    length, *trailing_extents = (build_extent(components[0], axis) for axis in range(1, components[0].rank))
    concatenated = build_tf("Reshape", items, build_vector([build_tf("Mul", components[1], length), *trailing_extents]))
    return [concatenated, build_tf("Fill", build_vector([components[1]]), build_tf("Cast", length, DstT=I64))]


@_RULES.on("TensorListLength")
def _lower_length(lists: Lists, op: Operation, components: Components) -> Results:
    return [build_extent(components[0], 0) if lists.has_constant_size else components[1]]


@_RULES.on("TensorListElementShape")
def _lower_element_shape(lists: Lists, op: Operation, components: Components) -> Results:
    shape = build_vector([build_extent(components[0], axis) for axis in range(1, components[0].rank)])
    return [shape if op.result.element is I32 else build_tf("Cast", shape, DstT=op.result.element)]


@_RULES.on("AddN")
def _lower_add_n(lists: Lists, op: Operation, *terms: Components) -> Results:
    return [(build_tf("AddN", *(buffer for buffer, _ in terms)), terms[0][1])]


@_RULES.on("ZerosLike")
def _lower_zeros_like(lists: Lists, op: Operation, components: Components) -> Results:
    return [(build_tf("ZerosLike", components[0]), components[1])]
