"""Data movement ops. The result is a view wherever NumPy allows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import dilate_extent, get_extents, get_other_axes
from tensorkiln.evaluate.elementwise import convert_array, to_arithmetic_type
from tensorkiln.evaluate.machine import register_evaluator
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Array, Shape


def slice_array(x: Array, ranges: Iterable[slice]) -> Array:
    """Returns `x[*ranges]` as an array, even for rank 0."""
    index: tuple[Any, ...] = (*ranges, ...)
    return np.asarray(x[index])


def make_axis_indices(shape: Shape, axis: int) -> Array:
    """Returns the indices along `axis`, as an array that broadcasts to `shape`."""
    return np.arange(shape[axis]).reshape([-1 if other == axis else 1 for other in range(len(shape))])


@register_evaluator("iota")
def _evaluate_iota(op: Operation) -> Array:
    shape = op.result.shape
    return np.broadcast_to(convert_array(make_axis_indices(shape, op["iota_dimension"]), op.result.scalar), shape)


@register_evaluator("reshape")
def _evaluate_reshape(op: Operation, x: Array) -> Array:
    return x.reshape(op.result.shape)


@register_evaluator("broadcast_in_dim")
def _evaluate_broadcast(op: Operation, x: Array) -> Array:
    axes, shape = op["broadcast_dimensions"], op.result.shape
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), get_other_axes(len(shape), axes)), shape)


@register_evaluator("transpose")
def _evaluate_transpose(op: Operation, x: Array) -> Array:
    return x.transpose(op["permutation"])


@register_evaluator("reverse")
def _evaluate_reverse(op: Operation, x: Array) -> Array:
    return np.flip(x, op["dimensions"])


@register_evaluator("slice")
def _evaluate_slice(op: Operation, x: Array) -> Array:
    return slice_array(x, map(slice, op["start_indices"], op["limit_indices"], op["strides"]))


@register_evaluator("concatenate")
def _evaluate_concatenate(op: Operation, *parts: Array) -> Array:
    return np.concatenate(parts, op["dimension"])


@register_evaluator("bitcast_convert")
def _evaluate_bitcast(op: Operation, x: Array) -> Array:
    """The parts of a wider element are in little-endian order."""
    source, target = op.operands[0].scalar, op.result.scalar
    if source.bits == target.bits:
        return x.view(target.dtype)
    octets = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    if min(source.bits, target.bits) < 8:
        bits = np.unpackbits(octets, -1, source.bits, "little")
        octets = np.packbits(bits.reshape(-1, target.bits), -1, "little")
    return octets.reshape(-1).view(target.dtype).reshape(op.result.shape)


def pad_array(x: Array, padding_value: Any, edges: Sequence[tuple[int, int, int]]) -> Array:
    """`edges` holds each axis's low and high padding, which may be negative, and the step between its elements."""
    if all(edge == (0, 0, 1) for edge in edges):
        return x
    shape, sources, targets = [], [], []
    for extent, (low, high, step) in zip(x.shape, edges, strict=True):
        shape.append(max(0, low + dilate_extent(extent, step) + high))
        first, limit = max(0, -(low // step)), min(extent, -((low - shape[-1]) // step))
        sources.append(slice(first, max(first, limit)))
        targets.append(slice(low + first * step, low + max(first, limit) * step, step))
    result = np.full(shape, padding_value, x.dtype)
    result[*targets] = x[*sources]
    return result


@register_evaluator("pad")
def _evaluate_pad(op: Operation, x: Array, padding_value: Array) -> Array:
    steps = [interior + 1 for interior in op["interior_padding"]]
    return pad_array(x, padding_value, list(zip(op["edge_padding_low"], op["edge_padding_high"], steps, strict=True)))


def _slice_clamped(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    lows = [min(max(int(start), 0), extent - size) for start, extent, size in zip(starts, x.shape, sizes, strict=True)]
    return slice_array(x, (slice(low, low + size) for low, size in zip(lows, sizes, strict=True)))


@register_evaluator("dynamic_slice")
def _evaluate_dynamic_slice(op: Operation, x: Array, *starts: Array) -> Array:
    return _slice_clamped(x, starts, op["slice_sizes"])


@register_evaluator("dynamic_update_slice")
def _evaluate_dynamic_update_slice(op: Operation, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    _slice_clamped(result, starts, update.shape)[...] = update
    return result


def compute_window_starts(
    indices: Array, vector_axis: int, window_axes: Shape, rank: int, mapped: Shape, batching: tuple[Shape, Shape]
) -> list[Array]:
    """Returns the start indices of a gather's or scatter's windows, for each of the operand's `rank` axes.

    Each array has the axes of the gather's result or the scatter's updates, with extents of 1 on `window_axes`.
    `batching` pairs axes of the operand with axes of the indices.
    """
    max_index = 1 << 62  # exceeds any extent, and adding one does not overflow
    vectors = np.minimum(indices, max_index) if indices.dtype == np.uint64 else to_arithmetic_type(indices)
    vectors = np.clip(vectors.astype(np.int64), -max_index, max_index)
    vectors = vectors[None] if vector_axis == indices.ndim else np.moveaxis(vectors, vector_axis, 0)
    batch = vectors.shape[1:]
    starts = dict(zip(mapped, vectors, strict=True))
    starts.update(
        (axis, make_axis_indices(batch, paired - (paired > vector_axis)))
        for axis, paired in zip(*batching, strict=True)
    )
    origin = np.zeros((1,) * len(batch), np.int64)
    return [np.expand_dims(starts.get(axis, origin), window_axes) for axis in range(rank)]


@register_evaluator("gather")
def _evaluate_gather(op: Operation, x: Array, indices: Array) -> Array:
    shape, offset_axes = op.result.shape, op["offset_dims"]
    if not x.size:
        return np.zeros(shape, x.dtype)
    batching = op["operand_batching_dims"], op["start_indices_batching_dims"]
    index = compute_window_starts(indices, op["index_vector_dim"], offset_axes, x.ndim, op["start_index_map"], batching)
    last_starts = [extent - max(size, 1) for extent, size in zip(x.shape, op["slice_sizes"], strict=True)]
    for axis, last in zip(op["start_index_map"], get_extents(last_starts, op["start_index_map"]), strict=True):
        index[axis] = np.clip(index[axis], 0, last)
    for axis, offset_axis in zip(
        get_other_axes(x.ndim, op["collapsed_slice_dims"], batching[0]), offset_axes, strict=True
    ):
        index[axis] = index[axis] + make_axis_indices(shape, offset_axis)
    return np.broadcast_to(x[*index], shape)
