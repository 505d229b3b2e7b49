"""Native code equals the evaluator on random graphs.

Floats are small multiples of 0.25 and are rounded to such values after each step, so results must be equal for any
summation order. The environment variable GRAPHS sets the number of seeds.
"""

import os

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.hlo import build_and_evaluate, build_and_run, generate_exact_sample

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir.types import BF16, BOOL, F16, F32, F64, I4, I8, I16, I32, I64, U8, U16, U32, U64

ELEMENTS = [F32, F32, F32, F32, I8, I8, I32, I32, U8, F64, F16, BF16, I16, I64, U16, U32, U64, I4, BOOL]
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
MAX_ELEMENTS = 20_000
BINARY = {
    "b": "and or xor add multiply maximum minimum",
    "f": "add subtract multiply maximum minimum",
    "i": "add subtract multiply maximum minimum divide remainder and or xor shift_left shift_right_logical "
    "shift_right_arithmetic",
}
UNARY = {
    "b": "not",
    "f": "negate abs sign floor ceil round_nearest_even round_nearest_afz",
    "i": "negate not abs sign popcnt count_leading_zeros",
}


class Graph:
    """Each step maps a value to a new one, and may use earlier values and constants."""

    def __init__(self, seed, values):
        self.random, self.values = np.random.default_rng(seed), list(values)

    def choose_one(self, choices):
        return choices[self.random.integers(len(choices))]

    def sample_integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def sample_op_name(self, x, table):
        return self.choose_one(table[x.scalar.kind.replace("u", "i")].split())

    def sample_operand(self, shape, element):
        """Returns a constant, or an earlier value sliced and converted to `shape` and `element`."""
        size = int(np.prod(shape))
        candidates = [x for x in self.values if x.size >= size]
        if not candidates or self.random.random() < 0.4:
            return hlo.constant(generate_exact_sample(self.random, tuple(shape), element))
        return round_to_exact(
            hlo.convert(
                hlo.reshape(hlo.slice(hlo.reshape(self.choose_one(candidates), [-1]), [0], [size]), shape), element
            )
        )

    def add_steps(self, x, steps):
        for _ in range(steps):
            step = self.choose_one(STEPS)
            result = step(self, x if x.rank else hlo.reshape(x, [1]))
            if 0 < result.size <= MAX_ELEMENTS and result.rank <= 5:
                self.values.append(x := round_to_exact(result))
            x = self.choose_one(self.values) if self.random.random() < 0.15 else x
        return x

    def unary(self, x):
        return hlo.apply_op(self.sample_op_name(x, UNARY), x)

    def binary(self, x):
        shape = [self.choose_one([extent, extent, 1]) for extent in x.shape]
        return hlo.apply_op(
            self.sample_op_name(x, BINARY), *[x, self.sample_operand(shape, x.scalar)][:: self.choose_one([1, -1])]
        )

    def select(self, x):
        y = self.sample_operand(x.shape, x.scalar)
        return hlo.select(hlo.apply_op(self.choose_one(hlo.DIRECTIONS), x, y), self.unary(x), y)

    def convert(self, x):
        return hlo.convert(x, self.choose_one(ELEMENTS))

    def bitcast(self, x):
        return hlo.bitcast(x, self.choose_one([U8, I8])) if x.scalar.is_integer and x.scalar.bits >= 8 else x

    def transpose(self, x):
        return hlo.transpose(x, self.random.permutation(x.rank))

    def reshape(self, x):
        return hlo.reshape(x, self.choose_one([self.random.permutation(x.shape), (-1, x.shape[-1]), (x.shape[0], -1)]))

    def broadcast(self, x):
        axis = self.sample_integer(0, x.rank)
        return hlo.broadcast_to(hlo.expand_dims(x, axis), (*x.shape[:axis], self.choose_one(EXTENTS), *x.shape[axis:]))

    def reverse(self, x):
        return hlo.reverse(x, self.sample_axes(x))

    def slice(self, x):
        starts = [self.sample_integer(0, (extent - 1) // 2) for extent in x.shape]
        return hlo.slice(x, starts, x.shape, [self.choose_one([1, 1, 2, 3]) for _ in starts])

    def pad(self, x):
        edges = [(self.sample_integer(-(extent > 1), 2), self.sample_integer(0, 2)) for extent in x.shape]
        return hlo.pad(x, edges, self.sample_operand((), x.scalar), [self.choose_one([0, 0, 0, 1]) for _ in edges])

    def concatenate(self, x):
        axis = self.sample_integer(0, x.rank - 1)
        y = self.sample_operand((*x.shape[:axis], self.choose_one(EXTENTS), *x.shape[axis + 1 :]), x.scalar)
        return hlo.concatenate(self.choose_one([[x, y], [y, x, x]]), axis)

    def iota(self, x):
        return x if x.scalar is BOOL else x + hlo.iota(x.shape, self.sample_integer(0, x.rank - 1), x.scalar)

    def take(self, x):
        axis = self.sample_integer(0, x.rank - 1)
        return hlo.take(
            x,
            self.sample_operand([self.choose_one(EXTENTS)][: self.sample_integer(0, 1)], I32) % (x.shape[axis] + 1),
            axis,
        )

    def dynamic_slice(self, x):
        starts, sizes = (
            [self.sample_operand((), I32) % 5 for _ in x.shape],
            [self.sample_integer(1, extent) for extent in x.shape],
        )
        if self.random.random() < 0.5:
            return hlo.dynamic_slice(x, starts, sizes)
        return hlo.dynamic_update_slice(x, self.sample_operand(sizes, x.scalar), starts)

    def sort(self, x):
        return hlo.sort([x], self.sample_integer(0, x.rank - 1), lambda a, b: a > b)[0]

    def sample_axes(self, x):
        return [axis for axis in range(x.rank) if self.random.random() < 0.5]

    def sample_combiner(self, x):
        return self.choose_one(
            ["add", "maximum", "minimum", *(["or", "and", "multiply"] if not x.scalar.is_float else [])]
        )

    def reduce(self, x):
        return hlo.reduce(
            widen_half_floats(x), self.sample_axes(x), self.sample_combiner(x), self.choose_one([True, False])
        )

    def sample_window(self, extents):
        sizes = [self.sample_integer(1, min(3, extent)) for extent in extents]
        padding = tuple((self.sample_integer(0, size - 1), self.sample_integer(0, size - 1)) for size in sizes)
        return sizes, {"window_strides": tuple(self.choose_one([1, 1, 2]) for _ in sizes), "padding": padding}

    def pool(self, x):
        sizes, window = self.sample_window([extent if self.random.random() < 0.6 else 1 for extent in x.shape])
        return hlo.reduce_window(widen_half_floats(x), self.sample_combiner(x), sizes, **window)

    def sample_accumulation(self, x):
        """Returns random accumulation options for a contraction of `x`."""
        if x.scalar not in (I8, U8, I16):
            return {}
        return self.choose_one(
            [
                {},
                {"result_element": I32},
                {"result_element": I32, "zero_points": (self.sample_integer(0, 9), self.sample_integer(0, 1))},
            ]
        )

    def dot(self, x):
        x, order = widen_half_floats(x), hlo.to_ints(self.random.permutation(x.rank))
        contracting = order[: self.choose_one([1, 1, 1, 0, 2])]
        batch = order[len(contracting) :][: self.choose_one([0, 0, 1])]
        extents = [*(x.shape[axis] for axis in (*contracting, *batch)), self.choose_one(EXTENTS)]
        rhs_axes = hlo.to_ints(self.random.permutation(len(extents)))
        y = self.sample_operand([extents[rhs_axes.index(axis)] for axis in range(len(extents))], x.scalar)
        return hlo.dot(
            x,
            y,
            (contracting, rhs_axes[: len(contracting)]),
            (batch, rhs_axes[len(contracting) : -1]),
            **self.sample_accumulation(x),
        )

    def convolution(self, x):
        x = widen_half_floats(hlo.reshape(x, (1,) * (self.choose_one([3, 4, 4]) - x.rank) + x.shape))
        sizes, window = self.sample_window(x.shape[1:-1])
        if self.random.random() < 0.3:
            window[self.choose_one(["lhs_dilation", "rhs_dilation"])] = tuple(self.sample_integer(1, 2) for _ in sizes)
        groups = self.choose_one([1, 1, x.shape[-1], 2 - x.shape[-1] % 2])
        outputs = groups * self.choose_one(EXTENTS if groups < 3 else [1, 1, 2])
        kernel = self.sample_operand((*sizes, x.shape[-1] // groups, outputs), x.scalar)
        return hlo.convolution(x, kernel, feature_group_count=groups, **window, **self.sample_accumulation(x))

    def build_region_body(self, x):
        """Builds the steps of a region, and returns a value with the type of `x`."""
        inner = Graph(self.sample_integer(0, 1 << 30), [*self.values, x])
        inner.values = [inner.add_steps(x, 2)]
        return inner.binary(inner.sample_operand(x.shape, x.scalar))

    def loop(self, x):
        def build_iteration(counter, first, second):
            return [round_to_exact(self.build_region_body(first)), second][:: self.choose_one([1, -1])]

        carried = hlo.counted_loop(
            self.sample_integer(0, 3), [x, self.sample_operand(x.shape, x.scalar)], build_iteration
        )
        return hlo.apply_op(self.sample_op_name(x, BINARY), *carried)

    def branch(self, x):
        return hlo.branch(
            self.sample_operand((), I32) > 0,
            lambda: self.build_region_body(x),
            lambda: self.choose_one([x, self.unary(x)]),
        )[0]


STEP_NAMES = """unary binary binary binary select convert bitcast transpose reshape broadcast reverse slice pad
    concatenate iota take dynamic_slice sort reduce pool dot dot convolution convolution loop branch"""
STEPS = [getattr(Graph, name) for name in STEP_NAMES.split()]


def round_to_exact(x):
    return hlo.apply_op("floor", hlo.clamp(x, -6, 6) * 4) * 0.25 if x.scalar.is_float else x


def widen_half_floats(x):
    return hlo.convert(x, F32) if x.scalar in (F16, BF16) else x


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHS", 30))))
def test_random_graph(seed):
    sampler = Graph([seed, 0], ())
    element = sampler.choose_one(ELEMENTS)
    shapes = [
        [sampler.choose_one(EXTENTS[: 14 - 2 * rank]) for _ in range(rank)]
        for rank in (sampler.sample_integer(1, 4), 2)
    ]
    arrays = [generate_exact_sample(sampler.random, shape, element) for shape in shapes]

    def build_body(*arguments):
        graph = Graph([seed, 1], arguments)
        return [graph.add_steps(arguments[0], graph.sample_integer(1, 8)), graph.choose_one(graph.values)]

    assert_outputs_equal(build_and_run(build_body, *arrays), build_and_evaluate(build_body, *arrays))
