"""Seeded single-op quantized models in which some scales are tiny, huge, zero or infinite."""

import flatbuffers
import numpy as np

from support import quantized
from support.oracles import litert_schema
from support.quantized import ACTIVATIONS, choose_one, sample_quantization
from support.tflite import Graph, Spec, create_reference_interpreter, generate_input, get_type_code, run_interpreter

I8, U8, I16 = np.int8, np.uint8, np.int16
ALL_DTYPES, BYTE_DTYPES, SIGNED_DTYPES = (I8, U8, I16), (I8, U8), (I8, I16)
SHAPE = (17, 61)  # leaves a tail after a vector loop of any width


def create_unary(name, rng, dtype):
    options = {"LEAKY_RELU": {"alpha": choose_one(rng, [0.2, 1.5, -0.3])}, "GELU": {"approximate": rng.random() < 0.5}}
    return quantized.create_unary_model(name, rng, dtype, shape=SHAPE, **options.get(name, {}))


def create_normalized(name, rng, dtype):
    """Returns a model of an op whose output scale is prescribed."""
    min_value = np.iinfo(dtype).min
    result = Spec(dtype, 1 / 256, min_value) if name == "LOGISTIC" else Spec(dtype, 1 / 128, min_value + 128)
    return quantized.create_unary_model(name, rng, dtype, Spec(I16, 1 / 32768) if dtype == I16 else result, shape=SHAPE)


def create_binary(name, rng, dtype, result=None):
    graph, options = Graph(), {}
    if name in ("ADD", "SUB", "MUL", "DIV"):
        options["fused_activation_function"] = choose_one(rng, ["NONE", "NONE", *ACTIVATIONS])
    if name in ("ADD", "SUB"):
        options["pot_scale_int16"] = rng.random() < 0.3
    shape = SHAPE if result else choose_one(rng, [SHAPE, SHAPE[1:]])  # see the manual on comparisons that broadcast
    rhs_dtype = I8 if name == "PRELU" and dtype == I16 else dtype
    operands = [
        graph.input(SHAPE, dtype, **sample_quantization(rng, dtype)),
        graph.input(shape, rhs_dtype, **sample_quantization(rng, rhs_dtype, None, None if rhs_dtype == dtype else 0)),
    ]
    return graph.build(
        [graph.op(name, operands, result or Spec(dtype, **sample_quantization(rng, dtype, 32)), **options)]
    )


def create_comparison(name, rng, dtype):
    return create_binary(name, rng, dtype, Spec(bool))


def create_conversion(name, rng, dtype):
    if name == "DEQUANTIZE":
        return quantized.create_unary_model(name, rng, dtype, Spec(), shape=SHAPE)
    graph, source = Graph(), choose_one(rng, [np.float32, dtype, I8, U8])
    x = graph.input(SHAPE, source, **({} if source == np.float32 else sample_quantization(rng, source)))
    return graph.build([graph.op(name, [x], Spec(dtype, **sample_quantization(rng, dtype)))])


def create_concatenation(name, rng, dtype):
    graph = Graph()
    operands = [graph.input(SHAPE, dtype, **sample_quantization(rng, dtype)) for _ in range(2)]
    return graph.build([graph.op(name, operands, Spec(dtype, **sample_quantization(rng, dtype)))])


def create_pool(name, rng, dtype):
    """There is no fused activation: LiteRT leaves its bounds uninitialized where they overflow."""
    options = {"filter_height": 2, "filter_width": 3, "stride_h": 1, "stride_w": 2}
    return quantized.create_unary_model(
        name, rng, dtype, *[sample_quantization(rng, dtype)] * 2, (1, 5, 7, 3), **options
    )


def create_batch_matmul(name, rng, dtype):
    return quantized.create_batch_matmul_model(rng, dtype)


