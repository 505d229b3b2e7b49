"""Lowerings to weighted sums must not multiply a NaN or an infinity by a zero weight that is only padding."""

import numpy as np
import pytest
from support.compiling import run_passes
from support.hlo import get_main
from support.modules import build_module

from tensorkiln import evaluate
from tensorkiln.lowering.tf_to_tfl.inference import build_typed_op


def evaluate_op(name, x, *constants, **attributes):
    def build_body(parameter):
        return build_typed_op(
            name, parameter, *(build_typed_op("tf.Const", value=array) for array in constants), **attributes
        )

    module = build_module(build_body, x)
    function = get_main(module)
    run_passes(module, ["xla-legalize-tf"])
    return evaluate.call_function(function, [x])[0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_resize_area_reads_only_overlapping_pixels(value):
    x = np.ones((1, 6, 6, 1), np.float32)
    x[0, 2, 4] = value
    expected = x.reshape(1, 3, 2, 3, 2, 1).mean((2, 4))
    np.testing.assert_allclose(evaluate_op("tf.ResizeArea", x, np.int32([3, 3])), expected, 1e-6)


def test_scale_and_translate_keeps_an_infinity_at_the_edge():
    x = np.ones((1, 8, 8, 1), np.float32)
    x[0, -1, -1] = np.inf
    constants = np.int32([4, 4]), np.float32([0.5, 0.5]), np.float32([0, 0])
    assert evaluate_op("tf.ScaleAndTranslate", x, *constants, kernel_type="triangle")[0, -1, -1] == np.inf


def test_mfcc_ignores_bins_outside_its_frequency_limits():
    power = np.random.default_rng(0).uniform(1, 2, (1, 2, 257)).astype(np.float32)
    expected = evaluate_op("tf.Mfcc", power, np.array(16000, np.int32))
    power[..., [0, 200]] = np.nan, np.inf
    np.testing.assert_array_equal(evaluate_op("tf.Mfcc", power, np.array(16000, np.int32)), expected)
