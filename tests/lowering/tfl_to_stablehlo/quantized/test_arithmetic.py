"""Each quantized op against LiteRT's reference kernels."""

import ml_dtypes
import numpy as np
import pytest
from flatbuffers import flexbuffers
from support import quantized
from support.arrays import assert_outputs_equal
from support.oracles import litert_interpreter as interpreter
from support.oracles import litert_schema as litert
from support.quantized import ACTIVATIONS, choose_one, create_binary_model, create_unary_model, sample_quantization
from support.tflite import (
    Graph,
    Spec,
    check_native,
    create_reference_interpreter,
    create_table,
    generate_input,
    lower_first_subgraph,
    run_evaluator,
    run_interpreter,
)

import tensorkiln
from tensorkiln.errors import InputError, ModelError, UnsupportedError

I8, U8, I16, F32 = np.int8, np.uint8, np.int16, np.float32
ALL_DTYPES = (I8, U8, I16)
pytestmark = pytest.mark.usefixtures("cpu")


def parametrize_ops(**types):
    return pytest.mark.parametrize(("name", "dtype"), [(name, item) for name in types for item in types[name]])


def get_op_names(content, *arrays):
    return [op.name for op in lower_first_subgraph(content, arrays).walk()]


@parametrize_ops(
    RELU=ALL_DTYPES, RELU6=ALL_DTYPES, RELU_N1_TO_1=(I8, U8), RELU_0_TO_1=(I8, U8), ABS=(I8, I16), HARD_SWISH=(I8, U8),
    ELU=(I8,),
    EXP=(I8, I16), LOG=(I8, I16), NEG=(I8, I16),
)  # fmt: skip
def test_unary(name, dtype, rng):
    check_native(create_unary_model(name, rng, dtype))


@pytest.mark.parametrize("result", [3.9e-9, 1e-5, 0.05])
def test_hard_swish_with_a_near_zero_input_scale(result):
    check_native(
        create_unary_model(
            "HARD_SWISH", None, I8, {"scale": result, "zero_point": 3}, {"scale": 3.9e-9, "zero_point": -5}
        )
    )


def test_attention_mask_of_the_minimum_float():
    graph, mask_quantization = Graph(), {"scale": 1.3e36, "zero_point": 127}
    mask = graph.constant(np.tril(np.full((6, 6), 255)) - 128, I8, **mask_quantization)
    masked = graph.op("ADD", [graph.input((6, 6), I8, scale=0.1), mask], Spec(I8, **mask_quantization))
    check_native(graph.build([masked, graph.op("SOFTMAX", [masked], Spec(I8, 1 / 256, -128), beta=1.0)]))


@pytest.mark.parametrize("name", ["ADD", "MUL", "SQUARED_DIFFERENCE"])
def test_scales_of_int32_are_ignored(name):
    graph = Graph()
    operands = [graph.input((9,), np.int32, scale=scale) for scale in (0.1, 0.3)]
    check_native(graph.build([graph.op(name, operands, Spec(np.int32, 0.7))]))


@parametrize_ops(GELU=ALL_DTYPES)
def test_gelu(name, dtype, rng):
    check_native(create_unary_model(name, rng, dtype, approximate=rng.random() < 0.5))


@parametrize_ops(LEAKY_RELU=ALL_DTYPES)
def test_leaky_relu(name, dtype, rng):
    check_native(create_unary_model(name, rng, dtype, alpha=choose_one(rng, [0.2, 0.01, 1.5, -0.3])))


@parametrize_ops(LOGISTIC=ALL_DTYPES, TANH=ALL_DTYPES)
def test_sigmoids(name, dtype, rng):
    limits = np.iinfo(dtype)
    result = Spec(dtype, 1 / 256, limits.min) if name == "LOGISTIC" else Spec(dtype, 1 / 128, limits.min + 128)
    all_values = np.arange(limits.min, limits.max + 1, dtype=dtype)
    check_native(
        create_unary_model(name, rng, dtype, Spec(I16, 1 / 32768) if dtype == I16 else result, shape=all_values.shape),
        [all_values],
    )


