"""The shape functions of the `tfl` op table. Operands may have dynamic dimensions or be unranked."""

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.analysis.strided_slice import infer_sliced_shape, read_masks
from tensorkiln.dialects.stablehlo.hlo import normalize_axis
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, get_other_axes, require
from tensorkiln.dialects.tfl.dimensions import (
    Extents,
    broadcast_partial_shapes,
    divide_extent,
    get_constant_int,
    get_constant_ints,
    get_dimension,
    get_partial_ints,
    get_shape,
    get_single_entry,
    insert_axis,
    multiply_extents,
    replace_axis,
    require_static,
    sum_extents,
    unify_extents,
    zip_dimensions,
)
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import PartialShape

# Maps an op and its operands to the dimensions of all its results, or to a list with those of each result.
type ShapeFunction = Callable[..., Extents | list[Extents]]


def infer_broadcast(op: Operation, *operands: Value) -> Extents:
    return broadcast_partial_shapes(*map(get_shape, operands))


def infer_same(op: Operation, x: Value, *_: Value) -> Extents:
    return get_shape(x)


def infer_select(op: Operation, condition: Value, on_true: Value, on_false: Value) -> Extents:
    return get_shape(on_true)


def infer_scalar(op: Operation, x: Value) -> Extents:
    return ()


def infer_shape(op: Operation, x: Value) -> Extents:
    return (None if x.partial_shape is None else x.rank,)


def infer_broadcast_args(op: Operation, x: Value, y: Value) -> Extents:
    return (max(require_static(get_shape(x) + get_shape(y))),)


def infer_from_shape_operand(op: Operation, *operands: Value) -> Extents:
    return get_partial_ints(operands[op.definition.operands.index("shape")])


def infer_multinomial(op: Operation, logits: Value, count: Value) -> Extents:
    return get_shape(logits)[0], *get_partial_ints(count)


def infer_one_hot(op: Operation, indices: Value, depth: Value, *_: Value) -> Extents:
    return insert_axis(get_shape(indices), op["axis"], get_single_entry(depth))


def infer_tile(op: Operation, x: Value, multiples: Value) -> Extents:
    return (multiply_extents(*pair) for pair in zip(get_shape(x), get_partial_ints(multiples), strict=True))


def infer_matrix_diag(op: Operation, x: Value) -> Extents:
    return *get_shape(x), get_shape(x)[-1]


def infer_where(op: Operation, x: Value) -> Extents:
    return None, len(get_shape(x))


def infer_unique(op: Operation, x: Value) -> list[Extents]:
    return [(None,), get_shape(x)]


def infer_top_k(op: Operation, x: Value, k: Value) -> Extents:
    return replace_axis(get_shape(x), -1, get_single_entry(k))


def infer_resize(op: Operation, x: Value, size: Value) -> Extents:
    return get_shape(x)[0], *get_partial_ints(size), get_shape(x)[3]


def infer_suppression_v4(op: Operation, boxes: Value, scores: Value, max_count: Value, *_: Value) -> list[Extents]:
    return [get_partial_ints(max_count), ()]


def infer_suppression_v5(op: Operation, boxes: Value, scores: Value, max_count: Value, *_: Value) -> list[Extents]:
    return [get_partial_ints(max_count), get_partial_ints(max_count), ()]


def infer_embedding_lookup(op: Operation, indices: Value, table: Value) -> Extents:
    return get_shape(indices) + get_shape(table)[1:]


def infer_hashtable_lookup(op: Operation, queries: Value, keys: Value, values: Value) -> list[Extents]:
    return [get_shape(queries) + get_shape(values)[1:], get_shape(queries)]


def infer_segment_sum(op: Operation, x: Value, segments: Value) -> Extents:
    return replace_axis(get_shape(x), 0, None)


def infer_dilate(op: Operation, x: Value, dilations: Value, padding_value: Value) -> Extents:
    return (
        size and sum_extents(multiply_extents(size - 1, step), 1)
        for size, step in zip(get_shape(x), get_partial_ints(dilations), strict=True)
    )


