"""Constant folding: computed values, compact representations, and ops that are not folded."""

import numpy as np
import pytest
from support.hlo import get_main
from support.modules import build_module

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.evaluate.folding_rules import fold_constants
from tensorkiln.ir import compact_array, verify
from tensorkiln.ir.types import F32, I32


def build_and_fold(build, *arrays):
    module = build_module(build, *arrays)
    fold_constants(module)
    verify(module)
    return get_main(module).body


def fold_to_constant(build):
    return build_and_fold(build).terminator.operands[0].constant


def get_op_names(block):
    return [op.name.partition(".")[2] for op in block if op.name != "stablehlo.constant"]


def test_huge_broadcasts_are_not_materialized():
    def build_program():
        rows = hlo.broadcast_to(hlo.constant([1, 2, 3], F32), (1 << 20, 1 << 20, 3))
        return hlo.reshape(rows * 2 + 1, (1 << 40, 3))

    assert compact_array(fold_to_constant(build_program)).tolist() == [[3, 5, 7]]


def test_data_movement_folds_to_views():
    weights = np.arange(24, dtype=np.float32)
    result = fold_to_constant(
        lambda: hlo.slice_axis(hlo.transpose(hlo.reshape(hlo.constant(weights), (4, 6)), (1, 0)), 0, 1, 3)
    )
    assert np.shares_memory(result, weights)
    np.testing.assert_array_equal(result, weights.reshape(4, 6).T[1:3])


def test_large_weights_are_converted():
    assert fold_to_constant(lambda: hlo.convert(hlo.constant(np.ones(1 << 20, np.int8)), F32)).sum() == 1 << 20


@pytest.mark.parametrize(
    "program",
    [
        lambda: hlo.iota((2000, 2000), 0) + hlo.iota((2000, 2000), 1),
        lambda: hlo.pad(hlo.constant([1.0]), [(0, 1 << 40)]),
        lambda: hlo.reduce(hlo.constant(1, F32, [1 << 40]), [0]),
        lambda: hlo.reduce_window(hlo.constant([1.0]), "add", [1], window_strides=(1 << 40,), padding=((0, 1 << 40),)),
        lambda: hlo.reduce_window(hlo.constant([1.0]), "add", [1 << 17], padding=((1 << 17, 1 << 17),)),
        lambda: hlo.while_loop([hlo.constant(True)], lambda condition: condition, lambda condition: condition),
    ],
)
def test_large_or_nonterminating_ops_are_not_folded(program):
    assert fold_to_constant(program) is None


def test_short_loop():
    assert fold_to_constant(lambda: hlo.counted_loop(5, [hlo.constant(1, I32)], lambda i, x: x * (i + 1))) == 120


def test_loop_that_uses_an_argument_is_not_folded():
    assert "while" in get_op_names(
        build_and_fold(lambda x: hlo.counted_loop(5, [hlo.constant(1, I32)], lambda i, y: y + x), np.int32(0))
    )


def test_constant_branch_is_inlined():
    body = build_and_fold(lambda x: hlo.branch(hlo.constant(1) > 2, lambda: x + x, lambda: x * x), np.float32(0))
    assert get_op_names(body) == ["multiply", "return"]


@pytest.mark.parametrize(("condition", "expected"), [(True, ["return"]), (False, ["check", "return"])])
def test_only_a_check_with_a_true_condition_is_erased(condition, expected):
    assert get_op_names(build_and_fold(lambda: hlo.check(hlo.constant([True, condition]), "no") or [])) == expected
