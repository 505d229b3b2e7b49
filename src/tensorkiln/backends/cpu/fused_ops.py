"""Emitting the elementwise ops of a fusion on one tile."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tensorkiln.backends.cpu.kernel import CpuKernel
from tensorkiln.backends.cpu.tile import Tile, load_tile, store_tile
from tensorkiln.codegen import elementwise
from tensorkiln.codegen.fusion.group import Fusion, skip_reshapes
from tensorkiln.codegen.memory import View
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value


def compute_tile(
    kernel: CpuKernel, fusion: Fusion, tile: Tile, requested: Iterable[Value], precomputed: Mapping[Value, Value]
) -> list[Value]:
    """Returns the vectors of the `requested` values. Ops whose results are in `precomputed` are not emitted."""
    vectors = dict(precomputed)

    def get_vector(value: Value) -> Value:
        if value not in vectors:
            vectors[value] = load_tile(kernel, fusion.inputs[value], tile)
        return vectors[value]

    for op in fusion.ops:
        if op.result not in precomputed:
            vectors[op.result] = elementwise.emit_op(kernel, op, [get_vector(skip_reshapes(x)) for x in op.operands])
    return [get_vector(value) for value in requested]


def emit_tile(kernel: CpuKernel, fusion: Fusion, tile: Tile, precomputed: Mapping[Value, Value]) -> None:
    """Computes and stores one tile of each output."""
    vectors = compute_tile(kernel, fusion, tile, [value for value, _ in fusion.outputs], precomputed)
    for (_, view), vector in zip(fusion.outputs, vectors, strict=True):
        store_tile(kernel, view, tile, vector)


def emit_epilogue(
    kernel: CpuKernel, fusion: Fusion, result: Value, tiles: Sequence[Tile], vectors: Sequence[Value]
) -> None:
    """`vectors` hold `result` on `tiles`. If the outputs are narrower, several tiles are joined to fill a vector."""
    narrowing = result.scalar.size // min(value.scalar.size for value, _ in fusion.outputs)
    pending = list(zip(tiles, vectors, strict=True))
    while pending:
        full = itertools.takewhile(lambda x: len(x[0].elements) == x[0].lanes > 1, pending[: max(1, narrowing)])
        count = 1 << max(1, len(list(full))).bit_length() - 1
        (parts, values), pending = zip(*pending[:count], strict=True), pending[count:]
        tile = Tile(
            parts[0].induction_variables, np.concatenate([part.elements for part in parts]), count * parts[0].lanes
        )
        emit_tile(kernel, fusion, tile, {result: k.concatenate(values)})


def match_bias(fusion: Fusion, result: Value) -> tuple[Value, View | None]:
    """If a constant is added to `result`, returns the sum and that constant, which can initialize the accumulators."""
    users = [op for op in fusion.ops if result in map(skip_reshapes, op.operands)]
    if len(users) == 1 and users[0].name == "stablehlo.add" and all(result is not x for x, _ in fusion.outputs):
        for view in map(fusion.inputs.get, map(skip_reshapes, users[0].operands)):
            if view and view.buffer.array is not None:
                return users[0].result, view
    return result, None
