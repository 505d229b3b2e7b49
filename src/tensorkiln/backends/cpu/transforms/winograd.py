"""3x3 convolution with fewer multiplies (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").

The image is split into overlapping tiles. Tiles and kernel are transformed, multiplied pointwise (which over all
tiles and channels is one matrix product per point), and transformed back.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis
from tensorkiln.ir import Value, build_value
from tensorkiln.ir.types import Array, Scalar
from tensorkiln.transforms.stablehlo.axes import build_batched_dot

Matrix = tuple[tuple[int, ...], ...]
TRANSFORM_CYCLES = 5  # per vector and point, including its loads and stores
WEIGHT_BYTES_PER_CYCLE = 6


class Algorithm(NamedTuple):
    inputs: Matrix
    taps: Matrix  # times `scale`, which makes them integers
    outputs: Matrix
    scale: int


# fmt: off
F2X2_3X3 = Algorithm(
    ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    ((1, 1, 1, 0), (0, 1, -1, -1)),
    2,
)
F4X4_3X3 = Algorithm(
    ((4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
     (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1)),
    ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)),
    ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    24,
)
# fmt: on


def choose_algorithm(
    target: CpuTarget, batches: int, element_size: int, taps: Array, axes: Sequence[WindowAxis], result_element: Scalar
) -> Algorithm | None:
    """Returns the fastest algorithm, or None for direct convolution. For integers, only F(2x2, 3x3) is exact."""
    if [(axis.size, axis.stride, axis.dilation) for axis in axes] != [(3, 1, 1)] * 2:
        return None
    lanes, (inputs, outputs) = target.get_lane_count(result_element), taps.shape[2:]
    rate = target.vectors.multiplies_per_cycle * result_element.size // element_size

    def estimate_cycles(algorithm: Algorithm | None) -> float:
        output_tile_size, points = (len(algorithm.outputs), len(algorithm.inputs) ** 2) if algorithm else (1, 9)
        tiles = batches * math.prod(math.ceil(axis.output_size / output_tile_size) for axis in axes)
        vectors = math.ceil(inputs / lanes), math.ceil(outputs / lanes)
        pixels = lanes // outputs if not algorithm and lanes % outputs == 0 else 1  # that share a vector
        effective_tiles = tiles * (pixels + 2) / (3 * pixels)
        product = max(
            effective_tiles * inputs * vectors[1] / rate, inputs * outputs * element_size / WEIGHT_BYTES_PER_CYCLE
        )
        return float(points * (product + (tiles * sum(vectors) * TRANSFORM_CYCLES if algorithm else 0)))

    return min((None, F2X2_3X3, F4X4_3X3) if result_element.is_float else (None, F2X2_3X3), key=estimate_cycles)


def build_convolution(
    algorithm: Algorithm,
    x: Value,
    taps: Array,
    axes: Sequence[WindowAxis],
    result_element: Scalar,
    padding_value: int | Value,
) -> Value:
    output_tile_size, input_tile_size, (inputs, outputs) = len(algorithm.outputs), len(algorithm.inputs), taps.shape[2:]
    batches, (tile_row_count, tile_column_count) = (
        x.shape[0],
        (math.ceil(axis.output_size / output_tile_size) for axis in axes),
    )
    tiles = image = hlo.pad(
        x,
        [(0, 0), *((axis.low, axis.high + -axis.output_size % output_tile_size) for axis in axes), (0, 0)],
        padding_value,
    )
    for axis, count in ((2, tile_column_count), (1, tile_row_count)):
        tiles = hlo.take(
            tiles, hlo.constant(np.add.outer(np.arange(count) * output_tile_size, np.arange(input_tile_size))), axis
        )
    transformed = build_value(
        "tk.transform",
        hlo.reshape(tiles, (-1, input_tile_size, tile_column_count, input_tile_size, inputs)),
        matrix=algorithm.inputs,
    )
    points = hlo.reshape(hlo.transpose(transformed, (1, 3, 0, 2, 4)), (input_tile_size * input_tile_size, -1, inputs))

    tap_transform = np.kron(algorithm.taps, algorithm.taps) / (algorithm.scale**2 if result_element.is_float else 1)
    exact_dtype = np.result_type(taps.dtype, np.float32)
    weights = (tap_transform.astype(exact_dtype) @ taps.reshape(9, -1).astype(exact_dtype, copy=False)).reshape(
        -1, inputs, outputs
    )
    products = build_batched_dot(points, hlo.constant(weights, x.scalar), result_element=result_element)

    gathered = hlo.transpose(
        hlo.reshape(products, (input_tile_size, input_tile_size, batches * tile_row_count, tile_column_count, outputs)),
        (2, 0, 3, 1, 4),
    )
    if result_element.is_float:
        y = build_value("tk.guarded_transform", gathered, image, hlo.constant(taps), matrix=algorithm.outputs)
    else:
        y = build_value("tk.transform", gathered, matrix=algorithm.outputs) >> (algorithm.scale**2).bit_length() - 1
    y = hlo.reshape(y, (batches, tile_row_count * output_tile_size, tile_column_count * output_tile_size, outputs))
    return hlo.slice(y, (0,) * 4, (batches, axes[0].output_size, axes[1].output_size, outputs))
