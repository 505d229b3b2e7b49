"""The constant folder of every dialect. A dialect supplies its evaluation and its constant op."""

import math
from collections.abc import Callable, Sequence

from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import NONE, Array, Type

# Maps an op and its present operands to its results, or to None if they are undefined or too expensive.
Evaluator = Callable[[Operation, Sequence[Array]], Sequence[Array] | None]


def fold_op(
    op: Operation,
    evaluate: Evaluator,
    build_constant: Callable[[Array, Type], Value],
    max_added_bytes: float = math.inf,
) -> list[Value] | None:
    """Returns constants for the results of `op`, unless they exceed its constant operands by `max_added_bytes`."""
    operands = []
    for operand in op.operands:
        if (array := operand.constant) is not None:
            operands.append(array)
        elif operand.type != NONE:
            return None
    if (results := evaluate(op, operands)) is None:
        return None
    if sum(array.nbytes for array in results) - sum(array.nbytes for array in operands) > max_added_bytes:
        return None
    return [build_constant(array, result.element) for array, result in zip(results, op.results, strict=True)]