@parametrize_ops(SQRT=(I8, I16), RSQRT=(I8, I16))
def test_roots(name, dtype, rng):
    source = sample_quantization(rng, dtype)
    all_values = np.arange(source["zero_point"], np.iinfo(dtype).max + 1, dtype=dtype)
    check_native(create_unary_model(name, rng, dtype, source=source, shape=all_values.shape), [all_values])


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_quantize_and_dequantize(dtype, rng):
    graph, type = Graph(), sample_quantization(rng, dtype)
    quantized_values = graph.op("QUANTIZE", [graph.input((2000,))], Spec(dtype, **type))
    half_steps = (np.arange(-500, 500) / 2 * type["scale"]).astype(F32)
    content = graph.build([quantized_values, graph.op("DEQUANTIZE", [quantized_values])])
    check_native(content, [np.concatenate([half_steps, generate_input(1000, F32, rng)])], tolerance=0)


def test_quantize_per_channel(rng):
    graph = Graph()
    type = Spec(I8, rng.uniform(0.01, 0.1, 5), rng.integers(-9, 9, 5), (40, 5, 3), axis=1)
    quantized_values = graph.op("QUANTIZE", [graph.input((40, 5, 3))], type)
    check_native(graph.build([quantized_values, graph.op("DEQUANTIZE", [quantized_values])]), tolerance=0)


@pytest.mark.parametrize(
    ("source", "target"),
    [(I8, I8), (I8, U8), (U8, I8), (U8, U8), (U8, I16), (I16, I8), (I16, I16), (I16, np.int32), (np.int32, I8)],
)
def test_requantize(source, target, rng):
    parameters = sample_quantization(
        rng, I8 if source == np.int32 else source, zero_point=0 if source == np.int32 else None
    )
    check_native(
        create_unary_model(
            "QUANTIZE",
            rng,
            source,
            Spec(target, **sample_quantization(rng, I16 if target == np.int32 else target)),
            parameters,
        )
    )


@parametrize_ops(ADD=ALL_DTYPES, SUB=ALL_DTYPES, MUL=ALL_DTYPES)
def test_binary(name, dtype, rng):
    options = {} if name == "MUL" else {"pot_scale_int16": False}
    check_native(
        create_binary_model(name, rng, dtype, fused_activation_function=choose_one(rng, ACTIVATIONS), **options)
    )


@parametrize_ops(SQUARED_DIFFERENCE=(I8,), PRELU=ALL_DTYPES)
def test_binary_without_activation(name, dtype, rng):
    check_native(create_binary_model(name, rng, dtype))


