"""Data movement ops with a static access pattern. The short rules are in movement.rules."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.dialects.stablehlo import hlo, shapes
from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32, Quantized
from tensorkiln.lowering.tfl_to_stablehlo import common
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    cast_from_storage,
    check_index_bounds,
    get_storage,
    require_constant_ints,
)
from tensorkiln.rewrite import RuleSet


def get_unsqueezed_axes(shape: Sequence[int | None], axes: Sequence[int]) -> Sequence[int]:
    """Returns the axes that remain after squeezing `axes`, or all axes of extent 1 if `axes` is empty."""
    dropped = {hlo.normalize_axis(len(shape), axis) for axis in axes} or {
        axis for axis, n in enumerate(shape) if n == 1
    }
    require(all(shape[axis] == 1 for axis in dropped), f"cannot squeeze the axes {axes} of {shape}")
    return get_other_axes(len(shape), list(dropped))


def split_by_sizes(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    """One size may be -1."""
    extent = x.shape[hlo.normalize_axis(x.rank, axis)]
    ends = list(itertools.accumulate((extent - sum(sizes) - 1 if size == -1 else size for size in sizes), initial=0))
    require(ends[-1] == extent, f"cannot split {extent} elements into {sizes}")
    return [hlo.slice_axis(x, axis, start, end) for start, end in itertools.pairwise(ends)]


def split_evenly(x: Value, axis: int, count: int) -> list[Value]:
    return split_by_sizes(x, axis, [x.shape[hlo.normalize_axis(x.rank, axis)] // max(1, count)] * count)


def get_padding_pairs(op: Operation, operand: Value) -> list[tuple[int, int]]:
    largest = max(require_constant_ints(op, operand), default=0)  # an int64 amount may have saturated
    require(largest < 2**31 - 1, f"the padding {largest} must be less than the int32 maximum")
    amounts = require_constant_ints(op, operand)
    require(min(amounts, default=0) >= 0, f"padding and crops must not be negative, got {amounts}")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def get_zero_point(value: Value) -> int:
    return value.element.zero_point if isinstance(value.element, Quantized) else 0


RULES = RuleSet().load(Path(__file__).with_suffix(".rules"), {**vars(shapes), **vars(hlo), **vars(common), **globals()})


@RULES.on("tfl.tile")
def _lower_tile(op: Operation) -> Value:
    x, multiples = op.operands
    counts = require_constant_ints(op, multiples)
    require(max(counts, default=0) < 2**31 - 1, f"the multiples {counts} must be less than the int32 maximum")
    pairs = list(zip(counts, x.shape, strict=True))
    for axis, (count, extent) in enumerate(pairs):  # one at a time, so that the rank grows by 1 at most
        if count != 1:
            outer, inner = x.shape[:axis], x.shape[axis + 1 :]
            copies = hlo.broadcast_to(hlo.expand_dims(x, axis), (*outer, count, extent, *inner))
            x = hlo.reshape(copies, (*outer, count * extent, *inner))
    return x


@RULES.on("tfl.mirror_pad")
def _lower_mirror_pad(op: Operation) -> Value:
    x, paddings = op.operands
    skipped = int(op["mode"] == "REFLECT")  # the edge itself is not repeated
    for axis, ((low, high), extent) in enumerate(zip(get_padding_pairs(op, paddings), x.shape, strict=True)):
        ranges = [(skipped, skipped + low), (extent - skipped - high, extent - skipped)]
        head, tail = ([hlo.reverse(hlo.slice_axis(x, axis, a, b), [axis])] if a < b else [] for a, b in ranges)
        x = hlo.concatenate([*head, x, *tail], axis) if head or tail else x
    return x


def _reshape_and_transpose(
    x: Value, split_shape: Sequence[int], permutation: Sequence[int], shape: Sequence[int]
) -> Value:
    return hlo.reshape(hlo.transpose(hlo.reshape(x, split_shape), permutation), shape)


@RULES.on("tfl.space_to_depth", "tfl.depth_to_space")
def _lower_space_depth_conversion(op: Operation) -> Value:
    (x,), block = op.operands, op["block_size"]
    require(
        x.rank == 4 and block > 0, f"expected an input of rank 4 and a positive block_size, got {x.shape} and {block}"
    )
    batch, height, width, depth = x.shape
    if op.name == "tfl.space_to_depth":
        split_shape = (batch, height // block, block, width // block, block, depth)
        shape = (batch, height // block, width // block, depth * block**2)
    else:
        split_shape = (batch, height, width, block, block, depth // block**2)
        shape = (batch, height * block, width * block, depth // block**2)
    return _reshape_and_transpose(x, split_shape, (0, 1, 3, 2, 4, 5), shape)


def _get_block_shape_and_padding(op: Operation) -> tuple[Sequence[int], list[tuple[int, int]]]:
    """Returns the block shape, and the padding or crop of every axis."""
    x, block, amounts = op.operands
    extents, spatial = require_constant_ints(op, block), get_padding_pairs(op, amounts)
    require(
        len(extents) == len(spatial) < x.rank and min(extents, default=1) > 0,
        f"invalid block shape {extents} for an input of shape {x.shape}",
    )
    return extents, [(0, 0), *spatial, *[(0, 0)] * (x.rank - len(extents) - 1)]


@RULES.on("tfl.space_to_batch_nd")
def _lower_space_to_batch(op: Operation) -> Value:
    block, padding = _get_block_shape_and_padding(op)
    x, count = hlo.pad(get_storage(op.operands[0]), padding, get_zero_point(op.result)), len(block)
    grid, trailing_extents = (
        [extent // size for extent, size in zip(x.shape[1:], block, strict=False)],
        x.shape[count + 1 :],
    )
    split_shape = (x.shape[0], *itertools.chain(*zip(grid, block, strict=True)), math.prod(trailing_extents))
    permutation = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return cast_from_storage(
        _reshape_and_transpose(x, split_shape, permutation, (x.shape[0] * math.prod(block), *grid, *trailing_extents)),
        op.result.element,
    )


@RULES.on("tfl.batch_to_space_nd")
def _lower_batch_to_space(op: Operation) -> Value:
    (block, crops), x = _get_block_shape_and_padding(op), op.operands[0]
    count, batch = len(block), x.shape[0] // math.prod(block)
    grid, trailing_extents = x.shape[1 : count + 1], x.shape[count + 1 :]
    permutation = (count, *itertools.chain(*((count + 1 + axis, axis) for axis in range(count))), 2 * count + 1)
    shape = (batch, *(extent * size for extent, size in zip(grid, block, strict=True)), *trailing_extents)
    uncropped = _reshape_and_transpose(x, (*block, batch, *grid, math.prod(trailing_extents)), permutation, shape)
    return hlo.slice(
        uncropped, (low for low, _ in crops), (n - high for n, (_, high) in zip(shape, crops, strict=True))
    )


def _set_diagonal(x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    require(
        diagonal.shape == (*x.shape[:-2], min(rows, columns)),
        f"{diagonal.shape} is not the shape of the diagonal of {x.shape}",
    )
    on_diagonal = hlo.iota(x.shape, -2).equals(hlo.iota(x.shape, -1))
    return hlo.select(on_diagonal, hlo.expand_dims(diagonal, -1 if rows <= columns else -2), x)


@RULES.on("tfl.matrix_set_diag")
def _lower_matrix_set_diag(op: Operation) -> Value:
    return _set_diagonal(*op.operands)


@RULES.on("tfl.matrix_diag")
def _lower_matrix_diag(op: Operation) -> Value:
    (diagonal,) = op.operands
    return _set_diagonal(hlo.constant(0, diagonal.scalar, (*diagonal.shape, diagonal.shape[-1])), diagonal)


@RULES.on("tfl.reverse_sequence")
def _lower_reverse_sequence(op: Operation) -> Value:
    x, lengths = op.operands
    leading = [hlo.normalize_axis(x.rank, op[name]) for name in ("batch_dim", "seq_dim")]
    permutation = (*leading, *get_other_axes(x.rank, leading))
    rows = hlo.transpose(x, permutation)
    check_index_bounds(lengths, rows.shape[1] + 1, str(op.location))
    ends, steps = hlo.reshape(hlo.convert(lengths, I32), (rows.shape[0], 1)), hlo.iota(rows.shape[:2], 1)
    reversed_rows = hlo.take(rows, hlo.select(steps < ends, ends - 1 - steps, steps), 1, batch_axes=1)
    return hlo.transpose(reversed_rows, map(permutation.index, range(x.rank)))


@RULES.on("tfl.broadcast_args")
def _lower_broadcast_args(op: Operation) -> Value:
    rank = max(shape.size for shape in op.operands)
    first, second = (hlo.pad(shape, [(rank - shape.size, 0)], 1) for shape in op.operands)
    hlo.check(first.equals(second) | first.equals(1) | second.equals(1), f"{op.location}: the shapes do not broadcast")
    return hlo.select(first.equals(1), second, first)
