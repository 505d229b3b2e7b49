import math

import numpy as np
import pytest
from support.arrays import generate_sample
from support.compiling import compile_module, run_passes
from support.generated import SEEDS, assert_matches_evaluator, build_requantization, choose_one
from support.modules import build_module

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import create_op
from tensorkiln.ir.types import F32, I8, I32, I64, U8

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture(params=SEEDS)
def rng(request):
    return np.random.default_rng(list(request.node.name.encode()))


def sample_window(rng, rank):
    return {
        "window_strides": tuple(choose_one(rng, 1, 1, 2, 3) for _ in range(rank)),
        "padding": tuple((choose_one(rng, 0, 1, 2), choose_one(rng, 0, 1, 2, -1)) for _ in range(rank)),
        "rhs_dilation": tuple(choose_one(rng, 1, 1, 1, 2) for _ in range(rank)),
    }


def sample_convolution(rng, kind):
    rank = choose_one(rng, 1, 2, 2, 2)
    window, taps = sample_window(rng, rank), [choose_one(rng, 1, 2, 3, 3, 3, 5, 7) for _ in range(rank)]
    groups, inputs, outputs = 1, choose_one(rng, 1, 3, 8, 17, 32), choose_one(rng, 1, 2, 8, 21, 40, 72)
    if kind == "depthwise":
        groups, inputs, outputs = choose_one(rng, 2, 3, 8, 24, 37), 1, choose_one(rng, 1, 1, 1, 2)
    elif kind == "grouped":
        groups = choose_one(rng, 2, 3)
    elif kind == "transposed":
        window |= {"lhs_dilation": tuple(choose_one(rng, 1, 2, 3) for _ in range(rank))}
        window |= choose_one(rng, {}, *[{"window_strides": None, "rhs_dilation": None}] * 3)
    elif kind == "3x3":
        rank, taps, inputs, outputs = 2, [3, 3], choose_one(rng, 16, 40, 64), choose_one(rng, 16, 40, 64)
        window = {"padding": choose_one(rng, ((1, 1), (1, 1)), None)}
    image = (choose_one(rng, 1, 1, 2), *rng.integers(14, 24, rank), groups * inputs)
    return image, (*taps, inputs, groups * outputs), window | {"feature_group_count": groups}


KINDS = ["plain", "depthwise", "grouped", "transposed", "3x3"]


@pytest.mark.parametrize("kind", KINDS)
def test_float_convolution(rng, kind):
    image, taps, window = sample_convolution(rng, kind)
    weights = generate_sample(rng, taps) / math.prod(taps[:-1]) ** 0.5
    is_constant = choose_one(rng, True, True, True, False)

    def build_body(x, kernel):
        y = hlo.convolution(x, hlo.constant(weights) if is_constant else kernel, **window)
        return hlo.clamp(y + generate_sample(rng, taps[-1]), 0, 6)

    assert_matches_evaluator(build_body, generate_sample(rng, image), weights)


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_convolution(rng, kind):
    image, taps, window = sample_convolution(rng, kind)
    element = choose_one(rng, I8, I8, U8)
    zero_points = (int(generate_sample(rng, (), element.dtype)), int(rng.integers(100, 150)) if element is U8 else 0)

    def build_body(x):
        weights = hlo.constant(generate_sample(rng, taps, element.dtype))
        y = build_requantization(rng, hlo.convolution(x, weights, I32, zero_points, **window), element)
        projection = hlo.constant(generate_sample(rng, (y.shape[-1], 5), np.int8))
        return y, hlo.dot(y, projection, ([-1], [0]), result_element=I32, zero_points=(3, 0))

    assert_matches_evaluator(build_body, generate_sample(rng, image, element.dtype))


@pytest.mark.parametrize(
    ("left", "right", "into"), [("f4", "f4", F32), ("i1", "i1", I32), ("i2", "i1", I64), ("i4", "i4", I32)]
)
def test_dot(rng, left, right, into):
    batch, rows, reduction_size, columns = (choose_one(rng, 1, 1, 2, 7, 16, 33, 70) for _ in range(4))
    x, y, constant_index = (
        generate_sample(rng, (rows, batch, reduction_size), left),
        generate_sample(rng, (batch, columns, reduction_size), right),
        rng.integers(3),
    )

    def build_body(*operands):
        lhs, rhs = (
            hlo.constant(array) if constant_index == index else operands[index] for index, array in enumerate((x, y))
        )
        return hlo.dot(
            lhs,
            rhs,
            ([2], [2]),
            ([1], [0]),
            into,
            (0, 0) if into is F32 else (choose_one(rng, 0, 5), choose_one(rng, 0, -3)),
        )

    assert_matches_evaluator(build_body, x, y)


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_pool(rng, dtype):
    window, shape = sample_window(rng, 2), (2, *rng.integers(8, 20, 2), choose_one(rng, 1, 3, 16, 35))
    attributes = {
        "window_strides": (1, *window["window_strides"], 1),
        "padding": ((0, 0), *window["padding"], (0, 0)),
        "window_dilations": (1, *window["rhs_dilation"], 1),
    }
    sizes, combiner = (1, *rng.integers(1, 4, 2), 1), choose_one(rng, "add", "maximum")
    assert_matches_evaluator(
        lambda x: hlo.reduce_window(x, combiner, sizes, **attributes), generate_sample(rng, shape, dtype)
    )


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_reduce(rng, dtype):
    shape = [choose_one(rng, 1, 2, 3, 16, 37) for _ in range(2)] + [choose_one(rng, 2, 5, 64, 300)]
    axes, combiner = np.flatnonzero(rng.integers(2, size=3)), choose_one(rng, "add", "maximum")

    def build_body(x):
        total = hlo.reduce(x * hlo.reverse(x, [0]), axes, combiner, keep_axes=True)
        return x - choose_one(rng, total, hlo.clamp(total * 3 + 1, -100, 1 << 30))

    assert_matches_evaluator(build_body, generate_sample(rng, shape, dtype))


