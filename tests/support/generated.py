"""Comparing generated code with the evaluator."""

import os

import numpy as np

from support.compiling import compile_module
from support.hlo import get_main
from support.modules import build_module
from tensorkiln import evaluate
from tensorkiln.dialects.stablehlo import hlo

SEEDS = range(int(os.environ.get("TENSORKILN_TEST_SEEDS", 8)))


def choose_one(rng, *choices):
    return choices[rng.integers(len(choices))]


def build_requantization(rng, accumulators, element):
    channels, (low, high) = accumulators.shape[-1], element.limits
    shifts = rng.integers(-12, choose_one(rng, -7, -7, 2), channels)
    biased = accumulators + rng.integers(-5000, 5000, channels)
    scaled = hlo.requantize(
        biased, rng.integers(1 << 30, 1 << 31, channels), shifts, choose_one(rng, "double", "double", "single")
    )
    zero_point = int(rng.integers(low, high))
    return hlo.convert(hlo.clamp(scaled + zero_point, choose_one(rng, low, zero_point), high), element)


def assert_matches_evaluator(body, *arrays, threads=2):
    module = build_module(body, *arrays)
    function = get_main(module)
    expected_outputs = evaluate.call_function(function, list(arrays))
    for actual, expected in zip(compile_module(module, threads)(list(arrays)), expected_outputs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(
                actual, expected, rtol=1e-5, atol=2e-5 * np.abs(expected).max(initial=0, where=np.isfinite(expected))
            )
        else:
            np.testing.assert_array_equal(actual, expected)
