"""Float activations with quantized weights. The recurrent layers are in test_recurrent.py."""

import ml_dtypes
import numpy as np
import pytest
from support import quantized
from support.hybrid import check_accuracy
from support.tflite import Graph, run_evaluator, run_native

CONTRACTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contraction_accuracy(name, rng):
    check_accuracy(quantized.create_contraction_model(name, rng, np.float32))


@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED"])
def test_int4_accuracy(name, rng):
    check_accuracy(quantized.create_contraction_model(name, rng, np.float32, ml_dtypes.int4))


def test_int2_accuracy(rng):
    check_accuracy(quantized.create_contraction_model("FULLY_CONNECTED", rng, np.float32, ml_dtypes.int2))


@pytest.mark.parametrize("adj_y", [False, True])
def test_per_channel_batch_matmul_accuracy(adj_y, rng):
    graph = Graph()
    weights, _ = quantized.add_quantized_weights(graph, rng, (32, 32), int(not adj_y), np.float32, per_channel=True)
    check_accuracy(graph.build([graph.op("BATCH_MATMUL", [graph.input((2, 9, 32)), weights], adj_y=adj_y)]))


def test_batch_matmul_accuracy(rng):
    check_accuracy(quantized.create_batch_matmul_model(rng, np.float32))


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_compiled_accuracy(name):
    check_accuracy(quantized.create_contraction_model(name, np.random.default_rng(7), np.float32), run=run_native)


@pytest.mark.parametrize("is_asymmetric", [False, True])
@pytest.mark.parametrize("step", [0, 2.0**-140, 2.0**-100, 1, -1, 2.0**100])
def test_a_row_of_one_sign_has_256_levels(step, is_asymmetric):
    """A row whose scale would be subnormal is quantized to zeros."""
    graph, row = Graph(), np.float32(np.arange(256) * step)[None]
    operands = [graph.input(row.shape), graph.constant(np.eye(256), np.int8, scale=1.0), None]
    content = graph.build([graph.op("FULLY_CONNECTED", operands, asymmetric_quantize_inputs=is_asymmetric)])
    np.testing.assert_allclose(run_evaluator(content, [[row]])[0][0], row, rtol=0, atol=2.0**-126)