def apply_random_movement(rng, x):
    axis = int(rng.integers(x.rank))
    extent = x.shape[axis]
    return choose_one(
        rng,
        lambda: hlo.transpose(x, rng.permutation(x.rank)),
        lambda: hlo.reshape(x, rng.permutation(x.shape)),
        lambda: hlo.slice_axis(x, axis, extent // 3, extent, choose_one(rng, 1, 2)),
        lambda: hlo.reverse(x, [axis]),
        lambda: hlo.concatenate([x, x + 1], axis),
        lambda: hlo.pad(x, rng.integers(0, 3, (x.rank, 2)), 7, rng.integers(0, choose_one(rng, 1, 1, 2), x.rank)),
        lambda: hlo.take(x, hlo.constant(rng.integers(0, extent, 6)), axis),
        lambda: x * hlo.slice_axis(x, axis, 0, 1),
        lambda: x + hlo.reshape(hlo.transpose(x, rng.permutation(x.rank)), x.shape),
    )()


@pytest.mark.parametrize("dtype", ["f4", "i1", "i8"])
def test_movement(rng, dtype):
    def build_body(x):
        values = [x]
        for _ in range(7):
            values.append(apply_random_movement(rng, choose_one(rng, values[-1], values[-1], choose_one(rng, *values))))
        return values[-1], choose_one(rng, *values)

    assert_matches_evaluator(
        build_body, generate_sample(rng, [choose_one(rng, 1, 2, 3, 8, 20) for _ in range(3)], dtype)
    )


def test_loop_carries_swap_and_update_in_place(rng):
    weights = generate_sample(rng, (9, 9)) / 3

    def build_body(xs, first):
        def build_iteration(iteration, a, b, history):
            x = hlo.reshape(hlo.dynamic_slice(xs, [iteration, 0], [1, 9]), [9])
            (new,) = hlo.branch(
                iteration < 3, lambda: hlo.dot(a, hlo.constant(weights), ([0], [0])) + x, lambda: hlo.reverse(a, [0])
            )
            return b, new, hlo.dynamic_update_slice(history, hlo.reshape(new, [1, 9]), [iteration, 0])

        return *hlo.counted_loop(6, [first, first * 2, xs], build_iteration), xs

    assert_matches_evaluator(build_body, generate_sample(rng, (6, 9)), generate_sample(rng, 9))


@pytest.mark.parametrize("columns", [1, 2, 4, 6, 8, 12, 24, 40])
@pytest.mark.parametrize("element", [F32, I8], ids=str)
def test_small_column_counts_vectorize_the_reduction_dimension(columns, element):
    rng = np.random.default_rng(columns)
    x, weights = (
        generate_sample(rng, (1, 5, 7, 192), element.dtype),
        generate_sample(rng, (1, 1, 192, columns), element.dtype),
    )

    def build_body(x):
        accumulators = hlo.convolution(x, hlo.constant(weights), F32 if element is F32 else I32)
        return hlo.pad(
            accumulators + weights[0, 0, 0] if element is F32 else build_requantization(rng, accumulators, I8),
            [(0, 0), (1, 1)] * 2,
        )

    assert_matches_evaluator(build_body, x)


@pytest.mark.parametrize(("mixes_rows", "loop_count"), [(False, 1), (True, 0)])
def test_a_large_batch_is_tiled(mixes_rows, loop_count):
    rng = np.random.default_rng(0)
    x, first, second = (
        generate_sample(rng, (6, 64, 64, 8)),
        generate_sample(rng, (1, 1, 8, 32)),
        generate_sample(rng, (1, 1, 32, 4)),
    )

    def build_body(x):
        hidden = hlo.maximum(hlo.convolution(x, hlo.constant(first), F32), 0)
        hidden = hlo.reverse(hidden, [0]) if mixes_rows else hidden
        return hlo.convolution(hidden, hlo.constant(second), F32), hlo.transpose(hlo.reduce(hidden, [1, 2]), (1, 0))

    module = build_module(build_body, x)
    run_passes(module, ["tk-tile-batch"])
    assert sum(op.name == "stablehlo.while" for op in module.walk()) == loop_count
    assert_matches_evaluator(build_body, x)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(16, 16), (37, 70), (2, 130, 19)])
def test_transposes_in_blocks(shape, dtype):
    swapped = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    assert_matches_evaluator(
        lambda x: hlo.transpose(x, swapped), generate_sample(np.random.default_rng(0), shape, dtype)
    )


@pytest.mark.parametrize(("length", "count"), [(1, 1), (40, 1), (999, 5), (5000, 70), (300, 200)])
def test_top_k_is_stable(length, count):
    x = np.random.default_rng(length).integers(0, length // 3 + 1, (2, length)).astype(np.float32)
    assert_matches_evaluator(lambda x: create_op("chlo.top_k", [x], None, {"k": count}).results, x)


def test_a_product_that_becomes_an_integer_is_rounded_before_it_is_added():
    x = np.full(64, 1 + 2.0**-12, np.float32)
    assert_matches_evaluator(lambda x: hlo.convert((x * x - 1) * 2.0**24, I32), x)


@pytest.mark.parametrize(("shape", "axis"), [((200_001, 16), 0), ((3_000_001,), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    (total,) = compile_module(build_module(lambda x: hlo.reduce(x, [axis]), x))([x])
    np.testing.assert_allclose(total, x.sum(axis, np.float64), rtol=2e-5)
