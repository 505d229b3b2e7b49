"""Each rewrite applies only where it is valid, and LiteRT returns the same results before and after."""

import math

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.converting import (
    build_conv,
    build_dense,
    build_depthwise,
    build_loop,
    create_litert_runner,
    get_builtin_names,
    sample_normal,
    serialize_model,
)

import tensorkiln
from tensorkiln.dialects.tfl.lite import (  # fmt: skip
    add,
    build_op,
    constant,
    div,
    expand_dims,
    matmul,
    maximum,
    minimum,
    mul,
    pad,
    reduce,
    reshape,
    squeeze,
    sub,
    transpose,
)

IMAGE, ROWS = (None, 6, 6, 4), (None, 4)


def relu(x):
    return build_op("relu", x)


def l2_normalize(x, axis, epsilon=1e-12):
    return mul(x, build_op("rsqrt", maximum(reduce("sum", build_op("square", x), [axis], True), epsilon)))


def softmax(x, axis):
    exponentials = build_op("exp", sub(x, reduce("reduce_max", x, [axis], True)))
    return div(exponentials, reduce("sum", exponentials, [axis], True))


def gelu(x, cubic=0.044715):
    inner = mul(add(x, mul(build_op("pow", x, 3), cubic)), math.sqrt(2 / math.pi))
    return mul(mul(x, 0.5), add(build_op("tanh", inner), 1))


def pad_image(x, low, high):
    return pad(x, [(0, 0), (low, high), (low, high), (0, 0)])


def use_twice(y):
    return [relu(y), add(y, 1)]


