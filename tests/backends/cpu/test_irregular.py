"""Gather, scatter, sort and reductions with arbitrary regions: native code against the evaluator, on random cases."""

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.hlo import build_and_evaluate, build_and_run, generate_exact_sample

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis
from tensorkiln.ir import build_value, create_op
from tensorkiln.ir.types import BF16, BOOL, F32, F64, I8, I16, I32, I64, U8, U32, U64

ELEMENTS = [F32, F32, F64, I8, I16, I32, U64, BF16, BOOL]
SEEDS = range(12)
pytestmark = pytest.mark.usefixtures("cpu")


def choose_one(rng, choices):
    return choices[rng.integers(len(choices))]


def sample_shape(rng, min_rank=1):
    return (
        *(choose_one(rng, [1, 2, 3, 5]) for _ in range(rng.integers(min_rank - 1, 3))),
        choose_one(rng, [1, 4, 19, 37]),
    )


def assert_matches_evaluator(body, *arrays):
    assert_outputs_equal(build_and_run(body, *arrays), build_and_evaluate(body, *arrays))


def sample_gather(rng):
    """Returns an operand shape, indices that are often out of range, and gather attributes."""
    shape = sample_shape(rng)
    roles = [choose_one(rng, ["full", "window", "point", "point", "batch"]) for _ in shape]
    axes = {
        role: tuple(i for i, axis_role in enumerate(roles) if axis_role == role)
        for role in ("full", "window", "point", "batch")
    }
    mapped = hlo.to_ints(rng.permutation([*axes["window"], *axes["point"]]))
    batch = [*(shape[axis] for axis in axes["batch"]), *(choose_one(rng, [2, 6]) for _ in range(rng.integers(3)))]
    vector_axis = int(rng.integers(len(batch) + 1))
    element, index_shape = (
        choose_one(rng, [I8, I32, I64, U8, U32, U64]),
        (*batch[:vector_axis], len(mapped), *batch[vector_axis:]),
    )
    small_indices = rng.integers(-2, 7, index_shape).astype(element.dtype)
    offset_rank = len(axes["full"] + axes["window"])
    attributes = {
        "offset_dims": hlo.to_ints(sorted(rng.permutation(len(batch) + offset_rank)[:offset_rank])),
        "collapsed_slice_dims": axes["point"],
        "operand_batching_dims": axes["batch"],
        "start_indices_batching_dims": tuple(i + (i >= vector_axis) for i in range(len(axes["batch"]))),
        "start_index_map": mapped,
        "index_vector_dim": vector_axis,
        "slice_sizes": tuple(
            {"full": n, "window": (n + 1) // 2}.get(role, 1) for role, n in zip(roles, shape, strict=True)
        ),
    }
    return (
        shape,
        np.where(rng.random(index_shape) < 0.1, generate_exact_sample(rng, index_shape, element), small_indices),
        attributes,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_gather(seed):
    rng = np.random.default_rng(seed)
    shape, indices, attributes = sample_gather(rng)
    assert_matches_evaluator(
        lambda x, i: build_value("stablehlo.gather", x, i, **attributes),
        generate_exact_sample(rng, shape, choose_one(rng, ELEMENTS)),
        indices,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_scatter(seed):
    rng = np.random.default_rng(100 + seed)
    (shape, indices, gather), element = sample_gather(rng), choose_one(rng, [F32, F64, I8, I32, BOOL])
    x, combiner = generate_exact_sample(rng, shape, element), choose_one(rng, ["add", "maximum"])
    updates = generate_exact_sample(
        rng,
        build_and_evaluate(lambda x, i: build_value("stablehlo.gather", x, i, **gather), x, indices)[0].shape,
        element,
    )
    names = ("update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims",
             "scatter_dims_to_operand_dims", "index_vector_dim")  # fmt: skip
    attributes = dict(zip(names, gather.values(), strict=False))

    def build_body(*operands):
        return create_op(
            "stablehlo.scatter", operands, None, attributes, [hlo.build_scalar_body([element] * 2, combiner)]
        ).results

    assert_matches_evaluator(build_body, x, indices, updates)


@pytest.mark.parametrize("seed", SEEDS)
def test_sort_is_stable(seed):
    rng = np.random.default_rng(seed)
    x = generate_exact_sample(rng, sample_shape(rng), choose_one(rng, ELEMENTS))
    axis = choose_one(rng, [0, -1, -1])
    assert_matches_evaluator(lambda x: hlo.sort([x, hlo.iota(x.shape, axis)], axis, lambda a, b, *_: a < b), x)


def test_sort_with_an_inconsistent_comparator_returns_a_permutation():
    x = np.arange(100, dtype=np.int32)
    (shuffled,) = build_and_run(lambda x: hlo.sort([x], 0, lambda a, b: ((a * 7 + b) % 3).equals(0)), x)
    assert sorted(shuffled) == list(x)


@pytest.mark.parametrize(("length", "count"), [(1, 1), (1000, 1), (1000, 5), (1000, 100), (70, 70)])
def test_top_k(length, count):
    x = generate_exact_sample(np.random.default_rng(0), (2, length), F32)
    assert_matches_evaluator(lambda x: create_op("chlo.top_k", [x], None, {"k": count}).results, x)


def combine_argmax(best, best_index, value, index):
    """An argmax combiner. It is not commutative, so it detects any reordering."""
    return [hlo.select(value > best, value, best), hlo.select((value > best) | (best_index < 0), index, best_index)]


def build_argmax(name, x, attributes):
    indices = hlo.reshape(hlo.iota([x.size], 0), x.shape)
    operands = [x, indices, hlo.constant(x.scalar.limits[0], x.scalar), hlo.constant(-1, I32)]
    return create_op(
        name, operands, None, attributes, [hlo.build_scalar_body([x.element, I32] * 2, combine_argmax)]
    ).results


@pytest.mark.parametrize("seed", SEEDS)
def test_argmax(seed):
    rng = np.random.default_rng(seed)
    shape = (*sample_shape(rng)[:-1], choose_one(rng, [3, 16, 41, 300]))
    axes = hlo.to_ints(np.flatnonzero(rng.random(len(shape)) < 0.6))
    assert_matches_evaluator(
        lambda x: build_argmax("stablehlo.reduce", x, {"dimensions": axes}),
        generate_exact_sample(rng, shape, choose_one(rng, ELEMENTS)),
    )


def sample_window(rng, shape, has_dilation):
    minimums, limits = (1, 1, -1, -1, 1, 1), (4, 4, 3, 3, 2 + has_dilation, 2 + has_dilation)
    axes = [WindowAxis(n, *(hlo.to_ints(rng.integers(minimums, limits)) if rng.random() < 0.7 else [1])) for n in shape]
    axes = [axis if axis.output_size else WindowAxis(axis.extent, 1) for axis in axes]
    _, sizes, strides, low, high, base, dilations = zip(*axes, strict=True)
    attributes = {"window_dimensions": sizes, "window_strides": strides, "padding": tuple(zip(low, high, strict=True))}
    attributes |= {"base_dilations": base, "window_dilations": dilations} if has_dilation else {}
    return attributes, tuple(axis.output_size for axis in axes)


@pytest.mark.parametrize("seed", SEEDS)
def test_reduce_window(seed):
    rng = np.random.default_rng(seed)
    x = generate_exact_sample(rng, sample_shape(rng), choose_one(rng, ELEMENTS))
    attributes, _ = sample_window(rng, x.shape, True)
    assert_matches_evaluator(lambda x: build_argmax("stablehlo.reduce_window", x, attributes), x)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("direction", [1, -1])
def test_cumulative_sum(axis, direction):
    x = generate_exact_sample(np.random.default_rng(0), (3, 7, 11), F32)
    sizes = [n if i == axis else 1 for i, n in enumerate(x.shape)]
    assert_matches_evaluator(
        lambda x: hlo.reduce_window(x, "add", sizes, padding=tuple((n - 1, 0)[::direction] for n in sizes)), x
    )


@pytest.mark.parametrize("seed", range(6))
def test_select_and_scatter(seed):
    rng = np.random.default_rng(seed)
    x = generate_exact_sample(rng, sample_shape(rng), choose_one(rng, [F32, I16]))
    attributes, positions = sample_window(rng, x.shape, False)

    def build_body(x, source):
        regions = [hlo.build_scalar_body([x.element] * 2, name) for name in ("GE", "add")]
        return create_op(
            "stablehlo.select_and_scatter", [x, source, hlo.constant(1, x.scalar)], None, attributes, regions
        ).results

    assert_matches_evaluator(build_body, x, np.arange(np.prod(positions), dtype=x.dtype).reshape(positions))
