"""Quantized files run in stock LiteRT, close to their float source."""

import numpy as np
import pytest
from support.converting import (
    build_conv,
    build_dense,
    build_depthwise,
    build_loop,
    compute_rms_error,
    create_litert_runner,
    create_weights,
    get_builtin_names,
    parse_litert_model,
    sample_normal,
    serialize_model,
)  # fmt: skip

import tensorkiln
from tensorkiln.dialects import tfl
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import build_op, vector
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.ir import build_region, create_op
from tensorkiln.ir.types import F32, I8, I16, I32
from tensorkiln.quantization import table
from tensorkiln.quantization.ranges import Histogram, get_real_range
from tensorkiln.quantization.rounding import Moments, compute_channel_scales, round_nearest, round_with_feedback

IMAGE = (1, 4, 4, 4)
MODES = {I8: "int8", I16: "int16"}
PADDINGS = [(0, 0), (1, 1), (1, 0), (0, 0)]
WINDOW = {"filter_height": 2, "filter_width": 2, "padding": "SAME"}


def quantize_model(source, data, mode="int8", **options):
    reports = []
    return tensorkiln.convert(source, quantize=mode, calibration=data, report=reports.append, **options), reports[0]


def measure_litert_error(content, source, data):
    run_quantized, run_float = create_litert_runner(content), create_litert_runner(source)
    columns = zip(*(zip(run_quantized(x[None]), run_float(x[None]), strict=True) for x in data), strict=True)
    return [compute_rms_error(*zip(*pairs, strict=True)) for pairs in columns]


def create_int_pairs(pairs):
    return lite.constant(pairs, I32)


def make_positive(x):
    return lite.add(lite.build_op("abs", x), 1)


def derive_operand(x):
    return lite.mul(lite.transpose(x, (0, 2, 1, 3)), 0.5)


def emit_branch(x):
    regions = [build_region((), lambda n=name: build_op(n, x), "tfl.yield") for name in ("tanh", "relu")]
    return create_op(
        "tfl.if", [lite.less(lite.extract_element(build_op("shape", x), 0), 2)], [x.type], {}, regions
    ).result


