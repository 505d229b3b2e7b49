"""Einsum, as transposes and reshapes around one matrix multiplication."""

import itertools
from collections.abc import Sequence

from tensorkiln.dialects.stablehlo.shapes import get_other_axes, require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import add, equal, mul, select
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
Labels = list[str]


def _parse_labels(term: str, broadcast_axes: int) -> Labels:
    """Labels the axes of an ellipsis by their distance from its end, which aligns them for broadcasting."""
    before, ellipsis, after = term.partition("...")
    require(all(label.isalpha() for label in before + after), f"cannot parse the term {term!r}")
    return [*before, *(str(distance) for distance in range(broadcast_axes, 0, -1) if ellipsis), *after]


def _parse_equation(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(arrow and len(terms) == len(operands), f"{equation!r} does not match {len(operands)} operands")
    ellipsis_ranks = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    inputs, output = list(map(_parse_labels, terms, ellipsis_ranks)), _parse_labels(right, max(ellipsis_ranks))
    ranks = [x.rank for x in operands]
    require([len(labels) for labels in inputs] == ranks, f"{equation!r} does not match the operand ranks {ranks}")
    require(set(output) <= set().union(*inputs), f"{equation!r} has an output label that no input has")
    return inputs, output


def _transpose_labels(x: Value, labels: Labels, order: Labels) -> Value:
    return lite.transpose(x, map(labels.index, order))


def _merge_axes(x: Value, labels: Labels, groups: Sequence[Labels]) -> Value:
    """Transposes and reshapes `x` to one axis per entry of `groups`."""
    x = _transpose_labels(x, labels, [label for group in groups for label in group])
    if all(len(group) == 1 for group in groups):
        return x
    extents = iter(lite.get_extents(x))
    return lite.reshape(x, [lite.multiply_indices(itertools.islice(extents, len(group))) for group in groups])


def _simplify_operand(x: Value, labels: Labels, needed: Labels) -> tuple[Value, Labels]:
    """Takes the diagonal for each repeated label, and sums over the labels that are not in `needed`."""
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        pair = first, labels.index(repeated, first + 1)
        other_axes = get_other_axes(x.rank, pair)
        size = lite.index(lite.get_extent(x, first))
        flat = lite.reshape(
            lite.transpose(x, other_axes + pair), [*(lite.get_extent(x, axis) for axis in other_axes), mul(size, size)]
        )
        x, labels = (
            lite.take(flat, mul(lite.iota(size), add(size, 1)), -1),
            [*(labels[axis] for axis in other_axes), repeated],
        )
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return lite.reduce("sum", x, summed), [label for label in labels if label in needed]


def _contract_operands(x: Value, left: Labels, y: Value, right: Labels, output: Labels) -> tuple[Value, Labels]:
    batch = [label for label in output if label in left and label in right]
    summed = [label for label in left if label not in output]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    stacked = [[label] for label in batch]
    row_groups = [rows] if batch or not rows or y.constant is None else [[label] for label in rows]
    is_transposed = bool(summed) and right[-1] in summed
    matrix = [columns, summed] if is_transposed else [summed, columns]
    product = lite.matmul(
        _merge_axes(x, left, [*stacked, *row_groups, summed]),
        _merge_axes(y, right, stacked + matrix),
        False,
        is_transposed,
    )
    if any(len(group) != 1 for group in (*row_groups, columns)):
        operands = ((x, left, rows), (y, right, columns))
        free = [
            lite.get_extent(source, labels.index(label))
            for source, labels, free_labels in operands
            for label in free_labels
        ]
        product = lite.reshape(product, [*lite.get_extents(product)[: len(batch)], *free])
    return product, batch + rows + columns


def _arrange_output(x: Value, labels: Labels, output: Labels) -> Value:
    """Transposes `x` to the order of `output`. A repeated output label puts the values on a diagonal."""
    distinct = list(dict.fromkeys(output))
    x = _transpose_labels(x, labels, distinct)
    for axis, label in enumerate(output):
        if (first := output.index(label)) != axis:
            x = lite.expand_dims(x, axis)
            indices = lite.iota(lite.get_extent(x, first))
            x = select(
                equal(lite.align_to_axis(indices, first, x.rank), lite.align_to_axis(indices, axis, x.rank)), x, 0
            )
    return x


@RULES.op("Einsum XlaEinsum")
def _lower_einsum(op: Operation, *operands: Value) -> Results:
    inputs, output = _parse_equation(op["equation"], operands)
    if len(operands) == 1:
        return _arrange_output(*_simplify_operand(operands[0], inputs[0], output), output)
    left, right = (_simplify_operand(operands[index], inputs[index], inputs[1 - index] + output) for index in (0, 1))
    return _arrange_output(*_contract_operands(*left, *right, list(dict.fromkeys(output))), output)
