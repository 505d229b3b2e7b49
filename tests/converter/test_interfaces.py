"""Calibration data, the self-check, the command and the drop-in converter."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support.converting import build_dense, create_litert_runner, get_builtin_names, sample_normal, serialize_model
from support.modules import build_module

import tensorkiln
from tensorkiln.cli.convert import command
from tensorkiln.dialects import func
from tensorkiln.dialects.tfl import lite
from tensorkiln.lite import converter
from tensorkiln.quantization.data import read_calls
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tfl import optimize

X = sample_normal(4, 3, 2)


def read_calibration_calls(data, *shapes):
    module = build_module(lambda *arguments: arguments, *shapes or [(1, 3, 2)])
    return read_calls(data, func.get_entry_points(module))["main"]


DATA_FACTORIES = {
    "one array": lambda: X,
    "stacked batches": lambda: X[:, None],
    "float64": lambda: X.astype(float),
    "samples": lambda: iter(X),
    "batches": lambda: [X[:2], X[2:]],
    "lists": lambda: ([x[None]] for x in X),
    "dicts": lambda: [{"arg0": x} for x in X],
    "generator function": lambda: lambda: ([x] for x in X),
    "signatures": lambda: [("serving_default", {"arg0": x}) for x in X],
}


@pytest.mark.parametrize("data_format", DATA_FACTORIES)
def test_calibration_data_formats(data_format):
    np.testing.assert_array_equal(read_calibration_calls(DATA_FACTORIES[data_format]()), X[:, None, None], strict=True)


def test_calibration_files(tmp_path):
    np.savez(tmp_path / "both.npz", arg1=X[:, 0], arg0=X)
    assert [[x.shape for x in call] for call in read_calibration_calls(tmp_path / "both.npz", (None, 3, 2), (2,))] == [
        [(1, 3, 2), (2,)]
    ] * 4
    (directory := tmp_path / "samples").mkdir()
    for index, x in enumerate(X):
        np.save(directory / f"{index}.npy", x)
    np.testing.assert_array_equal(read_calibration_calls(directory), X[:, None, None])
    (directory / "9.npy").write_text("text")
    with pytest.raises(tensorkiln.InputError, match=r"9\.npy: not a \.npy"):
        read_calibration_calls(directory)


def test_a_call_with_matching_shapes_is_not_split():
    assert [[x.shape for x in call] for call in read_calibration_calls([[X, 1.0]], (None, 3, 2), ())] == [
        [(4, 3, 2), ()]
    ]


def test_a_generator_may_reuse_its_array():
    def generate_samples():
        buffer = np.empty((3, 2), np.float32)
        for x in X:
            buffer[...] = x
            yield [buffer]

    np.testing.assert_array_equal(read_calibration_calls(generate_samples), X[:, None, None])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        (X[:0], "arg0 is empty"),
        ([X[0], X[0].T], r"item 1: arg0 has the shape \(1, 3, 2\), which \(2, 3\) does not fit"),
        (X * np.nan, "NaN or infinity"),
        ([[X, X]], "expected 1 arrays"),
        (["text"], "must hold float32"),
        ("missing.npy", "missing.npy"),
        (3, "must be a path"),
    ],
)
def test_bad_calibration_data(data, message):
    with pytest.raises(tensorkiln.InputError, match=message):
        read_calibration_calls(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "quantize must be one of"),
        ({"quantize": "int8"}, "needs calibration data"),
        ({"quantize": "dynamic", "input_type": np.int8}, "must be one of float32"),
        ({"max_error": 0.1}, "needs quantize and check=True"),
        ({"shapes": {"x": [1]}}, "there is no input 'x'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tensorkiln.InputError, match=message):
        tensorkiln.convert(serialize_model(build_dense, (1, 2)), **options)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.tflite").write_bytes(serialize_model(lambda x: lite.add(build_dense(x), 1), (None, 2)))
    return tmp_path / "model.tflite"


def run_convert(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def test_a_miscompiled_model_is_not_written(model, monkeypatch):
    monkeypatch.setattr(optimize, "RULES", RuleSet().parse("(tfl.add x y) => (tfl.sub x y)", "wrong.rules", {}))
    result = run_convert(model, "-o", model.with_name("out.tflite"))
    assert result.exit_code == 1 and "differs from its source" in result.stderr
    assert not model.with_name("out.tflite").exists()


def test_an_ill_conditioned_model_is_not_reported_as_miscompiled():
    source = serialize_model(lambda x: lite.build_op("sin", lite.mul(lite.mul(x, 300.1), 300.7)), (64,))
    assert get_builtin_names(tensorkiln.convert(source)) == ["MUL", "SIN"]


def test_command_reports_a_quantization(model):
    np.save(model.with_name("x.npy"), sample_normal(32, 2))
    output = model.with_name("out.tflite")
    summary = json.loads(
        run_convert(model, "-o", output, "--quantize=int8", "--calibration", model.with_name("x.npy"), "--json").stdout
    )
    assert summary["bytes"] == output.stat().st_size and 0 < summary["errors"]["output_0"] < 0.02
    assert [layer["op"] for layer in summary["layers"]] == ["fully_connected"]


@pytest.mark.parametrize(
    ("options", "op"), [((), "tfl.fully_connected"), (("--stablehlo", "--shape=arg0=3,2"), "dot_general")]
)
def test_command_writes_mlir(model, options, op):
    output, x = model.with_suffix(".mlir"), sample_normal(3, 2)
    assert run_convert(model, "-o", output, *options).exit_code == 0
    assert op in output.read_text()
    np.testing.assert_allclose(
        tensorkiln.load(output)(x)["output_0"], create_litert_runner(model.read_bytes())(x)[0], rtol=1e-5
    )


def test_drop_in_converter(model):
    drop_in = converter.TFLiteConverter.from_saved_model(model)
    assert get_builtin_names(drop_in.convert()) == ["FULLY_CONNECTED"]
    drop_in.optimizations = [converter.Optimize.DEFAULT]
    drop_in.representative_dataset = lambda: ([x[None]] for x in sample_normal(8, 2))
    drop_in.target_spec.supported_ops = [converter.OpsSet.TFLITE_BUILTINS_INT8]
    drop_in.inference_input_type = np.int8
    assert get_builtin_names(drop_in.convert()) == ["FULLY_CONNECTED", "DEQUANTIZE"]
    model.write_bytes(serialize_model(lambda x: lite.build_op("sin", x), (None, 2)))
    with pytest.raises(tensorkiln.UnsupportedError, match="no integer kernel for sin"):
        drop_in.convert()