@parametrize_ops(**dict.fromkeys(("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), ALL_DTYPES))
def test_comparisons(name, dtype, rng):
    check_native(create_binary_model(name, rng, dtype, Spec(bool)))


@parametrize_ops(ADD=(I8, U8), SUB=(I8, U8))
def test_add_and_sub_on_all_8_bit_pairs(name, dtype, rng):
    graph, all_values = Graph(), np.arange(256).astype(dtype)
    operands = [graph.input(shape, dtype, **sample_quantization(rng, dtype, 8)) for shape in ((256, 1), (256,))]
    check_native(
        graph.build([graph.op(name, operands, Spec(dtype, **sample_quantization(rng, dtype, 12)))]),
        [all_values[:, None], all_values],
    )


@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_add_and_sub_with_power_of_two_scales(name, rng):
    graph = Graph()
    operands = [graph.input((999,), I16, scale=2.0**exponent) for exponent in rng.permutation([-12, -15])]
    check_native(graph.build([graph.op(name, operands, Spec(I16, 2.0**-12), pot_scale_int16=True)]))


def test_int16_mul_with_an_8_bit_result(rng):
    graph = Graph()
    operands = [graph.input((999,), I16, scale=2.0**-15) for _ in range(2)]
    check_native(graph.build([graph.op("MUL", operands, choose_one(rng, [Spec(I8, 1 / 128), Spec(U8, 1 / 128, 128)]))]))


@parametrize_ops(DIV=ALL_DTYPES)
def test_div(name, dtype, rng):
    graph, zero_point = Graph(), 128 * (dtype == U8)
    operands = [graph.input((999,), dtype, **sample_quantization(rng, dtype, 4, zero_point)) for _ in range(2)]
    content = graph.build([graph.op(name, operands, Spec(dtype, **sample_quantization(rng, dtype, 4)))])
    arrays = [generate_input(999, dtype, rng) for _ in operands]
    arrays[1][arrays[1] == zero_point] += 1
    check_native(content, arrays)
    with pytest.raises(InputError, match="division by zero"):
        run_evaluator(content, [[arrays[0], np.full(999, zero_point, dtype)]])


@parametrize_ops(**dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"), ALL_DTYPES))
def test_contractions(name, dtype, rng):
    check_native(quantized.create_contraction_model(name, rng, dtype))


@parametrize_ops(CONV_2D=(I8, I16), DEPTHWISE_CONV_2D=(I8,), FULLY_CONNECTED=(I8, I16))
def test_int4_weights(name, dtype, rng):
    check_native(quantized.create_contraction_model(name, rng, dtype, ml_dtypes.int4))


def test_int16_weights(rng):
    check_native(quantized.create_contraction_model("FULLY_CONNECTED", rng, I16, I16))


def test_sparse_weights_round_twice(rng):
    graph = Graph()
    filter = graph.constant(generate_input((8, 32), I8, rng), scale=0.013)
    blocks = {
        f"array_{name}{suffix}": field
        for name, values in (("segments", list(range(0, 17, 2))), ("indices", [0, 1] * 8))
        for suffix, field in (("", create_table(litert.Int32VectorT, values=values)), ("_type", 1))
    }
    levels = [{"dense_size": 8}, {"format": litert.DimensionType.SPARSE_CSR, **blocks}, {"dense_size": 16}]
    graph.graph.tensors[filter].sparsity = create_table(
        litert.SparsityParametersT,
        traversal_order=[0, 1, 2],
        block_map=[1],
        dim_metadata=[create_table(litert.DimensionMetadataT, **level) for level in levels],
    )
    operands = [graph.input((300, 32), I8, scale=0.1), filter, graph.constant([0] * 8, scale=0.0013)]
    check_native(graph.build([graph.op("FULLY_CONNECTED", operands, Spec(I8, 0.3171))]))


@pytest.mark.parametrize("batch", [1, 4])
def test_shuffled_weights(batch, rng):
    graph, quantization = Graph(), {"scale": rng.uniform(0.005, 0.01), "zero_point": 128}
    operands = [
        graph.input((batch, 48), U8, **quantization),
        graph.constant(generate_input((64, 48), U8, rng), **quantization),
    ]
    operands.append(graph.constant(rng.integers(-9999, 9999, 64), np.int32, scale=quantization["scale"] ** 2))
    results = [Spec(I16, 2**-12), Spec(U8, shape=(batch, 48), **quantization)]
    check_native(graph.build(graph.op("FULLY_CONNECTED", operands, results, weights_format="SHUFFLED4x16INT8")[:1]))


def test_shuffled_floats_are_rejected():
    graph = Graph()
    operands = [graph.input((1, 16)), graph.constant(np.ones((4, 16), F32)), None]
    with pytest.raises(ModelError, match="shuffled weights must be quantized"):
        tensorkiln.load(graph.build([graph.op("FULLY_CONNECTED", operands, weights_format="SHUFFLED4x16INT8")]))


def build_int4_by_int2_model(rng, rows, **spec):
    graph, spec = Graph(), {"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": choose_one(rng, [0.0, 0.5, 2.0])} | spec
    weights = graph.constant(rng.integers(-2, 2, (9, 96)), ml_dtypes.int2, scale=rng.uniform(0.01, 0.1, 9))
    operands = [graph.input((1, rows, 96)), weights, graph.constant(generate_input(9, F32, rng))]
    options = {"quant_spec": list(flexbuffers.Dumps(spec)), "keep_num_dims": rng.random() < 0.5}
    return graph.build([graph.op("FULLY_CONNECTED", operands, fused_activation_function="RELU6", **options)])


@pytest.mark.parametrize("rows", [1, 40])
def test_four_bit_activations_by_two_bit_weights(rows, rng):
    content, x = build_int4_by_int2_model(rng, rows), generate_input((1, rows, 96), F32, rng)
    x[..., :32] = 0
    check_native(content, [x])
    (expected,) = run_interpreter(create_reference_interpreter(content), [[x]])
    assert_outputs_equal(list(tensorkiln.load(tensorkiln.convert(content))(x).values()), expected, tolerance=1e-5)


def test_an_unknown_quant_spec_is_rejected():
    with pytest.raises(UnsupportedError, match="the quant_spec 'other'"):
        tensorkiln.load(build_int4_by_int2_model(np.random.default_rng(0), 1, spec="other"))


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD"])
def test_floor_division_ignores_scales(name, rng):
    graph = Graph()
    operands = [
        graph.input((2, 500), I8, **sample_quantization(rng, I8)),
        graph.constant([[7], [-3]], I8, **sample_quantization(rng, I8)),
    ]
    check_native(graph.build([graph.op(name, operands, Spec(I8, **sample_quantization(rng, I8)))]))


def create_blockwise_weights(graph, rng, rows, reduction_size):
    weights = graph.constant(rng.integers(-8, 8, (rows, reduction_size)), ml_dtypes.int4)
    scale_values = rng.uniform(0.01, 0.1, (rows, reduction_size // 32)).astype(
        ml_dtypes.bfloat16
    )  # XNNPACK stores bfloat16 scales
    scales = graph.constant(scale_values, np.float16)
    graph.graph.tensors[weights].quantization = create_table(
        litert.QuantizationParametersT,
        details_type=litert.QuantizationDetails.BlockwiseQuantization,
        details=create_table(litert.BlockwiseQuantizationT, scales=scales, zero_points=-1, block_size=32),
    )
    return weights


@pytest.mark.parametrize("rows", [1, 40])
def test_blockwise_weights(rows, rng):
    """The reference kernels lack blockwise weights. The inputs are on a grid, so that rounding hits ties."""
    graph, calls = Graph(), [[np.float32(rng.integers(-7, 8, (rows, 96)) * rng.uniform(0.1, 1, (rows, 1)))]]
    operands = [
        graph.input((rows, 96)),
        create_blockwise_weights(graph, rng, 8, 96),
        graph.constant(generate_input(8, F32, rng)),
    ]
    content = graph.build([graph.op("FULLY_CONNECTED", operands)])
    (expected,) = run_interpreter(interpreter.Interpreter(model_content=content), calls)
    assert_outputs_equal(list(tensorkiln.load(content)(*calls[0]).values()), expected, tolerance=1e-5)


def test_blockwise_embedding_lookup(rng):
    graph = Graph()
    content = graph.build(
        [graph.op("EMBEDDING_LOOKUP", [graph.input((5,), np.int32), create_blockwise_weights(graph, rng, 7, 64)])]
    )
    check_native(content, [rng.integers(0, 7, 5, np.int32)], tolerance=0)


def build_int32_matmul_model(zero_point):
    graph = Graph()
    operands = [graph.input((9, 9), I8, scale=0.1, zero_point=item) for item in (0, zero_point)]
    return graph.build([graph.op("BATCH_MATMUL", operands, Spec(np.int32))])


def test_batch_matmul_into_int32():
    check_native(build_int32_matmul_model(0))
    with pytest.raises(ModelError, match="zero points of 0, not 0 and -5"):
        lower_first_subgraph(build_int32_matmul_model(-5), [np.zeros((9, 9), I8)] * 2)


def test_accumulators_beyond_32_bits():
    graph = Graph()
    operands = [
        graph.input((1, 1, 2, 900), I16, scale=1e-3),
        graph.constant(np.full((2, 1, 1, 900), 127, I8), scale=1e-3),
    ]
    operands.append(graph.constant([5, -(2**32)], np.int64, scale=1e-6))
    content = graph.build([graph.op("CONV_2D", operands, Spec(I16, 0.3), stride_h=1, stride_w=1)])
    check_native(content, [np.repeat(np.array([32767, -32768], I16), 900).reshape(1, 1, 2, 900)])


@pytest.mark.parametrize("dtype", [I8, I16])
def test_batch_matmul(dtype, rng):
    check_native(quantized.create_batch_matmul_model(rng, dtype))


@pytest.mark.parametrize("storage", [I8, ml_dtypes.int4])
def test_embedding_lookup(storage, rng):
    graph = Graph()
    operands = [
        graph.input((5,), np.int32),
        quantized.add_quantized_weights(graph, rng, (7, 6), 0, F32, rng.random() < 0.5, storage)[0],
    ]
    check_native(graph.build([graph.op("EMBEDDING_LOOKUP", operands)]), [rng.integers(0, 7, 5, np.int32)], tolerance=0)


@parametrize_ops(AVERAGE_POOL_2D=ALL_DTYPES, MAX_POOL_2D=ALL_DTYPES)
def test_pools(name, dtype, rng):
    check_native(quantized.create_pool_model(name, rng, dtype))


def test_pool_too_large_for_a_multiplier():
    quantization = {"scale": 0.001}
    options = {"filter_height": 100, "filter_width": 100, "stride_h": 50, "stride_w": 50, "padding": "SAME"}
    check_native(
        create_unary_model("AVERAGE_POOL_2D", None, I16, quantization, quantization, (1, 150, 100, 3), **options)
    )


@parametrize_ops(MEAN=ALL_DTYPES, SUM=ALL_DTYPES, REDUCE_PROD=(I8, I16))
def test_reductions(name, dtype, rng):
    check_native(quantized.create_reduction_model(name, rng, dtype))


@parametrize_ops(SOFTMAX=ALL_DTYPES, LOG_SOFTMAX=(I8, U8))
def test_softmax(name, dtype, rng):
    check_native(quantized.create_softmax_model(name, rng, dtype))


@parametrize_ops(L2_NORMALIZATION=(I8, U8))
def test_l2_normalization(name, dtype, rng):
    check_native(
        create_unary_model(
            name, rng, dtype, Spec(dtype, 1 / 128, 128 * (dtype == U8)), shape=(300, choose_one(rng, [1, 2, 33]))
        )
    )


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_resize_bilinear(dtype, rng):
    check_native(quantized.create_resize_model(rng, dtype))


def test_concatenation_rescales_uint8(rng):
    graph, type = Graph(), sample_quantization(rng, U8)
    operands = [
        graph.input((3, 300), U8, **item) for item in (sample_quantization(rng, U8), type, sample_quantization(rng, U8))
    ]
    check_native(graph.build([graph.op("CONCATENATION", operands, Spec(U8, **type), axis=1)]))


def test_unary_8_bit_ops_become_one_lookup_table():
    graph = Graph()
    x = graph.input((256,), I8, scale=0.05, zero_point=9)
    swish = graph.op("MUL", [x, graph.op("LOGISTIC", [x], Spec(I8, 1 / 256, -128))], Spec(I8, 0.03, -110))
    content = graph.build([graph.op("ADD", [swish, graph.constant(I8(7), scale=0.1)], Spec(I8, 0.04, -100))])
    all_values = np.arange(256).astype(I8)
    check_native(content, [all_values])
    assert get_op_names(content, all_values) == ["func.func", "tk.lookup", "func.return"]


def test_an_8_bit_add_needs_no_wide_multiplication():
    graph = Graph()
    operands = [graph.input((4,), I8, scale=scale, zero_point=-7) for scale in (0.0371, 0.0523)]
    content = graph.build([graph.op("ADD", operands, Spec(I8, 0.0719, 11))])
    assert "tk.requantize" not in get_op_names(content, np.zeros(4, I8), np.zeros(4, I8))


def test_the_root_of_a_negative_number_is_an_error():
    content = create_unary_model("RSQRT", None, I8, {"scale": 0.1}, {"scale": 0.1}, (2,))
    with pytest.raises(InputError, match="negative"):
        run_evaluator(content, [[np.array([3, -1], I8)]])


def test_invalid_parameters_are_rejected():
    x = np.zeros(2, I8)
    with pytest.raises(ModelError, match="out of range"):
        lower_first_subgraph(
            create_unary_model("RELU", None, I8, {"scale": 1, "zero_point": 999}, {"scale": 1}, (2,)), [x]
        )
    with pytest.raises(UnsupportedError, match="quantized"):
        lower_first_subgraph(create_unary_model("SQUARE", None, I8, {"scale": 1}, {"scale": 1}, (2,)), [x])


@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "TANH", "QUANTIZE"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors(name, shape):
    options = {"beta": 1.0} if name == "SOFTMAX" else {}
    content = create_unary_model(
        name, None, I8, {"scale": 1 / 256, "zero_point": -128}, {"scale": 0.1}, shape, **options
    )
    assert run_evaluator(content, [[np.zeros(shape, I8)]])[0][0].shape == shape
