"""Type inference for StableHLO. Each function also checks the constraints that keep an op's accesses in bounds."""

import math
from collections.abc import Collection, Iterable, Sequence, Sized
from typing import NamedTuple

from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, C64, C128, F32, F64, Shape, Tensor, Type, get_tensor_type, tensor

COMPONENT_TYPES: dict[Type, Type] = {C64: F32, C128: F64}
COMPLEX_TYPES: dict[Type, Type] = {F32: C64, F64: C128}


def require(condition: object, message: str) -> None:
    """Validates a property of the model. `message` names the invalid values; the caller adds the op and location."""
    if not condition:
        raise RequirementError(message)


def require_lengths(expected: int, **lists: Sized) -> None:
    """Checks that each list has `expected` entries, which is usually one per dimension."""
    for name, entries in lists.items():
        if len(entries) != expected:
            raise RequirementError(f"{name} must have {expected} entries, got {entries}")


def _get_lists(op: Operation, rank: int, *names: str) -> list[Sequence[int]]:
    lists = {name: op[name] for name in names}
    require_lengths(rank, **lists)
    return list(lists.values())


def get_extents(shape: Sequence[int], axes: Collection[int]) -> Shape:
    if axes and not -len(shape) <= min(axes) <= max(axes) < len(shape):
        raise RequirementError(f"the axes {list(axes)} are out of range for shape {tuple(shape)}")
    return tuple(shape[axis] for axis in axes)


def get_other_axes(rank: int, *excluded: Sequence[int]) -> Shape:
    """Returns the axes below `rank` that are not in `excluded`, whose axes must be distinct and in range."""
    axes = [axis for group in excluded for axis in group]
    other_axes = tuple(axis for axis in range(rank) if axis not in axes)
    require(len(other_axes) + len(axes) == rank, f"the axes {axes} must be distinct and less than the rank {rank}")
    return other_axes


def get_common_shape(values: Sequence[Value]) -> Shape:
    shape = values[0].shape
    if any(value.shape != shape for value in values[1:]):
        raise RequirementError(f"the shapes {[value.shape for value in values]} differ")
    return shape


def get_common_element(values: Sequence[Value]) -> Type:
    if any(value.scalar is not values[0].scalar for value in values[1:]):
        raise RequirementError(f"the element types {[value.element for value in values]} differ")
    return values[0].element


def get_declared_result(op: Operation) -> Value:
    """The result of an op whose type is set by its builder, because the operands do not determine it."""
    return op.result


def get_result_element(op: Operation) -> Type:
    return (op.results or op.operands)[0].element


def infer_constant(op: Operation) -> Type:
    return get_tensor_type(op["value"])


def infer_same(op: Operation) -> Type:
    return Tensor(get_common_shape(op.operands), get_common_element(op.operands))


def infer_reduce_precision(op: Operation) -> Type:
    bits = op["exponent_bits"], op["mantissa_bits"]
    require(bits[0] >= 1 and bits[1] >= 0, f"expected exponent_bits >= 1 and mantissa_bits >= 0, got {bits}")
    return infer_same(op)


def infer_like_first(op: Operation) -> Type:
    return Tensor(get_common_shape(op.operands), op.operands[0].element)


def infer_boolean(op: Operation) -> Type:
    get_common_element(op.operands)
    return Tensor(get_common_shape(op.operands), BOOL)


def infer_component(op: Operation) -> Type:
    (x,) = op.operands
    return Tensor(x.shape, COMPONENT_TYPES.get(x.element, x.element))


def infer_complex(op: Operation) -> Type:
    require(
        get_common_element(op.operands) in COMPLEX_TYPES, f"the parts must be f32 or f64, got {op.operands[0].element}"
    )
    return Tensor(get_common_shape(op.operands), COMPLEX_TYPES[op.operands[0].element])


def infer_convert(op: Operation) -> Type:
    return Tensor(op.operands[0].shape, get_declared_result(op).element)


def infer_bitcast(op: Operation) -> Type:
    source, target = op.operands[0], get_declared_result(op)
    is_same_size = source.size * source.scalar.bits == target.size * target.scalar.bits
    require(is_same_size, f"{source.type} and {target.type} differ in their number of bits")
    return target.type


