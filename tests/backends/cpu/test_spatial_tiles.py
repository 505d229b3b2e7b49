import numpy as np
import pytest
from support.arrays import generate_sample
from support.compiling import compile_module, run_passes
from support.generated import SEEDS, assert_matches_evaluator, build_requantization, choose_one
from support.modules import build_module

from tensorkiln.backends.cpu.transforms import chains
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir.types import F32, I8, I32, U8


def build_random_layer(rng, x):
    channels, taps = x.shape[3], [choose_one(rng, 1, 1, 2, 3, 3, 5)] * 2
    strides, dilations = (choose_one(rng, 1, 1, 2),) * 2, (choose_one(rng, 1, 1, 1, 2), 1)
    padding = tuple((choose_one(rng, 0, size // 2), choose_one(rng, 0, size // 2)) for size in taps)
    if rng.integers(5) == 0:
        edges = (0, 0), *padding, (0, 0)
        return hlo.reduce_window(x, "maximum", (1, *taps, 1), window_strides=(1, *strides, 1), padding=edges)
    groups, outputs = choose_one(rng, (1, 3), (1, 16), (1, 24), (channels, channels))
    weights = hlo.constant(
        generate_sample(rng, (*taps, channels // groups, outputs), np.float32 if x.scalar is F32 else np.int8)
    )
    window = {"window_strides": strides, "padding": padding, "rhs_dilation": dilations, "feature_group_count": groups}
    if x.scalar is not F32:
        return build_requantization(rng, hlo.convolution(x, weights, I32, (7, 0), **window), x.scalar)
    y = hlo.convolution(x, weights, F32, **window)
    return choose_one(rng, lambda: y, lambda: hlo.maximum(y + 1, 0) * y, lambda: y + generate_sample(rng, y.shape))()


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("element", [F32, F32, I8, U8], ids=str)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_chains_in_strips(seed, element, monkeypatch, request):
    monkeypatch.setattr(chains, "SPILL_CYCLES", ((0, 1000),))
    rng = np.random.default_rng(list(request.node.name.encode()))
    monkeypatch.setattr(chains, "WIDTH_DIVISORS", (choose_one(rng, 1, 2, 3),))
    x = generate_sample(
        rng, (choose_one(rng, 1, 1, 2), *rng.integers(90, 110, 2), choose_one(rng, 3, 16)), element.dtype
    )
    layers_seed = rng.integers(1 << 30)

    def build_body(x):
        layer_rng = np.random.default_rng(layers_seed)
        for _ in range(3):
            x = build_random_layer(layer_rng, x)
        return choose_one(
            layer_rng, lambda: x, lambda: hlo.pad(x, [(0, 1)] * 4), lambda: hlo.transpose(x, (0, 3, 1, 2))
        )()

    module = build_module(build_body, x)
    run_passes(module, ["stablehlo-simplify", "tk-tile-and-fuse"])
    assert any(op.name == "tk.spatial_tiles" for op in module.walk())
    assert_matches_evaluator(build_body, x)


def test_a_large_image_needs_little_memory_and_ignores_the_thread_count():
    rng = np.random.default_rng(0)
    x, weights = generate_sample(rng, (1, 200, 301, 16)), generate_sample(rng, (3, 3, 16, 16))

    def build_body(x):
        return hlo.convolution(x, hlo.constant(weights), F32, padding=((1, 1), (1, 1)))

    one_thread, three_threads = (compile_module(build_module(build_body, x), threads) for threads in (1, 3))
    np.testing.assert_array_equal(one_thread([x]), three_threads([x]))
    assert one_thread.metadata["arena_bytes"] < 2.5 * x.nbytes
    assert_matches_evaluator(build_body, x)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("element", [I8, U8], ids=str)
def test_convolution_with_a_result_narrower_than_the_accumulator(element):
    rng = np.random.default_rng(0)
    x, weights = generate_sample(rng, (1, 6, 13, 4), element.dtype), generate_sample(rng, (3, 3, 4, 2), element.dtype)
    assert_matches_evaluator(lambda x: hlo.convolution(x, hlo.constant(weights), element), x)
