"""Rebuilding a producer chain for one tile of its result.

Tiles are independent: each recomputes the halo that its windows read. Out-of-bounds halo elements are replaced by the
padding value of the op that reads them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, dilate_extent, get_window_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.transforms.stablehlo.axes import CONVOLUTIONS, get_zero_points
from tensorkiln.transforms.tiling.dimension_mapping import get_axis_labels
from tensorkiln.transforms.tiling.tiles import Span, Tile, clone_on_tiles, extract_tile, get_tile_shape

WINDOW_OPS = (*CONVOLUTIONS, "stablehlo.reduce_window")


def get_windows(op: Operation) -> list[WindowAxis]:
    """Returns the window of each axis, except a convolution's channel axis, which must be last."""
    windows = get_window_axes(op)
    return [WindowAxis(op.operands[0].shape[0], 1), *windows] if op.name in CONVOLUTIONS else windows


def compute_input_size(window: WindowAxis, output_size: int) -> int:
    """The number of positions that `output_size` consecutive windows cover, halo included."""
    return (output_size - 1) * window.stride + dilate_extent(window.size, window.dilation)


def build_chain_tile(ops: Sequence[Operation], tile: Tile) -> Value:
    """Computes `tile` of the last op's result. The users of an inner result must all read the same tile of it."""
    tiles, produced = {ops[-1].result: tile}, {op.result for op in ops}
    operand_tiles: dict[Operation, list[Tile]] = {}
    for op in reversed(ops):
        operand_tiles[op] = _map_tile_to_operands(op, tiles[op.result], op.operands[0] not in produced)
        tiles.update(pair for pair in zip(op.operands, operand_tiles[op], strict=False) if pair[0] in produced)
    built: dict[tuple[Value, Tile], Value] = {}
    for op in ops:
        result_tile, keys = tiles[op.result], list(zip(op.operands, operand_tiles[op], strict=False))
        if op.name in WINDOW_OPS:
            copy = _clone_window_op(op, built.get(keys[0]), operand_tiles[op][0], result_tile, ops[-1])
        else:
            built |= {key: extract_tile(*key, ops[-1]) for key in dict.fromkeys(keys) if key not in built}
            copy = clone_on_tiles(op, [built[key] for key in keys], get_tile_shape(result_tile))
        built[op.result, result_tile] = copy.result
    return built[ops[-1].result, tile]


def _map_tile_to_operands(op: Operation, tile: Tile, is_input: bool) -> list[Tile]:
    """Returns the operand tiles; for a window op, only the first. Untiled axes include a halo only if `is_input`."""
    if op.name in WINDOW_OPS:
        spans = list(map(Span, op.operands[0].shape))
        for axis, (span, window) in enumerate(zip(tile, get_windows(op), strict=False)):
            if span.tile_index or is_input:
                step, offset = span.step * window.stride, span.offset * window.stride - window.low
                spans[axis] = span._replace(size=compute_input_size(window, span.size), step=step, offset=offset)
        return [tuple(spans)]
    *operand_labels, result_labels = get_axis_labels(op) or ()
    by_label = {label: span for label, span in zip(result_labels, tile, strict=True) if label is not None}
    return [
        tuple(by_label.get(label, Span(size)) for label, size in zip(axis_labels, operand.shape, strict=True))
        for operand, axis_labels in zip(op.operands, operand_labels, strict=True)
    ]


def _clone_window_op(op: Operation, x: Value | None, tile: Tile, result_tile: Tile, anchor: Operation) -> Operation:
    """`x` is `tile` of the first operand, or None if the chain does not compute that operand."""
    windows, is_convolution = get_windows(op), op.name in CONVOLUTIONS
    fill_value = get_zero_points(op)[0] if is_convolution else op.operands[1].constant
    padding = [(w.low, w.high) if x and not span.tile_index else (0, 0) for span, w in zip(tile, windows, strict=False)]
    x = _mask_halo(x, tile, windows, fill_value) if x else extract_tile(op.operands[0], tile, anchor, fill_value)
    copy = clone_on_tiles(op, [x, *op.operands[1:]], get_tile_shape(result_tile))
    copy.attributes["padding"] = tuple(padding[is_convolution:])
    return copy


def _mask_halo(x: Value, tile: Tile, windows: Sequence[WindowAxis], fill_value: Any) -> Value:
    for axis, (span, window) in enumerate(zip(tile, windows, strict=False)):
        if span.tile_index and (window.low or window.high):
            positions = span.tile_index * span.step + hlo.constant(span.offset + np.arange(span.size), I32)
            is_inside = hlo.broadcast_to((positions >= 0) & (positions < window.extent), x.shape, [axis])
            x = hlo.select(is_inside, x, hlo.constant(fill_value, x.scalar, x.shape))
    return x
