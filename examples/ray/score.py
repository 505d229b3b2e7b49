"""Scores a Parquet data set with a model, on Ray Data.  Usage: score.py MODEL SOURCE DESTINATION [WORKERS]

Each of the model's inputs is read from the column with its name. The outputs become new columns.
"""

import sys
from pathlib import Path

import numpy as np
import ray

import tensorkiln

BATCH_SIZE = 256


class Scorer:
    """Ray creates one in each worker. The model's bytes are sent with it, so workers need no shared disk."""

    def __init__(self, content: bytes) -> None:
        self.model = tensorkiln.load(content, threads=1)  # as many threads as the worker has CPUs

    def __call__(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = [np.stack(columns[x.name]).astype(x.dtype).reshape(-1, *x.shape[1:]) for x in self.model.inputs]
        count = len(inputs[0])
        # Padding a partial batch keeps the shape constant, so the model is compiled once.
        results = self.model(*(x.take(range(BATCH_SIZE), axis=0, mode="clip") for x in inputs))
        return columns | {name: result[:count] for name, result in results.items()}


def score(model: str, source: str, destination: str, workers: int = 2, scorer: type[Scorer] = Scorer) -> None:
    rows = ray.data.read_parquet(source).map_batches(
        scorer,
        fn_constructor_args=[Path(model).read_bytes()],
        batch_size=BATCH_SIZE,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    rows.write_parquet(destination)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    score(*sys.argv[1:4], *map(int, sys.argv[4:]))
