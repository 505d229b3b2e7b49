"""Calling a Model."""

import gzip
import io
import re
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from support.models import ACCUMULATE, CHECKED, DIGITS_MODEL, FILL, SUBTRACT, WHERE

import tensorkiln
from tensorkiln import InputError, ModelError
from tensorkiln.compiler import progress

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 3], np.int32)


def test_inputs_by_position_by_keyword_and_in_a_dict():
    model = tensorkiln.load(SUBTRACT)
    assert repr(model.inputs) == "(a: float32[?,3], b:0: int32[3])"
    for results in (model(A, B), model(A, **{"b:0": B}), model({"b:0": B, "a": A}), model({"a": A, "b:0": B})):
        assert list(results) == ["difference", "b"]
        np.testing.assert_array_equal(results["difference"], (A - B).astype(np.float32), strict=True)
    assert not np.shares_memory(model(A, B)["b"], model(A, B)["b"])


@pytest.mark.parametrize("rows", [0, 2, 50_000])
def test_any_array_layout_is_accepted(rows):
    model, a = tensorkiln.load(SUBTRACT), np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    unaligned = np.frombuffer(b"." + a.tobytes(), np.float32, offset=1).reshape(a.shape)
    for array in (a, np.asfortranarray(a), a[::-1], a.astype(">f4"), unaligned, np.broadcast_to(A[0], a.shape)):
        np.testing.assert_array_equal(model(array, B)["difference"], array - B)


