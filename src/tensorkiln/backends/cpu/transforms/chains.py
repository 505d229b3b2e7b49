"""Finds the chains of layers that benefit from spatial tiling, and their tile shapes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.generators.reduce import get_combiner
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.transforms import winograd
from tensorkiln.dialects.stablehlo.shapes import WindowAxis, get_window_axes
from tensorkiln.ir import Block, Operation, Trait, Value
from tensorkiln.ir.types import I32, Shape
from tensorkiln.transforms.stablehlo.axes import CONVOLUTIONS
from tensorkiln.transforms.tiling.producers import WINDOW_OPS, compute_input_size, get_windows

MAX_LAYERS = 4
MIN_SPATIAL_TILES = 7  # the tiles are the parallel tasks
MIN_WINOGRAD_TILES = 32  # per spatial tile; with fewer, loading the weights dominates
MAX_TILE_HEIGHT = 64
WIDTH_DIVISORS = (1, 2, 3, 4, 6, 8, 12, 16)
# (minimum tensor bytes, cycles per byte that is written and read back). Prefetching hides most of the L3 latency, so
# spatial tiling is profitable only for tensors that approach the L3 capacity, regardless of the L2 size.
SPILL_CYCLES = ((12 << 20, 0.3), (6 << 20, 0.1))
OVERFLOW_CYCLES = ((2, 0.1), (0.5, 0.05))  # likewise within a tile, in multiples of the L2 size
COPY_CYCLES, WEIGHT_CYCLES = 0.08, 0.015  # per byte copied, and per byte of weights that each tile reads
EPILOGUE_CYCLES = 1.5  # for each vector of results


class Layer(NamedTuple):
    """A convolution or a pool, and the following elementwise ops up to a point where only one value is live."""

    ops: list[Operation]

    @property
    def x(self) -> Value:
        return self.ops[0].operands[0]

    @property
    def y(self) -> Value:
        return self.ops[-1].result

    @property
    def axes(self) -> list[WindowAxis]:
        """Batch, rows and columns."""
        return get_windows(self.ops[0])[:3]

    def compute_input_extents(self, extents: Shape) -> Shape:
        """Returns the input extents that are required to compute a result of `extents`."""
        return tuple(map(compute_input_size, self.axes, extents))


class Chain(NamedTuple):
    layers: Sequence[Layer]
    tile_shape: Shape  # of the last result
    saved_cycles: float

    @property
    def counts(self) -> Shape:
        return tuple(
            -(-extent // tile_extent)
            for extent, tile_extent in zip(self.layers[-1].y.shape, self.tile_shape, strict=False)
        )


def find_profitable_chains(block: Block, target: CpuTarget) -> Iterator[Chain]:
    for layers in _find_layer_sequences(block):
        best: list[list[Chain]] = [[]]  # indexed by the number of leading layers
        for end in range(1, len(layers) + 1):
            starts = range(max(0, end - MAX_LAYERS), end)
            candidates = [
                [*best[start], chain] for start in starts if (chain := _choose_tile_shape(layers[start:end], target))
            ]
            best.append(max([best[-1], *candidates], key=lambda chains: sum(chain.saved_cycles for chain in chains)))
        yield from best[-1]


def _is_layer_root(op: Operation) -> bool:
    if op.name not in WINDOW_OPS or op.operands[0].rank != 4:
        return False
    if op.operands[1].constant is None or any(
        min(a.low, a.high) < 0 or a.base_dilation > 1 for a in get_window_axes(op)
    ):
        return False
    is_pool = op.name not in CONVOLUTIONS
    return not is_pool or (get_combiner(op) is not None and get_window_axes(op)[3] == WindowAxis(op.result.shape[3], 1))


def _find_layer_sequences(block: Block) -> Iterator[list[Layer]]:
    """Yields sequences of layers in which each layer is the only user of the previous one."""
    order, visited = {op: index for index, op in enumerate(block)}, set[Operation]()
    for op in block:
        layers, users = list[Layer](), [op]
        while len(users) == 1 and users[0] in order and users[0] not in visited and _is_layer_root(users[0]):
            layers.append(layer := _collect_layer(users[0], order, visited))
            visited.update(layer.ops)
            users = list(layer.y.users)
        if layers:
            yield layers


def _collect_layer(first: Operation, order: dict[Operation, int], visited: set[Operation]) -> Layer:
    ops, length = [first], 1
    while users := {user for op in ops for user in op.result.users}.difference(ops):
        next_op = min(users, key=lambda user: order.get(user, -1))
        if next_op not in order or next_op in visited or Trait.ELEMENTWISE not in next_op.definition.traits:
            break
        ops.append(next_op)
        if all(user in ops for op in ops[:-1] for user in op.result.users):
            length = len(ops)
    return Layer(ops[:length])


def _choose_tile_shape(layers: Sequence[Layer], target: CpuTarget) -> Chain | None:
    costs = [_estimate_layer_costs(layer, target) for layer in layers]
    saved = sum(_estimate_spill_cycles(_count_bytes(layer.y), SPILL_CYCLES) for layer in layers[:-1])
    for layer, cost in zip(layers, costs, strict=True):
        saved += _estimate_spill_cycles(cost.transformed * math.prod(layer.y.shape[:3]), SPILL_CYCLES)
    if not saved:
        return None
    _, height, width, _ = layers[-1].y.shape
    tile_shapes = itertools.product(
        [1], range(1, min(height, MAX_TILE_HEIGHT) + 1), {-(-width // n) for n in WIDTH_DIVISORS}
    )
    chains = [Chain(layers, tile_shape, 0) for tile_shape in sorted(tile_shapes)]
    candidates = [chain._replace(saved_cycles=saved - _estimate_overhead(chain, costs, target)) for chain in chains]
    best = max(candidates, key=lambda chain: chain.saved_cycles)
    return best if best.saved_cycles > 0 else None


class _Costs(NamedTuple):
    cycles: float  # for each pixel of the result
    side: int  # of the squares of pixels that are computed together
    transformed: int  # bytes per pixel of Winograd's intermediate tensors
    weights: int  # bytes


def _estimate_layer_costs(layer: Layer, target: CpuTarget) -> _Costs:
    op, channels = layer.ops[0], layer.y.shape[3]
    weights = op.operands[1].constant
    assert weights is not None
    if op.name not in CONVOLUTIONS:
        vectors = -(-channels // target.get_lane_count(op.result.scalar))
        return _Costs(vectors * (math.prod(axis.size for axis in layer.axes) + EPILOGUE_CYCLES), 1, 0, 0)
    # Integers of any result type are summed in 32-bit lanes.
    accumulator, group = (op.result.scalar, 1) if op.result.scalar.is_float else (I32, target.vectors.dot.group)
    vectors = -(-channels // target.get_lane_count(accumulator))
    steps, size = weights.size / channels / group, accumulator.size // group
    rate, algorithm = target.vectors.multiplies_per_cycle, None
    if op["feature_group_count"] == 1 and group < 4:
        algorithm = winograd.choose_algorithm(target, layer.x.shape[0], size, weights, layer.axes[1:], accumulator)
    if algorithm is None:
        return _Costs(vectors * (steps / rate + EPILOGUE_CYCLES), 1, 0, weights.size * size)
    output_tile_size, points = len(algorithm.outputs), len(algorithm.inputs) ** 2
    cycles = points / output_tile_size**2 * vectors * (steps / 9 / rate + 2 * winograd.TRANSFORM_CYCLES)
    transformed = points * (layer.x.shape[3] * size + channels * accumulator.size) // output_tile_size**2
    return _Costs(cycles, output_tile_size, transformed, weights.size // 9 * points * size)


def _estimate_overhead(chain: Chain, costs: Sequence[_Costs], target: CpuTarget) -> float:
    """Returns the cycles spent on recomputed pixels, reloaded weights and remaining cache misses."""
    count, extents, overhead, y = math.prod(chain.counts), chain.tile_shape, 0.0, chain.layers[-1].y
    if count < MIN_SPATIAL_TILES:
        return math.inf
    for layer, cost in zip(chain.layers[::-1], costs[::-1], strict=True):
        pixels, full_size = (_count_pixels(shape, cost.side) for shape in (extents, layer.y.shape))
        if cost.transformed and pixels < MIN_WINOGRAD_TILES * cost.side**2:
            return math.inf
        overhead += cost.cycles * (count * pixels - full_size) + WEIGHT_CYCLES * count * cost.weights
        spatial_extents, extents = extents[1:], layer.compute_input_extents(extents)
        working_set = pixels * (_count_bytes(layer.y) // math.prod(layer.y.shape[:3]) + cost.transformed)
        working_set += math.prod(extents) * layer.x.shape[3] * layer.x.scalar.size
        overhead += count * _estimate_spill_cycles(working_set, OVERFLOW_CYCLES, target.l2_bytes)
        overhead += count * working_set * COPY_CYCLES * any(extent % cost.side for extent in spatial_extents)
    is_cropped = any(full_size % tile_extent for full_size, tile_extent in zip(y.shape, chain.tile_shape, strict=False))
    return overhead + is_cropped * COPY_CYCLES * _count_bytes(y)


def _estimate_spill_cycles(size: int, rates: Sequence[tuple[float, float]], unit_bytes: int = 1) -> float:
    return size * next((cycles for threshold, cycles in rates if size > threshold * unit_bytes), 0)


def _count_pixels(shape: Shape, side: int) -> int:
    return shape[0] * math.prod(extent + -extent % side for extent in shape[1:3])


def _count_bytes(value: Value) -> int:
    return value.size * value.scalar.size