# An example of each op in the tables. Unlisted ops take x as their only operand.
# fmt: off
EXAMPLES = {
    **{name: lambda x, n=name: build_op(n, x, derive_operand(x)) for name in ("add", "sub", "mul", "maximum", "minimum",
                                                                  "squared_difference", "batch_matmul")},
    **{name: lambda x, n=name: build_op(n, make_positive(x)) for name in ("log", "sqrt", "rsqrt")},
    **{name: lambda x, n=name: lite.reduce(n, x, [1]) for name in ("mean", "sum", "reduce_max", "reduce_min")},
    **{name: lambda x, n=name: build_op(n, x, **WINDOW) for name in ("average_pool_2d", "max_pool_2d")},
    **{name: lambda x, n=name: build_op(n, x, vector([6, 5])) for name in ("resize_bilinear",
            "resize_nearest_neighbor")},
    **{name: lambda x, n=name: build_op(n, x, block_size=2) for name in ("space_to_depth", "depth_to_space")},
    **{name: lambda x, n=name: build_op(n, lite.constant(sample_normal(*IMAGE) > 0), x, derive_operand(x))
       for name in ("select", "select_v2")},
    "conv_2d": lambda x: build_conv(x, groups=2, dilation_h_factor=2),
    "depthwise_conv_2d": lambda x: build_depthwise(x, 2, stride_w=2),
    "fully_connected": build_dense,
    "transpose_conv": lambda x: build_op("transpose_conv", vector([1, 8, 8, 2]), create_weights(2, 3, 3, 4), x,
            tfl.no_value(),
                                     padding="SAME", stride_h=2, stride_w=2),
    "leaky_relu": lambda x: build_op("leaky_relu", x, alpha=0.1),
    "prelu": lambda x: build_op("prelu", x, sample_normal(4)),
    "l2_normalization": lambda x: create_op("tfl.l2_normalization", [x], [x.type]).result,
    "reshape": lambda x: lite.reshape(x, [8, 8]),
    "expand_dims": lambda x: build_op("expand_dims", x, lite.index(1)),
    "transpose": lambda x: lite.transpose(x, (0, 3, 1, 2)),
    "broadcast_to": lambda x: build_op("broadcast_to", x, vector([2, 4, 4, 4])),
    "tile": lambda x: build_op("tile", x, vector([1, 2, 1, 1])),
    "concatenation": lambda x: lite.concatenate([x, build_op("logistic", x), create_weights(*IMAGE)], 3),
    "pack": lambda x: lite.pack([x, derive_operand(x)], 1),
    "unpack": lambda x: lite.unpack(x, 1, 4)[1],
    "split": lambda x: lite.split(x, 3, 2)[0],
    "split_v": lambda x: lite.build_results("split_v", [x, vector([1, 3]), lite.index(3)], [F32] * 2)[1],
    "slice": lambda x: lite.slice_axis(x, 1, 1, 2),
    "strided_slice": lambda x: build_op("strided_slice", x, vector([0] * 4), vector(IMAGE), vector([1, 2, 1, 2])),
    "dynamic_update_slice":
        lambda x: build_op("dynamic_update_slice", x, lite.slice_axis(derive_operand(x), 1, 0, 1), vector([0] * 4)),
    "pad": lambda x: lite.pad(x, PADDINGS),
    "padv2": lambda x: lite.pad(x, PADDINGS, 1.5),
    "mirror_pad": lambda x: build_op("mirror_pad", x, create_int_pairs(PADDINGS), mode="REFLECT"),
    "space_to_batch_nd": lambda x: build_op("space_to_batch_nd", x, vector([2, 2]), create_int_pairs([(1, 1), (0, 0)])),
    "batch_to_space_nd":
        lambda x: build_op("batch_to_space_nd", lite.reshape(x, [4, 2, 2, 4]), vector([2, 2]),
                       create_int_pairs([(0, 0)] * 2)),
    "gather": lambda x: lite.take(x, [3, 0], 2),
    "gather_nd": lambda x: build_op("gather_nd", x, create_int_pairs([(0, 2)])),
    "reverse_v2": lambda x: build_op("reverse_v2", x, vector([2])),
    "topk_v2": lambda x: lite.build_results("topk_v2", [x, lite.index(2)], [F32, I32])[0],
    "fill": lambda x: build_op("fill", vector([2, 3]), lite.reduce("reduce_max", x, range(4))),
    "while": lambda x: build_loop(3, [x], lambda i, h: [lite.mul(lite.add(h, x), 0.5)])[0],
    "if": emit_branch,
}
# fmt: on


@pytest.mark.parametrize("storage", MODES)
def test_every_op_in_the_tables_computes_in_integers(storage):
    names = sorted(
        name[4:] for name in (table.RESCALING[storage] | table.SAME_SCALE[storage]) - {"tfl.arg_max", "tfl.arg_min"}
    )

    def build_body(x):
        x = lite.mul(x, 0.7)
        return [EXAMPLES.get(name, lambda x, name=name: build_op(name, x))(x) for name in names]

    source, data = (
        serialize_model(build_body, IMAGE),
        np.random.default_rng(0).uniform(-2, 2, (32, *IMAGE[1:])).astype(np.float32),
    )
    content, report = quantize_model(source, data, MODES[storage])
    assert not report.floats
    errors = dict(zip(names, measure_litert_error(content, source, data), strict=True))
    assert {name: error for name, error in errors.items() if error > (0.03 if storage is I8 else 0.01)} == {}
    assert max(report.outputs.values()) == pytest.approx(max(errors.values()), rel=0.3)


def build_network(x):
    x = build_depthwise(build_conv(x, 16, fused_activation_function="RELU6"), fused_activation_function="RELU")
    return build_dense(lite.reduce("mean", build_op("sin", build_conv(x, 64, 1)), [1, 2]), 32)


@pytest.fixture(scope="module")
def source():
    return serialize_model(build_network, (None, 4, 4, 8))


