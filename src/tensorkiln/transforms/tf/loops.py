"""Static loop analysis: induction variables and trip counts."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorkiln.ir import Operation, Value, get_splat_value
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.transforms.tf.building import build_tf
from tensorkiln.transforms.tf.regions import IF, get_blocks, get_yields

COUNTER = Tensor((), I32)
# For each comparison: the index of the smaller operand, and whether the comparison is inclusive.
_COMPARISONS = {
    **dict.fromkeys(("tf.Less", "tfl.less"), (0, False)),
    "tf.LessEqual": (0, True),
    "tf.Greater": (1, False),
    "tf.GreaterEqual": (1, True),
}


class Limit(NamedTuple):
    """A loop exit condition: the variable at `position`, incremented by `step`, must not exceed `end`."""

    position: int
    step: int
    end: Value
    is_inclusive: bool

    def build_exclusive_end(self, hoist: Callable[[Value], Value]) -> Value:
        """Returns the smallest value of the induction variable that exits the loop."""
        return build_tf("AddV2", hoist(self.end), 1) if self.is_inclusive else hoist(self.end)


def match_step(argument: Value, value: Value) -> int | None:
    """Returns the constant c if `value` is `argument + c`, otherwise None."""
    add = value.get_defining_op("tf.AddV2", "tf.Add", "tfl.add")
    if not add or argument not in add.operands or value.element is not I32:
        return None
    other = add.operands[add.operands[0] is argument]
    step: int | None = get_splat_value(other.constant) if other.partial_shape == () else None
    return step


def find_steps(loop: Operation) -> dict[int, int]:
    """Maps the index of each scalar induction variable of `loop` to its constant step."""
    body = get_blocks(loop)[1]
    candidates = enumerate(map(match_step, body.arguments, body.terminator.operands))
    return {index: step for index, step in candidates if step and loop.operands[index].type == COUNTER}


def _iter_conjuncts(condition: Value) -> Iterator[Value]:
    pending = [condition]
    while pending:
        if conjunction := (value := pending.pop()).get_defining_op("tf.LogicalAnd", "tfl.logical_and"):
            pending += dict.fromkeys(conjunction.operands)
            continue
        yield value
        # AutoGraph writes `a and b` as `b if a else a`, or `b if a else False`.
        if (if_op := value.get_defining_op(IF)) and if_op.operands[0].partial_shape == ():
            then_value, else_value = (
                terminator.operands[if_op.results.index(value)] for terminator in get_yields(if_op)
            )
            if else_value is if_op.operands[0] or get_splat_value(else_value.constant) is False:
                pending += [if_op.operands[0], then_value]


def _is_outside(loop: Operation, value: Value) -> bool:
    return value.op.block is not loop.body if value.op else value not in loop.body.arguments


def find_limits(loop: Operation) -> tuple[list[Limit], bool]:
    """Returns the limits that the condition sets on induction variables, and whether they are the only exits."""
    increasing = {loop.body.arguments[index]: (index, step) for index, step in find_steps(loop).items() if step > 0}
    conjuncts, limits = list(_iter_conjuncts(loop.body.terminator.operands[0])), []
    for comparison in (op for conjunct in conjuncts if (op := conjunct.get_defining_op(*_COMPARISONS))):
        smaller, is_inclusive = _COMPARISONS[comparison.name]
        counter, end = comparison.operands[smaller], comparison.operands[1 - smaller]
        if counter in increasing and end.type == COUNTER and _is_outside(loop, end):
            limits.append(Limit(*increasing[counter], end, is_inclusive))
    return limits, len(limits) == len(conjuncts)


def build_trip_count(
    loop: Operation, limits: list[Limit], hoist: Callable[[Value], Value] = lambda value: value
) -> Value:
    """`hoist` makes a value defined outside `loop` available at the insertion point."""

    def count_iterations(limit: Limit) -> Value:
        distance = build_tf("Sub", limit.build_exclusive_end(hoist), hoist(loop.operands[limit.position]))
        return (
            distance
            if limit.step == 1
            else build_tf("FloorDiv", build_tf("AddV2", distance, limit.step - 1), limit.step)
        )

    return build_tf(
        "Maximum", functools.reduce(functools.partial(build_tf, "Minimum"), map(count_iterations, limits)), 0
    )
