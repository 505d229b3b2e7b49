"""Seeded single-op quantized models. Each factory takes `rng` and a storage `dtype`, and returns a .tflite file."""

import ml_dtypes
import numpy as np

from support.tflite import Graph, Spec, generate_input

ACTIVATIONS = ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def choose_one(rng, choices):
    return choices[rng.integers(len(choices))]


def sample_extents(rng, *max_extents):
    return tuple(int(rng.integers(1, max_extent + 1)) for max_extent in max_extents)


def sample_quantization(rng, dtype, width=None, zero_point=None):
    """Returns a scale and zero point for a range of about `width`. Power-of-two scales exercise rounding ties."""
    limits = np.iinfo(dtype)
    scale = (width or 2 ** rng.uniform(0, 5)) * rng.uniform(0.7, 1.4) / 2**limits.bits
    if zero_point is None:
        zero_point = 0 if limits.bits > 8 else choose_one(rng, [limits.min, *rng.integers(limits.min, limits.max, 3)])
    return {"scale": 2 ** np.round(np.log2(scale)) if rng.random() < 0.25 else scale, "zero_point": zero_point}


def create_unary_model(name, rng, dtype, result=None, source=None, shape=None, extra=(), **options):
    graph = Graph()
    x = graph.input(shape or (4096,), dtype, **(source or sample_quantization(rng, dtype)))
    result = result if isinstance(result, Spec) else Spec(dtype, **(result or sample_quantization(rng, dtype)))
    return graph.build([graph.op(name, [x, *map(graph.constant, extra)], result, **options)])


def create_binary_model(name, rng, dtype, result=None, **options):
    """The second operand is an input, a constant or a scalar constant, and may broadcast."""
    graph, shape = Graph(), choose_one(rng, [(8, 3, 512), (8, 1, 512), (512,), ()])
    x = graph.input((8, 3, 512), dtype, **sample_quantization(rng, dtype))
    rhs_dtype = np.int8 if name == "PRELU" and dtype == np.int16 else dtype
    parameters = sample_quantization(rng, rhs_dtype, zero_point=None if rhs_dtype == dtype else 0)
    if shape and rng.random() < 0.7:
        y = graph.input(shape, rhs_dtype, **parameters)
    else:
        y = graph.constant(generate_input(shape, rhs_dtype, rng), **parameters)
    operands = [x, y] if name == "PRELU" else choose_one(rng, [[x, y], [y, x]])
    return graph.build(
        [graph.op(name, operands, result or Spec(dtype, **sample_quantization(rng, dtype, 32)), **options)]
    )


def add_quantized_weights(graph, rng, shape, axis, dtype, per_channel, storage=np.int8):
    """Returns the constant's tensor index and its scales."""
    scales = np.float32(2 ** rng.uniform(-8, -6, shape[axis] if per_channel else ()))
    if rng.random() < 0.2:
        scales = 2 ** np.round(np.log2(scales))
    if dtype == np.uint8:
        return graph.constant(
            generate_input(shape, dtype, rng), scale=scales, zero_point=rng.integers(100, 160)
        ), scales
    max_value = ml_dtypes.iinfo(storage).max
    values = rng.integers(-max_value, max_value + 1, shape).astype(storage)
    return graph.constant(values, scale=scales * 127 / max_value, axis=axis), scales * 127 / max_value


