"""`run`, `bench` and `compile` on the command line."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support.models import DIGITS_MODEL, SUBTRACT, create_dense_model

from tensorkiln.cli import COMMANDS, main

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 3], np.int32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.mlir").write_bytes(SUBTRACT)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("named.npz", **{"b:0": B, "a": A})
    np.savez("ordered.npz", A, B)


def run_cli(line, status=0):
    result = CliRunner().invoke(main, line.replace("DIGITS_MODEL", str(DIGITS_MODEL)).split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_help_lists_every_command():
    assert all(f"  {name} " in run_cli("--help") for name in COMMANDS)


@pytest.mark.parametrize(
    "inputs", ["a.npy b.npy", "b:0=b.npy a=a.npy", "named.npz", "ordered.npz", "a.npy b:0=named.npz"]
)
def test_run_reads_and_writes_numpy_files(inputs):
    printed = run_cli(f"run m.mlir -o out.npz --input {' --input '.join(inputs.split())}")
    assert printed.startswith("difference: float32[2,3]\n")
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["difference"], A - B)


def test_a_single_output_as_npy():
    run_cli("run DIGITS_MODEL -o out.npy")
    assert np.load("out.npy").shape == (1, 10)


def test_random_inputs_respect_the_seed_and_shape_options():
    first, repeated, other = (json.loads(run_cli(f"run m.mlir --json --shape a=5,? --seed {n}")) for n in (0, 0, 1))
    assert first == repeated != other
    assert np.shape(first["difference"]["values"]) == (5, 3)


def test_json_has_no_bare_nan():
    np.save("a.npy", np.array([[np.nan, -np.inf, 4]], np.float32))
    results = json.loads(run_cli("run m.mlir --json --input a.npy --input b.npy"))
    assert results["difference"]["values"] == [["nan", "-inf", 1.0]]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run missing.tflite", 1, "error: missing.tflite: cannot be read: No such file"),
        ("run m.mlir --input missing.npy", 1, "error: missing.npy: No such file"),
        ("run m.mlir --input m.mlir", 1, "m.mlir is not a .npy or .npz file"),
        ("run m.mlir --input b.npy --input a.npy", 1, "error: m.mlir: the input 'a' must be float32, not int32"),
        ("run m.mlir -o missing/out.npz", 1, "error: missing/out.npz: No such file"),
        ("run m.mlir --shape a=99999999999999,3", 1, "memory"),
        ("run m.mlir -o out.npy", 1, "has 2 outputs"),
        ("opt DIGITS_MODEL", 1, "is not text"),
        ("run m.mlir --shape a=x", 2, "NAME=1,?,40"),
        ("bench m.mlir --threads 0", 2, "--threads"),
        ("bench m.mlir --against litert", 1, "needs a .tflite file"),
        ("compile m.mlir -o m.so --target none", 1, "error: m.mlir: there is no target"),
        ("fly", 2, "No such command"),
    ],
)
def test_errors(line, status, message):
    assert message in run_cli(line, status)


def test_compile_writes_a_header_in_the_output_directory(tmp_path):
    written = json.loads(run_cli("compile m.mlir -o m.a --shape a=7,3 --target riscv64-linux --json"))
    assert written["bytes"] == (tmp_path / "m.a").stat().st_size
    assert "#define M_INPUT_0_SHAPE {7, 3}\n" in (tmp_path / written["header"]).read_text()
    assert "cortex-a76" in run_cli("compile --list-targets")


def test_bench_against_litert():
    pytest.importorskip("ai_edge_litert")
    report = json.loads(run_cli("bench DIGITS_MODEL --against litert --seconds 0 --json"))
    assert report["speedup"] == report["litert"]["median_ms"] / report["tensorkiln"]["median_ms"]
    assert report["greatest_difference"] < 0.1


def test_profile_and_trace(tmp_path):
    (tmp_path / "big.mlir").write_bytes(
        create_dense_model(np.random.default_rng(0).standard_normal((256, 256), np.float32))
    )
    line = "bench big.mlir --shape x=96,256 --threads 2 --seconds 0.01 --profile"
    assert "arith us" in run_cli(line)
    kernels = json.loads(run_cli(f"{line} --trace t.json --json"))["kernels"]
    assert sum(kernel["multiplies"] for kernel in kernels) == 96 * 256 * 256
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    launches, tasks = (
        [e for e in events if e["ph"] == "X" and (e["tid"] == 1) == is_launch] for is_launch in (True, False)
    )
    assert len(launches) == len(kernels)
    assert tasks
    for task in tasks:
        assert any(launch["ts"] <= task["ts"] <= launch["ts"] + launch["dur"] for launch in launches)
    assert any(event["name"] == "arena" for event in events)
