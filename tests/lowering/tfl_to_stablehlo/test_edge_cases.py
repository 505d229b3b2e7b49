"""NaN, signed zeros and invalid operands in a .tflite file, in compiled code and in LiteRT's default kernels."""

import numpy as np
import pytest
from support.tflite import Graph, Spec

from tensorkiln import Error, lite

NAN, INF = np.nan, np.inf


@pytest.fixture(params=["tensorkiln", "litert"])
def run_model(request):
    module = lite if request.param == "tensorkiln" else pytest.importorskip("ai_edge_litert.interpreter")

    def invoke_interpreter(content, x):
        interpreter = module.Interpreter(model_content=content)
        index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]

    return invoke_interpreter


@pytest.mark.parametrize(("name", "expected"), [("ARG_MAX", [2, 0]), ("ARG_MIN", [3, 0])])
def test_arg_max_skips_nan(run_model, name, expected):
    graph = Graph()
    indices = graph.op(name, [graph.input((2, 4)), graph.constant(1)], Spec(np.int32), output_type=2)
    assert run_model(graph.build([indices]), np.float32([[1, NAN, 3, 0], [NAN] * 4]))[0].tolist() == expected


def test_top_k_ties_signed_zeros_and_ranks_nan_lowest(run_model):
    graph, x = Graph(), np.float32([NAN, -0.0, 0, -1, -0.0, 2])
    results = graph.op("TOPK_V2", [graph.input(x.shape), graph.constant(6)], [Spec(), Spec(np.int32)])
    values, indices = run_model(graph.build(results), x)
    assert indices.tolist() == [5, 1, 2, 4, 3, 0]
    assert values.tobytes() == x[indices].tobytes()


def test_unsorted_segment_max_skips_nan(run_model):
    graph = Graph()
    maxima = graph.op("UNSORTED_SEGMENT_MAX", [graph.input((3,)), graph.constant([0, 0, 1]), graph.constant(2)])
    assert run_model(graph.build([maxima]), np.float32([1, NAN, -INF]))[0].tolist() == [1, np.finfo(np.float32).min]


def test_float_floor_div_by_zero_is_an_error(run_model):
    graph = Graph()
    quotients = graph.op("FLOOR_DIV", [graph.constant([1.0]), graph.input((2,))])
    with pytest.raises((RuntimeError, Error), match=r"[Dd]ivision by"):
        run_model(graph.build([quotients]), np.float32([1, 0]))


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_valid_convolution_on_a_too_short_input_is_an_error(run_model, name):
    graph = Graph()
    operands = [graph.input((1, None, 1, 1)), graph.constant(np.ones((1, 5, 1, 1), np.float32)), graph.constant([0.0])]
    options = {"stride_h": 1, "stride_w": 1, "dilation_h_factor": 1, "dilation_w_factor": 1, "padding": "VALID"}
    options |= {"depth_multiplier": 1} if name == "DEPTHWISE_CONV_2D" else {}
    content = graph.build([graph.op(name, operands, Spec(shape=(1, None, 1, 1)), **options)])
    assert run_model(content, np.ones((1, 5, 1, 1), np.float32))[0].tolist() == [[[[5]]]]
    for length in (4, 2):
        with pytest.raises((RuntimeError, Error), match=r"too short|failed to"):
            run_model(content, np.ones((1, length, 1, 1), np.float32))


@pytest.mark.parametrize(("padding", "output_size"), [("SAME", 5), ("SAME", 9), ("VALID", 8), ("VALID", 11)])
def test_transposed_convolution_with_mismatched_sizes_is_an_error(run_model, padding, output_size):
    graph = Graph()
    x, weights = graph.input((1, 4, 4, 1)), graph.constant(np.ones((1, 3, 3, 1), np.float32))
    options = {"stride_h": 2, "stride_w": 2, "padding": padding}
    y = graph.op("TRANSPOSE_CONV", [graph.constant([1, output_size, output_size, 1]), weights, x], **options)
    with pytest.raises((RuntimeError, Error), match=r"spatial dimensions|failed to prepare"):
        run_model(graph.build([y]), np.ones((1, 4, 4, 1), np.float32))
