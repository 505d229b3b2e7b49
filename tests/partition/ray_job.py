"""Runs the example on a local Ray, and kills one worker mid-job. `test_ray.py` starts it without network access."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from score import Scorer, score

import tensorkiln

assert [name for _, name in socket.if_nameindex()] == ["lo"]
model_path, directory = sys.argv[1], Path(sys.argv[2])
images = np.random.default_rng(0).random((1500, 64), np.float32)
(directory / "source").mkdir()
for start in range(0, len(images), 300):
    table = pa.table({"id": np.arange(start, start + 300), "image": list(images[start : start + 300])})
    pq.write_table(table, directory / f"source/{start}.parquet")


class CrashingScorer(Scorer):
    def __call__(self, columns):
        if 700 in columns["id"] and not (directory / "killed").exists():
            (directory / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(columns)


ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
score(model_path, str(directory / "source"), str(directory / "scored"), scorer=CrashingScorer)
scored = ray.data.read_parquet(str(directory / "scored")).take_batch(2 * len(images))
model = tensorkiln.load(model_path)
direct = ray.data.from_numpy(images[:10].reshape(-1, 8, 8, 1)).rename_columns({"data": "image"}).map_batches(model)
np.savez(
    directory / "results.npz",
    ids=scored["id"],
    scored=np.stack(scored["probabilities"]),
    direct=direct.take_batch(10)["probabilities"],
    expected=model(images.reshape(-1, 8, 8, 1))["probabilities"],
    threads=ray.get(ray.remote(lambda: tensorkiln.load(model_path).engine.shared.threads).remote()),
)
ray.shutdown()
