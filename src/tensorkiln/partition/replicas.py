"""Splitting a batch over several runners."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Array
from tensorkiln.partition.execution import Runner
from tensorkiln.transforms.tiling.batch import Batch
from tensorkiln.transforms.tiling.dimension_mapping import BatchAxis


class Split(NamedTuple):
    """`batch_size` rows in shards of `shard_size` rows. The last shard is padded with copies of the last row."""

    batch_size: int
    shard_size: int
    replicas: int
    inputs: list[BatchAxis | None]
    outputs: list[BatchAxis | None]


def split_batch(function: Operation, replicas: int) -> Split | None:
    """Resizes `function` to one replica's shard of the batch. Returns None if the batch has at most one row."""
    body = function.body
    size = next((x.shape[0] for x in body.arguments if x.rank), None)
    if size is None:
        raise UnsupportedError("replicas need an input with a batch axis")
    if size <= 1:
        return None
    batch, shard_size = Batch(function, size), -(-size // replicas)
    batch.resize(shard_size)
    inputs, outputs = ([batch.rows.get(x) for x in values] for values in (body.arguments, body.terminator.operands))
    return Split(size, shard_size, -(-size // shard_size), inputs, outputs)


class Replicated:
    def __init__(self, split: Split, runners: Sequence[Runner]) -> None:
        self._split, self._runners = split, runners

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        batch_size, shard_size, count, inputs, outputs = self._split

        def run_replica(replica: int) -> Sequence[Array]:
            rows = np.arange(replica * shard_size, (replica + 1) * shard_size)
            shard_inputs = [
                x.take(rows, 0, mode="clip") if is_sharded else x for x, is_sharded in zip(arrays, inputs, strict=True)
            ]
            return self._runners[replica](shard_inputs)

        with ThreadPoolExecutor(count) as threads:
            output_shards = zip(*threads.map(run_replica, range(count)), strict=True)
        return [
            np.concatenate(parts, rows.axis).take(range(batch_size * rows.run_length), rows.axis) if rows else parts[0]
            for parts, rows in zip(output_shards, outputs, strict=True)
        ]
