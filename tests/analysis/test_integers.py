"""The integer analysis: what it proves, and that the evaluator's results agree with it."""

import operator

import numpy as np
import pytest

from tensorkiln import evaluate
from tensorkiln.analysis.stablehlo import analyze_elements, analyze_scalar, bound_magnitude
from tensorkiln.analysis.tensorflow import infer_constant, infer_difference, infer_partial_constant
from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.tfl import lite
from tensorkiln.ir.types import F32, I8, I32, I64, U8, Tensor

BINARY_OPS = (operator.add, operator.sub, operator.mul, hlo.minimum, hlo.maximum, lambda x, y: hlo.select(x < y, x, y))
UNARY_OPS = (
    operator.neg,
    lambda x: x + 3,
    lambda x: x / 5,
    lambda x: x % 7,
    lambda x: x >> 2,
    lambda x: x << 3,
    lambda x: hlo.convert(hlo.convert(x, U8), x.scalar),
    lambda x: hlo.take(x, hlo.constant([2, -1, 9, 1], I32), 0),
    lambda x: hlo.concatenate([hlo.slice_axis(x, 0, 1, 4), hlo.constant([6], x.scalar)], 0),
)


def build_function(build_body, *types):
    return func.define_function(func.create_module(), "main", types, build_body)


def build_results(build_body, *types):
    return build_function(build_body, *types).body.terminator.operands


@pytest.mark.parametrize("element", [I8, I32, I64])
@pytest.mark.parametrize("seed", range(10))
def test_intervals_and_symbols_are_sound_for_evaluated_values(seed, element):
    generator = np.random.default_rng(seed)

    def build_random_graph(x, y):
        values = [x, hlo.convert(y, element), hlo.constant([-9, 0, 1, 100], element)]
        for _ in range(30):
            arity = generator.integers(1, 3)
            functions = UNARY_OPS if arity == 1 else BINARY_OPS
            operands = [values[index] for index in generator.integers(len(values), size=arity)]
            values.append(functions[generator.integers(len(functions))](*operands))
        return [op.result for op in values[-1].op.block if op.result.scalar.is_integer] + [x]

    function = build_function(build_random_graph, Tensor((4,), element), Tensor((4,), I8))
    inputs = [generator.integers(*scalar.limits, 4, scalar.dtype, endpoint=True) for scalar in (element, I8)]
    arrays = dict(zip(function.body.terminator.operands, evaluate.call_function(function, inputs), strict=True))
    arrays[function.body.arguments[1]] = inputs[1]
    for value, array in arrays.items():
        for abstract, number in zip(analyze_elements(value), map(int, array.flat), strict=True):
            assert abstract.low <= number <= abstract.high
            assert abs(number) <= bound_magnitude(value)
            symbol = int(arrays[abstract.source].flat[abstract.position]) if abstract.source else 0
            assert (symbol + abstract.offset - number) % (1 << value.scalar.bits) == 0


def test_a_symbol_propagates_through_data_movement():
    def build_body(x):
        matrix = hlo.concatenate([hlo.reshape(x + 2, (2, 1)), hlo.constant([[7], [8]], I32)], 1)
        return x, hlo.convert(hlo.take(matrix, hlo.constant([1, 0], I32), 1), I64)

    x, result = build_results(build_body, Tensor((2,), I32))
    elements = [(element.source, element.position, element.offset) for element in analyze_elements(result)]
    assert elements == [(None, 0, 7), (x, 0, 2), (None, 0, 8), (x, 1, 2)]


def test_a_comparison_is_proved_only_if_nothing_wraps():
    def build_body(x):
        clamped = hlo.minimum(hlo.maximum(x, 0), 100)
        return x, x + 1, clamped, clamped + 1

    x, successor, clamped, clamped_successor = map(analyze_scalar, build_results(build_body, Tensor((), I32)))
    assert (successor - x).constant == 1 and not x.is_at_most(successor)
    assert clamped.is_at_most(clamped_successor) and not clamped_successor.is_at_most(clamped)


def test_a_large_tensor_has_one_interval():
    (result,) = build_results(lambda x: (hlo.convert(x, I32) - 128) * 3, Tensor((4096,), U8))
    assert bound_magnitude(result) == 384


def test_shared_operands_are_analyzed_once():
    def build_body(x):
        total = hlo.convert(x, I64)
        for _ in range(22):
            total = total + total
        return total

    assert analyze_scalar(*build_results(build_body, Tensor((), U8))).high == 255 << 22


def test_static_dimensions_are_constant_in_a_partially_dynamic_shape():
    (result,) = build_results(lambda x: lite.mul(lite.build_op("shape", x), 2), Tensor((None, 3), F32))
    assert infer_partial_constant(result) == (None, 6) and infer_constant(result) is None


def test_a_difference_is_not_preserved_by_a_widening_cast():
    def build_body(x):
        successor = lite.add(x, 1)
        return successor, x, lite.cast(successor, I64), lite.cast(x, I64)

    values = build_results(build_body, Tensor((), I32))
    assert infer_difference(*values[:2]) == (1,) and infer_difference(*values[2:]) == (None,)


def test_constants_beyond_float64_precision_are_exact():
    (result,) = build_results(lambda: lite.add(lite.constant(2**60, I64), 1))
    assert result.constant == 2**60 + 1