def infer_bitcast(op: Operation, x: Value) -> Extents:
    source, target, shape = x.scalar.bits, op.result.scalar.bits, get_shape(x)
    if target > source:
        unify_extents(get_dimension(x, -1), target // source)
        return shape[:-1]
    return (*shape, source // target) if target < source else shape


def infer_range(op: Operation, *operands: Value) -> Extents:
    if any(operand.constant is None for operand in operands):
        return (None,)
    require(all(operand.size == 1 for operand in operands), f"expected scalars, got {[x.shape for x in operands]}")
    start, limit, delta = (operand.constant.flat[0] for operand in operands if operand.constant is not None)
    is_valid = delta and (start <= limit if delta > 0 else start >= limit)
    require(is_valid, f"delta {delta} must be nonzero and have the sign of limit {limit} minus start {start}")
    if all(x.scalar.is_integer for x in operands):
        return (-((int(start) - int(limit)) // int(delta)),)
    with np.errstate(all="ignore"):
        count = abs((limit - start) / delta)  # in the operands' precision, as the lowering computes it
    require(math.isfinite(count), f"the element count from {start} to {limit} in steps of {delta} is not finite")
    return (math.ceil(count),)


def infer_reshape(op: Operation, x: Value, shape: Value) -> Extents:
    return resolve_reshape(x, shape)


def resolve_reshape(x: Value, shape: Value) -> Extents:
    target, size = get_partial_ints(shape), None if x.partial_shape is None else multiply_extents(*x.partial_shape)
    if -1 in target:
        specified_size = multiply_extents(*replace_axis(target, target.index(-1)))
        return replace_axis(target, target.index(-1), divide_extent(size, specified_size) if specified_size else None)
    require(
        None in (size, multiply_extents(*target)) or size == multiply_extents(*target),
        f"cannot reshape {x.type} to {target}",
    )
    return target


def infer_squeeze(op: Operation, x: Value) -> Extents:
    shape = get_shape(x)
    if not (axes := {normalize_axis(x.rank, axis) for axis in op["squeeze_dims"]}):
        return (extent for extent in require_static(shape) if extent != 1)
    unify_extents(1, *(shape[axis] for axis in axes))
    return (extent for axis, extent in enumerate(shape) if axis not in axes)


def infer_expand_dims(op: Operation, x: Value, axis: Value) -> Extents:
    shape, position = get_shape(x), get_single_entry(axis)
    return (None,) * (x.rank + 1) if position is None else insert_axis(shape, position, 1)


def infer_transpose(op: Operation, x: Value, permutation: Value) -> Extents:
    shape, axes = get_shape(x), get_partial_ints(permutation)
    if None in axes:
        return (None,) * x.rank
    order = [normalize_axis(x.rank, axis) for axis in require_static(axes)]
    require(not get_other_axes(x.rank, order), f"{axes} does not permute {x.rank} axes")
    return (shape[axis] for axis in order)


def infer_concatenation(op: Operation, *parts: Value) -> Extents:
    axis = normalize_axis(len(get_shape(parts[0])), op["axis"])
    columns = enumerate(zip_dimensions(parts))
    return (sum_extents(*column) if position == axis else unify_extents(*column) for position, column in columns)


def infer_pack(op: Operation, *parts: Value) -> Extents:
    common = [unify_extents(*column) for column in zip_dimensions(parts)]
    return insert_axis(common, op["axis"], len(parts))


def infer_unpack(op: Operation, x: Value) -> Extents:
    unify_extents(get_dimension(x, op["axis"]), op["num"])
    return replace_axis(get_shape(x), op["axis"])


def infer_split(op: Operation, axis: Value, x: Value) -> Extents:
    return replace_axis(
        get_shape(x), get_constant_int(axis), divide_extent(get_dimension(x, get_constant_int(axis)), op["num_splits"])
    )


def infer_split_v(op: Operation, x: Value, sizes: Value, axis: Value) -> list[Extents]:
    extents = get_partial_ints(sizes)
    input_size, specified_size = (
        get_dimension(x, get_constant_int(axis)),
        sum_extents(*(extent for extent in extents if extent != -1)),
    )
    inferred_size = None if input_size is None or specified_size is None else input_size - specified_size
    return [
        replace_axis(get_shape(x), get_constant_int(axis), inferred_size if extent == -1 else extent)
        for extent in extents
    ]


def infer_slice(op: Operation, x: Value, begin: Value, size: Value) -> Extents:
    axes = zip(get_shape(x), get_partial_ints(begin), get_partial_ints(size), strict=True)
    return (sum_extents(extent, multiply_extents(start, -1)) if count == -1 else count for extent, start, count in axes)


def infer_strided_slice(op: Operation, x: Value, *bounds: Value) -> Extents:
    begins, ends, strides = (tuple(get_partial_ints(bound)) for bound in bounds)
    ends = tuple(map(sum_extents, begins, ends)) if op["offset"] else ends
    return infer_sliced_shape(tuple(get_shape(x)), begins, ends, strides, read_masks(op))


def infer_pad(op: Operation, x: Value, paddings: Value, *_: Value) -> Extents:
    edges = get_partial_ints(paddings)
    return (sum_extents(*axis) for axis in zip(get_shape(x), edges[::2], edges[1::2], strict=True))


def infer_depth_and_space(op: Operation, x: Value) -> Extents:
    (batch, height, width, depth), block = get_shape(x), op["block_size"]
    space, channels = (
        (divide_extent, multiply_extents) if op.name == "tfl.space_to_depth" else (multiply_extents, divide_extent)
    )
    return batch, space(height, block), space(width, block), channels(depth, block * block)


def infer_batch_and_space(op: Operation, x: Value, block: Value, edges: Value) -> Extents:
    (batch, *non_batch_extents), blocks, margins = get_shape(x), get_partial_ints(block), get_partial_ints(edges)
    axes = zip(non_batch_extents, blocks, map(sum_extents, margins[::2], margins[1::2]), strict=False)
    if op.name == "tfl.space_to_batch_nd":
        space = [divide_extent(sum_extents(extent, margin), size) for extent, size, margin in axes]
        return multiply_extents(batch, *blocks), *space, *non_batch_extents[len(blocks) :]
    space = [sum_extents(multiply_extents(extent, size), multiply_extents(margin, -1)) for extent, size, margin in axes]
    return divide_extent(batch, multiply_extents(*blocks)), *space, *non_batch_extents[len(blocks) :]


def infer_gather(op: Operation, x: Value, indices: Value) -> Extents:
    return replace_axis(get_shape(x), op["axis"], *get_shape(indices)[op["batch_dims"] :])


def infer_gather_nd(op: Operation, x: Value, indices: Value) -> Extents:
    (depth,) = require_static(get_shape(indices)[-1:])
    return get_shape(indices)[:-1] + get_shape(x)[depth:]


def infer_unsorted_segments(op: Operation, x: Value, segments: Value, count: Value) -> Extents:
    return get_partial_ints(count) + get_shape(x)[len(get_shape(segments)) :]


def infer_reduction(op: Operation, x: Value, axes: Value) -> Extents:
    shape, keep_dims = get_shape(x), op.attributes.get("keep_dims")
    if keep_dims and None in get_partial_ints(axes):
        return (None,) * x.rank
    reduced = {normalize_axis(x.rank, axis) for axis in get_constant_ints(axes)}
    return (1 if axis in reduced else extent for axis, extent in enumerate(shape) if keep_dims or axis not in reduced)


def infer_rfft2d(op: Operation, x: Value, lengths: Value) -> Extents:
    height, width = get_constant_ints(lengths)
    return *get_shape(x)[:-2], height, width // 2 + 1


def infer_fully_connected(op: Operation, x: Value, weights: Value, bias: Value) -> Extents:
    units, reduction_size = get_shape(weights)
    if not op["keep_num_dims"] and len(get_shape(x)) != 2:
        return divide_extent(multiply_extents(*get_shape(x)), reduction_size), units
    unify_extents(get_shape(x)[-1], reduction_size)
    return replace_axis(get_shape(x), -1, units)


def infer_batch_matmul(op: Operation, x: Value, y: Value) -> Extents:
    rows, left = get_shape(x)[-2:][:: -1 if op["adj_x"] else 1]
    right, columns = get_shape(y)[-2:][:: -1 if op["adj_y"] else 1]
    unify_extents(left, right)
    return *broadcast_partial_shapes(get_shape(x)[:-2], get_shape(y)[:-2]), rows, columns


def _infer_window_output_sizes(op: Operation, x: Value, sizes: PartialShape) -> Extents:
    for axis, extent, size in zip("dhw"[-len(sizes) :], get_shape(x)[1:-1], sizes, strict=True):
        stride, dilation = op[f"stride_{axis}"], op.attributes.get(f"dilation_{axis}_factor", 1)
        require(min(stride, dilation) > 0, f"strides and dilations must be positive, got {stride} and {dilation}")
        if extent is None or size is None:
            yield None
        else:
            yield WindowAxis(extent, 1 if op["padding"] == "SAME" else size, stride, dilation=dilation).output_size


def infer_convolution(op: Operation, x: Value, kernel: Value, bias: Value) -> Extents:
    extents = get_shape(kernel)
    sizes = extents[:3] if op.name == "tfl.conv_3d" else extents[1:3]
    return get_shape(x)[0], *_infer_window_output_sizes(op, x, sizes), extents[0 if op.name == "tfl.conv_2d" else -1]


def infer_pool(op: Operation, x: Value) -> Extents:
    return (
        get_shape(x)[0],
        *_infer_window_output_sizes(op, x, (op["filter_height"], op["filter_width"])),
        get_shape(x)[-1],
    )