DATA = sample_normal(24, 4, 4, 8)


def test_an_op_without_a_kernel_stays_float_and_is_reported(source):
    content, report = quantize_model(source, DATA)
    assert [location.op for location in report.floats] == ["sin"]
    assert "not computed in integers:\n  sin" in str(report)
    assert " ".join(get_builtin_names(content)).count("DEQUANTIZE SIN QUANTIZE") == 1
    assert create_litert_runner(content)(DATA[:5])[0].shape == (5, 32)


def test_max_error_keeps_layers_float(source):
    error = quantize_model(source, DATA)[1].outputs["output_0"]
    content, report = quantize_model(source, DATA, max_error=error / 1.5)
    assert report.kept and "QUANTIZE" in get_builtin_names(content)
    assert measure_litert_error(content, source, DATA)[0] < error / 1.4


@pytest.mark.parametrize(("mode", "max_size_ratio", "max_error"), [("dynamic", 0.6, 0.02), ("float16", 0.65, 0.001)])
def test_narrow_weights(source, mode, max_size_ratio, max_error):
    content, _ = quantize_model(source, None, mode)
    assert len(content) < max_size_ratio * len(source)
    assert measure_litert_error(content, source, DATA)[0] < max_error


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_inputs_and_outputs(dtype):
    source, data = serialize_model(build_dense, (None, 8)), sample_normal(64, 8)
    content, report = quantize_model(source, data, input_type=dtype, output_type=dtype)
    graph = parse_litert_model(content).subgraphs[0]
    input_quantization, output_quantization = (
        graph.tensors[index].quantization for index in (*graph.inputs, *graph.outputs)
    )
    steps = np.rint(data / input_quantization.scale + input_quantization.zeroPoint).clip(
        np.iinfo(dtype).min, np.iinfo(dtype).max
    )
    (result,) = create_litert_runner(content)(steps.astype(dtype))
    assert result.dtype == dtype and "DEQUANTIZE" not in get_builtin_names(content)
    error = compute_rms_error(
        (result - output_quantization.zeroPoint) * output_quantization.scale, create_litert_runner(source)(data)[0]
    )
    assert error == pytest.approx(report.outputs["output_0"], rel=0.05) and error < 0.02


def test_a_loop_is_calibrated_over_all_its_iterations():
    content, _ = quantize_model(
        serialize_model(lambda x: build_loop(5, [x], lambda i, h: [lite.add(h, x)]), (1, 8)), np.ones((2, 8))
    )
    np.testing.assert_allclose(create_litert_runner(content)(np.ones((1, 8), np.float32))[0], 6, rtol=0.03)


def test_an_embedding_range_covers_rows_that_calibration_did_not_read():
    rows = np.float32([[0.1], [0.2], [5]])
    source = serialize_model(lambda i: build_op("abs", lite.take(lite.constant(rows), i, 0)), (1,), element=I32)
    content, _ = quantize_model(source, [[np.int32([0])], [np.int32([1])]])
    (lookup,) = (op for op in read_model(content).walk() if op.name == "tfl.gather")
    assert get_real_range(lookup.result.element)[1] == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize("mask_value", [-1e9, -np.inf])
def test_an_attention_mask_still_masks(mask_value):
    def build_body(x):
        mask = build_op("select_v2", lite.less(x, -1), lite.constant(mask_value, F32), lite.constant(0, F32))
        return build_op("softmax", lite.add(build_op("abs", x), mask))

    source, data = serialize_model(build_body, (1, 8)), sample_normal(32, 8)
    assert measure_litert_error(quantize_model(source, data)[0], source, data)[0] < 0.03


def test_shared_weights_stay_shared():
    source = serialize_model(lambda x: build_dense(build_op("tanh", build_dense(x, 64)), 64), (1, 64))
    content, _ = quantize_model(source, sample_normal(16, 64))
    assert (
        sum(buffer.data is not None and len(buffer.data) == 64 * 64 for buffer in parse_litert_model(content).buffers)
        == 1
    )


