import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ISOLATED = ["unshare", "--net", *["--map-root-user"] * (os.name == "posix" and os.geteuid() != 0)]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MODEL = """
func.func @main(%x: tensor<?x8x8x1xf32>) -> tensor<?x1xf32>
    attributes {tk.inputs = ["image"], tk.outputs = ["probabilities"]} {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1, 2]
    : (tensor<?x8x8x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  return %sum : tensor<?x1xf32>
}"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.mlir").write_text(MODEL)
    return tmp_path / "model.mlir"


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray[data]")
def test_a_killed_worker_loses_no_rows(model, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, *WITH_LOOPBACK, "true"]).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    job = [sys.executable, Path(__file__).with_name("ray_job.py"), model, tmp_path]
    paths = os.pathsep.join([str(EXAMPLES / "ray"), *filter(None, sys.path)])
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": paths, "TENSORKILN_CACHE": str(tmp_path / "cache")}
    subprocess.run([*ISOLATED, *WITH_LOOPBACK, *job], env=environment, check=True, timeout=600)
    results = np.load(tmp_path / "results.npz")
    assert (tmp_path / "killed").exists()
    assert sorted(results["ids"]) == list(range(1500))
    np.testing.assert_allclose(results["scored"], results["expected"][results["ids"]], 1e-6)
    np.testing.assert_allclose(results["direct"], results["expected"][:10], 1e-6)
    assert results["threads"] == 1


def test_concurrently_started_workers_compile_once(model, tmp_path):
    script = f"""
import sys, tensorkiln.compiler.python_library, tensorkiln.compiler.pass_manager
pass_names = []
print(flush=True), sys.stdin.read()
with tensorkiln.compiler.pass_manager.observe_passes(lambda name, module: pass_names.append(name)):
    tensorkiln.load({str(model)!r}, shapes={{"image": [4, 8, 8, 1]}})
print("tk-legalize-for-target" in pass_names)"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "TENSORKILN_CACHE": str(tmp_path / "cache")}
    workers = [subprocess.Popen([sys.executable, "-c", script], env=environment, **options) for _ in range(3)]
    for process in workers:
        process.stdout.readline()
    for process in workers:
        process.stdin.close()
    assert sorted(process.stdout.read().strip() for process in workers) == ["False", "False", "True"]
    assert not any(process.wait() for process in workers)