def infer_select(op: Operation) -> Type:
    predicate, *choices = op.operands
    if predicate.element is not BOOL or predicate.shape not in ((), choices[0].shape):
        raise RequirementError(f"the predicate must be i1, scalar or of shape {choices[0].shape}, got {predicate.type}")
    return Tensor(get_common_shape(choices), get_common_element(choices))


def infer_clamp(op: Operation) -> Type:
    low, x, high = op.operands
    require(
        {low.shape, high.shape} <= {(), x.shape},
        f"clamp bounds must be scalars or have shape {x.shape}, got {low.shape} and {high.shape}",
    )
    return Tensor(x.shape, get_common_element(op.operands))


def infer_iota(op: Operation) -> Type:
    get_other_axes(get_declared_result(op).rank, [op["iota_dimension"]])
    return get_declared_result(op).type


def infer_reshape(op: Operation) -> Type:
    (x,), shape = op.operands, get_declared_result(op).shape
    require(x.size == math.prod(shape) and min(shape, default=0) >= 0, f"cannot reshape {x.shape} to {shape}")
    return Tensor(shape, x.element)


def infer_broadcast(op: Operation) -> Type:
    (x,), shape, axes = op.operands, get_declared_result(op).shape, op["broadcast_dimensions"]
    get_other_axes(len(shape), axes)
    require_lengths(x.rank, broadcast_dimensions=axes)
    is_compatible = all(extent in (1, shape[axis]) for extent, axis in zip(x.shape, axes, strict=True))
    require(is_compatible and min(shape, default=0) >= 0, f"cannot broadcast {x.shape} to {shape}")
    return Tensor(shape, x.element)


def infer_transpose(op: Operation) -> Type:
    (x,) = op.operands
    require(not get_other_axes(x.rank, op["permutation"]), f"{op['permutation']} does not permute {x.rank} axes")
    return Tensor(get_extents(x.shape, op["permutation"]), x.element)


def infer_reverse(op: Operation) -> Type:
    get_other_axes(op.operands[0].rank, op["dimensions"])
    return op.operands[0].type


def infer_slice(op: Operation) -> Type:
    (x,) = op.operands
    ranges = list(zip(*_get_lists(op, x.rank, "start_indices", "limit_indices", "strides"), x.shape, strict=True))
    if not all(0 <= low <= high <= end and step > 0 for low, high, step, end in ranges):
        text = ", ".join(f"{low}:{high}:{step}" for low, high, step, _ in ranges)
        raise RequirementError(f"the slice [{text}] is out of range for shape {x.shape}")
    return tensor((len(range(low, high, step)) for low, high, step, _ in ranges), x.element)


def infer_concatenate(op: Operation) -> Type:
    first, axis = op.operands[0], op["dimension"]
    other_axes = get_other_axes(first.rank, [axis])
    is_compatible = all(
        x.rank == first.rank and get_extents(x.shape, other_axes) == get_extents(first.shape, other_axes)
        for x in op.operands
    )
    require(is_compatible, f"cannot concatenate {[x.shape for x in op.operands]} along axis {axis}")
    total = sum(x.shape[axis] for x in op.operands)
    return Tensor((*first.shape[:axis], total, *first.shape[axis + 1 :]), get_common_element(op.operands))


def dilate_extent(extent: int, dilation: int) -> int:
    return extent and (extent - 1) * dilation + 1


def infer_pad(op: Operation) -> Type:
    x, padding_value = op.operands
    paddings = _get_lists(op, x.rank, "edge_padding_low", "edge_padding_high", "interior_padding")
    axes = zip(x.shape, *paddings, strict=True)
    shape = [low + dilate_extent(extent, interior + 1) + high for extent, low, high, interior in axes]
    require(not padding_value.rank, f"the padding value must be a scalar, got shape {padding_value.shape}")
    require(min([0, *shape, *paddings[2]]) >= 0, f"low, high and interior padding {paddings} is invalid for {x.shape}")
    return tensor(shape, get_common_element(op.operands))


