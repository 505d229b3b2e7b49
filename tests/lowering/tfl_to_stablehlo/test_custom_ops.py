"""The custom ops that stock LiteRT runs. Detection is tested in quantized/test_detection.py."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.arrays import assert_outputs_equal
from support.oracles import litert_interpreter
from support.tflite import Graph, Spec, check_against_litert, generate_input, run_evaluator, run_interpreter


def check_with_default_kernels(content, shape):
    """Compare `content` with LiteRT's default kernels, for ops that have no reference kernel."""
    calls = [[generate_input(shape, "f", np.random.default_rng(0))]]
    assert_outputs_equal(
        *run_evaluator(content, calls),
        *run_interpreter(litert_interpreter.Interpreter(model_content=content), calls),
        tolerance=1e-5,
    )


def test_mediapipe_ops():
    graph, rng = Graph(), np.random.default_rng(0)
    pooled_spec, input_spec = Spec(shape=(1, 2, 3, 2)), Spec(shape=(1, 4, 6, 2))
    window = struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    pooled = graph.op(
        "MaxPoolingWithArgmax2D", [graph.input(input_spec.shape)], [pooled_spec, pooled_spec], custom_options=window
    )
    weights = [graph.constant(generate_input(shape, "f", rng)) for shape in ((2, 3, 3, 2), (2,))]
    outputs = [
        graph.op("MaxUnpooling2D", pooled, input_spec, custom_options=window),
        graph.op(
            "Convolution2DTransposeBias", [pooled[0], *weights], input_spec, custom_options=struct.pack("<3i", 1, 2, 2)
        ),
    ]
    check_with_default_kernels(graph.build(outputs), input_spec.shape)


@pytest.mark.parametrize("rate_is_an_input", [False, True])
def test_speech_features(rate_is_an_input):
    graph, samples = Graph(), generate_input((900, 2), "f", np.random.default_rng(0))
    window = flexbuffers.Dumps({"window_size": 200, "stride": 80, "magnitude_squared": True})
    limits = {"lower_frequency_limit": 20.5, "upper_frequency_limit": 4000.0}
    mfcc_options = flexbuffers.Dumps({**limits, "filterbank_channel_count": 20, "dct_coefficient_count": 9})
    power = graph.op("AudioSpectrogram", [graph.input(samples.shape)], custom_options=window)
    rate = graph.input((1,), np.int32) if rate_is_an_input else graph.constant([16000])
    content = graph.build([power, graph.op("Mfcc", [power, rate], custom_options=mfcc_options)])
    check_against_litert(content, [samples, np.int32([8000])][: 1 + rate_is_an_input])


@pytest.mark.parametrize(("shape", "size"), [((3, 24), 8), ((2, 3, 64), 32), ((1, 2, 512), 256)])
def test_hadamard_rotation(shape, size):
    graph = Graph()
    signs = np.random.default_rng(0).choice([-1, 1], size).tolist()
    options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": signs})
    rotated = graph.op("aeq.hadamard_rotation", [graph.input(shape)], Spec(shape=shape), custom_options=options)
    check_with_default_kernels(graph.build([rotated]), shape)
