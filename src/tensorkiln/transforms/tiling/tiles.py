"""Tiles of a tensor, and the ops that read, write and compute one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, compact_array, insert_before, insert_op
from tensorkiln.ir.types import Shape, Tensor
from tensorkiln.transforms.tiling.dimension_mapping import resize_attributes


class Span(NamedTuple):
    """Along one axis, a tile covers `size` positions, starting at `tile_index * step + offset`."""

    size: int
    tile_index: Value | None = None  # None if `tile_count` is 1
    tile_count: int = 1
    step: int = 0
    offset: int = 0


Tile = tuple[Span, ...]  # one for each axis


def split_axis(axis_size: int, tile_size: int, index: Value) -> Span:
    count = -(-axis_size // tile_size)
    return Span(tile_size, index if count > 1 else None, count, tile_size)


def get_tile_shape(tile: Tile) -> Shape:
    return tuple(span.size for span in tile)


def _build_starts(tile: Tile) -> list[Value | int]:
    return [span.tile_index * span.step if span.tile_index else 0 for span in tile]


def extract_tile(value: Value, tile: Tile, anchor: Operation, fill_value: Any = None) -> Value:
    """Out-of-bounds elements are `fill_value`, or unspecified if it is None. Inserts the pad op before `anchor`."""
    shape = get_tile_shape(tile)
    if fill_value is None and value.constant is not None:
        stored = compact_array(value.constant)
        pairs = zip(tile, stored.shape, strict=True)
        if all(size == 1 or (span.size, span.tile_count, span.offset) == (size, 1, 0) for span, size in pairs):
            return hlo.constant(stored, None, shape)
    padding = [
        (-span.offset, max(0, (span.tile_count - 1) * span.step + span.offset + span.size - size))
        for span, size in zip(tile, value.shape, strict=True)
    ]
    if any(map(any, padding)):
        with insert_before(anchor):
            value = hlo.pad(value, padding, 0 if fill_value is None else fill_value)
    return hlo.dynamic_slice(value, _build_starts(tile), shape)


def insert_tile(destination: Value, update: Value, tile: Tile) -> Value:
    """Writes `update` to `tile` of `destination`. Every tile must be in bounds."""
    return hlo.dynamic_update_slice(destination, update, _build_starts(tile))


def clone_on_tiles(op: Operation, operands: Sequence[Value], shape: Shape) -> Operation:
    """Inserts a clone of `op` with the tiled `operands` and the result shape `shape`."""
    copy = insert_op(op.clone({}))
    copy.set_operands(operands)
    copy.result.type = Tensor(shape, op.result.element)
    resize_attributes(copy, op.operands[0].shape, operands[0].shape)
    return copy
