"""A NaN, an infinity or an outlier propagates only to the outputs that depend on it."""

import math
import re

import numpy as np
import pytest
from support.arrays import generate_sample
from support.compiling import compile_module
from support.generated import SEEDS, choose_one
from support.hlo import get_main
from support.modules import build_module

from tensorkiln import evaluate
from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.transforms import chains
from tensorkiln.compiler import pass_manager, pass_table
from tensorkiln.compiler.code_generation import generate_program
from tensorkiln.compiler.object_code import emit_assembly
from tensorkiln.dialects.stablehlo import hlo

NON_FINITE_VALUES = (np.nan, np.inf, -np.inf)
OUTLIERS = (1e3, 1e4, 1e6, -1e12, 1e30)
# For each kind of convolution, the op that its fast algorithm emits, if any.
GUARDED_OPS = {
    "winograd": "tk.guarded_transform",
    "few_channels": None,
    "pointwise": None,
    "transposed": "tk.sparse_convolution",
    "transposed_winograd": "tk.guarded_transform",
    "transposed_grouped": None,
    "grouped": None,
    "depthwise": None,
    "dilated": None,
}


def create_geometry(rng, kind):
    """Returns the input shape, the kernel shape and the window attributes."""
    rank, groups, inputs, outputs, window = (
        choose_one(rng, 1, 2, 2),
        1,
        choose_one(rng, 1, 3, 8),
        choose_one(rng, 1, 2, 4, 19),
        {},
    )
    size = choose_one(rng, 2, 3, 5)
    if kind.endswith("winograd"):
        rank, size, inputs, outputs = 2, 3, choose_one(rng, 32, 43), choose_one(rng, 32, 45)
    if kind in ("few_channels", "pointwise"):
        size, outputs = size if kind == "few_channels" else 1, choose_one(rng, 1, 2)
        window["window_strides"] = (choose_one(rng, 1, 1, 2),) * rank
    if kind.startswith("transposed"):
        size, phase_count = (5, 2) if kind == "transposed_winograd" else choose_one(rng, (3, 2), (1, 2), (4, 3), (2, 3))
        window["lhs_dilation"] = (phase_count,) * rank
    if kind.endswith("grouped"):
        groups = choose_one(rng, 2, 3)
    if kind == "depthwise":
        groups, inputs, outputs = choose_one(rng, 2, 3, 24), 1, choose_one(rng, 1, 2)
    if kind == "dilated":
        window["rhs_dilation"] = (2,) * rank
    window |= {"padding": (choose_one(rng, (0, 0), (size // 2, size // 2)),) * rank, "feature_group_count": groups}
    shape = (choose_one(rng, 1, 2), *rng.integers(14, 24, rank), groups * inputs)
    return shape, (*[size] * rank, inputs, groups * outputs), window


def assert_local(body, x, rng, *other_arguments, values=NON_FINITE_VALUES + OUTLIERS):
    """Sets one element of `x` to each of `values` in turn. The tolerance is per output, not relative to the maximum."""
    module = build_module(body, x, *other_arguments)
    function = get_main(module)
    run = compile_module(build_module(body, x, *other_arguments), 2)
    for value in values:
        poisoned, index = x.copy(), tuple(rng.integers(x.shape))
        poisoned[index] = value
        (actual,), (expected,) = (
            call([poisoned, *other_arguments]) for call in (run, lambda x: evaluate.call_function(function, x))
        )
        # Where the outlier is in the window, the direct sum has a rounding error in proportion to it.
        poisoned[index] = 0
        is_dependent = evaluate.call_function(function, [poisoned, *other_arguments])[0] != expected
        tolerance = 5e-4 + np.where(is_dependent & np.isfinite(value), 1e-5 * abs(value), 0)
        is_close = np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        assert is_close.all(), f"{value} at {index} corrupts {np.argwhere(~is_close)[:5]}"


def get_op_names(body, *arrays):
    module = build_module(body, *arrays)
    pass_manager.run_pipeline(module, pass_table.build_cpu_optimization_pipeline(targets.detect_host_target()))
    return {op.name for op in module.walk()}


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("kind", GUARDED_OPS)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_poisoned_element_stays_in_its_window(kind, seed, request):
    rng = np.random.default_rng(list(request.node.name.encode()))
    shape, kernel_shape, window = create_geometry(rng, kind)
    dtype, is_constant = (
        choose_one(rng, "f4", "f4", "f4", "f8"),
        kind.endswith("winograd") or choose_one(rng, True, True, False),
    )
    weights = generate_sample(rng, kernel_shape, dtype) / math.prod(kernel_shape[:-1]) ** 0.5
    # A zero weight, of either sign, times an infinity must still be NaN.
    has_zeros = choose_one(rng, True, False)
    weights[rng.random(kernel_shape) < 0.05 * has_zeros] *= 0
    x, bias = generate_sample(rng, shape, dtype), generate_sample(rng, kernel_shape[-1], dtype)

    def build_body(x, kernel):
        return hlo.convolution(x, hlo.constant(weights) if is_constant else kernel, **window) + bias

    assert GUARDED_OPS[kind] in {None, *get_op_names(build_body, x, weights)}
    assert_local(build_body, x, rng, weights, values=NON_FINITE_VALUES + (() if has_zeros else OUTLIERS))


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("scenario", ["zeros", "constant", "half_zeros", "causal", "channels_first", "spatial_tiles"])
def test_winograd_keeps_an_outlier_local(scenario, monkeypatch):
    rng = np.random.default_rng(0)
    if scenario == "spatial_tiles":
        monkeypatch.setattr(chains, "SPILL_CYCLES", ((0, 1000),))
    image_size = 64 if scenario == "spatial_tiles" else 18
    x, weights = generate_sample(rng, (1, image_size, image_size, 32)), generate_sample(rng, (3, 3, 32, 32)) / 17
    x = {"zeros": x * 0, "constant": x * 0 + 1, "half_zeros": np.triu(x)}.get(scenario, x)
    if scenario == "causal":
        weights.reshape(9, -1)[4:] = 0
    permutation = (0, 3, 1, 2) if scenario == "channels_first" else (0, 1, 2, 3)
    x = np.ascontiguousarray(x.transpose(permutation))

    def build_body(x):
        return hlo.convolution(hlo.transpose(x, np.argsort(permutation)), hlo.constant(weights))

    names = get_op_names(build_body, x)
    assert "tk.guarded_transform" in names
    assert ("tk.spatial_tiles" in names) == (scenario == "spatial_tiles")
    assert_local(build_body, x, rng)


def test_recomputed_tiles_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    x, weights = generate_sample(rng, (1, 40, 40, 32)), generate_sample(rng, (3, 3, 32, 32))
    x[rng.random(x.shape) < 1e-3] = 1e6

    def build_body(x):
        return hlo.convolution(x, hlo.constant(weights))

    one_thread, three_threads = (compile_module(build_module(build_body, x), threads) for threads in (1, 3))
    np.testing.assert_array_equal(one_thread([x]), three_threads([x]))


def test_slow_path_causes_no_spills_in_the_matrix_product_of_a_spatial_tile():
    rng, target = np.random.default_rng(0), targets.get_target("x86_64-linux", "znver3")
    weights = generate_sample(rng, (3, 3, 64, 64))

    def apply_layer(x):
        return hlo.maximum(hlo.convolution(x, hlo.constant(weights), padding=((1, 1), (1, 1))) + weights[0, 0, 0], 0)

    module = build_module(lambda x: apply_layer(apply_layer(x)), generate_sample(rng, (1, 112, 112, 64)))
    program = generate_program(module, target)
    program.code.body.last.attributes["exported"] = True
    assembly = emit_assembly(program)
    assert "\ntiles_" in assembly
    blocks = re.split(r"\n\.LBB|\n\tj\w+\t", assembly)
    product_loops = [block for block in blocks if block.count("vfmadd") >= 8 and "vaddps" not in block]
    assert product_loops
    assert not any(re.search(r"ymm.*%rsp|%rsp.*ymm", loop) for loop in product_loops)