def test_python_numbers_are_converted_to_the_input_dtype():
    np.testing.assert_array_equal(tensorkiln.load(SUBTRACT)([[1.5, 2, 3]], (1, 2, 3))["difference"], [[0.5, 0, 0]])


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((A.astype(np.float64), B), {}, "'a' must be float32, not float64"),
        ((A, B.astype(np.int64)), {}, "'b:0' must be int32, not int64"),
        ((A, [1.5, 2, 3]), {}, "'b:0' must be int32, not float64"),
        ((A, [1, 2, 1 << 31]), {}, "a value that int32 cannot hold"),
        (([[1e300, 0, 0]], B), {}, "a value that float32 cannot hold"),
        (([[1], [2, 3]], B), {}, "'a' is not an array"),
        ((None, B), {}, "'a' must be float32, not object"),
        ((A.T, B), {}, "must have the shape [?,3], not [3,2]"),
        ((A[0], B), {}, "must have the shape [?,3], not [3]"),
        ((A,), {}, "'b:0' is missing; the model takes a: float32[?,3], b:0: int32[3]"),
        ((A, B, B), {}, "3 inputs were given"),
        ((A, B), {"a": A}, "'a' was given twice"),
        ((A,), {"c": B}, "there is no input 'c'"),
    ],
)
def test_a_bad_input_is_named(positional, named, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tensorkiln.load(SUBTRACT)(*positional, **named)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"a": (2, 4)}}, "has the shape [?,3], so not [2,4]"),
        ({"shapes": {"a": (-1, 3)}}, "so not [-1,3]"),
        ({"shapes": {"a": (2.0, 3)}}, "must hold integers"),
        ({"shapes": {"z": (1,)}}, "there is no input 'z'"),
        ({"signature": "other"}, "there is no signature 'other'; the model has main"),
        ({"threads": 0}, "positive integer"),
        ({"outputs": ["a"]}, "only a GraphDef"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tensorkiln.load(SUBTRACT, **options)


def test_shapes_make_dynamic_dimensions_static():
    model = tensorkiln.load(SUBTRACT, shapes={"a": (4, None)})
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((4, 3), (4, 3))
    with pytest.raises(InputError, match=re.escape("[4,3], not [2,3]")):
        model(A, B)


def test_errors_name_the_file(tmp_path):
    path = tmp_path / "m.tflite"
    with pytest.raises(ModelError, match=r"m\.tflite: cannot be read: No such file"):
        tensorkiln.load(path)
    path.write_bytes(DIGITS_MODEL.read_bytes()[:5000])
    with pytest.raises(ModelError, match=r"m\.tflite: "):
        tensorkiln.load(path)
    with pytest.raises(InputError, match=r"digits\.tflite: the input 'image' must have"):
        tensorkiln.load(DIGITS_MODEL)(A)


def test_the_file_may_be_deleted_after_loading(tmp_path):
    (path := tmp_path / "m.mlir").write_bytes(SUBTRACT)
    tensorkiln.load(path)
    model = tensorkiln.load(path)
    path.unlink()
    assert model(A, B)["difference"].shape == (2, 3)


def test_a_failed_check_raises_and_leaves_the_model_usable():
    model = tensorkiln.load(CHECKED)
    with pytest.raises(InputError, match="it is not"):
        model(False)
    assert model(True)["output_0"]


def test_state_is_shared_by_shapes_and_signatures_but_not_by_models():
    model = tensorkiln.load(ACCUMULATE)
    peek = model.with_signature("peek")
    assert [model(x)["total"] for x in ([1, 2], [3], [4, 5])] == [13, 16, 25]
    assert peek()["total"] == 25
    assert tensorkiln.load(ACCUMULATE)([1])["total"] == 11
    model.reset()
    assert (peek()["total"], model([1])["total"]) == (10, 11)


@pytest.mark.parametrize("length", [5, 100_000])
def test_a_result_is_sliced_to_its_run_time_extent(length):
    model = tensorkiln.load(WHERE)
    for step in (1, 3, length + 1):
        mask = np.arange(1, length + 1) % step == 0
        (result,) = model(mask).values()
        np.testing.assert_array_equal(result, np.argwhere(mask), strict=True)


def test_an_input_whose_value_is_a_shape():
    model, extents = tensorkiln.load(FILL), np.empty(2, np.int32)
    for extents[:], value in (((2, 3), 1), ((4, 1), 2), ((2, 3), 3)):
        expected = np.full(extents, value, np.float32)
        np.testing.assert_array_equal(model(extents, np.float32(value))["output_0"], expected, strict=True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_slow_work_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    with progress.show_progress("compiling m"):
        deadline = time.monotonic() + 30
        while is_terminal and not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert ("compiling m ... 00:" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_with_a_bom_and_crlf_line_endings(encoding):
    graph = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT32 } } }
               node { name: "y" op: "Neg" input: "x" attr { key: "T" value { type: DT_INT32 } } }"""
    module, graph = (text.replace("\n", "\r\n").encode(encoding) for text in (SUBTRACT.decode(), graph))
    np.testing.assert_array_equal(tensorkiln.load(module)(A, B)["difference"], A - B)
    np.testing.assert_array_equal(*tensorkiln.load(graph)(B).values(), -B)


def test_a_carriage_return_ends_a_comment():
    assert tensorkiln.load(b"// a comment\r" + SUBTRACT.replace(b"\n", b"\r")).signature == "main"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (gzip.compress(SUBTRACT), "unpack it"),
        (b"PK\3\4" + bytes(26) + b"detector.tflite", "a zip archive"),
        (b"PK\3\4" + bytes(26) + b"model/data.pkl", "PyTorch"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x93NUMPY", "not a model"),
        (b"\0\0PK\3\4" + bytes(26) + b"hand_detector.tflite", "MediaPipe .task"),
        (b"PK\3\4" + bytes(26) + b"TF_LITE_PREFILL_DECODE", "MediaPipe .task"),
        (b"PK\3\4" + bytes(26) + b"saved_model/", "a zip archive; unpack"),
        (b"LITERTLM\1\0\0\0", "LiteRT-LM"),
        (b"\x08\x09\x3a\x40", "ONNX"),
        (b"\n\nNot Found\n", "unknown file format, starting with .*Not Found"),
        (bytes(64), "unknown file format"),
        (b"\n\x20\n\1x\x12\x0bPlace", "the GraphDef is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_file_format_is_identified(content, message):
    with pytest.raises(ModelError, match=message):
        tensorkiln.load(content)


def test_shapes_must_be_named():
    with pytest.raises(InputError, match="maps each input's name"):
        tensorkiln.Model(SUBTRACT, shapes=[2, 3])


def test_a_large_call_allocates_only_its_results():
    model, a = tensorkiln.load(SUBTRACT, shapes={"a": (200_000, 3)}, threads=1), np.ones((200_000, 3), np.float32)
    tracemalloc.start()
    try:
        model(a, B)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert a.nbytes <= peak_bytes < 1.5 * a.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_a_failed_allocation_is_an_error_and_leaves_the_model_usable():
    script = """
import resource, sys, numpy, tensorkiln
model = tensorkiln.load(sys.argv[1].encode(), shapes={"a": (1 << 23, 3)}, threads=1)
a = numpy.zeros((1 << 23, 3), "f")
limits, used = resource.getrlimit(resource.RLIMIT_AS), int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (used * resource.getpagesize() + (16 << 20), limits[1]))
try:
    model(a, [1, 2, 3])
except tensorkiln.Error as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
print(model(a, [1, 2, 3])["difference"][-1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, SUBTRACT], text=True)
    assert re.fullmatch(r"there is not enough memory.* 96\.0 MiB .*\n\[-1\. -2\. -3\.\]\n", output)