def _require_slice_sizes(x: Value, sizes: Sequence[int]) -> None:
    is_inside = len(sizes) == x.rank and all(0 <= size <= extent for size, extent in zip(sizes, x.shape, strict=True))
    require(is_inside, f"a slice of shape {sizes} exceeds the operand's shape {x.shape}")


def _require_window(x: Value, sizes: Sequence[int], starts: Sequence[Value]) -> None:
    _require_slice_sizes(x, sizes)
    if len(starts) != x.rank or not all(start.scalar.is_integer and not start.rank for start in starts):
        raise RequirementError(f"expected {x.rank} scalar integer start indices, got {_get_types(starts)}")


def infer_dynamic_slice(op: Operation) -> Type:
    x, *starts = op.operands
    _require_window(x, op["slice_sizes"], starts)
    return tensor(op["slice_sizes"], x.element)


def infer_dynamic_update_slice(op: Operation) -> Type:
    x, update, *starts = op.operands
    _require_window(x, update.shape, starts)
    return Tensor(x.shape, get_common_element([x, update]))


def get_index_batch_shape(indices: Value, vector_axis: int, length: int) -> Shape:
    """Returns the shape of a gather's or scatter's `indices` without `vector_axis`."""
    require(indices.scalar.is_integer, f"the indices must be integers, got {indices.element}")
    require(0 <= vector_axis <= indices.rank, f"index_vector_dim {vector_axis} is out of range for {indices.shape}")
    require(
        (*indices.shape, 1)[vector_axis] == length,
        f"each index must have {length} entries, got indices of shape {indices.shape}",
    )
    return indices.shape[:vector_axis] + indices.shape[vector_axis + 1 :]


def infer_gather(op: Operation) -> Type:
    (x, indices), sizes = op.operands, op["slice_sizes"]
    get_other_axes(x.rank, op["start_index_map"], op["operand_batching_dims"])
    retained = get_other_axes(x.rank, op["collapsed_slice_dims"], op["operand_batching_dims"])
    _require_slice_sizes(x, sizes)
    require(
        all(sizes[axis] <= 1 for axis in get_other_axes(x.rank, retained)),
        f"slice_sizes {sizes} must be at most 1 except on the axes {retained}",
    )
    is_batch_equal = get_extents(x.shape, op["operand_batching_dims"]) == get_extents(
        indices.shape, op["start_indices_batching_dims"]
    )
    require(is_batch_equal, f"the batching dimensions of {x.shape} and {indices.shape} differ")
    require_lengths(len(retained), offset_dims=op["offset_dims"])
    batch = get_index_batch_shape(indices, op["index_vector_dim"], len(op["start_index_map"]))
    extents = dict(zip(op["offset_dims"], get_extents(sizes, retained), strict=True))
    extents.update(zip(get_other_axes(len(batch) + len(retained), op["offset_dims"]), batch, strict=True))
    return tensor((extents[axis] for axis in sorted(extents)), x.element)


def infer_scatter(op: Operation) -> list[Type]:
    count = len(op.operands) // 2
    require(
        count and len(op.operands) % 2, f"expected indices and one update per input, got {len(op.operands)} operands"
    )
    inputs, indices, updates = op.operands[:count], op.operands[count], op.operands[count + 1 :]
    shape, update_shape = get_common_shape(inputs), get_common_shape(updates)
    get_other_axes(len(shape), op["scatter_dims_to_operand_dims"], op["input_batching_dims"])
    retained = get_other_axes(len(shape), op["inserted_window_dims"], op["input_batching_dims"])
    require_lengths(len(retained), update_window_dims=op["update_window_dims"])
    window = zip(get_extents(update_shape, op["update_window_dims"]), get_extents(shape, retained), strict=True)
    require(
        all(size <= extent for size, extent in window),
        f"updates of shape {update_shape} exceed the operand's shape {shape}",
    )
    batch = get_index_batch_shape(indices, op["index_vector_dim"], len(op["scatter_dims_to_operand_dims"]))
    require(
        get_extents(update_shape, get_other_axes(len(update_shape), op["update_window_dims"])) == batch,
        f"updates of shape {update_shape} do not match indices of shape {indices.shape}",
    )
    is_batch_equal = get_extents(shape, op["input_batching_dims"]) == get_extents(
        indices.shape, op["scatter_indices_batching_dims"]
    )
    require(is_batch_equal, f"the batching dimensions of {shape} and {indices.shape} differ")
    return _infer_reduced_types(op, shape, count)