def create_contraction_model(name, rng, dtype, storage=np.int8):
    """If `dtype` is float32, only the weights are quantized."""
    graph, is_float = Graph(), dtype == np.float32
    batch, height, width, channels, units, rows, columns = sample_extents(rng, 2, 9, 9, 12, 9, 3, 3)
    shape, leading, axis = (batch, height + 4, width + 4, channels), [], 0
    options = {"fused_activation_function": choose_one(rng, ACTIVATIONS)}
    if name == "FULLY_CONNECTED":
        filter_shape = (units, channels)
        options.update(keep_num_dims=rng.random() < 0.5, asymmetric_quantize_inputs=rng.random() < 0.5)
    else:
        filter_shape = (units, rows, columns, channels)
        options.update(
            zip(("stride_h", "stride_w"), sample_extents(rng, 3, 3), strict=True),
            padding=choose_one(rng, ["SAME", "VALID"]),
        )
    if name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        options.update(zip(("dilation_h_factor", "dilation_w_factor"), sample_extents(rng, 2, 2), strict=True))
    if name == "CONV_2D" and rng.random() < 0.25 and not is_float:
        units, shape = 2 * units, (*shape[:3], 2 * channels)
        filter_shape = (units, *filter_shape[1:])
    if name == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = choose_one(rng, [1, 1, 2, 3])
        units, axis = channels * options["depth_multiplier"], 3
        filter_shape = (1, rows, columns, units)
    if name == "TRANSPOSE_CONV":
        sizes = zip(shape[1:3], (options["stride_h"], options["stride_w"]), (rows, columns), strict=True)
        output_sizes = [n * stride + (size - stride) * (options["padding"] == "VALID") for n, stride, size in sizes]
        leading = [graph.constant([batch, *output_sizes, units])]

    source = {} if is_float else sample_quantization(rng, dtype)
    x = graph.input(shape, dtype, **source)
    per_channel = dtype != np.uint8 and (
        rng.random() < 0.6 or (is_float and name not in ("CONV_2D", "FULLY_CONNECTED"))
    )
    filter, scales = add_quantized_weights(graph, rng, filter_shape, axis, dtype, per_channel, storage)
    if is_float:
        bias, result = graph.constant(generate_input(units, dtype, rng)), Spec()
    else:
        is_wide = dtype == np.int16 and (name == "DEPTHWISE_CONV_2D" or rng.random() < 0.6)
        bias_type = np.int64 if is_wide else np.int32
        bias = graph.constant(rng.integers(-9999, 9999, units), bias_type, scale=np.float32(source["scale"]) * scales)
        result = Spec(dtype, **sample_quantization(rng, dtype, 6 * source["scale"] * 2 ** np.iinfo(dtype).bits))
    biases = [] if name in ("FULLY_CONNECTED", "TRANSPOSE_CONV") and rng.random() < 0.3 else [bias]
    operands = [*leading, filter, x, *biases] if leading else [x, filter, *biases]
    return graph.build([graph.op(name, operands, result, **options)])


def create_batch_matmul_model(rng, dtype):
    graph, (batch, rows, reduction_size, columns) = Graph(), sample_extents(rng, 3, 20, 20, 20)
    options = {name: rng.random() < 0.5 for name in ("adj_x", "adj_y", "asymmetric_quantize_inputs")}
    x_shape = (2, batch, *(rows, reduction_size)[:: -1 if options["adj_x"] else 1])
    y_shape = (*choose_one(rng, [(), (batch,), (2, 1)]), *(reduction_size, columns)[:: -1 if options["adj_y"] else 1])
    if dtype == np.float32:  # with two batch axes, LiteRT applies the wrong scales to rows
        operands, result = (
            [graph.input(x_shape[1:]), add_quantized_weights(graph, rng, y_shape[-2:], 0, dtype, False)[0]],
            Spec(),
        )
    else:
        operands = [graph.input(shape, dtype, **sample_quantization(rng, dtype, 4)) for shape in (x_shape, y_shape)]
        result = Spec(dtype, **sample_quantization(rng, dtype, 64))
    return graph.build([graph.op("BATCH_MATMUL", operands, result, **options)])


def create_pool_model(name, rng, dtype):
    quantization, names = sample_quantization(rng, dtype), ("filter_height", "filter_width", "stride_h", "stride_w")
    options = dict(zip(names, sample_extents(rng, 5, 5, 3, 3), strict=True), padding=choose_one(rng, ["SAME", "VALID"]))
    return create_unary_model(
        name,
        rng,
        dtype,
        quantization,
        quantization,
        (2, 9, 7, 11),
        fused_activation_function=choose_one(rng, ACTIVATIONS),
        **options,
    )


def create_reduction_model(name, rng, dtype):
    source = sample_quantization(rng, dtype, 4)
    axes, result = (
        choose_one(rng, [[1, 2], [-1], [0, 2, 2], [2]]),
        choose_one(rng, [source, sample_quantization(rng, dtype)]),
    )
    shape = (2, *sample_extents(rng, 7, 7), 5)
    return create_unary_model(name, rng, dtype, result, source, shape, [axes], keep_dims=rng.random() < 0.5)


def create_softmax_model(name, rng, dtype):
    limits, shape = np.iinfo(dtype), (24, *sample_extents(rng, 70))
    if name == "LOG_SOFTMAX":
        return create_unary_model(name, rng, dtype, {"scale": 1 / 16, "zero_point": limits.max}, shape=shape)
    result = Spec(dtype, 1 / 256, limits.min) if limits.bits == 8 else Spec(dtype, 1 / 32768)
    if limits.bits == 8 and rng.random() < 0.25:
        result = Spec(np.int16, 1 / 65536, -32768)
    return create_unary_model(name, rng, dtype, result, shape=shape, beta=choose_one(rng, [1.0, 0.3, 5.0]))


def create_resize_model(rng, dtype):
    quantization, mode = (
        sample_quantization(rng, dtype),
        choose_one(rng, [{}, {"align_corners": True}, {"half_pixel_centers": True}]),
    )
    return create_unary_model(
        "RESIZE_BILINEAR",
        rng,
        dtype,
        quantization,
        quantization,
        (2, *sample_extents(rng, 9, 9), 5),
        [sample_extents(rng, 20, 20)],
        **mode,
    )
