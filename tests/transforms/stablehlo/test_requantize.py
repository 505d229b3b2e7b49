"""The optimized expansions of requantization equal its definition, especially at rounding boundaries."""

import numpy as np
import pytest
from support.compiling import run_passes
from support.hlo import get_main
from support.modules import build_module

from tensorkiln import evaluate
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir.types import I32

CHANNELS = 64


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("floor", [-1000, 5])
@pytest.mark.parametrize("shifts", [(-12, -1), (-3, 3), (-1, 0), (-30, -2)])
def test_expansion_is_exact(rounding, floor, shifts):
    rng = np.random.default_rng(0)
    trailing_zero_counts = rng.choice([0, 0, 0, 1, 2, 7, 29, 30], CHANNELS)
    multipliers, shift = (
        rng.integers(1 << 30, 1 << 31, CHANNELS) >> trailing_zero_counts << trailing_zero_counts,
        rng.integers(*shifts, CHANNELS),
    )
    bias = rng.integers(-9999, 9999, CHANNELS)
    multipliers[0], shift[1], bias[1] = 0, -31, 1 << 30  # as in pruned channels
    multipliers[1] |= 1 << 29
    boundaries = (np.arange(-20, 20)[:, None] + 0.5) * 2.0 ** (31 - shift) / np.maximum(multipliers, 1) - bias
    x = np.concatenate([boundaries + offset for offset in range(-2, 3)] + [rng.normal(0, 9999, (99, CHANNELS))])
    x = x.clip(-32768, 32767).astype(np.int16)

    def build_body(x):
        return hlo.maximum(hlo.requantize(hlo.convert(x, I32) + bias, multipliers, shift, rounding) + 5, floor)

    module = build_module(build_body, x)
    function = get_main(module)
    (expected,) = evaluate.call_function(function, [x])
    run_passes(module, ["tk-expand-requantize", "stablehlo-simplify"])
    assert "tk.multiply_high" in [op.name for op in function.body]
    np.testing.assert_array_equal(evaluate.call_function(function, [x])[0], expected)
