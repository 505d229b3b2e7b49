"""Runs the early layers on one batch tile at a time, so that their intermediate results stay in the cache."""

import itertools

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.ir import Operation, compact_array
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.stablehlo.axes import CONVOLUTIONS, DOTS
from tensorkiln.transforms.tiling.batch import loop_over_batch_tiles

LAYERS = (*CONVOLUTIONS, *DOTS)


def tile_batch(module: Operation, cache_bytes: int) -> None:
    cache_bytes //= 2  # the other half is reserved for weights
    for function in func.get_entry_points(module).values():
        size = next((x.shape[0] for x in function.body.arguments if x.rank), 1)
        ops = list(itertools.takewhile(lambda op: not op.has_effect, function.body))
        layers = [op for op in ops if op.name in LAYERS]
        if size < 2 or not layers:
            continue
        max_tile_size = size * cache_bytes // max(1, *map(_count_activation_bytes, layers))
        tile_size = max(count for count in range(1, max(1, min(size, max_tile_size)) + 1) if size % count == 0)
        # Each iteration rereads the weights, so the loop covers the prefix of layers with the largest net saving.
        saved_bytes = [
            _count_activation_bytes(op) * (_count_activation_bytes(op) > cache_bytes)
            - _count_weight_bytes(op) * (size // tile_size - 1)
            for op in layers
        ]
        if tile_size < size and (count := int(np.argmax(np.cumsum([0, *saved_bytes])))):
            loop_over_batch_tiles(function, ops[: ops.index(layers[count])] if layers[count:] else ops, size, tile_size)
    erase_dead_code(module)


def _count_activation_bytes(layer: Operation) -> int:
    """Returns the activation bytes read and written. Accumulators are narrowed before they are stored."""
    return (layer.operands[0].size + layer.result.size) * layer.operands[0].scalar.size


def _count_weight_bytes(layer: Operation) -> int:
    weights = layer.operands[1].constant
    return 0 if weights is None else compact_array(weights).nbytes
