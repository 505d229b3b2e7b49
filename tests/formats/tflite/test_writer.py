import io
import zipfile

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.converting import (
    build_conv,
    build_dense,
    build_loop,
    create_litert_runner,
    create_weights,
    parse_litert_model,
    sample_normal,
    serialize_model,
)
from support.modules import build_module
from support.paths import SHARED
from support.tflite import create_reference_interpreter, generate_input, run_interpreter

import tensorkiln
from tensorkiln.dialects.tfl import lite
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.formats.tflite.writer import write_model
from tensorkiln.ir import Operation, build_region, build_value, create_op
from tensorkiln.ir.types import BOOL, F16, F64, I8, I32, I64, U8

MODELS = SHARED / "models"


def get_op_versions(content):
    return {
        max(code.builtinCode, code.deprecatedBuiltinCode): code.version
        for code in parse_litert_model(content).operatorCodes
    }


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs the shared models")
@pytest.mark.parametrize(
    "name",
    ["tflite/mnist_lstm_int8", "tflite/wakeword_hey_jarvis_v2_int8", "tflite/dtln_2_dynrange",
     "tflite-graphs/nested_while", "tflite-graphs/multi_signatures"],
)  # fmt: skip
def test_round_trip_preserves_results_names_and_versions(name):
    source = (MODELS / f"{name}.tflite").read_bytes()
    copy = write_model(read_model(source))
    before, after = create_reference_interpreter(source), create_reference_interpreter(copy)
    rng = np.random.default_rng(0)
    calls = [[generate_input(t["shape"], t["dtype"], rng) for t in before.get_input_details()] for _ in range(2)]
    for actual, expected in zip(run_interpreter(after, calls), run_interpreter(before, calls), strict=True):
        assert_outputs_equal(actual, expected, 0)
    assert [t["name"] for t in after.get_output_details()] == [t["name"] for t in before.get_output_details()]
    assert before.get_signature_list().items() <= after.get_signature_list().items()
    assert get_op_versions(copy) == get_op_versions(source)
    assert len(copy) <= len(source)


def test_buffers_are_aligned_and_stored_once():
    content = serialize_model(lambda x: lite.add(lite.mul(x, create_weights(999)), create_weights(999)), (999,))
    data = sample_normal(999).tobytes()
    assert content.count(data) == 1
    assert content.index(data) % 16 == 0


def test_metadata_and_archive_are_preserved():
    module = build_module(build_dense, (1, 4))
    module.attributes["tfl.metadata"] = {"TFLITE_METADATA": b"about", "OfflineMemoryAllocation": b"stale"}
    file = io.BytesIO(write_model(module))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    converted = tensorkiln.convert(file.getvalue(), quantize="float16", check=False, report=id)
    assert read_model(converted).attributes["tfl.metadata"] == {"TFLITE_METADATA": b"about"}
    assert zipfile.ZipFile(io.BytesIO(converted)).read("labels.txt") == b"cat\ndog"


def test_outputs_that_repeat_or_are_inputs_or_constants():
    content = serialize_model(lambda x: [y := lite.add(x, 1), x, y, lite.constant([7], I32)], (None,))
    x = sample_normal(3)
    assert_outputs_equal(create_litert_runner(content)(x), [x + 1, x, x + 1, np.int32([7])], tolerance=1e-5)


def test_regions_capture_values_and_swap_their_arguments():
    def build_body(x):
        step = lite.mul(x, 2)
        a, b = build_loop(3, [x, step], lambda i, a, b: [lite.add(b, step), a])
        is_large = lite.less(0, lite.reduce("sum", x, [0]))
        return create_op(
            "tfl.if", [is_large], [x.type], {}, [build_region((), lambda v=v: v, "tfl.yield") for v in (a, b)]
        ).results

    run, x = create_litert_runner(serialize_model(build_body, (None,))), np.float32([1, 2])
    assert_outputs_equal(run(x) + run(-x), [6 * x, -3 * x], tolerance=1e-5)


def test_state_becomes_variables():
    def build_body(x):
        total = lite.add(build_value("tk.read_state", type=x.type, name="total"), x)
        create_op("tk.write_state", [total], (), {"name": "total"})
        return total

    module = build_module(build_body, (2,))
    module.body.insert(
        Operation("tk.state", attributes={"name": "total", "initial": np.float32([5, 6])}), module.body.first
    )
    run = create_litert_runner(tensorkiln.convert(print_op(module).encode()))
    assert [run(np.float32([1, 2]))[0].tolist() for _ in range(2)] == [[6, 8], [7, 10]]


CASES_WITHOUT_KERNEL = {
    "pack of booleans": (BOOL, lambda x: lite.pack([x, x], 0), lambda x: np.stack([x, x])),
    "sum of bytes wraps": (U8, lambda x: lite.add(x, x), lambda x: x + x),
    "comparison of bytes": (I8, lambda x: lite.less(x, 3), lambda x: x < 3),
    "half precision": (F16, lambda x: lite.sub(x, 1), lambda x: x - 1),
    "absolute int64": (I64, lambda x: lite.build_op("abs", x), np.abs),
    "square of int32": (I32, lambda x: lite.build_op("square", x), np.square),
    "unpacked int64": (I64, lambda x: lite.unpack(x, 1, 3)[2], lambda x: x[:, 2]),
}


@pytest.mark.parametrize("case", CASES_WITHOUT_KERNEL)
def test_types_without_a_kernel_are_legalized(case):
    element, body, expected = CASES_WITHOUT_KERNEL[case]
    x = generate_input((2, 3), element.dtype, np.random.default_rng(0))
    converted = tensorkiln.convert(serialize_model(body, (2, 3), element=element), check=False)
    assert_outputs_equal(create_litert_runner(converted)(x), [expected(x)], 0)


def test_narrow_fake_quant():
    source = serialize_model(
        lambda x: lite.build_op("fake_quant", x, min=-3.5, max=3.5, num_bits=4, narrow_range=True), (4,)
    )
    assert_outputs_equal(
        create_litert_runner(tensorkiln.convert(source))(np.float32([-9, -0.3, 1.1, 9])),
        [np.float32([-3.5, -0.5, 1, 3.5])],
        tolerance=1e-5,
    )


def test_ops_that_litert_cannot_run_are_rejected():
    with pytest.raises(tensorkiln.UnsupportedError, match=r"no kernel for tfl\.add of f64"):
        tensorkiln.convert(serialize_model(lambda x: lite.add(x, x), (2,), element=F64))
    with pytest.raises(tensorkiln.UnsupportedError, match="no op for Vendor"):
        serialize_model(lambda x: build_value("tfl.custom", x, type=x.type, custom_code="Vendor"), (2,))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_tflite_micro_runs_the_file(quantize):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    source = serialize_model(
        lambda x: lite.build_op("softmax", build_dense(lite.reshape(build_conv(x), [1, 64]))), (1, 4, 4, 2)
    )
    x = sample_normal(8, 4, 4, 2)
    content = tensorkiln.convert(source, quantize=quantize, calibration=x, check=False, report=id)
    runner = micro.Interpreter.from_bytes(content)
    runner.set_input(x[:1], 0)
    runner.invoke()
    np.testing.assert_allclose(
        runner.get_output(0), create_litert_runner(source)(x[:1])[0], atol=0.03 if quantize else 1e-5
    )