def _infer_reduced_types(op: Operation, shape: Sequence[int], count: int) -> list[Type]:
    results = op.body.terminator.operands
    scalars = all(not value.rank for value in (*op.body.arguments, *results))
    require(
        scalars and len(op.body.arguments) == 2 * count == 2 * len(results),
        f"the region must map {2 * count} scalars to {count}, got {_get_types(op.body.arguments)} -> "
        f"{_get_types(results)}",
    )
    return [tensor(shape, result.element) for result in results]


def _check_reduction_operands(op: Operation) -> tuple[Shape, int]:
    count = len(op.operands) // 2
    require(
        count and [x.rank for x in op.operands[count:]] == [0] * count,
        f"expected one scalar initial value per input, got {_get_types(op.operands)}",
    )
    return get_common_shape(op.operands[:count]), count


def infer_reduce(op: Operation) -> list[Type]:
    shape, count = _check_reduction_operands(op)
    return _infer_reduced_types(op, get_extents(shape, get_other_axes(len(shape), op["dimensions"])), count)


class WindowAxis(NamedTuple):
    """The sliding window's parameters along one axis of its input."""

    extent: int
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    dilation: int = 1

    @property
    def output_size(self) -> int:
        if min(steps := (self.stride, self.base_dilation, self.dilation)) <= 0:
            raise RequirementError(f"strides and dilations must be positive, got {steps}")
        padded = self.low + dilate_extent(self.extent, self.base_dilation) + self.high
        return max(0, (padded - dilate_extent(self.size, self.dilation)) // self.stride + 1) if padded > 0 else 0

    @property
    def span(self) -> int:
        return dilate_extent(self.size, self.dilation)

    @property
    def minimum_extent(self) -> int:
        """Below this extent, TensorFlow's output size is negative, which is an error. Its division truncates."""
        return self.span - 2 * self.stride + 1 - self.low - self.high

    def require_extent(self, minimum: int) -> None:
        require(self.extent >= minimum, f"an input of {self.extent} steps is too short for a window of {self.span}")

    def pad_same(self) -> WindowAxis:
        """SAME padding: the output size is ceil(extent / stride), and an odd padding element is added at the end."""
        covered = (self.extent - 1) // self.stride * self.stride + self.span
        total = max(0, covered - self.extent) if self.extent else 0
        return self._replace(low=total // 2, high=total - total // 2)


def get_window_axes(op: Operation) -> list[WindowAxis]:
    """The spatial axes of a convolution, or all axes of a `reduce_window` or `select_and_scatter`."""
    extents = op.operands[0].shape
    if "kernel_layout" in op.attributes:
        extents, sizes = (
            get_extents(extents, op["input_layout"][2:]),
            get_extents(op.operands[1].shape, op["kernel_layout"][2:]),
        )
        names = ("window_strides", "lhs_dilation", "rhs_dilation")
    else:
        sizes, names = op["window_dimensions"], ("window_strides", "base_dilations", "window_dilations")
    strides, base, dilations = (op.attributes.get(name) or (1,) * len(sizes) for name in names)
    padding = op["padding"] or ((0, 0),) * len(sizes)
    lists = dict(zip(names, (strides, base, dilations), strict=True))
    require_lengths(len(extents), window_dimensions=sizes, padding=padding, **lists)
    rows = zip(extents, sizes, strides, padding, base, dilations, strict=True)
    return [
        WindowAxis(extent, size, stride, low, high, *dilation_pair)
        for extent, size, stride, (low, high), *dilation_pair in rows
    ]


def infer_reduce_window(op: Operation) -> list[Type]:
    return _infer_reduced_types(
        op, [axis.output_size for axis in get_window_axes(op)], _check_reduction_operands(op)[1]
    )


def infer_select_and_scatter(op: Operation) -> Type:
    expected, actual = tuple(axis.output_size for axis in get_window_axes(op)), op.operands[1].shape
    require(actual == expected, f"the source must have one value per window, shape {expected}, got {actual}")
    return op.operands[0].type


def infer_dot_general(op: Operation) -> Type:
    extent_groups = []
    for x, operand_name in zip(op.operands, ("lhs", "rhs"), strict=True):
        batch, contracting = op[f"{operand_name}_batching_dimensions"], op[f"{operand_name}_contracting_dimensions"]
        extent_groups.append(
            [get_extents(x.shape, axes) for axes in (batch, contracting, get_other_axes(x.rank, batch, contracting))]
        )
    require(
        extent_groups[0][:2] == extent_groups[1][:2],
        f"cannot multiply {op.operands[0].shape} by {op.operands[1].shape}",
    )
    return Tensor(extent_groups[0][0] + extent_groups[0][2] + extent_groups[1][2], get_result_element(op))


def infer_convolution(op: Operation) -> Type:
    x, kernel = op.operands
    layouts = [op[f"{role}_layout"] for role in ("input", "kernel", "output")]
    require(
        x.rank == kernel.rank >= 2 and not any(get_other_axes(x.rank, layout) for layout in layouts),
        f"the input {x.shape}, the kernel {kernel.shape} and the dimension numbers {layouts} differ in rank",
    )
    (batch, features), (outputs, inputs) = (
        get_extents(x.shape, layouts[0][:2]),
        get_extents(kernel.shape, layouts[1][:2]),
    )
    groups, batch_groups = op["feature_group_count"], op["batch_group_count"]
    is_compatible = min(groups, batch_groups) == 1 and features == inputs * groups
    require(
        is_compatible and not outputs % (groups * batch_groups) + batch % batch_groups,
        f"kernel {kernel.shape} does not match input {x.shape} in {groups} feature and {batch_groups} batch groups",
    )
    extents = (batch // batch_groups, outputs, *(axis.output_size for axis in get_window_axes(op)))
    return tensor((extents[layouts[2].index(axis)] for axis in range(x.rank)), get_result_element(op))


def infer_sort(op: Operation) -> list[Type]:
    rank = len(get_common_shape(op.operands))
    require(-rank <= op["dimension"] < rank, f"dimension {op['dimension']} is out of range for rank {rank}")
    expected, actual = 2 * len(op.operands), len(op.body.arguments)
    require(actual == expected, f"the comparator must have {expected} arguments, got {actual}")
    return [x.type for x in op.operands]


def infer_fft(op: Operation) -> Type:
    (x,), kind, lengths = op.operands, op["fft_type"], tuple(op["fft_length"])
    require(lengths, "fft_length must not be empty")
    halved = (*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    source, target = {"RFFT": (lengths, halved), "IRFFT": (halved, lengths)}.get(kind, (lengths, lengths))
    require(x.shape[-len(lengths) :] == source, f"fft_length {lengths} does not match the shape {x.shape}")
    require(
        x.element in (COMPLEX_TYPES if kind == "RFFT" else COMPONENT_TYPES),
        f"{kind} does not support {x.element} elements",
    )
    element = {"RFFT": COMPLEX_TYPES, "IRFFT": COMPONENT_TYPES}.get(kind, {}).get(x.element, x.element)
    return Tensor(x.shape[: -len(lengths)] + target, element)


def _get_types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def infer_operand_types(op: Operation) -> list[Type]:
    return _get_types(op.operands)


def infer_while(op: Operation) -> list[Type]:
    condition, body = (region.block for region in op.regions)
    carried = _get_types(op.operands)
    for values in (condition.arguments, body.arguments, body.terminator.operands):
        require(_get_types(values) == carried, f"expected the loop-carried types {carried}, got {_get_types(values)}")
    actual = _get_types(condition.terminator.operands)
    require(actual == [Tensor((), BOOL)], f"the condition must be one boolean, got {actual}")
    return carried


def infer_branches(op: Operation) -> list[Type]:
    require(op.regions, "expected at least 1 branch, got 0")
    first, *others = (_get_types(region.block.terminator.operands) for region in op.regions)
    require(all(types == first for types in others), f"the branches' results differ: {[first, *others]}")
    require(not op.operands[0].rank, f"the selector must be a scalar, got {op.operands[0].type}")
    return first