# fmt: off
CASES = {
    "batch norm": (IMAGE, lambda x: minimum(relu(add(mul(build_conv(x), sample_normal(4)), sample_normal(4, seed=1))),
            6), "CONV_2D"),
    "depthwise scale": (IMAGE, lambda x: div(sub(build_depthwise(x, 2), sample_normal(8)), sample_normal(8)),
            "DEPTHWISE_CONV_2D"),
    "bias of a dense layer": (ROWS, lambda x: maximum(add(build_dense(x), sample_normal(1, 4)), 0), "FULLY_CONNECTED"),
    "bias per row": ((4, 4), lambda x: add(build_dense(x), sample_normal(4, 1)), "FULLY_CONNECTED ADD"),
    "bias that adds an axis": (ROWS, lambda x: add(build_dense(x), sample_normal(1, 1, 4)), "FULLY_CONNECTED ADD"),
    "bias that widens one unit": (ROWS, lambda x: add(build_dense(x, 1), sample_normal(3)), "FULLY_CONNECTED ADD"),
    "bias after an activation": (ROWS, lambda x: add(relu(build_dense(x)), 1), "FULLY_CONNECTED ADD"),
    "layer with two uses": (ROWS, lambda x: use_twice(build_dense(x)), "FULLY_CONNECTED RELU ADD"),
    "infinite scale": (ROWS, lambda x: mul(build_dense(x), np.inf), "FULLY_CONNECTED MUL"),
    "division by zero": (ROWS, lambda x: div(x, 0), "DIV"),
    "scaled input": (IMAGE, lambda x: build_conv(mul(x, sample_normal(4))), "CONV_2D"),
    "scaled input of groups": (IMAGE, lambda x: build_conv(mul(x, sample_normal(4)), groups=2), "MUL CONV_2D"),
    "scaled input of a multiplier": (IMAGE, lambda x: build_depthwise(mul(x, sample_normal(4)), 2),
            "MUL DEPTHWISE_CONV_2D"),
    "shifted input": (IMAGE, lambda x: build_depthwise(add(x, sample_normal(4)), padding="VALID"), "DEPTHWISE_CONV_2D"),
    "shifted input, padded": (IMAGE, lambda x: build_conv(add(x, 1)), "ADD CONV_2D"),
    "same padding": (IMAGE, lambda x: build_conv(pad_image(x, 1, 1), padding="VALID"), "CONV_2D"),
    "same padding, strided": (
        IMAGE, lambda x: build_conv(pad_image(x, 0, 1), 4, 3, "VALID", stride_h=2, stride_w=2), "CONV_2D"),
    "other padding": (IMAGE, lambda x: build_conv(pad_image(x, 1, 1), 4, 3, "VALID", stride_h=2, stride_w=2),
            "PAD CONV_2D"),
    "padding of a dynamic dimension": (
        (1, None, None, 4), lambda x: build_conv(pad_image(x, 1, 1), 4, 3, "VALID", stride_h=2, stride_w=2),
        "PAD CONV_2D"),
    "bias after a reshape": (
        ROWS, lambda x: relu(add(reshape(build_dense(x, 6), [-1, 2, 3]), sample_normal(2, 3))),
        "FULLY_CONNECTED RESHAPE"),
    "repeated bias after a reshape": (
        ROWS, lambda x: add(reshape(build_dense(x, 6), [-1, 2, 3]), sample_normal(3)), "FULLY_CONNECTED RESHAPE"),
    "bias across rows after a reshape": (
        (4, 4), lambda x: add(reshape(build_dense(x, 3), [3, 4]), sample_normal(4)), "FULLY_CONNECTED RESHAPE ADD"),
    "1-D convolution": (
        (None, 1, 6, 4), lambda x: relu(add(squeeze(build_conv(x), 1), sample_normal(4))), "CONV_2D SQUEEZE"),
    "flattened dense layer": (
        (None, 3, 4), lambda x: reshape(build_dense(reshape(x, [-1, 4])), [-1, 3, 4]), "FULLY_CONNECTED"),
    "regrouped dense layer": (
        (2, 3, 4), lambda x: reshape(build_dense(reshape(x, [-1, 4])), [3, 2, 4]), "FULLY_CONNECTED RESHAPE"),
    "keep_dims": (IMAGE, lambda x: reshape(reduce("mean", x, [1, 2]), [-1, 1, 1, 4]), "MEAN"),
    "hard swish": (ROWS, lambda x: mul(x, div(build_op("relu6", add(x, 3)), 6)), "HARD_SWISH"),
    "hard swish, scaled last": (ROWS, lambda x: mul(mul(build_op("relu6", add(x, 3)), x), 1 / 6), "HARD_SWISH"),
    "not hard swish": (ROWS, lambda x: mul(x, div(build_op("relu6", add(x, 2)), 6)), "ADD MUL MUL"),
    "gelu": (ROWS, gelu, "GELU"),
    "not gelu": (ROWS, lambda x: gelu(x, 0.05), "POW MUL ADD MUL MUL TANH ADD MUL"),
    "l2 norm": (ROWS, lambda x: l2_normalize(x, -1), "L2_NORMALIZATION"),
    "l2 norm of columns": (ROWS, lambda x: l2_normalize(x, 0), "SQUARE SUM MAXIMUM RSQRT MUL"),
    "l2 norm with a large epsilon": (ROWS, lambda x: l2_normalize(x, 1, 2.0), "SQUARE SUM MAXIMUM RSQRT MUL"),
    "softmax": (ROWS, lambda x: softmax(x, 1), "SOFTMAX"),
    "softmax of columns": (ROWS, lambda x: softmax(x, 0), "REDUCE_MAX SUB EXP SUM DIV"),
    "leaky relu": (ROWS, lambda x: maximum(mul(x, 0.2), x), "LEAKY_RELU"),
    "leaky relu with alpha above 1": (ROWS, lambda x: maximum(mul(x, 2), x), "MUL MAXIMUM"),
    "clamp": (ROWS, lambda x: maximum(minimum(x, 1), -1), "RELU_N1_TO_1"),
    "zeros that broadcast": ((None, 1), lambda x: add(x, np.zeros(3)), "ADD"),
    "rounding by a large sum": (ROWS, lambda x: sub(add(x, 3 * 2.0**22), 3 * 2.0**22), "ADD ADD"),
    "constants": (ROWS, lambda x: add(add(x, build_op("exp", constant(sample_normal(4)))), 1), "ADD"),
    "reshapes": (ROWS, lambda x: build_op("tanh", reshape(expand_dims(reshape(x, [-1, 2, 2]), 1), [-1, 4])), "TANH"),
    "transpose of a unit dimension": ((None, 1, 4), lambda x: transpose(x, (0, 2, 1)), "RESHAPE"),
    "channels first": (
        IMAGE,
        lambda x: build_conv(transpose(relu(add(transpose(build_conv(x), (0, 3, 1, 2)), sample_normal(4, 1, 1))),
                (0, 2, 3, 1)), 2),
        "CONV_2D CONV_2D"),
    "transposed product": ((None, 3, 4), lambda x: matmul(x, transpose(x, (0, 2, 1))), "BATCH_MATMUL"),
    "unused loop value": (
        ROWS, lambda x: build_loop(3, [x, x, x], lambda i, a, b, c: [add(a, c), build_op("exp", b), c])[0],
        "WHILE LESS ADD ADD"),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_rewrite(case):
    shape, body, expected = CASES[case]
    source = serialize_model(body, shape)
    converted = tensorkiln.convert(source, check=False)
    assert sorted(get_builtin_names(converted)) == sorted(expected.split())
    for extent in (3, 4):
        x = 2 * sample_normal(*(n or extent for n in shape))
        assert_outputs_equal(
            create_litert_runner(converted, "BUILTIN_REF")(x),
            create_litert_runner(source, "BUILTIN_REF")(x),
            tolerance=1e-5,
        )
