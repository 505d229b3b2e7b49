"""The accuracy of models with float activations and quantized weights, against LiteRT's default kernels."""

import flatbuffers
import numpy as np

from support.oracles import litert_interpreter, litert_schema
from support.tflite import create_reference_interpreter, generate_input, run_evaluator, run_interpreter
from tensorkiln.formats.tflite.tensors import File

SAMPLING_MARGIN = 1.15  # two quantizations of equal precision have different errors on a finite sample


def dequantize_weights(content):
    """Returns `content` with its quantized constants replaced by float32 constants."""
    model, file = litert_schema.ModelT.InitFromPackedBuf(content, 0), File(content)
    for tensor, record in zip(model.subgraphs[0].tensors, file.get_subgraph(0)["tensors"], strict=True):
        if tensor.quantization:
            quantized_values, shape = file.get_array(record).astype(np.float32), np.ones(len(tensor.shape), int)
            shape[tensor.quantization.quantizedDimension] = -1
            model.buffers[tensor.buffer].data = (
                (quantized_values * tensor.quantization.scale.reshape(shape)).ravel().view(np.uint8)
            )
            tensor.type, tensor.quantization = litert_schema.TensorType.FLOAT32, None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def check_accuracy(content, call_count=12, run=run_evaluator):
    """Asserts that the RMS error relative to the float model does not exceed that of LiteRT's default kernels."""
    rng, default_interpreter = np.random.default_rng(0), litert_interpreter.Interpreter(model_content=content)
    # The inputs are skewed, as an activation function's outputs are.
    shapes = [tensor["shape"] for tensor in default_interpreter.get_input_details()]
    calls = [[np.maximum(generate_input(shape, np.float32, rng), -0.3) for shape in shapes] for _ in range(call_count)]
    expected, actual, litert_output = (
        np.concatenate([array.ravel() for outputs in results for array in outputs])
        for results in (
            run_interpreter(create_reference_interpreter(dequantize_weights(content)), calls),
            run(content, calls),
            run_interpreter(default_interpreter, calls),
        )
    )
    error, litert_error, magnitude = map(np.linalg.norm, (actual - expected, litert_output - expected, expected))
    assert error <= SAMPLING_MARGIN * litert_error + 1e-6 * magnitude