def test_a_near_zero_channel_with_a_large_bias():
    filter = lite.constant
    source = serialize_model(
        lambda x: build_op("fully_connected", x, filter(np.float32([[1e-30, 0], [1, 2]])), filter(np.float32([3, 0]))),
        (1, 2),
    )
    data = sample_normal(32, 2)
    assert measure_litert_error(quantize_model(source, data)[0], source, data)[0] < 0.02


def test_fake_quant_ops_determine_the_ranges_and_the_weights():
    def emit_fake_quant(x, low, high, **options):
        return build_op("fake_quant", x, min=low, max=high, **options)

    def build_body(x):
        fake_quantized_weights = emit_fake_quant(create_weights(4, 8), -1.27, 1.27, narrow_range=True)
        return emit_fake_quant(
            build_op(
                "relu",
                build_op("fully_connected", emit_fake_quant(x, -2.0, 2.0), fake_quantized_weights, tfl.no_value()),
            ),
            0.0,
            2.55,
        )

    source, x = serialize_model(build_body, (None, 8)), sample_normal(32, 8)
    content, _ = quantize_model(source, None)
    assert get_builtin_names(content) == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    differences = np.abs(create_litert_runner(content)(x)[0] - tensorkiln.load(source)(x)["output_0"])
    assert differences.max() < 0.011 and (differences > 1e-4).mean() < 0.03


def test_feedback_and_bias_correction_outperform_nearest_rounding():
    inputs = (sample_normal(2000, 6) @ sample_normal(6, 300) + 0.1 * sample_normal(2000, 300) + 3)[None]
    steps = 40 * sample_normal(1, 16, 300).clip(-3, 3)
    moments = Moments(1, 300)
    moments.add(inputs[:, :1000], inputs[:, :1000])
    rounded, held_out = round_with_feedback(steps, moments), inputs[0, 1000:]
    feedback_error = compute_rms_error(
        held_out @ rounded[0].T + moments.compute_bias_correction(steps, rounded), held_out @ steps[0].T
    )
    assert feedback_error < 0.25 * compute_rms_error(held_out @ round_nearest(steps)[0].T, held_out @ steps[0].T)


def test_already_quantized_weights_preserve_their_grid():
    grid = np.float32([[3, -90, 7, 41], [5, 2, -11, 1]]) * np.float32(0.013)
    steps = grid / compute_channel_scales(grid)[:, None]
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)


def test_histogram_grows_and_clips_a_thin_tail():
    histogram = Histogram()
    for array in (1e-3 * sample_normal(100), np.float32([0, 12]), *(sample_normal(30000, seed=n) for n in range(100))):
        histogram.add(array)
    low, high = get_real_range(histogram.find_best_type(I8))
    assert -6 < low < -3.5 and 4 < high < 11.5
    assert histogram.power == pytest.approx(1, rel=0.01)


def test_shape_arithmetic_is_exact_beyond_the_calibrated_shapes():
    def slice_first_half(x):
        half = lite.mul(lite.cast(lite.get_extent(x, 1), F32), 0.5)
        return lite.slice_axis(build_dense(x), 1, 0, lite.index(half))

    content, _ = quantize_model(serialize_model(slice_first_half, (1, None, 4)), sample_normal(8, 6, 4))
    assert create_litert_runner(content)(sample_normal(1, 40, 4))[0].shape == (1, 20, 4)


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_a_mask_of_ten_thousand_does_not_overflow_litert(size):
    def emit_masked_softmax(x):
        mask = lite.mul(lite.cast(lite.less(lite.reduce("mean", x, [1], keep_axes=True), -1), F32), -1e4)
        return build_op("softmax", lite.add(x, mask), beta=1.0)

    source, data = serialize_model(emit_masked_softmax, (1, 4, 32)), size * sample_normal(16, 4, 32)
    run = create_litert_runner(quantize_model(source, data)[0], "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    assert compute_rms_error(run(data[:1])[0], create_litert_runner(source)(data[:1])[0]) < 0.1
