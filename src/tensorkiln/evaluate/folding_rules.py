"""Constant folding of StableHLO."""

from collections.abc import Sequence

from tensorkiln.evaluate.control import select_branch
from tensorkiln.evaluate.folding import fold_op
from tensorkiln.evaluate.stablehlo import FOLDABLE, evaluate_within_budget
from tensorkiln.ir import Operation, Value, build_value, compact_array, inline_block
from tensorkiln.ir.types import Array, Tensor, Type
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def fold_constants(module: Operation) -> None:
    RULES.apply(module)


@RULES.on("stablehlo.if", "stablehlo.case")
def _fold_branch(op: Operation) -> Sequence[Value] | None:
    selector = op.operands[0].constant
    return None if selector is None else inline_block(select_branch(op, selector), ())


@RULES.on("tk.check")
def _fold_check(op: Operation) -> Sequence[Value] | None:
    condition = op.operands[0].constant
    return () if condition is not None and compact_array(condition).all() else None


@RULES.on(*FOLDABLE)
def _fold_constant_op(op: Operation) -> Sequence[Value] | None:
    return fold_op(op, evaluate_within_budget, _build_constant)


def _build_constant(array: Array, element: Type) -> Value:
    return build_value("stablehlo.constant", type=Tensor(array.shape, element), value=array)