_TABLE = (
    ("RELU RELU6 LEAKY_RELU GELU", ALL_DTYPES, create_unary),
    ("RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", BYTE_DTYPES, create_unary),
    ("ABS EXP LOG SQRT RSQRT", SIGNED_DTYPES, create_unary),
    ("ELU", (I8,), create_unary),
    ("LOGISTIC TANH", ALL_DTYPES, create_normalized),
    ("L2_NORMALIZATION", BYTE_DTYPES, create_normalized),
    ("ADD SUB MUL DIV PRELU", ALL_DTYPES, create_binary),
    ("SQUARED_DIFFERENCE", (I8,), create_binary),
    ("EQUAL LESS", ALL_DTYPES, create_comparison),
    ("QUANTIZE DEQUANTIZE", ALL_DTYPES, create_conversion),
    ("CONCATENATION", (U8,), create_concatenation),
    ("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED", ALL_DTYPES, quantized.create_contraction_model),
    ("BATCH_MATMUL", SIGNED_DTYPES, create_batch_matmul),
    ("AVERAGE_POOL_2D MAX_POOL_2D", ALL_DTYPES, create_pool),
    ("MEAN SUM", ALL_DTYPES, quantized.create_reduction_model),
    ("REDUCE_PROD", SIGNED_DTYPES, quantized.create_reduction_model),
    ("SOFTMAX", ALL_DTYPES, quantized.create_softmax_model),
    ("LOG_SOFTMAX", BYTE_DTYPES, quantized.create_softmax_model),
)
FACTORIES = {(name, dtype): create for names, dtypes, create in _TABLE for name in names.split() for dtype in dtypes}
CASES = list(FACTORIES)


def sample_scale(rng):
    exponent = choose_one(rng, [rng.uniform(-149, 127), rng.uniform(-50, 40), rng.uniform(-30, 15)])
    return choose_one(rng, [2**exponent] * 8 + [2.0 ** round(exponent)] * 2 + [0.0, 1e-44, 3e38, np.inf])


def replace_scales(content, name, rng):
    """Returns `content` with an extreme scale on one or more of its 8-bit and 16-bit tensors."""
    model, types = litert_schema.ModelT.InitFromPackedBuf(content, 0), litert_schema.TensorType
    tensors = [tensor for tensor in model.subgraphs[0].tensors if tensor.quantization]
    biases = [tensor for tensor in tensors if tensor.type in (types.INT32, types.INT64)]
    candidates = [tensor.quantization for tensor in tensors if tensor not in biases]
    is_int16_tanh = name == "TANH" and tensors[0].type == types.INT16
    if "SOFTMAX" in name or name in ("LOGISTIC", "L2_NORMALIZATION") or is_int16_tanh:  # the result's scale is fixed
        candidates.pop()
    shared_scale = sample_scale(rng) if "POOL" in name or rng.random() < 0.2 else None
    count = len(candidates) if "POOL" in name else choose_one(rng, [1, 1, 2, 3])
    for index in rng.permutation(len(candidates))[:count]:
        scales = [sample_scale(rng) if shared_scale is None else shared_scale for _ in candidates[index].scale]
        candidates[index].scale = np.float32(scales)
    if rng.random() < 0.2:  # some kernels have a separate path for powers of two
        for quantization in candidates:
            with np.errstate(all="ignore"):
                quantization.scale = np.exp2(np.round(np.log2(quantization.scale)))
    for bias in biases:
        with np.errstate(all="ignore"):
            bias.quantization.scale = np.fmax(candidates[0].scale * candidates[1].scale, 0)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run_reference(content, calls):
    return run_interpreter(create_reference_interpreter(content), calls)


def create_case(name, dtype, rng):
    """Returns a model, and inputs within its op's domain."""
    content = replace_scales(FACTORIES[name, dtype](name, rng, dtype), name, rng)
    graph, arrays = litert_schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0], []
    dtypes = {get_type_code(candidate): candidate for candidate in (*ALL_DTYPES, np.float32)}
    for tensor in (graph.tensors[index] for index in graph.inputs):
        array = generate_input(tensor.shape, dtypes[tensor.type], rng)
        if tensor.quantization:
            zero_point = array.dtype.type(tensor.quantization.zeroPoint[0])
            array.flat[::37] = zero_point
            if "SQRT" in name:
                array = np.maximum(array, zero_point)
            if name == "DIV" and arrays:
                array[array == zero_point] ^= 1
        arrays.append(array)
    return content, arrays
